"""Run-time control flow for code that is plain Python, and so is not rewritten by CuTeDSL.

What a branch or a loop changes is passed in and returned: run-time values, in tuples or lists
that may be nested.
"""

from typing import Any

from cutlass import Boolean, Constexpr, cute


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
