"""Inputs that no kernel takes get eager's answer."""

import numpy
import pytest
import torch

import torch_tileops as tileops
from support import KERNEL_DEVICE
from support.accuracy import assert_same

DEVICE = KERNEL_DEVICE or "cpu"
each_context = pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])


@each_context
def test_sparse_tensors(context):
    with context():
        x = torch.eye(4, device=DEVICE).to_sparse()
        assert_same(tileops.sum(x, [1]).to_dense(), torch.ones(4, device=DEVICE))
        assert tileops.sum(x.to_sparse_csr()) == 4


@each_context
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout, context):
    device = "cpu" if layout is torch.strided else DEVICE  # Eager has no other kernel for that one.
    with context():
        pieces = [torch.ones(rows, 3, device=device) for rows in (2, 5)]
        x = torch.nested.nested_tensor(pieces, layout=layout)
        assert_same(tileops.sum(x, [-1], True).unbind(), [y.sum(-1, True) for y in pieces])


def test_a_numpy_dimension_counts_and_a_bool_does_not():
    x = torch.randn(4, 64, device=DEVICE)
    assert_same(tileops.amax(x, numpy.int64(0)), x.amax(0))
    with pytest.raises(TypeError, match="bool"):
        tileops.sum(x, True)


def test_conjugate_views_and_their_gradients():
    x = torch.randn(3, 5, dtype=torch.cfloat, device=DEVICE, requires_grad=True)
    ours, eager = tileops.sum(x.conj(), 1), x.conj().sum(1)
    assert_same(ours, eager)
    assert_same(*(torch.autograd.grad(y.abs().sum(), x) for y in (ours, eager)))


def test_aminmax_has_a_gradient_even_where_eager_has_none():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tuple(tileops.aminmax(x, dim=1)), x)
