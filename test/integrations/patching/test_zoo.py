"""Models that `patch` has no knowledge of are recognised by what they compute."""

import copy

import pytest
import torch
from integrations.patching import zoo
from integrations.patching.models import assert_same, has_computed_logits, ops_of, step, twins

import torch_tileops as tileops
from torch_tileops.layers import heads

SAMPLE = {
    "granite": ("causal", "a scale on the logits"),
    "cohere": ("causal", "a norm of its own, and interleaved RoPE"),
    "mixtral": ("causal", "a router's loss"),
    "gpt_oss": ("causal", "a norm that rounds once"),
    "gpt_neox": ("causal", "partial RoPE"),
    "olmo": ("causal", "a norm without parameters"),
    "qwen3_next": ("causal", "a gated norm"),
    "bert": ("masked", "a head three modules deep"),
    "distilbert": ("masked", "a loss that is a module of its own"),
    "bart": ("masked", "a bias after the head"),
    "gemma3": ("image-text", "logits that are sliced"),
    "llava": ("image-text", "a vision tower"),
}


def tiny(model_type, layers=2):
    model, inputs = zoo.build(SAMPLE[model_type][0], model_type, layers, resizes=True)
    extras = {
        "mixtral": {"output_router_logits": True},
        "gemma3": {"attention_mask": (torch.arange(80) < torch.tensor([[80], [60]])).long()},
    }
    return model, inputs | extras.get(model_type, {})


def assert_agree(patched, model, inputs):
    assert not zoo.differences(zoo.outcome_of(patched, inputs), zoo.outcome_of(model, inputs))


@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_loss_is_fused_every_norm_is_replaced_and_all_results_stay(model_type):
    assert zoo.check(SAMPLE[model_type][0], model_type) == zoo.Outcome(True, True, True)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_head_that_is_never_called_is_not_claimed():
    outcome = zoo.check("masked", "mobilebert")
    assert not outcome.is_wrong and not outcome.has_fused_loss
    assert (
        "does not call its head"
        in tileops.patch(zoo.build("masked", "mobilebert", 2, True)[0]).left[""]
    )


def test_a_loss_that_stays_pytorchs_is_not_claimed():
    model, inputs = tiny("bert")
    assert "PyTorch's" in tileops.patch(model, keep_logits=True).left[""]
    model.cls.predictions.decoder.register_forward_hook(lambda *_: None)
    assert tileops.patch(model).replaced[""].startswith("PyTorch's loss")
    assert ops_of(model, **inputs) == {"layer_norm"}


def test_an_image_classifier_has_its_norms_replaced():
    assert zoo.check("image", "vit") == zoo.Outcome(True, False, True)


@pytest.mark.parametrize("model_type", ["mixtral", "gemma3", "bart"])
def test_what_the_model_does_around_its_loss_is_kept(model_type):
    model, inputs = tiny(model_type)
    for name, buffer in model.named_buffers():
        if name == "final_logits_bias":
            buffer.normal_()
    model, patched = twins(model)
    assert not has_computed_logits(patched(**inputs))
    assert_agree(patched, model, inputs)


@pytest.mark.parametrize("training", [True, False])
def test_a_scale_reaches_the_loss_and_the_logits(training):
    model, inputs = tiny("granite")
    model.config.logits_scaling = 0.05
    model, patched = twins(model.train(training))
    assert_agree(patched, model, inputs)
    assert ("linear_cross_entropy" if training else "cross_entropy") in ops_of(patched, **inputs)


@pytest.mark.parametrize("model_type", ["cohere", "bert", "bart"])
def test_dtypes_under_autocast_stay(model_type):
    model, inputs = tiny(model_type)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = (each(**inputs)[:2] for each in twins(model))
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("model_type", ["cohere", "bert"])
def test_a_model_compiles_into_one_graph(model_type):
    torch.compiler.reset()
    model, inputs = tiny(model_type, layers=1)
    (model, patched), graphs = twins(model), []
    patched.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_agree(patched, model, inputs)
    assert "linear_cross_entropy" in graphs[0].code


@pytest.mark.parametrize("model_type", ["granite", "bert"])
def test_a_compiled_model_leaves_ignored_tokens_out_of_the_head(model_type, monkeypatch):
    torch.compiler.reset()
    model, inputs = tiny(model_type, layers=0)
    (model, patched), counts, project = twins(model), [], heads._project
    monkeypatch.setattr(heads, "_project", lambda y, *a: (counts.append(len(y)), project(y, *a)))
    patched.compile(backend="aot_eager", fullgraph=True)
    tokens = inputs["input_ids"].repeat(2, 1)
    for stride, stance in ((3, "default"), (2, "fail_on_recompile"), (1, "fail_on_recompile")):
        labels = tokens.where(torch.arange(tokens.shape[1]) % stride == 0, -100)
        with torch.compiler.set_stance(stance):
            assert_agree(patched, model, {"input_ids": tokens, "labels": labels})
    assert counts == [128, 256, 320]


@pytest.mark.cuda
def test_a_compiled_model_follows_its_labels_in_a_cuda_graph():
    torch.compiler.reset()
    model, inputs = tiny("bert", layers=0)
    (model, patched), tokens = twins(model.cuda()), inputs["input_ids"].repeat(2, 1).cuda()
    patched.compile(mode="reduce-overhead", fullgraph=True)
    for stride in (3, 4, 1, 2):
        labels = tokens.where(torch.arange(tokens.shape[1]).cuda() % stride == 0, -100)
        inputs = {"input_ids": tokens, "labels": labels}
        assert not zoo.differences(step(patched, inputs), step(model, inputs))


def test_the_loss_stays_fused_after_a_graph_break():
    torch.compiler.reset()
    model, inputs = tiny("granite", layers=0)
    (model, patched), graphs = twins(model), []
    patched.model.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    patched.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert not has_computed_logits(patched(**inputs)) and len(graphs) > 1
    assert_agree(patched, model, inputs)


def test_a_hook_on_a_module_above_the_head_gets_a_tensor():
    model, inputs = tiny("bert")
    model, patched = twins(model)
    for each in (model, patched):
        each.cls.predictions.register_forward_hook(lambda _, args, y: torch.Tensor.mul(y, 2))
    assert_agree(patched, model, inputs)


def test_a_loss_class_that_another_tool_replaced_is_called(monkeypatch):
    model, inputs = tiny("bert")
    model, patched = twins(model)
    source = __import__(type(model).__module__, fromlist=["*"])
    smoothed = lambda: torch.nn.CrossEntropyLoss(label_smoothing=0.5)  # noqa: E731
    monkeypatch.setattr(source, "CrossEntropyLoss", smoothed)
    assert_agree(patched, model, inputs)
    assert "linear_cross_entropy" not in ops_of(patched, **inputs)


def test_kinds_can_be_included_and_excluded():
    model, inputs = tiny("granite")
    patched = copy.deepcopy(model)
    assert set(tileops.patch(patched, include="norm").kinds.values()) == {"norm"}
    assert ops_of(patched, **inputs) == {"rms_norm"}
    report = tileops.patch(patched, exclude=["norm", "loss"])
    assert ops_of(patched, **inputs) == {"rope", "swiglu"}
    kinds = [line.split()[0] for line in str(report).splitlines()]
    assert kinds == ["mask", "mlp", "rope", "sample", "left"]
    assert_same(step(patched, inputs), step(model, inputs))
    with pytest.raises(ValueError, match=r"norm, mlp.* but got 'attention'"):
        tileops.patch(patched, include=["attention"])


@pytest.mark.parametrize("model_type", ["cohere", "gpt_oss", "qwen3_next", "bert"])
def test_kernels_serve_the_replacements_as_accurately_as_eager(gpu, model_type):
    model, inputs = tiny(model_type)
    model.config._experts_implementation = "eager"  # These are float32.
    model, patched = twins(model.to(gpu))
    inputs = {name: x.to(gpu) for name, x in inputs.items()}
    before = tileops.stats()
    assert_agree(patched, model, inputs)
    assert tileops.stats().declines == before.declines
    assert tileops.stats().launches > before.launches
