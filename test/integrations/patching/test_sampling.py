"""`generate` draws with `sample`, from the distribution that it had."""

import copy

import pytest
import torch
import transformers
from integrations.patching.models import VOCABULARY, batch, calls_of, ops_of, tiny_model, twins

import torch_tileops as tileops
from torch_tileops.integrations.patching import sampling


@pytest.fixture
def models():
    return twins(tiny_model(num_hidden_layers=1, initializer_range=0.3).eval(), include="sample")


def generated(model, tokens, **options):
    torch.manual_seed(1)
    return model.generate(tokens, **{"max_new_tokens": 4, "do_sample": True} | options)


SETTINGS = {
    "defaults": ({}, [1, 50, 1, 0]),
    "all": ({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}, [0.7, 20, 0.8, 0.1]),
    "top_p": ({"top_k": 0, "top_p": 0.6}, [1, 0, 0.6, 0]),
    "a penalty first": ({"repetition_penalty": 5.0, "temperature": 0.5}, [0.5, 50, 1, 0]),
    "a filter between": ({"temperature": 1.5, "top_h": 0.6, "top_k": 3}, [1, 3, 1, 0]),
    "a filter last": ({"temperature": 0.7, "typical_p": 0.5}, [1, 0, 1, 0]),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_tokens_follow_the_originals_scores(device, models, case):
    (options, settings), (model, patched) = SETTINGS[case], (m.to(device) for m in models)
    options, prompt, draws = options | {"max_new_tokens": 1}, batch(1, 2, device)["input_ids"], 2000
    output = generated(model, prompt, **options, output_scores=True, return_dict_in_generate=True)
    expected = draws * output.scores[0][0].softmax(-1)
    tokens = generated(patched, prompt, **options, num_return_sequences=draws)[:, -1]
    counts = tokens.bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any() and (counts > 0).sum() > 1
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()
    ((name, (_, *given)),) = calls_of(generated, patched, prompt, **options)
    assert name == "sample" and given + [1, 0, 1, 0][len(given) :] == settings


OTHER_WAYS = {
    "greedy": {"do_sample": False},
    "beams": {"do_sample": False, "num_beams": 3},
    "sampled beams": {"num_beams": 3},
    "assisted": {"prompt_lookup_num_tokens": 2},
    "scores": {"output_scores": True, "top_p": 0.9},
}


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_other_ways_to_generate_give_what_they_did(models, way):
    options = OTHER_WAYS[way] | {"return_dict_in_generate": True}
    prompt = batch(1)["input_ids"].repeat(1, 2)
    expected, actual = (generated(model, prompt, **options) for model in models)
    torch.testing.assert_close(actual[:-1], expected[:-1], rtol=0, atol=0)
    assert not ops_of(generated, models[1], prompt, **options)


def test_processors_stopping_rules_streamers_and_returned_logits_work(models):
    class Streamer(list):
        put, end = list.append, lambda _: None

    def banning_the_best(_, scores):
        return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)

    prompt, streamers = batch(1)["input_ids"], (Streamer(), Streamer())
    options = {
        "top_k": 1,
        "logits_processor": transformers.LogitsProcessorList([banning_the_best]),
        "stopping_criteria": [lambda tokens, _: torch.tensor([tokens.shape[1] == 15])],
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    pairs = zip(models, streamers, strict=True)
    expected, actual = (generated(m, prompt, streamer=s, **options) for m, s in pairs)
    torch.testing.assert_close((actual[:2], [*streamers[1]]), (expected[:2], [*streamers[0]]))
    assert len(calls_of(generated, models[1], prompt, **options)) == 3


def test_a_filter_that_sample_does_not_have_is_called(models):
    keeps_five = transformers.TopPLogitsWarper(0.0, min_tokens_to_keep=5)
    options = {"top_k": 0, "logits_processor": [keeps_five], "num_return_sequences": 200}
    assert len(generated(models[1], batch(1, 2)["input_ids"], **options)[:, 2].unique()) == 5


def test_a_draw_that_another_tool_replaced_is_called(models, monkeypatch):
    monkeypatch.setattr(torch, "multinomial", lambda p, num_samples: torch.full((len(p), 1), 7))
    assert (generated(models[1], batch()["input_ids"])[:, 12:] == 7).all()


def test_any_other_use_of_the_scores_computes_them():
    scores, top = torch.randn(2, 9), transformers.TopKLogitsWarper(3)
    waiting = sampling._Unfiltered(None, scores, transformers.LogitsProcessorList([top]))
    probabilities = torch.nn.functional.softmax(waiting, dim=-1)
    torch.testing.assert_close(torch.log(probabilities), top(None, scores).log_softmax(-1))


def test_sampling_follows_copies_and_can_be_undone(models):
    (model, patched), prompt = models, batch()["input_ids"]
    assert torch.equal(generated(patched, prompt), generated(copy.deepcopy(patched), prompt))
    assert ops_of(generated, copy.deepcopy(patched), prompt) == {"sample"}
    assert not tileops.patch(patched, exclude="sample").sampling
    assert "sample" not in ops_of(generated, patched, prompt)
    assert tileops.patch(patched, include="sample").sampling == {"": "sample"}
    tileops.unpatch(patched)
    assert vars(patched).keys() == vars(model).keys()


def test_a_generate_of_the_users_is_left_and_reported():
    class Own(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    assert "has a generate of its own: generate" in str(tileops.patch(Own(tiny_model().config)))
