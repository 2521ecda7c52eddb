"""The experts of Transformers run through `moe`."""

import copy

import pytest
import torch
from integrations.patching import zoo
from integrations.patching.models import assert_same, ops_of, step, twins

import torch_tileops as tileops


def tiny(model_type="qwen3_moe"):
    return zoo.build("causal", model_type, 1, resizes=True)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(experts, device="cpu", dtype=torch.float32):
    count, width = len(experts.down_proj), experts.config.hidden_size
    weights, index = torch.rand(40, count).topk(2)
    return torch.randn(40, width).to(device, dtype), index.to(device), weights.to(device, dtype)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_values_and_gradients_are_as_accurate_as_the_originals(model_type, device):
    experts = experts_of(tiny(model_type)[0]).to(device, torch.bfloat16)
    experts.config._experts_implementation = "eager"
    (_, patched), (x, index, weights) = twins(experts), routed(experts, device, torch.bfloat16)

    def results(module, dtype=torch.bfloat16):
        given = [each.to(dtype).detach().requires_grad_() for each in (x, weights)]
        y = module(given[0], index, given[1])
        return y, *torch.autograd.grad(y.square().sum(), [*given, *module.parameters()])

    exact = results(copy.deepcopy(experts).double(), torch.float64)
    for ours, theirs, wanted in zip(results(patched), results(experts), exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
    assert ops_of(patched, x, index, weights) == {"moe"}


def test_a_gate_reads_its_settings_on_every_call():
    experts, patched = twins(experts_of(tiny("gpt_oss")[0]))
    args = routed(experts)
    for limit in (7.0, 0.01):
        experts.limit = patched.limit = limit
        assert_same({"y": patched(*args)}, {"y": experts(*args)})


def test_the_implementation_can_be_named_to_transformers():
    (model, _), inputs = twins(tiny()[0]), tiny()[1]
    expected = step(model, inputs)
    model.set_experts_implementation("tileops")
    assert_same(step(model, inputs), expected)
    assert ops_of(torch.no_grad()(model), **inputs) == {"moe"}


def test_another_tools_implementation_or_hook_keeps_running(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    _, patched = twins(experts_of(tiny()[0]))
    args = routed(patched)
    hook = patched.act_fn.register_forward_hook(lambda *given: 0 * given[-1])
    assert not patched(*args).any()
    hook.remove()
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "theirs", lambda self, x, *_: x + 1)
    patched.config._experts_implementation = "theirs"
    assert torch.equal(patched(*args), args[0] + 1)
    with pytest.warns(UserWarning, match="experts_implementation is 'theirs'"):
        tileops.patch(patched)


def test_slots_of_other_ranks_are_left_to_transformers():
    experts, patched = twins(experts_of(tiny()[0]))
    x, index, weights = routed(experts)
    index[:, 1], weights[:, 1] = len(experts.down_proj), 0
    experts._is_expert_parallel = patched._is_expert_parallel = True
    assert torch.equal(patched(x, index, weights), experts(x, index, weights))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_compiled_experts_stay_ours(model_type):
    torch.compiler.reset()
    (experts, patched), graphs = twins(experts_of(tiny(model_type)[0])), []
    args = routed(experts)
    patched.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same({"y": patched(*args)}, {"y": experts(*args)})
    assert "tileops" in graphs[0].code


def test_experts_are_served_with_the_default_implementation_unless_they_end_in_a_norm():
    model, inputs = tiny()
    assert "moe" in tileops.patch(model).replaced.values()
    assert "moe" in ops_of(torch.no_grad()(model), **inputs)
    experts_of(model).has_post_expert_norm = True
    assert "its experts end in a norm" in tileops.patch(model).left.values()
