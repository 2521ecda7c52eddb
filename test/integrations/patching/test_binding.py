"""`patch` changes how one instance computes and nothing else, and `unpatch` undoes it."""

import copy
import functools
import gc
import inspect
import io
import sys
import weakref

import accelerate
import pytest
import torch
import transformers
from integrations.patching.models import assert_same, batch, ops_of, step, tiny_model, twins
from transformers.loss import loss_utils
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama

import torch_tileops as tileops


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


def counting(module):
    inner, calls = module.forward, []

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return inner(*args, **kwargs)

    module.forward = wrapper
    return calls


def test_modules_parameters_and_signatures_stay():
    model = tiny_model("qwen2")

    def identity():
        modules = [(m, type(m), inspect.signature(m.forward)) for m in model.modules()]
        return modules, [id(p) for p in model.parameters()], list(model.state_dict()), repr(model)

    before = identity()
    tileops.patch(model)
    assert identity() == before
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_other_instances_are_untouched():
    earlier = tiny_model()
    tileops.patch(tiny_model())
    assert not ops_of(earlier, **batch()) and not ops_of(tiny_model(), **batch())


def test_one_unpatch_undoes_any_number_of_patches():
    model, inputs = tiny_model(), batch()
    before, logits = attributes(model), model(**inputs).logits
    assert tileops.patch(model) == tileops.patch(model)
    tileops.unpatch(model)
    assert attributes(model) == before and torch.equal(model(**inputs).logits, logits)
    tileops.unpatch(model)
    assert attributes(model) == before


def test_a_deep_copy_is_patched_and_trains_its_own_parameters():
    (model, patched), inputs = twins(tiny_model()), batch()
    duplicate = copy.deepcopy(patched)
    assert_same(step(duplicate, inputs), step(model, inputs))
    assert ops_of(duplicate, **inputs) == ops_of(patched, **inputs)
    assert all(p.grad is None for p in patched.parameters())


def test_a_shallow_copy_runs_on_its_own_weights():
    norm, x = torch.nn.RMSNorm(8), torch.randn(2, 8)
    tileops.patch(norm)
    other = copy.copy(norm)
    other._parameters = {"weight": 2 * norm.weight}
    torch.testing.assert_close(other(x), 2 * norm(x))
    assert ops_of(other, x) == {"rms_norm"}


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_patched_model_is_freed_without_the_collector(wrapped):
    _, model = twins(tiny_model())
    if wrapped:
        counting(model)
    step(model, batch())
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_method_outlives_its_model():
    (model, patched), inputs = twins(tiny_model()), batch()
    forward = patched.forward
    del patched
    torch.testing.assert_close(forward(**inputs).loss, model(**inputs).loss)


def test_a_pickled_model_comes_back_unpatched():
    (model, patched), inputs, file = twins(tiny_model()), batch(), io.BytesIO()
    torch.save(patched, file)
    assert b"torch_tileops" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)
    tileops.patch(loaded)
    assert ops_of(loaded, **inputs) == ops_of(patched, **inputs)


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip("ab", twins(tiny_model("qwen2")), strict=True):
        model.save_pretrained(tmp_path / name)
    a, b = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b and "model.safetensors" in a


def test_a_data_parallel_replica_uses_its_own_weight():
    norm, x = torch.nn.RMSNorm(8), torch.randn(2, 8)
    tileops.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    torch.testing.assert_close(replica(x), 2 * norm(x))
    assert ops_of(replica, x) == {"rms_norm"}


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.o_proj", "mlp", "mlp.act_fn"])
def test_hooks_run(name):
    (model, patched), inputs = twins(tiny_model()), batch()
    for each in (model, patched):
        each.model.layers[0].get_submodule(name).register_forward_hook(lambda _, args, y: 2 * y)
    assert_same(step(patched, inputs), step(model, inputs))


def test_modules_take_their_arguments_by_name():
    for family in ("llama", "gemma2", "phi3", "gpt2"):
        model, patched = twins(tiny_model(family).bfloat16())
        for name, op in tileops.patch(patched).replaced.items():
            if name and op not in ("rope", "is_causal"):
                (keyword,) = inspect.signature(model.get_submodule(name).forward).parameters
                x = torch.randn(2, 32, dtype=torch.bfloat16)
                assert ops_of(patched.get_submodule(name), **{keyword: x}) == {op}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant):
    (model, patched), inputs = twins(tiny_model("qwen3")), batch()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(patched, inputs), step(model, inputs))


def test_an_earlier_wrapper_is_left_alone_and_reported():
    model = tiny_model()
    calls = counting(model)
    assert "wrapped" in tileops.patch(model).left[""]
    assert ops_of(model, **batch()) == {"rms_norm", "rope", "swiglu"}
    tileops.unpatch(model)
    assert not ops_of(model, **batch()) and len(calls) == 2


def test_a_later_wrapper_outlives_unpatch_and_another_patch():
    _, model = twins(tiny_model())
    calls = counting(model)
    used = ops_of(model, **batch())
    tileops.unpatch(model)
    assert not ops_of(model, **batch())
    tileops.patch(model)
    assert ops_of(model, **batch()) == used and "linear_cross_entropy" in used
    assert len(calls) == 3


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights_are_fetched(patch_first):
    model, inputs = tiny_model(), batch()
    expected = model(**inputs).loss
    if patch_first:
        tileops.patch(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    if not patch_first:
        tileops.patch(model)
    torch.testing.assert_close(model(**inputs).loss, expected)
    assert ops_of(model, **inputs) == {"rms_norm", "rope", "swiglu", "cross_entropy"}
    tileops.unpatch(model)
    assert not ops_of(model, **inputs)
    torch.testing.assert_close(model(**inputs).loss, expected)


def test_classes_and_functions_that_others_replaced_are_not_bypassed(monkeypatch):
    norm, rope = modeling_llama.LlamaRMSNorm.forward, modeling_llama.apply_rotary_pos_emb
    wrapped = functools.wraps(norm)(lambda self, x: norm(self, x))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", wrapped)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: rope(*args))
    model = tiny_model()
    report = tileops.patch(model)
    assert "other code" in report.left["model.layers.0.self_attn"]
    assert report.replaced["model.norm"] == "fuse"
    assert not ops_of(model, **batch()) & {"rms_norm", "rope"}


def doubled(function):
    def replacement(*args, **kwargs):
        return torch.utils._pytree.tree_map(lambda y: 2 * y, function(*args, **kwargs))

    return replacement


def unmasked(function):
    return lambda inputs_embeds, **_: inputs_embeds.new_zeros(1, 1, 12, 12)


REPLACED = {
    "fixed_cross_entropy": ("llama", loss_utils, doubled),
    "cross_entropy": ("llama", torch.nn.functional, doubled),
    "linear": ("llama", torch.nn.functional, doubled),
    "silu": ("llama", torch.nn.functional, doubled),
    "layer_norm": ("gpt2", torch.nn.functional, doubled),
    "forward": ("llama", transformers.activations.SiLUActivation, doubled),
    "apply_rotary_pos_emb": ("llama", modeling_llama, doubled),
    "rotate_half": ("llama", modeling_llama, doubled),
    "create_causal_mask": ("llama", modeling_llama, unmasked),
    "_norm": ("gemma2", modeling_gemma2.Gemma2RMSNorm, doubled),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", REPLACED)
def test_a_function_that_another_tool_replaced_is_called(monkeypatch, name, patch_first):
    family, owner, change = REPLACED[name]
    model, inputs = tiny_model(family), batch()
    patched, before = copy.deepcopy(model), model(**inputs).loss
    if patch_first:
        tileops.patch(patched)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    if not patch_first:
        tileops.patch(patched)
    expected = step(model, inputs)
    assert expected["loss"] != before
    assert_same(step(patched, inputs), expected)


def test_an_unknown_activation_is_left():
    report = tileops.patch(tiny_model(hidden_act="relu"))
    assert "ReLU" in report.left["model.layers.0.mlp"]


def test_another_major_release_of_transformers_is_left(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    report = tileops.patch(model)
    assert set(report.replaced.values()) == {"linear", "fuse"} and "6.0.0" in report.left[""]
