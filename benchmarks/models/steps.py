"""Steps as users run them: with a padding mask, clipping and fused AdamW, or with sampling."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from .unet import UNet
from .workloads import NEW_TOKENS, PASSES, PROMPT, Size, Step, Workload, tokens_for, vocabulary_of

LABELLED_SHARE = 0.15


def _text_model(
    name: str, layers: int, vocabulary: int, widths: dict[str, int], size: Size, **others: Any
) -> Any:
    cls, shrink = getattr(transformers, name), 16 if size == "tiny" else 1
    config = cls.config_class(
        num_hidden_layers=layers if size == "full" else 1,
        vocab_size=vocabulary_of(vocabulary, size),
        **{key: width // shrink for key, width in widths.items()},
        **others,
    )
    return cls._from_config(config, dtype=torch.bfloat16)


_llama = functools.partial(
    _text_model,
    *("LlamaForCausalLM", 2, 128256, {"hidden_size": 4096, "intermediate_size": 14336}),
    num_key_value_heads=8,
)
_qwen3 = functools.partial(
    _text_model,
    *("Qwen3ForCausalLM", 8, 151936),
    {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128},
    num_attention_heads=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
_moe = functools.partial(
    _text_model,
    *("Qwen3MoeForCausalLM", 2, 151936),
    {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128, "num_experts": 128},
)
_bert = functools.partial(
    _text_model, "BertForMaskedLM", 12, 30522, {"hidden_size": 768, "intermediate_size": 3072}
)


def _vit(size: Size) -> Any:
    import timm

    return timm.create_model("vit_base_patch16_224", depth=12 if size == "full" else 1).bfloat16()


def _unet(size: Size) -> Any:
    return UNet().bfloat16().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _optimizing(model: Any, loss_of: Callable[[], Tensor]) -> Step:
    parameters = list(model.train().parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)

    def step() -> Tensor:
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _on_text(batch: int, length: int, model: Any, size: Size) -> Step:
    """A quarter of the rows end in a quarter of padding."""
    length = length // 32 if size == "tiny" else length
    tokens = tokens_for(model, batch, length)
    mask = torch.ones_like(tokens)
    mask[::4, -length // 4 :] = 0
    is_labelled, options = mask.bool(), {"use_cache": False}
    if not model.can_generate():
        is_labelled, options = is_labelled & (torch.rand_like(mask.float()) < LABELLED_SHARE), {}
    labels = tokens.where(is_labelled, -100)
    return _optimizing(model, lambda: model(tokens, mask, labels=labels, **options).loss)


def _images(model: Any, size: Size, batch: int, *shape: int) -> Tensor:
    return next(model.parameters()).new_empty(1 if size == "tiny" else batch, *shape).normal_()


def _classifying(model: Any, size: Size) -> Step:
    images = _images(model, size, 128, 3, 224, 224)
    classes = torch.randint(1000, images.shape[:1], device=images.device)
    return _optimizing(model, lambda: F.cross_entropy(model(images), classes))


def _denoising(model: Any, size: Size) -> Step:
    images = _images(model, size, 16, 4, 64, 64).to(memory_format=torch.channels_last)
    return _optimizing(model, lambda: F.mse_loss(model(images), images))


def _sampling(model: Any, size: Size) -> Step:
    prompts = tokens_for(model.eval(), 8, PROMPT)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    filters = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
    return lambda: model.generate(prompts, **options, **filters)[0, -1]


_UNCOMPILED = ("eager", "patch+enable")
_ALL = (*_UNCOMPILED, "patch", "compile", "patch+compile")
_DECODER = functools.partial(_on_text, 4, 2048)

STEPS = {
    "llama-step": Workload(_llama, _DECODER, _ALL),
    "qwen3-step": Workload(_qwen3, _DECODER, _ALL),
    "moe-step": Workload(_moe, _DECODER, _ALL),
    "bert-step": Workload(_bert, functools.partial(_on_text, 32, 512), _ALL),
    "vit-step": Workload(_vit, _classifying, _ALL),
    "unet-step": Workload(_unet, _denoising, ("eager", "enable", "compile")),
    "sampling": Workload(_qwen3, _sampling, _UNCOMPILED),
}
WORKLOADS = PASSES | STEPS
