"""The Hugging Face models that `patch` knows. Only a model of theirs leads to this import."""

import functools
from typing import NamedTuple

from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

from . import blocks, exchanges, loss
from .binding import Replacement, check_class


class Family(NamedTuple):
    prefix: str
    """Of the names of its classes."""
    norm: Replacement | None
    """None if it uses a norm of `torch.nn`."""
    mlp: Replacement
    rope: bool = True
    head: loss.Head = loss.Head()
    causal_lm: str = "ForCausalLM"
    decoder: str = "Model"


_CAPPED = loss.Head(softcap="final_logit_softcapping")
_GPT2_HEAD = loss.Head(body="transformer", output=CausalLMOutputWithCrossAttentions)

FAMILIES = {
    "llama": Family("Llama", blocks.NORM, blocks.GATED_MLP),
    "mistral": Family("Mistral", blocks.NORM, blocks.GATED_MLP),
    "qwen2": Family("Qwen2", blocks.NORM, blocks.GATED_MLP),
    "qwen3": Family("Qwen3", blocks.NORM, blocks.GATED_MLP),
    "gemma2": Family("Gemma2", blocks.OFFSET_NORM, blocks.GATED_MLP, head=_CAPPED),
    "gemma3": Family(
        "Gemma3", blocks.OFFSET_NORM, blocks.GATED_MLP, head=_CAPPED, decoder="TextModel"
    ),
    "phi3": Family("Phi3", blocks.NORM, blocks.PACKED_MLP),
    "gpt2": Family("GPT2", None, blocks.MLP, False, _GPT2_HEAD, "LMHeadModel"),
}
"""By the name of their folder in `transformers.models`."""

_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": row for name, row in FAMILIES.items()}


@functools.cache
def replacement_for(cls: type) -> Replacement | None:
    family = _BY_MODULE.get(cls.__module__)
    if family is None:
        return None
    role = cls.__name__.removeprefix(family.prefix)
    if role in ("Attention", family.decoder, family.causal_lm):
        check_class(cls)  # Their replacements are made from their forward, and remembered.
    if role == "Attention" and family.rope:
        return exchanges.attention(cls)
    if role == family.decoder:
        return exchanges.decoder(cls)
    if role == family.causal_lm:
        return loss.causal_lm(cls, family.head)
    return {"RMSNorm": family.norm, "MLP": family.mlp}.get(role)
