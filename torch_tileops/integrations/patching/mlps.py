"""Puts the `forward` of an MLP under `fuse`, which makes its activation a product's epilogue.

An MLP is any module of projections and weightless parts, with elementwise steps between them.
"""

import functools
from inspect import getattr_static, isfunction
from typing import Any

import torch
from torch import Tensor, nn

from ... import fusing
from ...expr.framing import ROW_STEPS
from ...expr.refusal import Unfusable
from ...fuse import fuse
from .binding import Forward, Replacement, is_as_shipped, is_watched
from .layers import has_16_bit_products
from .traced import FREE_STEPS, PROBE, on_meta

MIN_MULTIPLICATIONS = 2**31
"""Of the largest product. Each new shape is traced, which a smaller call would not pay for."""
CONV1D = "transformers.pytorch_utils", "Conv1D"
"""GPT-2's linear layer."""

Parts = tuple[tuple[Any, Forward, bool], ...]
"""For each child, its class, the `forward` of that, and whether it is a projection."""


def replacement_for(
    module: nn.Module, separately: Replacement | None, tried: dict[Any, Any]
) -> Replacement | None:
    """`separately` takes the calls that cannot be fused. It is the answer if none can."""
    children: list[Any] = list(module.children())
    weights: list[Any] = [getattr(x, "weight", None) for x in children if _is_projection(x)]
    others = [x for x in children if not _is_projection(x)]
    if not weights or not all(isinstance(x, Tensor) for x in weights):
        return separately
    if any([*x.parameters(), *x.children()] for x in others):
        return separately
    parts: Any = tuple(
        [(type(x), getattr_static(type(x), "forward"), _is_projection(x)) for x in children]
    )
    if not all(isfunction(forward) for _, forward, _ in parts):
        return separately
    settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
    key = type(module), parts, *settings, *[x.shape for x in weights]
    if key not in tried:
        tried[key] = any(_has_epilogue(module, width) for width in weights[0].shape)
    return _fused(type(module).forward, parts, separately) if tried[key] else separately


def _is_projection(module: nn.Module) -> bool:
    cls = type(module)
    is_known = cls is nn.Linear or (cls.__module__, cls.__name__) == CONV1D
    return is_known and is_as_shipped(cls.forward)


def _has_epilogue(module: nn.Module, width: int) -> bool:
    twin = on_meta(module).eval()
    x = torch.empty(*PROBE, width, dtype=next(twin.parameters()).dtype, device="meta")
    try:
        steps, _ = fusing.steps_of(type(module).forward, twin, x)
    except (Unfusable, Exception):
        return False
    work = {*steps} - {*FREE_STEPS}
    return work > {fusing.PRODUCT} and work.isdisjoint(ROW_STEPS)


def _can_fuse(module: nn.Module, parts: Parts, x: Any) -> bool:
    """Whether its children are as they were, and do nothing but their `forward`."""
    children: list[Any] = list(module.children())
    if type(x) is not Tensor or x.dim() < 2 or not fusing.has_kernels(x.device):
        return False
    if x.is_nested or x.layout is not torch.strided:
        return False
    if len(children) != len(parts):
        return False
    largest = 0
    for child, (cls, forward, is_projection) in zip(children, parts, strict=True):
        if type(child) is not cls or cls.forward is not forward or is_watched(child):
            return False
        if is_projection:
            weight = getattr(child, "weight", None)
            if type(weight) is not nn.Parameter or not has_16_bit_products(weight):
                return False
            largest = max(largest, weight.numel())
        elif child.training and getattr(child, "p", 0):  # Dropout.
            return False
    is_decoding = x.dim() == 3 and x.shape[1] == 1
    return is_decoding or x.numel() * largest >= MIN_MULTIPLICATIONS * x.shape[-1] > 0


@functools.cache
def _fused(original: Forward, parts: Parts, separately: Replacement | None) -> Replacement:
    together, apart = fuse(original), separately.forward if separately else original

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _can_fuse(self, parts, args[0]):
            return together(self, *args)
        return apart(self, *args, **kwargs)

    return (separately or Replacement("mlp", forward, lambda _: "fuse"))._replace(forward=forward)
