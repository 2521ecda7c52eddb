"""Reads, compares and copies the code of a `forward`."""

import ast
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from .binding import Forward, Unfit, is_as_shipped


def innermost(function: Any) -> Any:
    """Under its decorators, and under the module that the `kernels` package makes of it."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


def names_in(function: Any) -> frozenset[str]:
    """The globals and attributes that it mentions."""
    code = getattr(innermost(function), "__code__", None)
    return frozenset(code.co_names if code else ())


def is_global_in(function: Any, name: str) -> bool:
    """Whether it reads a global of this name, and no attribute."""
    steps = dis.get_instructions(innermost(function))
    return {step.opname for step in steps if step.argval == name} == {"LOAD_GLOBAL"}


def source_of(function: Any) -> Any:
    """The Python module whose globals it reads."""
    return sys.modules[innermost(function).__globals__["__name__"]]


@functools.cache
def tree_of(function: Any) -> ast.FunctionDef:
    code = innermost(function).__code__
    try:
        text = inspect.getsource(code)
        # A method is indented, and its strings need not be.
        tree: Any = ast.parse(f"if True:\n{text}" if text[0].isspace() else text).body[0]
    except (OSError, SyntaxError) as error:
        raise Unfit("the source of its forward cannot be read") from error
    tree = tree.body[0] if isinstance(tree, ast.If) else tree
    is_current = all(name in text for name in (code.co_name, *code.co_names))
    if not (is_current and isinstance(tree, ast.FunctionDef)):
        raise Unfit("the source of its forward is not that of the code that runs")
    return tree


def values_of(tree: ast.AST, name: str) -> list[ast.AST]:
    """What is assigned to a variable. Where it is bound in another way, the variable itself."""
    assigned = {n.targets[0]: n.value for n in ast.walk(tree) if isinstance(n, ast.Assign)}
    return [
        assigned.get(node, node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
    ]


def calls_in(tree: ast.AST) -> list[tuple[str, ast.Call]]:
    """Each with the name of its function or method."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [(getattr(call.func, "attr", getattr(call.func, "id", "")), call) for call in calls]


def is_same_code(a: Any, b: Any, owners: tuple[type, ...] = ()) -> bool:
    """Whether two functions compute alike, by their instructions and all that those refer to.

    For methods, `owners` has their classes, whose further methods are compared too.
    """
    a, b = innermost(a), innermost(b)
    if a is b and len(set(owners)) < 2:
        return True
    if not (isinstance(a, FunctionType) and isinstance(b, FunctionType)):
        return False
    if _facts(a) != _facts(b) or a.__closure__ or b.__closure__:
        return False
    for name in a.__code__.co_names:
        if not is_same_code(a.__globals__.get(name), b.__globals__.get(name)):
            return False
        methods = [getattr(owner, name, None) for owner in owners]
        if methods and not is_same_code(methods[0], methods[1]):
            return False
    return True


def _facts(function: FunctionType) -> tuple[Any, ...]:
    code: CodeType = function.__code__
    constants = [repr(c) for c in code.co_consts if c is not function.__doc__]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_code, code.co_names, constants, arguments, function.__defaults__


def rewrapped(function: Any, change: Callable[[Any], Forward]) -> Forward:
    """A copy of its decorators, around `change(f)` where `f` is the function under them."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return change(function)
    cells = function.__closure__ or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise Unfit("its forward has a decorator that cannot be copied")
    changed = CellType(rewrapped(inner, change))
    return copied(function, cells=tuple(changed if c.cell_contents is inner else c for c in cells))


def exchanged(forward: Forward, ours: Mapping[str, Forward]) -> Forward:
    """A copy that calls our functions in the place of the globals with these names.

    So all else about masks, caches and attention remains that of the installed Transformers. Ours
    become globals under other names, which lets `torch.compile` guard them as usual.
    """
    if not is_as_shipped(forward):
        raise Unfit("other code has replaced or wrapped its class's forward")
    for name, function in ours.items():
        setattr(source_of(forward), f"_tileops_{name}", function)

    def with_ours(function: Any) -> Forward:
        code = function.__code__
        names = tuple(f"_tileops_{name}" if name in ours else name for name in code.co_names)
        return copied(function, code.replace(co_names=names))

    return rewrapped(forward, with_ours)


def copied(function: Any, code: CodeType | None = None, cells: Any = None) -> Forward:
    parts = code or function.__code__, function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, cells or function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
