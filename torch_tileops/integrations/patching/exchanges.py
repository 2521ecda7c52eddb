"""Replacements that are a class's own `forward`, with one global name exchanged for one of ours.

So everything else about masks, caches and attention remains that of the installed Transformers.
The name is exchanged in a copy of the code, which lets `torch.compile` guard globals as usual.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ... import functions as ops
from ...layers.rope import mismatch
from .binding import Forward, Replacement, Unfit, is_as_shipped, is_watched
from .code import copied, names_in, rewrapped

ROPE = "apply_rotary_pos_emb"
MASK_INPUTS = ("attention_mask", "position_ids", "past_key_values", "cache")
"""Without padding, packed sequences and earlier tokens, a mask is plainly causal."""
USUAL_MASK_ARGUMENTS = frozenset({"config", "inputs_embeds", *MASK_INPUTS})
SDPA_MASK = masking_utils.sdpa_mask if is_as_shipped(masking_utils.sdpa_mask) else None


@functools.cache
def attention(original: Forward, is_partial: bool) -> Replacement:
    source = _source_of(original)

    def _tileops_rope(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
    ) -> Any:
        is_usual = not (more or named) and cos.ndim == 3 and not mismatch(q, k, cos, sin)
        if is_usual and (is_partial or cos.shape[-1] == q.shape[-1]):
            return _rope(q, k, cos, sin)
        return getattr(source, ROPE)(q, k, cos, sin, *more, **named)

    with_ours = _exchanged(original, ROPE, _tileops_rope)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Here the `kernels` package keeps a RoPE that the user has chosen for this one module.
        chosen = self.__dict__.get("_kernel_funcs", {}).values()
        is_plain = not any("forward" in function.__dict__ for function in chosen)
        if isinstance(function := getattr(source, ROPE), nn.Module):
            is_plain = is_plain and not is_watched(function)
        return (with_ours if is_plain else original)(self, *args, **kwargs)

    bypasses = (source, ROPE), (source, "rotate_half")
    return Replacement("rope", forward, lambda _: "rope", bypasses=bypasses)


@functools.cache
def decoder(original: Forward) -> Replacement:
    """Transformers leaves a plainly causal mask to `is_causal`, but finds that out from values.

    That waits for the GPU. Under `torch.compile` it gives up and builds the mask, which makes
    attention three times slower and larger. Here the arguments tell.
    """
    theirs = "create_causal_mask"
    if theirs not in names_in(original):
        raise Unfit(f"its forward does not call {theirs}")
    unmasked = _exchanged(original, theirs, _tileops_causal_mask)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or any(kwargs.get(name) is not None for name in MASK_INPUTS):
            return original(self, *args, **kwargs)
        return unmasked(self, *args, **kwargs)

    bypasses = (_source_of(original), theirs), (masking_utils, theirs)
    return Replacement("mask", forward, lambda _: "is_causal", True, bypasses)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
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


def _source_of(forward: Forward) -> Any:
    return sys.modules[inspect.unwrap(forward).__globals__["__name__"]]


def _exchanged(forward: Forward, theirs: str, ours: Forward) -> Forward:
    if not is_as_shipped(forward):
        raise Unfit("other code has replaced or wrapped its class's forward")
    setattr(_source_of(forward), ours.__name__, ours)

    def with_ours(function: Any) -> Forward:
        code = function.__code__
        names = tuple(ours.__name__ if name == theirs else name for name in code.co_names)
        return copied(function, code.replace(co_names=names))

    return rewrapped(forward, with_ours)
