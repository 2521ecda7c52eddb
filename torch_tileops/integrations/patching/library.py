"""Finds replacements for the classes of Transformers, and for copies of them, by their code.

A few of its blocks have a replacement of their own, and most models repeat those word for word
under other names. Only a process that has loaded a model of Transformers gets here.
"""

import functools
import importlib
import inspect
from typing import Any

from torch import nn

from . import blocks, experts, loss, masks, own_loss, rope
from .binding import Replacement, Unfit, is_as_shipped
from .code import is_same_code

BLOCKS = {
    "llama.LlamaRMSNorm": blocks.NORM,
    "gemma2.Gemma2RMSNorm": blocks.OFFSET_NORM,
    "llama.LlamaMLP": blocks.GATED_MLP,
    "phi3.Phi3MLP": blocks.PACKED_MLP,
    "gpt2.GPT2MLP": blocks.MLP,
}


def replacement_for(module: nn.Module) -> Replacement | None:
    cls = type(module)
    for name, replacement in BLOCKS.items():
        known = _shipped(name)
        if is_as_shipped(known.forward) and is_same_code(cls.forward, known.forward, (cls, known)):
            return replacement
    if found := experts.replacement_for(module):
        return found
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    is_theirs = owner.__module__.startswith("transformers.models.")
    if hasattr(cls, "loss_function") and "labels" in inspect.signature(cls.forward).parameters:
        if not (is_theirs and is_as_shipped(cls.forward)):
            if found := own_loss.replacement_for(module):
                return found
            raise Unfit("its forward is not one that Transformers ships")
        return loss.language_model(module)
    if is_theirs:
        return rope.attention(cls.forward) or masks.decoder(cls.forward)
    return None


def _shipped(name: str) -> Any:
    family, _, attribute = name.partition(".")
    return getattr(_source(family), attribute)


@functools.cache
def _source(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")
