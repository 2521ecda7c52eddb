"""RoPE is recognised in its usual forms, and computes what the model's own function does."""

import contextlib
import importlib

import pytest
import torch
from integrations.patching import zoo
from integrations.patching.models import ops_of, twins

import torch_tileops as tileops
from support.accuracy import assert_accurate
from support.fused import evaluating, in_float64, with_gradients
from torch_tileops.integrations.patching import rope
from torch_tileops.integrations.patching.binding import Unfit

NAME = "apply_rotary_pos_emb"
FUNCTIONS = {
    "half": ("llama", NAME, 16, "rope"),
    "half, partial": ("gpt_neox", NAME, 8, "rope"),
    "half, in the dtype of q": ("olmo", NAME, 16, "rope"),
    "half, an angle for each pair": ("gpt_oss", NAME, 8, "rope"),
    "interleaved": ("cohere", NAME, 16, "fuse_interleaved_rope"),
    "interleaved, partial": ("glm", NAME, 8, "fuse_interleaved_rope"),
    "interleaved, stored as halves": ("deepseek_v3", f"{NAME}_interleave", 16, "rope"),
}


def source_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def ours(source, name):
    return rope._in_place_of(source, name, rope._form_of(source, name))


@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", FUNCTIONS)
def test_values_dtypes_and_gradients_are_the_originals(device, form, tables):
    family, name, width, op = FUNCTIONS[form]
    theirs, function = getattr(source_of(family), name), ours(source_of(family), name)
    q, k = (torch.randn(2, 9, heads, 16).to(device, torch.bfloat16) for heads in (4, 2))
    q, k = (x.transpose(1, 2).requires_grad_() for x in (q, k))
    args = q, k, *torch.randn(2, 2, 9, width).to(device, tables)
    with contextlib.nullcontext() if device != "cpu" else evaluating():
        actual = with_gradients(function, *args)
        assert [each[: len(op)] for each in ops_of(function, *args)] == [op]
    expected = with_gradients(theirs, *args)
    exact = with_gradients(in_float64(theirs), *[x.double() for x in args])
    for got, peer, truth in zip(actual, expected, exact, strict=True):
        assert got.dtype == peer.dtype
        assert_accurate(got.bfloat16(), peer.bfloat16(), truth)


def test_tables_that_do_not_fit_get_the_originals_error():
    q, table = torch.randn(1, 2, 3, 16), torch.randn(1, 3, 8)
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(source_of("cohere"), NAME)(q, q, table, table)


@pytest.mark.parametrize(
    ("family", "name"),
    [("nanochat", NAME), ("gptj", NAME), ("qwen2_vl", f"{NAME}_vision")],
    ids=["the other way round", "one tensor", "tokens first"],
)
def test_another_form_is_left(family, name):
    with pytest.raises(Unfit, match="not a half or interleaved RoPE"):
        rope._form_of(source_of(family), name)


def test_recognising_a_form_draws_no_random_number_and_takes_any_default_device():
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert rope._form_of(source_of("glm"), NAME).is_partial
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("model_type", ["cohere", "glm", "deepseek_v3", "modernbert"])
def test_a_model_runs_the_rope_that_its_report_names(model_type):
    model, inputs = zoo.build("masked" if "bert" in model_type else "causal", model_type, 2, True)
    model, patched = twins(model, include="rope")
    (op,) = set(tileops.patch(patched, include="rope").replaced.values())
    with evaluating():
        assert [each[:4] for each in ops_of(patched, **inputs)] == [op]
        assert not zoo.differences(zoo.outcome_of(patched, inputs), zoo.outcome_of(model, inputs))
