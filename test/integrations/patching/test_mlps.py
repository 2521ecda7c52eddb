"""An MLP's activation becomes an epilogue, for as long as its projections are plain."""

import copy

import peft
import pytest
import torch
from integrations.patching import zoo
from integrations.patching.models import (
    assert_same,
    batch,
    fusing_every_mlp,
    gradients,
    ops_of,
    step,
    tiny_model,
    twins,
)
from torch import nn

import torch_tileops as tileops
from support.fused import evaluating
from torch_tileops.integrations.patching import mlps


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.out, self.drop = nn.Linear(32, 130), nn.Linear(65, 32), nn.Dropout(0.0)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return x + self.drop(self.out(gate.relu().square() * up))


def mlp_of(family):
    model = tiny_model(family)
    return next(module for name, module in model.named_modules() if name.endswith(".mlp"))


MODULES = {
    "llama": lambda: mlp_of("llama"),
    "gemma2": lambda: mlp_of("gemma2"),
    "phi3": lambda: mlp_of("phi3"),
    "gpt2": lambda: mlp_of("gpt2"),
    "sequential": lambda: nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)),
    "own": Own,
}


def results(module, x):
    module.zero_grad()
    y = module(x := x.detach().requires_grad_())
    y.square().sum().backward()
    return {"y": y.detach(), "dx": x.grad, **gradients(module)}


def is_fused(module, x):
    return any(name.startswith("fuse_forward") for name in ops_of(module, x))


@pytest.mark.parametrize("name", MODULES)
def test_values_and_gradients_are_as_accurate_as_the_originals(name, graphs, monkeypatch):
    monkeypatch.setattr(mlps, "MIN_MULTIPLICATIONS", 1)
    module, patched = twins(MODULES[name]().to(graphs, torch.bfloat16))
    x = torch.randn(3, 50, 32).to(graphs, torch.bfloat16)
    exact = results(copy.deepcopy(module).double(), x.double())
    ours, theirs = results(patched, x), results(module, x)
    for key, wanted in exact.items():
        assert (ours[key] - wanted).norm() <= 2 * (theirs[key] - wanted).norm(), key
    assert is_fused(patched, x) and not ops_of(patched, x) & {"swiglu", "geglu", "gelu"}


def test_only_large_calls_and_decoding_are_traced():
    _, patched = twins(mlp_of("llama").bfloat16())
    with evaluating():
        assert ops_of(patched, torch.zeros(2, 9, 32).bfloat16()) == {"swiglu"}
        assert is_fused(patched, torch.zeros(2, 1, 32).bfloat16())
        assert not is_fused(patched.float(), torch.zeros(2, 1, 32))


def wrapped(linear):
    forward = linear.forward
    linear.forward = lambda x: 2 * forward(x)


CHANGES = {
    "hook": lambda m: m.out.register_forward_hook(lambda *args: 2 * args[-1]),
    "wrapper": lambda m: wrapped(m.both),
    "parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.out),
    "another module": lambda m: setattr(m, "drop", nn.Tanh()),
    "dropout": lambda m: setattr(m.drop, "p", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_part_that_changes_after_a_call_is_called_as_a_module(change):
    pair, x, found = twins(Own()), torch.randn(4, 32), []
    with evaluating(), fusing_every_mlp():
        assert is_fused(pair[1], x)
        for module in pair:
            CHANGES[change](module)
            torch.manual_seed(0)
            found.append(results(module, x))
        assert not is_fused(pair[1], x)
    assert_same(*found)


def test_adapters_that_are_added_later_get_their_gradients():
    inputs, found = batch(), []
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    with evaluating(), fusing_every_mlp():
        for model in twins(tiny_model()):
            step(model, inputs)
            torch.manual_seed(0)
            found.append(step(peft.get_peft_model(model, config), inputs))
    assert_same(*found)


def test_what_has_no_epilogue_is_no_mlp():
    bert, _ = zoo.build("masked", "bert", 1, True)
    kinds = tileops.patch(bert).kinds
    assert [name for name in kinds if kinds[name] == "mlp"] == ["bert.encoder.layer.0.intermediate"]
    for last in (nn.Linear(9, 9), nn.Softmax(-1)):
        assert "" not in tileops.patch(nn.Sequential(nn.Linear(9, 9), last)).replaced


@pytest.mark.filterwarnings("ignore")
def test_nested_inputs_jit_traces_and_missing_weights_work_as_before():
    module, patched = twins(MODULES["sequential"]().bfloat16())
    x = torch.randn(2, 1, 32).bfloat16()
    with evaluating():
        assert torch.equal(patched(torch.nested.nested_tensor(list(x)))[1], module(x)[1])
        if hasattr(torch.jit, "trace"):  # It is gone in PyTorch 2.16.
            assert torch.equal(torch.jit.trace(patched, x)(x), module(x))
    module[0].weight = None
    assert not tileops.patch(module).replaced
