"""What a causal language model does with its labels, and what it returns."""

import copy

import pytest
import torch
import transformers
from integrations.patching.models import (
    VOCABULARY,
    assert_same,
    batch,
    calls_of,
    gradients,
    ops_of,
    step,
    tiny_model,
    twins,
)

import torch_tileops as tileops

SHIFTED = torch.arange(24).view(2, 12)


@pytest.mark.parametrize("keep_logits", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": SHIFTED},
        {"shift_labels": SHIFTED, "ignore_index": 5, "num_items_in_batch": 7},
        {"shift_labels": SHIFTED[:, :3].contiguous(), "logits_to_keep": 3},
        {"shift_labels": SHIFTED[:, :2].contiguous(), "logits_to_keep": torch.tensor([1, 7])},
        {"position_ids": torch.stack([torch.arange(12), torch.arange(12) % 5]), "use_cache": False},
    ],
    ids="+".join,
)
def test_arguments_are_honoured(arguments, keep_logits):
    model, patched = twins(tiny_model("gemma2"), keep_logits=keep_logits)
    inputs = batch() | arguments
    assert_same(step(patched, inputs), step(model, inputs))


def test_labels_may_be_passed_by_position():
    (model, patched), (tokens, labels) = twins(tiny_model()), batch().values()
    args = tokens, None, None, None, None, labels
    torch.testing.assert_close(patched(*args).loss, model(*args).loss)
    assert "linear_cross_entropy" in ops_of(patched, *args)
    with pytest.raises(TypeError, match="multiple values"):
        patched(*args, input_ids=tokens)


@pytest.mark.parametrize(("counted", "rows"), [(1, 128), (100, 256), (200, 512), (249, 512)])
def test_ignored_tokens_stay_out_of_the_head(counted, rows):
    (model, patched), inputs = twins(tiny_model()), batch(2, 256)
    inputs["labels"][:, :-counted] = -100
    assert_same(step(patched, inputs), step(model, inputs))
    assert len(dict(calls_of(patched, **inputs))["linear_cross_entropy"][1][0]) == rows


def test_a_batch_without_labels_has_zero_gradients():
    (_, patched), inputs = twins(tiny_model()), batch(2, 256)
    inputs["labels"].fill_(-100)
    assert step(patched, inputs)["loss"].isnan()
    results = step(patched, inputs | {"num_items_in_batch": 3})
    assert not any(result.any() for result in results.values())


def test_labels_of_another_shape_are_an_error():
    _, patched = twins(tiny_model())
    labels = torch.full((2, 200), -100)
    with pytest.raises((ValueError, RuntimeError), match="size"):
        patched(batch(2, 256)["input_ids"], labels=labels)


def test_one_position_for_all_tokens_of_a_sample_is_honoured():
    (model, patched), inputs = twins(tiny_model()), batch()
    inputs |= {"position_ids": torch.tensor([[3], [5]]), "attention_mask": torch.ones(2, 12)}
    assert_same(step(patched, inputs), step(model, inputs))
    assert "rope" in ops_of(patched, **inputs)


@pytest.mark.skipif(
    not hasattr(transformers.modeling_utils, "slice_logits_to_keep"), reason="an older Transformers"
)
@pytest.mark.parametrize("kept", [torch.tensor([[1, 7], [0, 4]]), SHIFTED % 6 == 0])
def test_each_sample_may_keep_other_tokens(kept):
    model, patched = twins(tiny_model())
    inputs = batch() | {"logits_to_keep": kept, "shift_labels": SHIFTED[:, :2].contiguous()}
    assert_same(step(patched, inputs), step(model, inputs))
    torch.testing.assert_close(patched(**inputs).logits, model(**inputs).logits)


def test_the_switch_keeps_the_logits_and_their_gradient():
    (model, patched), inputs = twins(tiny_model()), batch()
    assert tileops.patch(patched, keep_logits=True).replaced[""] == "cross_entropy"
    for each in (model, patched):
        output = each(**inputs)
        (output.loss + output.logits.square().mean()).backward()
    assert_same(gradients(patched), gradients(model))


def test_training_without_labels_returns_logits():
    (model, patched), tokens = twins(tiny_model()), batch()["input_ids"]
    torch.testing.assert_close(patched(tokens).logits, model(tokens).logits)


def test_a_loss_function_of_the_users_is_called():
    (model, patched), inputs = twins(tiny_model()), batch()
    model.loss_function = patched.loss_function = lambda logits, **_: logits.square().mean()
    assert_same(step(patched, inputs), step(model, inputs))
    assert "loss_function" in tileops.patch(patched).left[""]


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def wrap(head):
    inner = head.forward
    head.forward = lambda x: 2 * inner(x)


HEAD_CHANGES = {
    "hook": lambda head: head.register_forward_hook(lambda _, args, y: 2 * y),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda head: head.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "backward pre-hook": lambda head: head.register_full_backward_pre_hook(
        lambda _, dy: (2 * dy[0],)
    ),
    "wrapper": wrap,
    "subclass": lambda head: setattr(head, "__class__", Doubling),
    "parametrization": torch.nn.utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("change", HEAD_CHANGES)
def test_a_head_that_changes_after_the_patch_is_called(change):
    (model, patched), inputs = twins(tiny_model()), batch()
    for each in (model, patched):
        HEAD_CHANGES[change](each.lm_head)
    assert_same(step(patched, inputs), step(model, inputs))
    assert "linear_cross_entropy" not in ops_of(patched, **inputs)
    assert "lm_head has a hook" in tileops.patch(patched).replaced[""]


def test_a_head_whose_class_was_changed_is_called(monkeypatch):
    (model, patched), inputs, forward = twins(tiny_model()), batch(), torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: 2 * forward(self, x))
    assert_same(step(patched, inputs), step(model, inputs))


def test_a_global_hook_sees_every_module():
    (model, patched), inputs = twins(tiny_model()), batch()
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        model(**inputs), patched(**inputs)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_a_new_head_with_a_bias_is_fused():
    (model, patched), inputs = twins(tiny_model()), batch()
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    patched.lm_head = copy.deepcopy(model.lm_head)
    assert_same(step(patched, inputs), step(model, inputs))
    assert "linear_cross_entropy" in ops_of(patched, **inputs)


@pytest.mark.cuda
def test_a_training_step_can_be_captured_in_a_graph():
    (model, patched), inputs = twins(tiny_model().cuda().bfloat16()), batch(2, 256, "cuda")
    inputs["labels"][:, :200] = -100

    def loss_and_gradient(model):
        loss = model(**inputs).loss
        return loss.detach(), *torch.autograd.grad(loss, model.lm_head.weight)

    loss_and_gradient(patched)
    graph, before = torch.cuda.CUDAGraph(), tileops.stats().launches
    with torch.cuda.graph(graph):
        results = loss_and_gradient(patched)
    assert tileops.stats().launches > before
    inputs["labels"].copy_(inputs["input_ids"])
    graph.replay()
    for got, wanted in zip(results, loss_and_gradient(model), strict=True):
        assert (got - wanted).norm() < 0.03 * wanted.norm()
