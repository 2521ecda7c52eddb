"""The products' gradients. They are products too, so they can be differentiated again."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.op import Gradient
from .params import VECTOR

Gradients = tuple[Tensor | None, ...]

_ops = torch.ops.tileops


def _save_operands(ctx: Any, a: Tensor, b: Tensor, first: int = 0) -> None:
    """Each operand is kept only for the other's gradient. `first` is the position of `a`."""
    ctx.wanted = ctx.needs_input_grad[first : first + 2]
    ctx.dtype = a.dtype
    ctx.transposed = [x.dim() == 2 and x.stride(0) == 1 and x.stride(1) != 1 for x in (a, b)]
    ctx.save_for_backward(a if ctx.wanted[1] else None, b if ctx.wanted[0] else None)


def _product(multiply: Callable[..., Tensor], a: Tensor, b: Tensor, transposed: bool) -> Tensor:
    """A gradient gets its operand's layout, which spares the optimizer a transposing copy."""
    return multiply(b.mT, a.mT).mT if transposed else multiply(a, b)


def _of_operands(ctx: Any, multiply: Callable[..., Tensor], grad: Tensor) -> Gradients:
    (a, b), grad = ctx.saved_tensors, grad.to(ctx.dtype)
    return (
        _product(multiply, grad, b.mT, ctx.transposed[0]) if ctx.wanted[0] else None,
        _product(multiply, a.mT, grad, ctx.transposed[1]) if ctx.wanted[1] else None,
    )


def _save(ctx: Any, results: tuple[Tensor], a: Tensor, b: Tensor, *_: Any) -> None:
    _save_operands(ctx, a, b)


def _save_addmm(
    ctx: Any, results: tuple[Tensor], c: Tensor, a: Tensor, b: Tensor, *rest: Any
) -> None:
    _save_operands(ctx, a, b, first=1)
    ctx.beta, ctx.alpha = rest[-2:]


def _scaled(x: Tensor | None, factor: Any) -> Tensor | None:
    return x if x is None or factor == 1 else x * factor


def _addmm_backward(ctx: Any, grad: Tensor) -> Gradients:
    """Autograd sums the gradient of a broadcast addend down to its shape."""
    of_addend = _scaled(grad, ctx.beta) if ctx.needs_input_grad[0] else None
    return of_addend, *(_scaled(x, ctx.alpha) for x in _of_operands(ctx, _ops.mm.default, grad))


def _save_linear(
    ctx: Any, results: tuple[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    _save_operands(ctx, x, weight)
    ctx.shapes = x.shape, weight.shape


def of_linear_separately(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _ops.mm.default(grad, weight), _ops.mm.default(grad.mT, x)


def _shares_a_repack(ctx: Any, n: int) -> bool:
    """Both products read the incoming gradient. If its rows are odd, one op copies it for both."""
    is_odd = isinstance(n, int) and n % VECTOR != 0  # Testing a symbolic size would add a guard.
    return is_odd and all(ctx.wanted) and not any(ctx.transposed) and not torch.is_grad_enabled()


def _linear_backward(ctx: Any, grad: Tensor) -> Gradients:
    (x, weight), (x_shape, weight_shape) = ctx.saved_tensors, ctx.shapes
    m, n, k = math.prod(x_shape[:-1]), math.prod(weight_shape[:-1]), x_shape[-1]
    rows, of_x, of_weight = grad.reshape(m, n), None, None
    if _shares_a_repack(ctx, n):
        of_x, of_weight = _ops._linear_backward.default(rows, x.reshape(m, k), weight.reshape(n, k))
    else:
        if ctx.wanted[0]:
            of_x = _product(_ops.mm.default, rows, weight.reshape(n, k), ctx.transposed[0])
        if ctx.wanted[1]:
            of_weight = _product(_ops.mm.default, rows.mT, x.reshape(m, k), ctx.transposed[1])
    return (
        None if of_x is None else of_x.reshape(x_shape),
        None if of_weight is None else of_weight.reshape(weight_shape),
        grad if ctx.needs_input_grad[2] else None,
    )


MM = Gradient(_save, lambda ctx, grad: _of_operands(ctx, _ops.mm.default, grad), is_pure=True)
BMM = Gradient(_save, lambda ctx, grad: _of_operands(ctx, _ops.bmm.default, grad), is_pure=True)
ADDMM = Gradient(_save_addmm, _addmm_backward, is_pure=True)
LINEAR = Gradient(_save_linear, _linear_backward, is_pure=True)
