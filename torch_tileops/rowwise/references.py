"""The public norms and the loss in PyTorch's own ops, so that a declined call has its errors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime.compat import is_batched
from ..runtime.operands import check_out_dtype, widened

DType = torch.dtype | None
Shape = Sequence[int]


def _is_plain(x: Tensor, out_dtype: DType, *parameters: Tensor | None) -> bool:
    """Whether PyTorch's own op takes these dtypes and gives the wanted one."""
    check_out_dtype(out_dtype)
    same = all(p is None or p.dtype == x.dtype for p in parameters)
    return not x.is_floating_point() or (same and out_dtype in (None, x.dtype))


def _wide(x: Tensor | None, like: Tensor) -> Any:
    return None if x is None else x.to(widened(like.dtype))


def rms_norm(x: Tensor, shape: Shape, weight: Tensor | None, eps: Any, *options: Any) -> Tensor:
    bias, weight_offset, out_dtype = options
    if _is_plain(x, out_dtype, weight) and bias is None and not weight_offset:
        y = torch.rms_norm(x, shape, weight, eps)
    elif bias is not None and list(bias.shape) != list(shape):
        raise RuntimeError(f"bias must have the shape {list(shape)}, but has {list(bias.shape)}")
    else:
        scale = None if weight is None else _wide(weight, x) + weight_offset
        y = torch.rms_norm(_wide(x, x), shape, scale, eps)
        y = (y if bias is None else y + bias).to(out_dtype or x.dtype)
    return y if x.is_nested or is_channels_last(x.stride()) else y.contiguous()


def is_channels_last(strides: Sequence[int]) -> bool:
    """On a GPU, PyTorch's `rms_norm` keeps this layout, and makes every other one contiguous."""
    return len(strides) in (4, 5) and 0 < strides[1] < strides[-1]


def add_rms_norm(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    if x.shape != residual.shape:
        shapes = f"{list(x.shape)} and {list(residual.shape)}"
        raise RuntimeError(f"the input and the residual must have one shape, but have {shapes}")
    (weight, eps, *rest), total = options, (x + residual).contiguous()
    return rms_norm(total, total.shape[-1:], weight, eps, None, *rest), total


def layer_norm(x: Tensor, shape: Shape, *options: Any) -> Tensor:
    weight, bias, eps, _, out_dtype = options
    if _is_plain(x, out_dtype, weight, bias):
        return F.layer_norm(x, shape, weight, bias, eps)
    y = F.layer_norm(_wide(x, x), shape, _wide(weight, x), _wide(bias, x), eps)
    return y.to(out_dtype or x.dtype)


def group_norm(x: Tensor, groups: int, *options: Any) -> Tensor:
    weight, bias, eps, out_dtype = options
    if _is_plain(x, out_dtype, weight, bias):
        return in_layout_of(x, F.group_norm(x, groups, weight, bias, eps))
    y = F.group_norm(_wide(x, x), groups, _wide(weight, x), _wide(bias, x), eps)
    return in_layout_of(x, y.to(out_dtype or x.dtype))


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """Channels-last if `x` is, and otherwise contiguous."""
    if not is_channels_last(x.stride()) or is_batched(y):  # `vmap` knows no other layout.
        return y.contiguous()
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return y.contiguous(memory_format=layout)


def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    *namesakes, softcap, out_dtype = options
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"softcap must be a positive number or None, but got {softcap}")
    check_out_dtype(out_dtype)
    if out_dtype is not None:
        wide = torch.promote_types(widened(x.dtype), out_dtype)
        x, target = x.to(wide), target.to(wide) if target.is_floating_point() else target
        weight = None if weight is None else weight.to(wide)
    x = x if softcap is None else torch.tanh(x / softcap) * softcap
    loss = F.cross_entropy(x, target, weight, *namesakes)
    return loss if out_dtype is None else loss.to(out_dtype)
