"""Every op on the addresses, shapes and values that kernel libraries tend to get wrong."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_tileops as tileops
from support import as_tuple, offset_copy
from support.accuracy import assert_same
from support.entries import assert_close, each_entry, example, maker_for, resized_example


def check(entry, args, kwargs):
    assert_close(entry.ours(*args, **kwargs), entry.eager(*args, **kwargs))


@each_entry
def test_a_plan_is_not_reused_at_another_alignment(entry, gpu):
    make = maker_for(entry, gpu)
    args, kwargs = entry.example(
        lambda *shape, **options: make(*(16 if n == 10 else n for n in shape), **options)
    )
    args = [[16] if arg == [10] else arg for arg in args]
    for offset in (0, 1):
        moved = tree_map_only(torch.Tensor, lambda x, offset=offset: offset_copy(x, offset), args)
        check(entry, moved, kwargs)


@each_entry
def test_more_rows_than_a_grids_second_dimension_allows(entry, gpu):
    args, kwargs = resized_example(entry, gpu, 70_000)
    check(entry, args, kwargs)


@each_entry
def test_a_dimension_of_size_one_may_have_any_stride(entry, gpu):
    (x, *rest), kwargs = resized_example(entry, gpu, 1)
    for stride in (0, 3, 2**40):
        strides = [stride if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
        ours = entry.ours(x.as_strided(x.shape, strides), *rest, **kwargs)
        assert_close(ours, entry.eager(x, *rest, **kwargs))


@each_entry
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_no_rows(entry, device):
    args, kwargs = resized_example(entry, device, 0)
    with tileops.mode("auto"):
        assert_same(entry.ours(*args, **kwargs), entry.eager(*args, **kwargs))


@each_entry
def test_an_expanded_input_and_the_gradient_of_a_sum(entry, device):
    ours, eager, x = example(entry, device)
    row = x[:1].clone().requires_grad_(x.is_floating_point() and not entry.name.endswith("_"))
    got, wanted = (as_tuple(f(row.expand(x.shape))) for f in (ours, eager))
    assert_close(got, wanted)
    if wanted[0].requires_grad and entry.name != "aminmax":  # Older PyTorch has none for it.
        grads = [torch.autograd.grad(ys[0].sum(), row)[0].float() for ys in (got, wanted)]
        torch.testing.assert_close(*grads, rtol=0.02, atol=0.01)


@each_entry
def test_a_negative_bit_is_resolved(entry, device):
    ours, eager, x = example(entry, device)
    assert_close(ours(torch._neg_view(-x)), eager(x))


@each_entry
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["sparse", "nested"])
def test_other_layouts_get_eagers_answer_or_an_error(entry, layout, device):
    ours, eager, x = example(entry, device)
    x = x.to_sparse() if layout == "sparse" else torch.nested.nested_tensor(list(x))

    def dense(function):
        results = as_tuple(function(x))
        return tuple(torch.stack(y.unbind()) if y.is_nested else y.to_dense() for y in results)

    with tileops.mode("auto"):
        try:
            wanted = dense(eager)
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError)):
                dense(ours)
        else:
            assert_close(dense(ours), wanted)


@each_entry
def test_one_nan_reaches_the_results_that_it_reaches_in_eager(entry, gpu):
    if entry.name == "sample":
        pytest.skip("NaN stops it with an assertion")
    ours, eager, x = example(entry, gpu)
    for place in (0, x.numel() // 2, -1):
        spoiled = x.contiguous().clone()
        spoiled.view(-1)[place] = math.nan
        got, wanted = (as_tuple(f(spoiled)) for f in (ours, eager))
        assert_same(*(tuple(y.isnan() for y in ys) for ys in (got, wanted)))


@pytest.mark.parametrize(
    "call",
    [
        *[lambda ops, x, n=n: getattr(ops, n)(x, 1) for n in "sum prod amax any".split()],
        *[lambda ops, x, n=n: getattr(ops, n)(x, 0) for n in ("sum", "all", "count_nonzero")],
        lambda ops, x: ops.mean(x, 1, dtype=torch.float32),
        lambda ops, x: ops.add(x, 2.0),
        lambda ops, x: ops.eq(x, x.flip(0)),
        lambda ops, x: ops.logical_and(x, x.flip(0)),
        lambda ops, x: ops.where(x, 1.0, 2.0),
    ],
)
def test_any_byte_but_zero_is_true(call, gpu):
    data = torch.randint(4, (67, 1000), dtype=torch.uint8, device=gpu) * 64
    torch.testing.assert_close(call(tileops, data.view(torch.bool)), call(torch, data != 0))


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.int32, lambda ops, x, n: ops.add(x, x, alpha=2**31 if n else 2)),
        (torch.int8, lambda ops, x, n: ops.sub(x, x, alpha=300 if n else 2)),
        (torch.float32, lambda ops, x, n: ops.add(x, x, alpha=1e39 if n else 2.0)),
        (torch.int8, lambda ops, x, n: ops.where(x > 0, x, 300 if n else 2)),
        (torch.float16, lambda ops, x, n: ops.where(x > 0, x, 1e6 if n else 2.0)),
        (torch.float16, lambda ops, x, n: ops.addmm(x, x, x, alpha=1e39 if n else 2.0)),
    ],
)
def test_a_number_that_overflows_does_what_it_does_in_eager(dtype, call, gpu):
    x = torch.ones(64, 64, dtype=dtype, device=gpu)
    assert_same(call(tileops, x, False), call(torch, x, False))  # The plan is then cached.
    with tileops.mode("auto"):
        call(tileops, x, False)
        try:
            wanted = call(torch, x, True)
        except RuntimeError as error:
            with pytest.raises(RuntimeError, match=str(error)[:30]):
                call(tileops, x, True)
        else:
            assert_same(call(tileops, x, True), wanted)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "argmax", "var", "any", "logsumexp"])
def test_reductions_take_numpys_names(name, device):
    x = torch.randn(4, 6, device=device)
    ours, eager = (getattr(ops, name)(x, axis=1, keepdims=True) for ops in (tileops, torch))
    torch.testing.assert_close(ours, eager)
    with pytest.raises(TypeError):
        getattr(tileops, name)(x, axes=1)
