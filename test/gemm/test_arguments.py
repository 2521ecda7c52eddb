"""Arguments, errors, gradients and tracing. Without a GPU these run on the eager path."""

import itertools

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import torch_tileops as tileops
from support import meta
from support.accuracy import assert_same
from support.opinfo import maker

CALLS = {
    "mm": (torch.mm, [(5, 7), (7, 6)]),
    "bmm": (torch.bmm, [(2, 5, 7), (2, 7, 6)]),
    "addmm": (torch.addmm, [(6,), (5, 7), (7, 6)]),
    "linear": (functional.linear, [(2, 5, 7), (6, 7), (6,)]),
}


def whole_numbers(shapes, device, dtype=torch.bfloat16):
    """Products of these are exact, so results and gradients can be compared for equality."""
    return [torch.randint(-2, 3, shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize("name", CALLS)
def test_each_subset_of_the_inputs_gets_its_gradients(name, device):
    eager, shapes = CALLS[name]
    for flags in itertools.product((False, True), repeat=len(shapes)):
        if any(flags):
            inputs = list(map(torch.Tensor.requires_grad_, whole_numbers(shapes, device), flags))
            wanted = list(itertools.compress(inputs, flags))
            ours, theirs = getattr(tileops, name)(*inputs), eager(*inputs)
            (grad,) = whole_numbers([ours.shape], device)
            assert_same(*(torch.autograd.grad(y, wanted, grad) for y in (ours, theirs)))


def test_a_gradient_has_the_layout_of_its_operand(device):
    a, w = (x.requires_grad_() for x in whole_numbers([(5, 7), (6, 7)], device))
    of_a, of_w = torch.autograd.grad(tileops.mm(a, w.t()).sum(), (a, w))
    assert of_a.is_contiguous() and of_w.is_contiguous()


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm"])
def test_a_float32_result_has_gradients_in_the_operands_dtype(name, device):
    eager, shapes = CALLS[name]
    inputs = [x.requires_grad_() for x in whole_numbers(shapes, device)]
    ours = getattr(tileops, name)(*inputs, out_dtype=torch.float32)
    theirs = eager(*(x.float() for x in inputs))
    assert_same(ours, theirs)
    assert_same(*(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs)))
    torch.library.opcheck(getattr(torch.ops.tileops, name).dtype, (*inputs, torch.float32))


def test_a_weight_gradient_adds_up_over_chunks_in_float32(device):
    grad, x = whole_numbers([(512, 33), (512, 16)], device)
    total = torch.full((33, 16), 2.0**20, device=device)
    for rows in torch.arange(512).chunk(8):
        total = tileops.addmm(total, grad[rows].t(), x[rows], torch.float32)
    assert_same(total, 2.0**20 + grad.float().t() @ x.float())


@pytest.mark.parametrize("factor", [np.float32(2), np.int64(2), torch.tensor(2.0)], ids=repr)
def test_numpy_scalars_and_0d_tensors_are_valid_factors(factor, device):
    inputs = whole_numbers(CALLS["addmm"][1], device)
    for factors in ({"alpha": factor}, {"beta": factor}):
        assert_same(tileops.addmm(*inputs, **factors), torch.addmm(*inputs, **factors))


def test_a_vector_is_a_valid_input_or_weight_of_linear(device):
    for shapes in ([(7,), (6, 7), (6,)], [(3, 5, 7), (7,)], [(7,), (7,)], [(5, 7), (6, 7), (5, 1)]):
        inputs = [x.requires_grad_() for x in whole_numbers(shapes, device)]
        ours, theirs = tileops.linear(*inputs), functional.linear(*inputs)
        assert_same(ours, theirs)
        assert_same(*(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs)))


def test_autocast_brings_a_float32_weight_to_a_kernel(device):
    x, weight, bias = whole_numbers(CALLS["linear"][1], device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = tileops.linear(x, weight.requires_grad_(), bias)
        assert_same(y, functional.linear(x, weight, bias))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(5, 7), (8, 6)]),
        ("mm", [(7,), (7, 6)]),
        ("bmm", [(2, 5, 7), (3, 7, 6)]),
        ("bmm", [(5, 7), (7, 6)]),
        ("addmm", [(5,), (5, 7), (7, 6)]),
        ("addmm", [(1, 5, 6), (5, 7), (7, 6)]),
        ("linear", [(5, 7), (6, 8)]),
        ("linear", [(5, 7), (6, 7), (5,)]),
        ("linear", [(), (6, 7)]),
    ],
    ids=str,
)
def test_shapes_that_do_not_fit_raise_eagers_error(name, shapes, device):
    inputs = whole_numbers(shapes, device)
    with pytest.raises(RuntimeError) as eager:
        CALLS[name][0](*inputs)
    with pytest.raises(RuntimeError) as ours:
        getattr(tileops, name)(*inputs)
    assert str(ours.value) == str(eager.value)


def test_dtypes_that_do_not_fit_raise(device):
    a, b = whole_numbers(CALLS["mm"][1], device)
    for call in (lambda: tileops.mm(a, b.half()), lambda: tileops.mm(a, b, torch.float16)):
        with pytest.raises(RuntimeError) as raised:
            call()
        assert not isinstance(raised.value, tileops.Declined)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wider_operands_are_left_to_eager(dtype, device):
    with tileops.mode("force"):
        square = meta(8, 8, dtype=dtype)
        assert str(dtype) in tileops.explain("mm", square, square, arch="sm_90").reason
    a, b = (maker(device, dtype)(*shape) for shape in CALLS["mm"][1])
    with tileops.mode("auto"):
        assert_same(tileops.mm(a, b), a @ b)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm"])
def test_out_is_filled_by_eager(name, device):
    eager, shapes = CALLS[name]
    inputs = whole_numbers(shapes, device)
    out = torch.empty_like(eager(*inputs))
    with tileops.mode("auto"):
        assert getattr(tileops, name)(*inputs, out=out) is out
    assert_same(out, eager(*inputs))


@pytest.mark.parametrize("name", CALLS)
def test_five_sizes_compile_once_with_their_gradients(name, device):
    eager, shapes = CALLS[name]
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(tileops, name), backend=counter, fullgraph=True, dynamic=True)
    for extra in range(5):
        grown = [tuple(size + extra for size in shape) for shape in shapes]
        inputs = [x.requires_grad_() for x in whole_numbers(grown, device)]
        results = compiled(*inputs), eager(*inputs)
        assert_same(*results)
        assert_same(*(torch.autograd.grad(y.sum(), inputs) for y in results))
    assert counter.frame_count == 1
