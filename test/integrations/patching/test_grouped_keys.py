"""Attention with a padding mask, whose heads share their keys and values in groups."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from integrations.patching.models import assert_same, batch, step, tiny_model, twins
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

from torch_tileops.integrations.patching import grouped_keys

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def padded(device):
    inputs = batch(3, 64, device)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -20:] = mask[1, 5:9] = 0  # With no key at all in a row, cuDNN can give NaN gradients.
    return inputs | {"attention_mask": mask}


@contextlib.contextmanager
def counting_copies():
    with mock.patch.object(sdpa_attention, "repeat_kv", wraps=sdpa_attention.repeat_kv) as repeat:
        yield repeat


def grouped_twins():
    return twins(tiny_model(num_attention_heads=4, num_key_value_heads=2), include="rope")


def test_results_stay_without_the_copies(monkeypatch):
    (model, patched), inputs = grouped_twins(), padded("cpu")
    expected = step(model, inputs)
    for name in ("_would_copy", "_goes_to_cudnn"):
        monkeypatch.setattr(grouped_keys, name, lambda *_: True)
    with counting_copies() as copies:
        assert_same(step(patched, inputs), expected)
    assert not copies.called


def test_an_attention_that_is_registered_later_is_called():
    (_, patched), spy = grouped_twins(), mock.Mock(wraps=grouped_keys.SDPA)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, sdpa=spy):
        patched(**padded("cpu"))
    assert spy.call_count == 2


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kernels", [CUDNN_FIRST, CUDNN_FIRST[1:2]], ids=["cudnn", "another"])
def test_only_cudnn_is_spared_the_copies(kernels, autocast):
    dtype, inputs = torch.float32 if autocast else torch.bfloat16, padded("cuda")
    model, patched = (each.to("cuda", dtype) for each in grouped_twins())
    with torch.autocast("cuda", torch.bfloat16, autocast), sdpa_kernel(kernels, set_priority=True):
        expected = step(model, inputs) | {"logits": model(**inputs).logits}
        with counting_copies() as copies:
            actual = step(patched, inputs) | {"logits": patched(**inputs).logits}
    assert copies.called == (kernels != CUDNN_FIRST)
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() < 0.05 * wanted.norm(), name
