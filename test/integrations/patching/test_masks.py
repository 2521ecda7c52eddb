"""A mask is left to `is_causal` where, and only where, it is plainly causal."""

import ast

import pytest
import torch
import transformers
from integrations.patching import zoo
from integrations.patching.models import FAMILIES, assert_same, batch, step, tiny_model, twins

import torch_tileops as tileops
from torch_tileops.integrations.patching import masks
from torch_tileops.integrations.patching.binding import Unfit

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize("case", ["eager attention", "not causal", "padded", "packed", "continued"])
def test_a_mask_that_is_more_than_is_causal_stays(family, case):
    attention = "eager" if case == "eager attention" else None
    tokens, logits = batch()["input_ids"], []
    for model in twins(tiny_model(family, attn_implementation=attention), include=["mask", "loss"]):
        arguments = {
            "not causal": {"is_causal": False},
            "padded": {"attention_mask": (torch.arange(12) > 2).expand(2, 12)},
            "packed": {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
            "continued": {"past_key_values": model(tokens[:, :3]).past_key_values},
        }
        logits.append(model(tokens, **arguments.get(case, {})).logits)
    torch.testing.assert_close(*logits)


def test_bidirectional_gemma_stays_so():
    model, patched = twins(tiny_model("gemma3_text", use_bidirectional_attention=True))
    inputs = batch()
    assert_same(step(patched, inputs), step(model, inputs))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "olmo3", "gpt_neox", "mixtral"])
def test_no_mask_is_built_when_the_report_says_so(monkeypatch, model_type, use_cache):
    model, inputs = zoo.build("causal", model_type, 2, True)
    expected = model(**inputs, use_cache=use_cache).logits
    assert set(tileops.patch(model, include="mask").replaced.values()) == {"is_causal"}
    monkeypatch.setattr(transformers.masking_utils, "_preprocess_mask_arguments", None)
    assert torch.equal(model(**inputs, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize("length", [7, 8, 9])
def test_a_sliding_window_holds_from_its_length_on(length):
    (model, patched), inputs = twins(tiny_model("mistral", sliding_window=8)), batch(2, length)
    assert_same(step(patched, inputs), step(model, inputs))


def test_the_report_claims_nothing_for_other_attention():
    assert "sdpa" in tileops.patch(tiny_model(attn_implementation="eager")).left["model"]


def test_padding_and_earlier_tokens_that_a_decoder_makes_up_get_their_mask():
    model, make = tiny_model(), masks._in_place_of(masks.FULL)
    usual = {"config": model.config, "inputs_embeds": torch.zeros(2, 12, 32)}
    usual |= {"attention_mask": None, "past_key_values": None}
    cache = model(batch()["input_ids"]).past_key_values
    assert make(**usual) is None
    assert make(**usual | {"past_key_values": cache}).shape[-2:] == (12, 24)
    assert not make(**usual | {"attention_mask": torch.arange(24).view(2, 12) > 2})[0, ..., 0].any()


@pytest.mark.parametrize(
    "code",
    [
        "position_ids = torch.arange(n) % 5",
        "position_ids = torch.arange(0, n, 2)",
        "position_ids = torch.arange(n) + offsets",
        "position_ids = torch.arange(n).repeat(2)",
        "position_ids, _ = self.positions(x)",
        "position_ids += jumps",
        "arguments['position_ids'] = packed",
    ],
)
def test_a_decoder_that_may_make_up_packed_positions_is_left(code):
    call = "create_causal_mask(config=config, inputs_embeds=x, position_ids=position_ids)"
    masks._check_arguments(ast.parse(call))
    with pytest.raises(Unfit, match="packed sequences"):
        masks._check_arguments(ast.parse(f"{code}\n{call}"))
