"""Declares the copies as `torch.ops.tileops.*`."""

from typing import Any

import torch
from torch import Tensor

from ..elementwise import ROUTES
from ..runtime.compat import base_of, is_transformed
from ..runtime.op import Deferred, Gradient, Op
from ..runtime.registry import define

planner = Deferred(__package__, "planner")
_ops = torch.ops.tileops


def _save_nothing(ctx: Any, results: Any, *args: Any) -> None:
    pass


def _save_dtype(ctx: Any, results: Any, x: Tensor, dtype: torch.dtype) -> None:
    ctx.dtype = x.dtype


def _cast_back(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (grad if grad.dtype == ctx.dtype else _ops.cast.default(grad, ctx.dtype),)


def _cast_reference(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def needs_gradient(dst: Tensor, src: Tensor) -> bool:
    return (dst.requires_grad or src.requires_grad) and torch.is_grad_enabled()


def _copy_reference(dst: Tensor, src: Tensor, mask: Tensor | None) -> None:
    if mask is None:
        dst.copy_(src)
        return
    if mask.dtype != torch.bool:
        raise TypeError(f"tileops.copy_ takes a bool mask, but got {mask.dtype}")
    mask, src = (x.to(dst.device).expand_as(dst) for x in (mask, src.to(dst.dtype)))
    if is_transformed() or needs_gradient(dst, src):
        dst.copy_(torch.where(mask, src, dst))
    else:
        torch.where(mask, src, dst, out=dst)  # This form checks for overlap.


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dst: Tensor, src: Tensor, mask: Tensor | None) -> Tensor:
        _ops._copy_.default(dst, src, mask)
        ctx.mark_dirty(dst)
        ctx.save_for_backward(mask)
        return dst

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd itself sums the gradient of a broadcast source, and casts it."""
        (mask,), (to_dst, to_src, _) = ctx.saved_tensors, ctx.needs_input_grad
        if mask is None:
            return torch.zeros_like(grad) if to_dst else None, grad, None
        kept = torch.where(mask, 0, grad) if to_dst else None
        return kept, torch.where(mask, grad, 0) if to_src else None, None


def _copy(dst: Tensor, src: Tensor, mask: Tensor | None = None) -> Tensor:
    if not needs_gradient(dst, src):
        _ops._copy_.default(dst, src, mask)
    elif _has_plain_gradient(dst, src):
        _Copy.apply(dst, src, mask)
    else:
        _copy_reference(dst, src, mask)
    return dst


def _has_plain_gradient(dst: Tensor, src: Tensor) -> bool:
    """Eager rejects a write to a leaf before it writes, and `_Copy` would do so afterwards."""
    is_real = not (dst.is_complex() or src.is_complex())
    is_leaf = dst.requires_grad and (dst.is_leaf or base_of(dst).is_leaf)
    return is_real and not is_leaf and dst.device == src.device and not is_transformed()


def contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """`Tensor.contiguous`: the tensor itself if it has that format, and otherwise a copy."""
    if x.is_contiguous(memory_format=memory_format):
        return x
    return _ops.clone.default(x, memory_format=memory_format)


define(
    Op(
        "clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
        planner.plan_clone,
        ROUTES,
        aten="clone",
        decomposition=lambda x, memory_format: torch.clone(x, memory_format=memory_format),
        gradient=Gradient(_save_nothing, lambda ctx, grad: (grad,), is_pure=True),
    )
)
define(
    Op(
        "cast(Tensor self, ScalarType dtype) -> Tensor",
        planner.plan_cast,
        ROUTES,
        reference=_cast_reference,
        decomposition=_cast_reference,
        gradient=Gradient(_save_dtype, _cast_back, is_pure=True),
    )
)
define(
    Op(
        "_copy_(Tensor(a!) self, Tensor src, Tensor? mask) -> ()",
        planner.plan_copy,
        ROUTES,
        reference=_copy_reference,
        takes_cpu_scalars=True,
        part_of="copy_",
    )
)

# An op with a kernel returns no alias, so these two are composites.
_library = torch.library.Library("tileops", "FRAGMENT")
_library.define("copy_(Tensor(a!) self, Tensor src, Tensor? mask=None) -> Tensor(a!)")
_library.define(
    "contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)"
)
for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
    _library.impl("copy_", _copy, key)
    _library.impl("contiguous", contiguous, key)
# PyTorch's fallback for lazy views cannot write through an op that returns nothing.
for key in ("Conjugate", "Negative"):
    _library.impl("_copy_", _copy_reference, key)
