"""Declares `quantized_linear` and `scaled_mm`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...elementwise import fused as elementwise
from ...expr.graph import Builder, Expression
from ...expr.types import FP8
from ...runtime.compat import scaled_mm, without_autocast
from ...runtime.op import Deferred, Gradient, Op
from ...runtime.operands import FLOATS, narrowed, widened
from ...runtime.registry import define
from .. import ROUTES

WEIGHTS = (torch.int8, *FP8)
SCALED_MM_CAPABILITY = 8, 9

_planner, _ops = Deferred(__package__, "planner"), torch.ops.tileops


@functools.cache
def _widening(dtype: torch.dtype) -> Expression:
    builder = Builder()
    values, scales = builder.input(), builder.input()
    wide = torch.promote_types(dtype, torch.float32)
    return builder.finish([(values.to(wide) * scales.to(wide)).to(dtype)], [values, scales])


def _weight(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scaled before the product, which could overflow without."""
    operands = [values, scales.reshape(-1, 1)]
    return elementwise.run("quantized_linear", _widening(dtype), operands)[0]


def _linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if values.dtype not in WEIGHTS or values.dim() != 2 or not x.is_floating_point():
        given = f"{x.dtype} and {values.dtype}{list(values.shape)}"
        raise RuntimeError(
            f"the input must be floats and values an int8 or fp8 matrix, not {given}"
        )
    if (
        scales.shape not in ((values.shape[0],), (values.shape[0], 1))
        or not scales.is_floating_point()
    ):
        given = f"{scales.dtype}{list(scales.shape)}"
        raise RuntimeError(
            f"scales must be {values.shape[0]} floats, one for each row, not {given}"
        )
    return F.linear(x, _weight(values, scales, x.dtype), bias).contiguous()


def _save(ctx: Any, results: tuple[Tensor], x: Tensor, *args: Any) -> None:
    ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, *args[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd sums the bias's gradient down to its shape."""
    (x, values, scales), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_x = of_scales = None
    if wanted[0]:
        of_x = _ops.linear.default(grad, _weight(values, scales, grad.dtype).mT)
    if wanted[2]:
        rows = [y.reshape(-1, y.shape[-1]) for y in (grad, x)]
        of_weight = _ops.mm.dtype(rows[0].mT, rows[1], widened(x.dtype))
        of_scales = (of_weight * values.to(of_weight.dtype)).sum(1).view(scales.shape)
    return of_x, None, of_scales, grad if wanted[3] else None


def _under_autocast(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None
) -> tuple[Any, ...]:
    return narrowed(x), values, scales, narrowed(bias)


define(
    Op(
        "quantized_linear(Tensor input, Tensor values, Tensor scales, Tensor? bias=None) -> Tensor",
        _planner.linear,
        ROUTES,
        reference=_linear,
        gradient=Gradient(_save, _backward, applies=lambda x, values, *_: not values.requires_grad),
        autocast=_under_autocast,
        flops=lambda x, values, *_: 2 * x.numel() * values.shape[0],
    )
)


def has_plain_scales(a: Any, b: Any, scale_a: Any, scale_b: Any) -> bool:
    """One for each matrix, or one for each row of `a` and each column of `b`."""
    is_single = math.prod(scale_a.shape) == math.prod(scale_b.shape) == 1
    is_by_line = (*scale_a.shape, *scale_b.shape) == (a.shape[0], 1, 1, b.shape[1])
    return scale_a.dtype == scale_b.dtype == torch.float32 and (is_single or is_by_line)


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *options: Any) -> Tensor:
    """Where PyTorch has no fp8 product, or none for each of these scalings, one in float32."""
    bias, _, out_dtype, _ = options
    is_native = a.is_cuda and torch.cuda.get_device_capability(a.device) >= SCALED_MM_CAPABILITY
    is_plain = a.dim() == b.dim() == 2 and a.dtype in FP8 and b.dtype in FP8
    if is_native or not (
        is_plain and out_dtype in FLOATS and has_plain_scales(a, b, scale_a, scale_b)
    ):
        return scaled_mm(a, b, scale_a, scale_b, *options)
    with without_autocast():
        product = (a.float() @ b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype).detach()


define(
    Op(
        "scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
        "Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False) "
        "-> Tensor",
        _planner.scaled_mm,
        ROUTES,
        reference=_scaled_mm,
        flops=lambda a, b, *_: 2 * a.numel() * b.shape[1],
    )
)
