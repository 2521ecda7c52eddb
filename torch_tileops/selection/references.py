"""Sampling in eager PyTorch, and the checks of its arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.compat import is_batched
from ..runtime.operands import widened

FLOAT32 = torch.finfo(torch.float32)
RANGES = {
    "temperature": (FLOAT32.max, "finite and at least 0"),
    "top_k": (2**63 - 1, "at least 0"),
    "top_p": (1, "between 0 and 1"),
    "min_p": (1, "between 0 and 1"),
}
"""The highest value of each setting, and its range in words."""


def check_number(name: str, value: Any) -> None:
    highest, words = RANGES[name]
    if not 0 <= value <= highest:
        raise ValueError(f"{name} must be {words}, but got {value}")


def empty_tokens(logits: Tensor, *args: Any) -> Tensor:
    """Checks all that can be told without reading a tensor."""
    if not logits.is_floating_point():
        raise TypeError(f"logits must have a floating-point dtype, but got {logits.dtype}")
    if logits.dim() == 0 or logits.size(-1) == 0:
        raise ValueError(f"logits need a last dimension with tokens, but got {list(logits.shape)}")
    shape = logits.shape[:-1]
    for name, tensor in zip(RANGES, args[4:8], strict=True):
        if tensor is None:
            continue
        if tensor.dim() and tensor.shape != shape:
            raise ValueError(
                f"{name} must have a value for each row, in shape {list(shape)}, but has shape "
                f"{list(tensor.shape)}"
            )
        if name == "top_k" and tensor.is_floating_point():
            raise TypeError(f"top_k must have an integer dtype, but got {tensor.dtype}")
    return logits.new_empty(shape, dtype=torch.int64)


def sample(logits: Tensor, *args: Any) -> Tensor:
    shape, length = empty_tokens(logits, *args).shape, logits.size(-1)
    settings = zip(RANGES, args[:4], args[4:8], strict=True)
    temperature, top_k, top_p, min_p = [_per_row(logits, *each) for each in settings]
    values, order = logits.detach().to(widened(logits.dtype)).sort(descending=True, stable=True)
    weights = ((values - values[..., :1]) / temperature.clamp(min=FLOAT32.tiny)).exp()
    last = torch.where(top_k > 0, top_k, length).clamp(max=length).expand(*shape, 1) - 1
    weights = weights * (values >= values.gather(-1, last))
    # The weight from each token on. Summing from the small end keeps it accurate near top_p = 1.
    rest = weights.flip(-1).cumsum(-1).flip(-1)
    in_nucleus = (rest > (1 - top_p) * rest[..., :1]) & (temperature > 0) & (top_p > 0)
    is_kept = (in_nucleus & (weights >= min_p)) | (torch.arange(length, device=logits.device) == 0)
    # On a GPU, a setting out of range spoils its row, so that `multinomial` stops without a wait.
    is_valid = (top_k >= 0) & (temperature >= 0) & temperature.isfinite()
    is_valid = is_valid & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    weights = torch.where(is_valid, weights * is_kept, math.nan).reshape(-1, length)
    places = torch.multinomial(weights, 1, generator=args[8])
    return order.gather(-1, places.reshape(*shape, 1)).squeeze(-1).contiguous()


def _per_row(logits: Tensor, name: str, number: Any, tensor: Tensor | None) -> Tensor:
    dtype = torch.int64 if name == "top_k" else widened(logits.dtype)
    check_number(name, number)
    if tensor is None:
        return torch.full((1,), number, dtype=dtype, device=logits.device)
    if tensor.is_cpu and type(tensor) is Tensor and tensor.numel() and not is_batched(tensor):
        for extreme in tensor.aminmax():
            check_number(name, extreme.item())
    return tensor.detach().to(dtype).unsqueeze(-1)
