"""Reads, compares and copies the code of a `forward`."""

import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from .binding import Forward, Unfit


def innermost(function: Any) -> Any:
    """Under its decorators, and under the module that the `kernels` package makes of it."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


def names_in(function: Any) -> frozenset[str]:
    """The globals and attributes that it mentions."""
    code = getattr(innermost(function), "__code__", None)
    return frozenset(code.co_names if code else ())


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


def copied(function: Any, code: CodeType | None = None, cells: Any = None) -> Forward:
    parts = code or function.__code__, function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, cells or function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
