"""`cross_entropy` and `linear_cross_entropy`: their options, corners and chunks."""

import math

import pytest
import torch
from rowwise import plain
from rowwise.checks import check_call, classes, randn
from torch.nn import functional as F

import torch_tileops as tileops
from support import offset_copy, start_python
from support.accuracy import assert_same
from torch_tileops.layers import heads as chunking

each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])

OPTIONS = {
    "plain": {},
    "weighted": {"weight": True},
    "smoothed": {"label_smoothing": 0.1},
    "weighted and smoothed": {"weight": True, "label_smoothing": 0.3},
    "capped": {"softcap": 5.0, "out_dtype": torch.float32},
    "everything": {"weight": True, "label_smoothing": 0.1, "softcap": 5.0, "ignore_index": 2},
}


def options_for(kind, count, dtype, device):
    options = dict(OPTIONS[kind])
    if "weight" in options:
        options["weight"] = (torch.rand(count, device=device) + 0.5).to(dtype)
    return options | {"frozen": [options.get("weight")]}


def targets(device, count, rows, ignored=-100):
    target = classes(device, count, rows)
    target[0], target[-1], target[2::5] = 0, count - 1, ignored
    return target


@each_reduction
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("shape", [(67, 1000), (23, 20011)], ids=str)
def test_every_option(shape, kind, reduction, device):
    x, options = (
        3 * randn(device, torch.bfloat16, *shape),
        options_for(kind, shape[1], torch.bfloat16, device),
    )
    target = targets(device, shape[1], shape[0], options.get("ignore_index", -100))
    check_call("cross_entropy", x, target, reduction=reduction, **options)


@pytest.mark.parametrize("kind", ["plain", "weighted and smoothed"])
def test_large_logits_do_not_cancel(kind, device):
    x = randn(device, torch.float32, 67, 1000) + 1e4
    options = options_for(kind, 1000, x.dtype, device)
    check_call("cross_entropy", x, targets(device, 1000, 67), reduction="none", **options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_many_rows_are_added_in_stages(reduction, device):
    x = randn(device, torch.bfloat16, 20_000, 8)
    target = targets(device, 8, 20_000)
    check_call("cross_entropy", x, target, reduction=reduction, out_dtype=torch.float32)


def test_shifted_logits_of_a_batch_are_read_in_place(device):
    logits, labels = randn(device, torch.bfloat16, 3, 9, 1000), classes(device, 1000, 3, 9)
    check_call("cross_entropy", logits[:, :-1].transpose(1, 2), labels[:, 1:])


def test_classes_along_a_middle_dimension(device):
    logits, labels = randn(device, torch.bfloat16, 2, 21, 9, 15), classes(device, 21, 2, 9, 15)
    check_call("cross_entropy", logits, labels, reduction="none")


@each_reduction
@pytest.mark.parametrize("rows", [0, 5])
def test_with_no_target_that_counts_the_gradient_is_zero(rows, reduction, device):
    x = randn(device, torch.float32, rows, 40).requires_grad_()
    head = torch.eye(40, device=device, requires_grad=True)
    target = torch.full((rows,), -100, device=device)
    for loss, inputs in (
        (tileops.cross_entropy(x, target, reduction=reduction), [x]),
        (tileops.linear_cross_entropy(x, head, target, reduction=reduction), [x, head]),
    ):
        assert_same(loss, F.cross_entropy(x, target, reduction=reduction))
        assert not any(grad.any() for grad in torch.autograd.grad(loss.sum(), inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("target", [1000, 2**32 + 1])
def test_a_target_out_of_range_stops_with_an_assertion(target):
    process = start_python(f"""
        import torch, torch_tileops as tileops
        x, target = torch.ones(2, 1000, device="cuda"), torch.tensor([3, {target}], device="cuda")
        with tileops.mode("force"):
            print(tileops.cross_entropy(x, target).item())
    """)
    output, _ = process.communicate(timeout=300)
    assert process.returncode and "target is not a class" in output and "assert" in output


def test_a_loss_scale_reaches_the_gradients_of_unlikely_classes_in_float16(device):
    x, weight = torch.ones(32, 8, device=device), torch.zeros(4096, 8, device=device)
    weight[2048:] = math.log(1e-8 * 2048) / 8
    x, weight, target = x.half(), weight.half().requires_grad_(), classes(device, 2048, 32)
    found = []
    for function in (tileops.linear_cross_entropy, plain.linear_cross_entropy):
        loss = function(x, weight, target, out_dtype=torch.float32)
        found.append(torch.autograd.grad(65536 * loss, weight)[0][2048:].float())
    assert found[1].min() > 0
    torch.testing.assert_close(*found, rtol=0.01, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_head_takes_any_leading_dimensions(reduction, device):
    x, weight = (randn(device, torch.float32, *shape) for shape in ((2, 5, 16), (33, 16)))
    target = classes(device, 33, 2, 5)
    found = []
    for shape in ((2, 5), (10,)):
        flat = x.requires_grad_().view(*shape, 16), weight, target.view(shape)
        loss = tileops.linear_cross_entropy(*flat, reduction=reduction)
        assert loss.shape == (shape if reduction == "none" else ())
        found.append((loss.flatten(), *torch.autograd.grad(loss.sum(), x)))
    torch.testing.assert_close(*found)


def test_masked_classes_and_the_ignore_index_of_each_call(device):
    x, target = randn(device, torch.bfloat16, 67, 1000), classes(device, 3, 67)
    x[:, 3:] = -torch.inf
    for ignore_index in (0, 1, -100):
        check_call("cross_entropy", x, target, ignore_index=ignore_index, reduction="none")


def test_probability_targets_are_left_to_eager(device):
    x, target = randn(device, torch.float32, 4, 9), torch.rand(4, 9, device=device)
    assert "class indices" in tileops.explain("cross_entropy", x, target, arch="sm_90").reason
    with tileops.mode("auto"):
        check_call("cross_entropy", x, target, softcap=3.0)
        check_call("linear_cross_entropy", x, randn(device, torch.float32, 9, 9), target)


@pytest.mark.parametrize("softcap", [0.0, -1.0, float("inf"), float("nan")])
def test_a_softcap_must_be_positive(softcap, device):
    x = randn(device, torch.float32, 4, 9)
    with pytest.raises(ValueError, match="softcap must be a positive number"):
        tileops.cross_entropy(x, classes(device, 9, 4), softcap=softcap)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "chunk_size", lambda *_: 16)


def head_and_tokens(device, dtype, tokens, count=203, features=32):
    x = offset_copy(randn(device, dtype, tokens, features), 0)
    return x, randn(device, dtype, count, features) / 4, targets(device, count, tokens, 2)


@each_reduction
@pytest.mark.parametrize("kind", ["plain", "everything", "capped"])
@pytest.mark.parametrize("tokens", [13, 100])
def test_chunks_give_the_whole_loss(tokens, kind, reduction, device, short_chunks):
    options = options_for(kind, 203, torch.bfloat16, device)
    if kind != "plain":
        options["linear_bias"] = randn(device, torch.bfloat16, 203)
    args = head_and_tokens(device, torch.bfloat16, tokens)
    check_call("linear_cross_entropy", *args, reduction=reduction, **options)


@pytest.mark.parametrize("chunks", [2, chunking.FEW_CHUNKS, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_error_does_not_grow_with_the_number_of_chunks(dtype, chunks, device, short_chunks):
    x, head, target = head_and_tokens(device, dtype, chunks * 16, count=24)
    check_call(
        "linear_cross_entropy", x + 1, head, target, linear_bias=torch.zeros_like(head[:, 0])
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_with_odd_rows_is_padded_in_slices(dtype, device, short_chunks, monkeypatch):
    monkeypatch.setattr(chunking, "PADDED_ELEMENTS", 1)
    x, head, target = head_and_tokens(device, dtype, 40, features=35)
    check_call("linear_cross_entropy", x, head, target)
    check_call("linear_cross_entropy", x, head, target, linear_bias=head[:, 0].clone())


def test_only_the_last_backward_scales_the_saved_gradients_in_place(device, short_chunks):
    x, head, target = head_and_tokens(device, torch.bfloat16, 40)
    inputs = x.requires_grad_(), head.requires_grad_()
    loss = tileops.linear_cross_entropy(*inputs, target)
    saved = {t.data_ptr() for t in loss.grad_fn.saved_tensors if t is not None}
    first = torch.autograd.grad(3 * loss, inputs, retain_graph=True)
    (3 * loss).backward()
    assert all(map(torch.equal, first, (x.grad, head.grad))) and head.grad.any()
    assert head.grad.data_ptr() in saved and first[1].data_ptr() not in saved


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("softcap", "spread"), [(30.0, 1), (30.0, 20), (2.0, 20), (1e4, 1)])
def test_capped_16_bit_logits_are_as_accurate_as_eagers(softcap, spread, dtype, device):
    x = (spread * torch.randn(64, 1001, device=device)).to(dtype)
    for target in (targets(device, 1001, 64, 2), x.argmax(1)):
        check_call("cross_entropy", x, target, softcap=softcap, reduction="none")


def test_a_frozen_weight_gets_no_buffer_and_no_logits_are_kept(device, short_chunks):
    x, head, target = head_and_tokens(device, torch.bfloat16, 100)
    check_call("linear_cross_entropy", x, head, target, frozen=[head])
    loss = tileops.linear_cross_entropy(x.requires_grad_(), head, target)
    saved = [t.shape for t in loss.grad_fn.saved_tensors if t is not None and t is not head]
    assert set(saved) == {x.shape, target.shape, ()}


def test_a_scaled_float16_loss_keeps_small_gradients(device, short_chunks):
    x, head, target = head_and_tokens(device, torch.float16, 2048, count=1000, features=8)
    grads = []
    for function, dtype in ((tileops, torch.float16), (plain, torch.float64)):
        weight = head.to(dtype).detach().requires_grad_()
        loss = function.linear_cross_entropy(
            x.to(dtype), weight, target % 2, out_dtype=torch.float32
        )
        grads += torch.autograd.grad(loss * 2**14, weight)
    assert (grads[0][2:] - grads[1][2:]).norm() < 2e-3 * grads[1][2:].norm()


@pytest.mark.parametrize("size", [1e-5, 1e5])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_weights_far_from_one_do_not_leave_the_range_of_float16(size, smoothing, device):
    args, weight = (
        head_and_tokens(device, torch.float16, 13),
        torch.full((203,), size, device=device),
    )
    options = {"label_smoothing": smoothing, "out_dtype": torch.float32, "frozen": [weight]}
    check_call("linear_cross_entropy", *args, weight=weight, **options)


def test_targets_that_count_but_weigh_nothing_give_nan_as_in_eager(device):
    x, head, target = head_and_tokens(device, torch.float32, 13)
    weight = torch.zeros_like(head[:, 0])
    loss = tileops.linear_cross_entropy(x.requires_grad_(), head, target, weight=weight)
    assert loss.isnan() and torch.autograd.grad(loss, x)[0].isnan().all()


@pytest.mark.cuda
def test_under_autocast_float32_parameters_get_float32_gradients(gpu, short_chunks):
    x, head, target = (
        t.requires_grad_(t.is_floating_point()) for t in head_and_tokens(gpu, torch.float32, 100)
    )
    with torch.autocast("cuda", torch.bfloat16):
        losses = [module.linear_cross_entropy(x, head, target) for module in (tileops, plain)]
    ours, eager = ((loss, *torch.autograd.grad(loss, [x, head])) for loss in losses)
    for got, wanted in zip(ours, eager, strict=True):
        assert got.dtype == torch.float32 and (got - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.cuda
def test_the_losses_never_wait_for_the_gpu(gpu):
    x, head, target = head_and_tokens(gpu, torch.bfloat16, 100)
    x.requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = tileops.cross_entropy(x @ head.T, target) + tileops.linear_cross_entropy(
            x, head, target
        )
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


def test_bad_shapes_raise_a_clear_error(device):
    x, head, target = head_and_tokens(device, torch.float32, 6)
    with pytest.raises(RuntimeError, match=r"must be \(\.\.\., features\)"):
        tileops.linear_cross_entropy(x[0, 0], head, target)
    with pytest.raises(RuntimeError, match=r"linear_bias must be \[203\]"):
        tileops.linear_cross_entropy(x, head, target, linear_bias=head[0])
    with pytest.raises(ValueError, match="batch_size"):
        tileops.linear_cross_entropy(x, head, target[1:])
