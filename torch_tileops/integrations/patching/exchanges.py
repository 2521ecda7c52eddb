"""Replacements that are a class's own `forward`, with one global name exchanged for one of ours.

So everything else about masks, caches and attention remains that of the installed Transformers.
The name is exchanged in a copy of the code, which lets `torch.compile` guard globals as usual.
"""

import inspect
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ... import functions as ops
from .binding import Forward, Replacement, Unfit, is_as_shipped, is_watched

MASK_INPUTS = ("attention_mask", "position_ids", "past_key_values", "cache")
"""Without padding, packed sequences and earlier tokens, a mask is plainly causal."""
USUAL_MASK_ARGUMENTS = frozenset({"config", "inputs_embeds", *MASK_INPUTS})
SDPA_MASK = masking_utils.sdpa_mask if is_as_shipped(masking_utils.sdpa_mask) else None


def attention(cls: Any) -> Replacement:
    original, theirs, source = cls.forward, "apply_rotary_pos_emb", sys.modules[cls.__module__]
    with_ours = _exchanged(cls, theirs, _tileops_rope)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Here the `kernels` package keeps a RoPE that the user has chosen for this one module.
        chosen = self.__dict__.get("_kernel_funcs", {}).values()
        is_plain = not any("forward" in function.__dict__ for function in chosen)
        if isinstance(function := getattr(source, theirs), nn.Module):
            is_plain = is_plain and not is_watched(function)
        return (with_ours if is_plain else original)(self, *args, **kwargs)

    bypasses = (source, theirs), (source, "rotate_half")
    return Replacement(forward, _checking(cls, theirs, "rope"), bypasses=bypasses)


def decoder(cls: Any) -> Replacement:
    """Transformers leaves a plainly causal mask to `is_causal`, but finds that out from values.

    That waits for the GPU. Under `torch.compile` it gives up and builds the mask, which makes
    attention three times slower and larger. Here the arguments tell.
    """
    original, theirs = cls.forward, "create_causal_mask"
    unmasked = _exchanged(cls, theirs, _tileops_causal_mask)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or any(kwargs.get(name) is not None for name in MASK_INPUTS):
            return original(self, *args, **kwargs)
        return unmasked(self, *args, **kwargs)

    bypasses = (sys.modules[cls.__module__], theirs), (masking_utils, theirs)
    return Replacement(forward, _checking(cls, theirs, "is_causal"), True, bypasses)


def _tileops_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if q.dtype == k.dtype == cos.dtype:
        return ops.rope(q, k, cos, sin)
    # Wider tables widen the original's results, and with them the cache and the attention weights.
    common = torch.promote_types(q.dtype, k.dtype)
    results = ops.rope(q.to(common), k.to(common), cos, sin)
    dtypes = [torch.promote_types(x.dtype, cos.dtype) for x in (q, k)]
    return tuple(y.to(dtype) for y, dtype in zip(results, dtypes, strict=True))


def _tileops_causal_mask(**arguments: Any) -> Any:
    config = arguments["config"]
    usual = all(name in USUAL_MASK_ARGUMENTS for name in arguments)
    is_sdpa = config._attn_implementation == "sdpa"
    is_sdpa = is_sdpa and ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is SDPA_MASK
    if usual and is_sdpa and getattr(config, "is_causal", True):
        return None
    return masking_utils.create_causal_mask(**arguments)


def _exchanged(cls: Any, theirs: str, ours: Forward) -> Forward:
    setattr(sys.modules[cls.__module__], ours.__name__, ours)

    def copied(function: Any) -> Forward:
        code, cells = function.__code__, function.__closure__
        if inner := getattr(function, "__wrapped__", None):
            cells = tuple(
                CellType(copied(inner)) if cell.cell_contents is inner else cell
                for cell in cells or ()
            )
        names = tuple(ours.__name__ if name == theirs else name for name in code.co_names)
        code = code.replace(co_names=names)
        copy = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    return copied(cls.forward)


def _checking(cls: Any, theirs: str, op: str) -> Callable[[nn.Module], str]:
    def op_of(_: nn.Module) -> str:
        if theirs not in inspect.unwrap(cls.forward).__code__.co_names:
            raise Unfit(f"its forward does not call {theirs}")
        return op

    return op_of
