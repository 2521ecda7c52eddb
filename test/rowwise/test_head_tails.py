"""The loss that a compiled model calls, which leaves out the ignored tokens at its end."""

import pytest
import torch
from rowwise import plain
from rowwise.checks import classes, randn

from support.accuracy import assert_accurate, to_float64
from support.recorder import Recorder
from torch_tileops.layers import heads
from torch_tileops.layers.head_loss import waiting_for_targets

TOKENS, CLASSES, FEATURES = 600, 203, 32


@pytest.fixture(params=[heads.MAX_CHUNK, 256], ids=["one chunk", "chunks"])
def chunked(request, monkeypatch):
    monkeypatch.setattr(heads, "MAX_CHUNK", request.param)
    monkeypatch.setattr(heads, "MIN_CHUNK", request.param)


@pytest.fixture
def projected(monkeypatch):
    """The tokens of each product that makes logits."""
    counts, project = [], heads._project
    monkeypatch.setattr(heads, "_project", lambda y, *a: (counts.append(len(y)), project(y, *a)))
    return counts


def arguments(device, dtype, counted, ignore_index=-100):
    target = classes(device, CLASSES - 1, TOKENS)
    target[counted:] = target[1:counted:7] = ignore_index
    x, head = randn(device, dtype, TOKENS, FEATURES), randn(device, dtype, CLASSES, FEATURES) / 4
    return x, head, randn(device, dtype, CLASSES), target


def outcome(function, x, head, bias, target, trains_head=True, **options):
    leaves = [y.detach().requires_grad_(y is x or trains_head) for y in (x, head, bias)]
    loss = function(*leaves[:2], target, linear_bias=leaves[2], **options)
    return loss.detach(), *torch.autograd.grad(3 * loss, [y for y in leaves if y.requires_grad])


def assert_right(ours, args, **options):
    both = (outcome(plain.linear_cross_entropy, *a, **options) for a in (args, to_float64(args)))
    assert_accurate(ours, *both)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize(("counted", "computed"), [(1, 128), (128, 128), (257, 384), (590, TOKENS)])
def test_only_the_front_is_computed(
    counted, computed, trains_head, dtype, device, chunked, projected
):
    args = arguments(device, dtype, counted)
    options = {"trains_head": trains_head, "reduction": "sum"}
    assert_right(outcome(waiting_for_targets, *args, **options), args, **options)
    assert sum(projected) == computed


def test_options_are_honoured(device, chunked, projected):
    args = arguments(device, torch.bfloat16, 200, ignore_index=CLASSES - 1)
    options = {"ignore_index": CLASSES - 1, "label_smoothing": 0.1, "softcap": 5.0}
    assert_right(outcome(waiting_for_targets, *args, **options), args, **options)
    assert sum(projected) == 256


def test_no_token_that_counts_gives_zero_gradients(device, chunked):
    loss, *grads = outcome(waiting_for_targets, *arguments(device, torch.bfloat16, 0))
    assert loss.isnan() and not any(grad.any() for grad in grads)


def test_the_heads_op_keeps_the_shapes_that_a_graph_expects(device, chunked):
    with Recorder() as recorder:
        outcome(waiting_for_targets, *arguments(device, torch.bfloat16, 200))
    op, (key, tensors, *others), _ = recorder.calls[0]
    args = key, [x.detach() for x in tensors], *others
    torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("is_read", [(True, False), (False, True)])
def test_either_pass_may_be_the_one_that_does_not_wait(is_read, device, monkeypatch):
    """Inductor can capture one of them in a CUDA graph and not the other."""
    answers = list(is_read)
    monkeypatch.setattr("torch_tileops.layers.head_tails.can_be_read", lambda _: answers.pop(0))
    args = arguments(device, torch.bfloat16, 200)
    assert_right(outcome(waiting_for_targets, *args), args)
    assert not answers


@pytest.fixture
def compiled(request, monkeypatch):
    monkeypatch.setattr(heads, "MAX_CHUNK", 256)
    torch.compiler.reset()
    # PyTorch's keys lack that size, and whether a graph is retained.
    with torch.compiler.config.patch(cache_key_tag=request.node.name):
        yield torch.compile(waiting_for_targets, fullgraph=True)


def test_inductor_scales_the_weights_gradient_in_its_place(device, compiled, monkeypatch):
    places, finish = [], heads._Gradients.finish

    def noting_places(gradients):
        found = finish(gradients)
        places.extend(x.data_ptr() for x in found)
        return found

    monkeypatch.setattr(heads._Gradients, "finish", noting_places)
    args = arguments(device, torch.bfloat16, 500)
    ours = outcome(compiled, *args)
    assert_right(ours, args)
    assert ours[2].data_ptr() == places[1]

    loss, *grads = outcome(compiled, *arguments(device, torch.bfloat16, 0))
    assert loss.isnan() and not any(grad.any() for grad in grads)


def test_a_compiled_graph_that_is_retained_keeps_its_gradients(device, compiled):
    args = x, head, bias, target = arguments(device, torch.bfloat16, 500)
    leaves = [y.detach().requires_grad_() for y in (x, head, bias)]
    loss = compiled(*leaves[:2], target, linear_bias=leaves[2])
    for _ in range(2):
        grads = torch.autograd.grad(3 * loss, leaves, retain_graph=True)
        assert_right((loss.detach(), *grads), args)
