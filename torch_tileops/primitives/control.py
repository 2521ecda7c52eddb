"""Run-time control flow for code that is plain Python, and so is not rewritten by CuTeDSL.

What a branch or a loop changes is passed in and returned: run-time values, in tuples or lists
that may be nested.
"""

from typing import Any

from cutlass import Boolean, Constexpr, cute

from .ptx import Value, inline


@cute.jit
def when(condition: Boolean, action: Constexpr) -> None:
    """Run `action()` if the condition holds."""
    if condition:
        action()


@cute.jit
def replace_if(condition: Boolean, values: Any, replacement: Constexpr) -> Any:
    """`replacement(values)` if the condition holds, and otherwise `values`."""
    if condition:
        values = replacement(values)
    return values


@cute.jit
def repeat(more: Constexpr, values: Any, step: Constexpr) -> Any:
    """Replace `values` by `step(values)` for as long as `more(values)` holds."""
    while more(values):
        values = step(values)
    return values


def require(condition: Value, message: str) -> None:
    """A device-side assertion. It prints `message`, and leaves the process's CUDA unusable."""

    def declared(name: str, text: str) -> str:
        listed = ", ".join(map(str, [*text.encode(), 0]))
        return f".global .b8 {name}[] = {{{listed}}}; cvta.global.u64 at_{name}, {name};"

    # `__assertfail` takes the message, a file, a line, a function and the size of a character.
    arguments = {"at_message": 64, "at_library": 64, "0": 32, "at_kernel": 64, "1": 64}
    formals = [f".param .b{bits} p{i}" for i, bits in enumerate(arguments.values())]
    lines = [f".extern .func __assertfail({', '.join(formals)});"]
    lines += [".reg .b64 at_message, at_library, at_kernel;", declared("message", message)]
    lines += [declared("library", "torch_tileops"), declared("kernel", "kernel")]
    for i, (value, bits) in enumerate(arguments.items()):
        lines.append(f"{formals[i]}; st.param.b{bits} [p{i}], {value};")
    text = f"{{ {' '.join(lines)} call __assertfail, (p0, p1, p2, p3, p4); trap; }}"
    when(~Boolean(condition), lambda: inline(text, [], [], pure=False))
