"""The logits of a fused loss are there for whoever reads them, and cost nothing otherwise."""

import copy
import dataclasses
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from integrations.patching.models import (
    assert_same,
    batch,
    gradients,
    has_computed_logits,
    ops_of,
    tiny_model,
    twins,
)
from torch.utils._pytree import tree_map

READS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "position": lambda output: output[1],
    "values": lambda output: list(output.values())[1],
    "slice": lambda output: output.logits[..., :-1, :].contiguous(),
    "cast": lambda output: output.logits.double().clone().float(),
    "in place": lambda output: output.logits.div_(2),
    "through a view": lambda output: (output.logits[0].zero_(), output.logits)[1],
    "copy, then change": lambda output: (output.logits.clone(), output.logits.zero_())[0],
    "accelerate": lambda output: convert_to_fp32(output).logits,
}


def compiled(model, backend):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_logits_are_the_originals_with_their_gradient(family, read):
    (model, patched), inputs, seen = twins(tiny_model(family, num_hidden_layers=0)), batch(), []
    for each in (patched, model):
        output = each(**inputs)
        seen.append(READS[read](output))
        (output.loss + seen[-1].sin().mean()).backward()
    torch.testing.assert_close(*seen)
    assert_same(gradients(patched), gradients(model))
    assert "linear_cross_entropy" in ops_of(patched, **inputs)


def test_logits_are_not_computed_until_their_values_are_read():
    (model, patched), inputs = twins(tiny_model().bfloat16()), batch()
    output, expected = convert_to_fp32(patched(**inputs)), convert_to_fp32(model(**inputs))
    assert type(output) is type(expected) and list(output) == list(expected)
    assert (output.logits.shape, output.logits.dtype) == (expected.logits.shape, torch.float32)
    output.loss.backward()
    assert not has_computed_logits(output)
    assert (output.logits - expected.logits).norm() < 0.02 * expected.logits.norm()
    assert has_computed_logits(output)


def test_logits_have_the_dtype_of_autocast_when_read_outside_it():
    (model, patched), inputs = twins(tiny_model()), batch()
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = patched(**inputs), model(**inputs)
    torch.testing.assert_close(output.logits, expected.logits, rtol=0.05, atol=0.05)


def test_logits_can_be_assigned_and_returned_in_a_tuple():
    (model, patched), inputs = twins(tiny_model()), batch()
    output, other = patched(**inputs), torch.zeros(1)
    output.logits = other
    assert output.logits is other and output["logits"] is other
    results = [each(**inputs, return_dict=False)[:2] for each in (patched, model)]
    torch.testing.assert_close(*results)


CHANGES = {
    "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused optimizer": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "data": lambda model: model.lm_head.weight.data.mul_(2),
    "new data": lambda model: setattr(model.lm_head.weight, "data", 2 * model.lm_head.weight.data),
    "dtype": lambda model: model.double(),
    "freed": lambda model: model.lm_head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_of_other_weights_are_never_given(change):
    (_, patched), inputs = twins(tiny_model()), batch()
    read, unread = patched(**inputs), patched(**inputs)
    before = read.logits.tolist()
    unread.loss.backward()
    CHANGES[change](patched)
    assert read.logits.tolist() == before
    with pytest.raises(RuntimeError, match="weights or its input have changed"):
        unread.logits.sum()


@torch.no_grad()
def test_an_output_can_be_walked_copied_and_exported():
    (model, patched), inputs = twins(tiny_model()), batch() | {"use_cache": False}
    expected = model(**inputs).logits
    for read in (
        lambda output: tree_map(torch.clone, output).logits,
        lambda output: type(output)(dict(output)).logits,
        lambda output: dataclasses.replace(output).logits,
        lambda output: copy.deepcopy(output).logits,
        lambda output: pickle.loads(pickle.dumps(output)).logits,
        lambda output: torch.from_numpy(output.logits.numpy()),
        lambda output: torch.from_dlpack(output.logits),
        lambda output: torch.tensor(output.logits.tolist()),
    ):
        torch.testing.assert_close(read(patched(**inputs)), expected)
    assert "logits=tensor(" in repr(patched(**inputs))


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_a_compiled_model_has_its_logits_too(where):
    (model, patched), inputs = twins(tiny_model(num_hidden_layers=0)), batch()

    def total(output):
        return output.loss + output.logits.sin().mean()

    if where == "inside":
        compiled(lambda: total(patched(**inputs)), "eager")().backward()
    else:
        output = compiled(lambda: convert_to_fp32(patched(**inputs)), "aot_eager")()
        assert not has_computed_logits(output)
        total(output).backward()
    total(model(**inputs)).backward()
    assert_same(gradients(patched), gradients(model))
