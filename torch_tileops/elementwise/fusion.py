"""`pointwise`: a Python function becomes an expression, and the expression a registered op."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..runtime import store
from ..runtime.operands import unwrapped
from ..runtime.registry import OPS
from .expression import Expression
from .gradients import Call, prepare_backward, registration_lock
from .operations import WIDENED_BY_AUTOCAST
from .ops import declare
from .tracing import Builder, Symbol, refuse

MAX_ARGUMENTS = 62
"""PyTorch's dispatcher takes 64, the launcher's mask has 63 bits, and one is for autocast."""
NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
TENSOR, NUMBER = "Tensor", "Scalar"

P = ParamSpec("P")
R = TypeVar("R")


class Traced(NamedTuple):
    op: str
    container: str
    """What the function returns its tensors in: "tuple", "list", or "" for one on its own."""


def pointwise(function: Callable[P, R]) -> Callable[P, R]:
    """Fuse a function of tensors and numbers into one kernel, and its backward into one more.

    The function may use operators, the elementwise ops, `cast` and their `torch` namesakes, and
    may return several tensors. It is traced once for each pattern of tensors and numbers among
    its arguments. Numbers that are passed are run-time values. Strings, dtypes and None select a
    trace, and whatever the function reads from outside is fixed when it is traced.
    """
    if not callable(function):
        raise TypeError(f"tileops.pointwise takes a function, but got {function!r}")
    if is_dynamo_compiling():  # No op can be defined here, and the compiler fuses for itself.
        return function
    traces: dict[Any, Traced] = {}
    shortcuts: dict[tuple[type, ...], Callable[..., Any]] = {}

    def trace(keywords: tuple[str, ...], *pattern: Any) -> tuple[str, str]:
        key = keywords, pattern
        if key not in traces:
            traces[key] = _trace(function, keywords, pattern)
        return traces[key].op, traces[key].container

    # What `torch.compiler.assume_constant_result` does, without importing Dynamo.
    trace._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def fused(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and not is_dynamo_compiling():
            shortcut = shortcuts.get(tuple(map(type, args)))
            if shortcut is not None:
                return shortcut(*args)

        given = [unwrapped(x) for x in (*args, *kwargs.values())]
        if any(isinstance(x, Symbol) for x in given):  # Inside another trace.
            return function(*args, **kwargs)
        operands = [x for x in given if isinstance(x, (Tensor, *NUMBERS))]
        name, container = trace(tuple(kwargs), *[_role(x) for x in given])
        overload = getattr(torch.ops.tileops, name).default
        results = overload(*operands)
        if container == "list" or (container and isinstance(results, Tensor)):
            results = (results,) if isinstance(results, Tensor) else results
            return list(results) if container == "list" else results
        if not kwargs and not is_dynamo_compiling() and _are_same(operands, args):
            shortcuts[tuple(map(type, args))] = overload
        return results

    # Dynamo counts recompilations by code object, so each function gets its own.
    fused.__code__ = fused.__code__.replace(co_name=_label(function))
    return functools.wraps(function)(fused)


def _are_same(operands: Sequence[Any], args: Sequence[Any]) -> bool:
    return list(map(type, operands)) == list(map(type, args))


def _role(argument: Any) -> Any:
    """`TENSOR`, `NUMBER`, or in a tuple the value of an argument that selects a trace."""
    if isinstance(argument, Tensor):
        return TENSOR
    if isinstance(argument, NUMBERS):
        return NUMBER
    if argument is None or isinstance(argument, (str, torch.dtype)):
        return (argument,)
    refuse(f"an argument of type {type(argument).__name__}")


def _label(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")[:40] or "function"


def _trace(function: Callable[..., Any], keywords: Sequence[str], pattern: Sequence[Any]) -> Traced:
    roles = [role for role in pattern if not isinstance(role, tuple)]
    if TENSOR not in roles:
        refuse("a call without a tensor")
    if len(roles) > MAX_ARGUMENTS:
        refuse(f"more than {MAX_ARGUMENTS} arguments")
    builder = Builder([role == NUMBER for role in roles])
    symbols = iter([Symbol(builder, value) for value in range(len(roles))])
    given = [role[0] if isinstance(role, tuple) else next(symbols) for role in pattern]
    count = len(given) - len(keywords)
    builder.refuses_no_grad = True
    with torch.inference_mode(False), torch.enable_grad():
        returned = function(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
    builder.refuses_no_grad = False

    container = type(returned).__name__ if type(returned) in (tuple, list) else ""
    outputs = _distinct(builder, returned if container else [returned])
    return Traced(_register(_label(function), builder.finish(outputs), roles), container)


def _distinct(builder: Builder, results: Sequence[Any]) -> list[Symbol]:
    """An op returns neither an argument nor one tensor twice, so those are copied."""
    if not results:
        refuse("a function that returns nothing")
    outputs, seen = [], set(range(len(builder.inputs)))
    for result in results:
        if not isinstance(result, Symbol) or builder.is_number(result):
            refuse("a result that is not a tensor computed from the arguments")
        while builder.value_of(result, "return") in seen:
            result = builder.apply("cast_like", result, result)
        seen.add(builder.value_of(result, "return"))
        outputs.append(result)
    return outputs


def _register(label: str, expression: Expression, roles: Sequence[str]) -> str:
    """The name covers the expression, so that no cached graph meets an op that has changed.

    No other thread can dispatch the op before it is bound, since each gets the name from here.
    """
    digest = store.fingerprint([expression.text.encode(), " ".join(roles).encode()])
    name = f"_pointwise_{label}_{digest[:16]}"
    with registration_lock:
        if name not in OPS:
            prepare_backward(roles.count(TENSOR))
            formals = ", ".join(f"{role} x{i}" for i, role in enumerate(roles))
            returns = ", ".join([TENSOR] * len(expression.outputs))
            variants = expression, _under_autocast(expression, roles)
            declare(
                f"{name}({formals}, bool autocast=False) -> ({returns})",
                lambda *args: Call(variants[args[-1]], args[:-1]),
                label=f"pointwise_{label}",
                autocast=lambda *args: (*args[:-1], True),
            )
    return name


def _under_autocast(expression: Expression, roles: Sequence[str]) -> Expression:
    """CUDA autocast runs some functions in f32, among them the reciprocal in `1 / x`."""
    builder = Builder([role == NUMBER for role in roles])
    values = list(builder.inputs)
    for node in expression.nodes:
        args = [values[arg] for arg in node.args]
        if node.op in WIDENED_BY_AUTOCAST or (node.op == "div" and builder.is_number(args[0])):
            args = [x if builder.is_number(x) else builder.apply("autocast", x) for x in args]
        values.append(builder.apply(node.op, *args, detail=node.detail))
    return builder.finish([values[output] for output in expression.outputs])
