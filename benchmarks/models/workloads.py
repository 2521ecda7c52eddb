"""Models that run forward and backward with no optimizer, or decode greedily."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import peft
import torch
from torch import Tensor
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    Qwen3ForCausalLM,
    StaticCache,
)

Size = Literal["full", "rehearsal", "tiny"]
"""A rehearsal has the full width and length, so it loads the same kernels in little memory."""
Step = Callable[[], Tensor]
"""Returns the loss, or the last tokens."""

PROMPT, NEW_TOKENS = 128, 32
IGNORED_SHARE = 0.7


class Workload(NamedTuple):
    build: Callable[[Size], Any]
    """Makes the model on the default device."""
    step: Callable[[Any, Size], Step]
    contenders: tuple[str, ...]


def vocabulary_of(full: int, size: Size) -> int:
    return full if size == "full" else (512 if size == "tiny" else 4096) + full % 128


def _decoder(cls: Any, mlp: int, vocabulary: int, size: Size) -> Any:
    shrink = 32 if size == "tiny" else 1
    config = cls.config_class(
        num_hidden_layers=4 if size == "full" else 1,
        hidden_size=4096 // shrink,
        intermediate_size=mlp if size == "full" else mlp // 32,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128 // shrink,
        vocab_size=vocabulary_of(vocabulary, size),
        max_position_embeddings=4096,
    )
    return cls._from_config(config, dtype=torch.bfloat16)


_llama = functools.partial(_decoder, LlamaForCausalLM, 14336, 128256)
_qwen3 = functools.partial(_decoder, Qwen3ForCausalLM, 12288, 151936)


def _gpt2(size: Size) -> Any:
    config = GPT2Config(
        n_layer=12 if size == "full" else 1,
        n_embd=48 if size == "tiny" else 768,
        vocab_size=vocabulary_of(50257, size),
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel._from_config(config, dtype=torch.bfloat16)


def _llama_with_lora(size: Size) -> Any:
    model = _llama(size)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def tokens_for(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator).to(model.device)


def _training(batch: int, length: int, model: Any, size: Size, ignored: float = 0) -> Step:
    length = length // 32 if size == "tiny" else length
    tokens = tokens_for(model, batch, length)
    labels = tokens.clone()
    labels[:, : int(ignored * length)] = -100
    parameters = list(model.train().parameters())

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
        loss.backward()
        for parameter in parameters:
            parameter.grad = None
        return loss.detach()

    return step


def _generating(model: Any, size: Size) -> Step:
    prompt = tokens_for(model.eval(), 1, PROMPT)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    return lambda: model.generate(prompt, do_sample=False, **options)[0, PROMPT]


def _generating_from_a_graph(model: Any, size: Size) -> Step:
    """The prompt runs as usual, and each further token is one replay."""
    prompt = tokens_for(model.eval(), 1, PROMPT)
    cache = StaticCache(model.config, max_cache_len=PROMPT + NEW_TOKENS)
    token = prompt[:, :1].clone()

    @torch.no_grad()
    def advance(tokens: Tensor) -> None:
        token.copy_(model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1))

    replay: Callable[[], None] = functools.partial(advance, token)
    advance(prompt)
    replay()
    if prompt.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay

    def step() -> Tensor:
        cache.reset()
        advance(prompt)
        first = token.clone()
        for _ in range(NEW_TOKENS - 1):
            replay()
        return first

    return step


_UNCOMPILED = ("eager", "liger", "patch")
_OTHERS = ("enable", "compile", "patch+compile", "backend")
_LONG = functools.partial(_training, 2, 4096)

PASSES = {
    "llama": Workload(_llama, _LONG, _UNCOMPILED + _OTHERS),
    "qwen3": Workload(_qwen3, _LONG, _UNCOMPILED + _OTHERS),
    "gpt2": Workload(_gpt2, functools.partial(_training, 8, 1024), ("eager", "patch", *_OTHERS)),
    "decode": Workload(_llama, _generating, (*_UNCOMPILED, "enable")),
    "lora": Workload(
        _llama_with_lora, functools.partial(_LONG, ignored=IGNORED_SHARE), _UNCOMPILED
    ),
    "decode-graph": Workload(_llama, _generating_from_a_graph, _UNCOMPILED),
}
