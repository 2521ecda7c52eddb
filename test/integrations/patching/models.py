"""Tiny Hugging Face models, and how a patched one is compared with its twin."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

import torch_tileops as tileops
from support.recorder import Recorder
from torch_tileops.integrations.patching import mlps

VOCABULARY = 131
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_GEMMA = _DECODER | {"final_logit_softcapping": 2.0, "sliding_window": 8}
FAMILIES = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 8},
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _DECODER | {"partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 32, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def tiny_model(family="llama", **changes):
    """In training mode. Norm weights and biases are random too, so that dropping one shows."""
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.1}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **common | special | FAMILIES[family] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.train()


def twins(model, **options):
    """The model, and a patched copy."""
    patched = copy.deepcopy(model)
    tileops.patch(patched, **options)
    return model, patched


def batch(samples=2, length=12, device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (samples, length)).to(device)
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def step(model, inputs):
    """The loss and the gradients."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_same(actual, expected):
    """Tensors by name agree to float32's precision, each on its own scale, and none is zero."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted is None:
            assert actual[name] is None, name
        else:
            assert actual[name].dtype == wanted.dtype, name
            assert (actual[name] - wanted).norm() < 1e-4 * wanted.norm(), name


def calls_of(function, *args, **kwargs):
    """The name and the arguments of each of our ops that a call reaches."""
    with Recorder() as recorder:
        function(*args, **kwargs)
    calls = [(op._opname.lstrip("_").removesuffix("_forward"), a) for op, a, _ in recorder.calls]
    return [("linear_cross_entropy" if name == "head" else name, a) for name, a in calls]


@contextlib.contextmanager
def fusing_every_mlp():
    """Whatever its size and dtype."""
    with mock.patch.multiple(mlps, MIN_MULTIPLICATIONS=1, has_16_bit_products=lambda _: True):
        yield


def ops_of(function, *args, **kwargs):
    return {name for name, _ in calls_of(function, *args, **kwargs)}


def has_computed_logits(output):
    return type(output.logits) is torch.Tensor or output.logits._value is not None
