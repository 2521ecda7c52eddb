"""Sums products into a matrix, over any number of calls, without rounding in between.

A 16-bit total has a second matrix beside it, which holds what its rounding left out.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..elementwise import ROUTES as ELEMENTWISE_ROUTES
from ..elementwise import fused as elementwise
from ..expr.evaluate import evaluate
from ..expr.graph import Builder, Expression, Term
from ..runtime.op import Deferred, Op
from ..runtime.operands import HALVES
from ..runtime.registry import define
from . import ROUTES
from .params import VECTOR

SLICE_ELEMENTS = 2**24
"""Where cuBLAS multiplies, it makes so many float32 sums at a time."""

_arguments = Deferred(__package__, "arguments")
_planner = Deferred(elementwise.__package__, "planner")


def scaled(x: Term, factor: Term) -> Term:
    """Under an infinite factor a zero stays zero, as the gradients of a mean over no rows do."""
    f = x.builder.apply
    return f("where", f("eq", x, 0) & f("eq", f("abs", factor), torch.inf), 0, x * factor)


@functools.cache
def epilogue(dtype: torch.dtype, read: int, is_scaled: bool, written: int) -> Expression:
    """Of the float32 sums, the first `read` parts of the total and the factor. It gives the first
    `written` parts."""
    builder = Builder()
    f, inputs = builder.apply, [builder.input() for _ in range(1 + read + is_scaled)]
    total = scaled(inputs[0], inputs[-1]) if is_scaled else inputs[0]
    for part in inputs[read:0:-1]:
        total = total + part.to(torch.float32)
    rounded = total.to(dtype).to(torch.float32)
    rest = f("where", f("abs", rounded) < torch.inf, total - rounded, 0)
    return builder.finish([total.to(dtype), rest.to(dtype)][:written], inputs)


def _in_slices(
    label: str, a: Tensor, b: Tensor, factor: Any, read: int, written: int, *parts: Tensor
) -> None:
    if parts[0].dtype == a.dtype == torch.float32 and factor is None:
        parts[0].addmm_(a, b, beta=read)
        return
    # With a number of rows that is no multiple of `VECTOR`, cuBLAS is six times slower.
    step, whole = (
        max(SLICE_ELEMENTS // max(b.shape[1], 1) // VECTOR, 1) * VECTOR,
        len(a) // VECTOR * VECTOR,
    )
    expression = epilogue(parts[0].dtype, read, factor is not None, written)
    for start in (*range(0, whole, step), whole):
        rows = slice(start, min(start + step, whole) if start < whole else None)
        if a.is_cuda and a.dtype in HALVES:
            sums = torch.mm(a[rows], b, out_dtype=torch.float32)
        else:
            sums = a[rows].float() @ b.float()
        operands = [sums, *[part[rows] for part in parts[:read]], *[factor] * (factor is not None)]
        for part, result in zip(parts, elementwise.run(label, expression, operands), strict=False):
            part[rows] = result


_OVERLOADS = [
    define(
        Op(
            f"_add_product.{name}(str op, Tensor a, Tensor b, Tensor? factor, int read, "
            f"int written, {parts}) -> ()",
            _arguments.add_product,
            ROUTES,
            reference=_in_slices,
            part_of=lambda op, *_: op,
        )
    )
    for name, parts in (
        ("whole", "Tensor(a!) total"),
        ("split", "Tensor(a!) total, Tensor(b!) rest"),
    )
]


def add_product(
    label: str,
    parts: list[Tensor],
    a: Tensor,
    b: Tensor,
    is_first: bool = True,
    is_last: bool = True,
    factor: Tensor | None = None,
) -> None:
    """Add `a @ b`, times `factor`, to the total whose `parts` are given. The first call does not
    read them, and after the last one the first part is the rounded total."""
    function = _OVERLOADS[len(parts) - 1] if a.dtype in HALVES else _in_slices
    function(
        label, a, b, factor, 0 if is_first else len(parts), 1 if is_last else len(parts), *parts
    )


@functools.cache
def _scaling(dtype: torch.dtype) -> Expression:
    builder = Builder()
    x, factor = builder.input(), builder.input()
    return builder.finish([scaled(x.to(torch.float32), factor).to(dtype)], [x, factor])


def _scale_in_pytorch(label: str, total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return evaluate(_scaling(dtype), [total, factor])[0]


# `elementwise.run` would declare its op during the trace, too late for Inductor to decompose it.
_scale = define(
    Op(
        "_scale(str op, Tensor total, Tensor factor, ScalarType dtype) -> Tensor",
        lambda target, op, total, factor, dtype: _planner.plan_expression(
            op, target, _scaling(dtype), [total, factor]
        ),
        ELEMENTWISE_ROUTES,
        reference=_scale_in_pytorch,
        decomposition=_scale_in_pytorch,
        part_of=lambda op, *_: op,
    )
)


def _scale_through_a_copy(label: str, total: Tensor, factor: Tensor) -> None:
    total.copy_(_scale(label, total, factor, total.dtype))


_scale_in_place = define(
    Op(
        "_scale_(str op, Tensor(a!) total, Tensor factor) -> ()",
        lambda target, op, total, factor: _planner.plan_expression(
            op, target, _scaling(total.dtype), [total, factor], total
        ),
        ELEMENTWISE_ROUTES,
        reference=_scale_through_a_copy,
        part_of=lambda op, *_: op,
    )
)


def scale(label: str, total: Tensor, factor: Tensor, dtype: torch.dtype, consumes: bool) -> Tensor:
    """A finished total times `factor`, in `dtype`. If it `consumes` the total, in its place."""
    if consumes and total.dtype == dtype:
        _scale_in_place(label, total, factor)
        return total.detach()
    return _scale(label, total, factor, dtype)
