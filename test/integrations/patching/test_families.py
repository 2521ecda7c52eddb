"""Each family computes what it did before, with our ops."""

import copy

import pytest
import torch
from integrations.patching.models import (
    FAMILIES,
    assert_same,
    batch,
    ops_of,
    step,
    tiny_model,
    twins,
)

import torch_tileops as tileops

each_family = pytest.mark.parametrize("family", FAMILIES)


def expected_ops(family):
    if family == "gpt2":
        return {"layer_norm", "gelu"}
    return {"rms_norm", "rope", "geglu" if family.startswith("gemma") else "swiglu"}


def dtypes_returned(model, inputs):
    """Of the modules that have a replacement or hold one, by name."""
    seen = {}

    def record(name):
        def hook(module, args, output):
            leaves = torch.utils._pytree.tree_leaves(output)
            seen[name] = [x.dtype for x in leaves if isinstance(x, torch.Tensor)]

        return hook

    for name, module in model.named_modules():
        if not name.endswith((".act", ".act_fn", ".activation_fn")):
            module.register_forward_hook(record(name))
    model(**inputs)
    return seen


@each_family
def test_the_loss_and_every_gradient_are_the_originals(family):
    (model, patched), inputs = twins(tiny_model(family)), batch()
    assert_same(step(patched, inputs), step(model, inputs))
    assert ops_of(patched, **inputs) == expected_ops(family) | {"linear_cross_entropy"}


@each_family
def test_the_report_names_the_ops_that_run(family):
    model = tiny_model(family)
    model.config._attn_implementation = "sdpa"  # Not every release has it as Gemma 2's default.
    report, everywhere = tileops.patch(model), {"linear_cross_entropy", "linear", "is_causal"}
    assert set(report.replaced.values()) == expected_ops(family) | everywhere
    assert all("multiples of 8" in reason for reason in report.left.values())


@each_family
def test_eval_mode_returns_the_logits_and_the_loss(family):
    (model, patched), inputs = twins(tiny_model(family).eval()), batch()
    actual, expected = patched(**inputs), model(**inputs)
    assert type(actual) is type(expected) and list(actual) == list(expected)
    torch.testing.assert_close(actual[:2], expected[:2])
    assert ops_of(patched, **inputs) == expected_ops(family) | {"cross_entropy"}


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_tokens_from_padded_prompts(family, cache):
    model, patched = twins(tiny_model(family).eval())
    tokens = batch()["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, :5] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "cache_implementation": cache}
    assert torch.equal(patched.generate(tokens, **options), model.generate(tokens, **options))


@each_family
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_modules_return_the_dtypes_that_they_did(family, weights):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tiny_model(family, attn_implementation="eager").to(device, weights)
    (model, patched), inputs = twins(model), batch(device=device)
    with torch.autocast(device, torch.bfloat16, enabled=weights == torch.float32):
        assert dtypes_returned(patched, inputs) == dtypes_returned(model, inputs)


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_fast", "gelu_accurate"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_activation_is_the_one_in_the_config(family, activation):
    field = "activation_function" if family == "gpt2" else "hidden_act"
    (model, patched), inputs = twins(tiny_model(family, **{field: activation})), batch()
    assert_same(step(patched, inputs), step(model, inputs))
    assert ops_of(patched, **inputs) & {"swiglu", "geglu", "silu", "gelu"}


@each_family
@pytest.mark.parametrize("precision", ["bf16", "f16", "autocast"])
def test_kernels_serve_every_call_and_are_as_accurate_as_eager(gpu, family, precision):
    if precision == "autocast" and gpu != "cuda":
        pytest.skip("kernels run under CUDA's autocast only")
    dtype = {"bf16": torch.bfloat16, "f16": torch.float16, "autocast": torch.float32}[precision]
    model, patched = twins(tiny_model(family).to(gpu, dtype))
    inputs = batch(2, 160, gpu)
    inputs["labels"][:, :100] = -100
    exact = step(copy.deepcopy(model).double(), inputs)

    before = tileops.stats()
    with torch.autocast(gpu, torch.bfloat16, enabled=precision == "autocast"):
        actual, expected = step(patched, inputs), step(model, inputs)
        with torch.no_grad():
            logits = [m.eval()(**inputs).logits for m in (patched, model)]
    assert tileops.stats().declines == before.declines
    assert tileops.stats().launches > before.launches
    assert logits[0].dtype == logits[1].dtype
    assert (logits[0] - logits[1]).norm() < 0.05 * logits[1].norm()
    torch.testing.assert_close(actual.pop("loss"), exact["loss"], rtol=2e-3, atol=0)
    for name, gradient in actual.items():
        ours, eagers = ((x - exact[name]).norm() for x in (gradient, expected[name]))
        assert ours <= 2 * eagers + torch.finfo(dtype).eps * exact[name].norm(), name
