"""The reductions' gradients, as ATen formulas that can be differentiated again."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.op import Gradient

Dims = Sequence[int] | int | None

_pure = partial(Gradient, is_pure=True)


def _note(ctx: Any, x: Tensor, dim: Dims, *saved: Tensor) -> None:
    named = [dim] if isinstance(dim, int) else dim or range(x.dim())
    ctx.dims = [d % x.dim() for d in named] if x.dim() else []
    ctx.shape = x.shape
    ctx.save_for_backward(*saved)


def _kept(ctx: Any, reduced: Tensor) -> Tensor:
    """A result or its gradient, with the reduced dimensions back in place at size 1."""
    return reduced.reshape([1 if d in ctx.dims else size for d, size in enumerate(ctx.shape)])


def _count(ctx: Any) -> int:
    return math.prod(ctx.shape[d] for d in ctx.dims)


def _save_shape(ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: Dims, *_: Any) -> None:
    _note(ctx, x, dim)


def _save_input(ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: Dims, *_: Any) -> None:
    _note(ctx, x, dim, x)


def _save_all(ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: Dims = None, *_: Any) -> None:
    _note(ctx, x, dim, x, *results)


def real_part(grad: Tensor) -> Tensor:
    """A real input may have been summed into a complex `dtype`."""
    return grad.real if grad.is_complex() else grad


SUM = _pure(_save_shape, lambda ctx, grad: (_kept(ctx, real_part(grad)).expand(ctx.shape),))
MEAN = _pure(
    _save_shape, lambda ctx, grad: (_kept(ctx, real_part(grad)).expand(ctx.shape) / _count(ctx),)
)
NANSUM = _pure(
    _save_input, lambda ctx, grad: (_kept(ctx, real_part(grad)) * ~ctx.saved_tensors[0].isnan(),)
)


def _shared_by(ctx: Any, grad: Tensor, winners: Tensor) -> Tensor:
    return _kept(ctx, grad) / winners.sum(ctx.dims, keepdim=True) * winners


def _extrema_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None]:
    x, *extrema = ctx.saved_tensors
    terms = [
        _shared_by(ctx, grad, x == _kept(ctx, extremum))
        for grad, extremum in zip(grads, extrema, strict=True)
        if grad is not None
    ]
    return (_sum_of(terms),)


def _overall_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    x, extremum = ctx.saved_tensors
    winners = (x == extremum) | (x.isnan() & extremum.isnan())
    return (torch.where(winners, grad / winners.sum(), 0),)


def _save_extrema(ctx: Any, *args: Any) -> None:
    ctx.set_materialize_grads(False)
    _save_all(ctx, *args)


EXTREMA = _pure(_save_extrema, _extrema_backward)
OVERALL_EXTREMUM = _pure(_save_all, _overall_backward)


def _save_indices(ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: int, _: bool) -> None:
    _note(ctx, x, dim, results[1])


def _indexed_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor]:
    if not ctx.dims:
        return (grad,)
    indices = _kept(ctx, ctx.saved_tensors[0])
    return (grad.new_zeros(ctx.shape).scatter(ctx.dims[0], indices, _kept(ctx, grad)),)


INDEXED_EXTREMUM = _pure(_save_indices, _indexed_backward)


def moments(root: bool) -> Gradient:
    """Of the variance, or with `root` of the deviation, and of the mean if that is a result."""

    def save(
        ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: Dims, correction: Any, _: bool
    ) -> None:
        ctx.set_materialize_grads(False)
        ctx.correction = 1 if correction is None else correction
        _note(ctx, x, dim, x, *results[:root])

    def backward(ctx: Any, grad: Tensor | None, mean_grad: Tensor | None = None) -> tuple[Any]:
        x, *deviation = ctx.saved_tensors
        terms = []
        if grad is not None:
            if root:
                grad = (grad / (deviation[0] * 2)).masked_fill(deviation[0] == 0, 0)
            mean, freedom = x.mean(ctx.dims, keepdim=True), _count(ctx) - ctx.correction
            if freedom > 0:
                terms.append(2 / freedom * _kept(ctx, grad) * (x - mean))
            else:
                terms.append(_kept(ctx, grad) * torch.where(x == mean, math.nan, math.inf))
        if mean_grad is not None:
            terms.append(_kept(ctx, mean_grad).expand(ctx.shape) / _count(ctx))
        return (_sum_of(terms),)

    return _pure(save, backward)


def _sum_of(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None


def _logsumexp_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    x, result = ctx.saved_tensors
    return (_kept(ctx, grad) * (x - _kept(ctx, result)).exp(),)


LOGSUMEXP = _pure(_save_all, _logsumexp_backward)


def _through_eager(eager: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> tuple[Tensor]:
    """Differentiate eager's own op, for formulas that are mostly corner cases."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.view_as(x)  # So that the hooks of `x` do not see this gradient too.
        return (torch.autograd.grad(eager(x), x, grad, create_graph=again)[0],)


def _save_product(ctx: Any, results: tuple[Tensor, ...], x: Tensor, *args: Any) -> None:
    *ctx.dim_and_keepdim, ctx.dtype = args
    ctx.save_for_backward(x)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return _through_eager(
        lambda x: x.prod(*ctx.dim_and_keepdim, dtype=ctx.dtype), ctx.saved_tensors[0], grad
    )


PROD = Gradient(_save_product, _product_backward)


def _save_norm(
    ctx: Any, results: tuple[Tensor, ...], x: Tensor, order: float, dim: Dims, *rest: Any
) -> None:
    ctx.order, (ctx.keepdim, ctx.dtype) = order, rest
    _note(ctx, x, dim, x, *results)


def _norm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    x, norm = ctx.saved_tensors
    if ctx.order == 0:
        return (torch.zeros_like(x),)
    if ctx.order == 1:
        return (x.sgn() * _kept(ctx, grad),)
    if ctx.order == 2:
        norm = _kept(ctx, norm)
        return (_kept(ctx, grad) * (x / norm).masked_fill(norm == 0, 0),)
    return _through_eager(
        lambda x: torch.linalg.vector_norm(x, ctx.order, ctx.dims, ctx.keepdim, dtype=ctx.dtype),
        x,
        grad,
    )


VECTOR_NORM = Gradient(_save_norm, _norm_backward)
