"""Puts a module's own `forward` under `fuse`, if it is a norm or an activation of several steps.

Such a module is right by construction: a call that cannot be fused runs as it did before.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from ...expr.framing import ROW_STEPS
from ...expr.refusal import Unfusable
from ...fuse import fuse
from ...fusing import PRODUCT, steps_of
from ...runtime.compat import HOOKS, MEMBERS
from .binding import Forward, Replacement, Unfit

PROBE = (2, 3)
"""The leading dimensions of the input on which a module is tried."""
WIDTH = 16
"""Its last, where the module has no parameter to tell."""
FREE_STEPS = ("input", "constant", "cast", "widen", "narrow", "view", "detach")


def replacement_for(module: nn.Module, tried: dict[Any, Any]) -> Replacement | None:
    """`tried` remembers the answers for modules that are alike."""
    if next(module.children(), None) is not None:
        return None
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        return None
    settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
    key = type(module), *settings, *[(x.shape, x.dtype) for x in tensors]
    if key not in tried:
        tried[key] = _try(module, tensors)
    if isinstance(tried[key], str):
        raise Unfit(tried[key])
    found: Replacement | None = tried[key]
    return found


def _try(module: nn.Module, tensors: list[torch.Tensor]) -> Replacement | str | None:
    forward = type(module).forward
    _, *arguments = inspect.signature(forward).parameters.values()
    count = sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
    dtype = next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)
    shape: Any = max((x.shape for x in tensors), key=len, default=())
    shape = shape or getattr(module, "normalized_shape", (WIDTH,))
    try:
        inputs = [torch.empty(*PROBE, *shape, dtype=dtype, device="meta") for _ in range(count)]
        steps, result = steps_of(forward, on_meta(module), *inputs)
    except (Unfusable, Exception) as error:
        reason = f"fuse cannot take {error}"
        if not isinstance(error, Unfusable):
            reason = "it does not take rows of its weight's shape"
        return reason if is_named_norm(module) else None
    if not inputs or result != inputs[0].shape or PRODUCT in steps:
        return None
    if any(step in ROW_STEPS for step in steps):
        return _fused(forward, "norm")
    is_composite = len([step for step in steps if step not in FREE_STEPS]) > 1
    return _fused(forward, "activation") if is_composite else None


def is_named_norm(module: nn.Module) -> bool:
    """If so, the report says why it was left."""
    return any("Norm" in cls.__name__ for cls in type(module).__mro__)


def on_meta(module: nn.Module) -> nn.Module:
    """A copy with plain tensors and no hooks, wherever the module's are, or their shards."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)
    for members in MEMBERS:
        vars(twin)[members] = {
            name: x if x is None else _like(x) for name, x in vars(module)[members].items()
        }
    for hooks in HOOKS:
        vars(twin)[hooks] = {}
    return twin


def _like(x: Any) -> Any:
    if isinstance(x, nn.Module):
        return on_meta(x)
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


@functools.cache
def _fused(forward: Forward, kind: str) -> Replacement:
    return Replacement(kind, fuse(forward), lambda _: "fuse")
