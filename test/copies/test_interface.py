"""Aliasing, overlap, the version counter, gradients and tracing."""

import pytest
import torch

import torch_tileops as tileops
from support.accuracy import assert_same

each_form = pytest.mark.parametrize("copy_", [tileops.copy_, torch.ops.tileops.copy_])
each_mask = pytest.mark.parametrize("masked", [False, True])


def mask_for(x, masked):
    return torch.rand(x.shape, device=x.device) < 0.5 if masked else None


def eager_copy(dst, src, mask):
    return dst.copy_(src if mask is None else torch.where(mask, src.to(dst.dtype), dst))


def test_only_contiguous_returns_its_input(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    assert tileops.contiguous(x) is x and torch.ops.tileops.contiguous(x) is x
    assert tileops.cast(x, x.dtype).data_ptr() != x.data_ptr() != tileops.clone(x).data_ptr()
    last = tileops.contiguous(x, memory_format=torch.channels_last)
    assert last.is_contiguous(memory_format=torch.channels_last) and torch.equal(last, x)
    assert tileops.clone(last).stride() == tileops.cast(last, torch.half).stride() == last.stride()
    with pytest.raises(RuntimeError, match="required rank 4 tensor"):
        tileops.clone(x[0], memory_format=torch.channels_last)


@each_form
@each_mask
def test_overlap_raises_what_eager_raises(copy_, masked, device):
    x = torch.arange(64.0, device=device)
    with pytest.raises(RuntimeError, match="some elements of the input tensor and the written-to"):
        copy_(x[1:], x[:-1], mask_for(x[1:], masked))
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        copy_(x[:1].expand(8), x[8:16], mask_for(x[:8], masked))
    copy_(x, x.view(64), mask_for(x, masked))
    assert x.tolist() == list(range(64))


@each_form
@each_mask
def test_a_write_bumps_the_version(copy_, masked, device):
    x = torch.randn(8, device=device, requires_grad=True)
    saved = torch.randn(8, device=device)
    loss = (x * saved).sum()
    copy_(saved, torch.ones(8, device=device), mask_for(x, masked))
    assert saved._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_mask
def test_a_leaf_is_rejected_before_it_is_written(masked, device):
    x = torch.zeros(8, device=device, requires_grad=True)
    for dst in (x, x[2:]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            tileops.copy_(dst, torch.ones_like(dst), mask_for(dst, masked))
    assert not x.any()
    with torch.no_grad():
        assert tileops.copy_(x, 3.0).tolist() == [3] * 8


@each_mask
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_flow_through_a_copy_into_a_view(masked, compiled, device):
    base = torch.randn(6, 8, device=device, requires_grad=True)
    src = torch.randn(4, device=device, dtype=torch.float64, requires_grad=True)
    mask, weights = mask_for(base[:, :4], masked), torch.randn(6, 8, device=device)

    def run(copy_, base, src):
        result = base * 2
        copy_(result[:, 2:6], src, mask)
        return result

    ours = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    results = ours(tileops.copy_, base, src), run(eager_copy, base, src)
    assert_same(*results)
    torch.testing.assert_close(
        *[torch.autograd.grad(y, (base, src), weights) for y in results], rtol=1e-5, atol=1e-5
    )


@each_mask
def test_a_compiled_copy_writes_to_the_argument(masked, device):
    torch._dynamo.reset()
    compiled = torch.compile(tileops.copy_, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (7, 16, 33):
            dst, src = (torch.randn(length, device=device) for _ in range(2))
            mask = mask_for(dst, masked)
            expected = eager_copy(dst.clone(), src, mask)
            compiled(dst, src, mask)
            assert torch.equal(dst, expected)


def test_a_number_wraps_as_in_eager(device):
    dst = torch.zeros(3, dtype=torch.int8, device=device)
    assert tileops.copy_(dst, 300).tolist() == [44] * 3


def test_bad_shapes_and_masks_are_rejected(device):
    dst, src = torch.zeros(4, device=device), torch.ones(2, 4, device=device)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        tileops.copy_(dst, src)
    with pytest.raises(RuntimeError, match="number of sizes provided"):
        tileops.copy_(dst, src[0], src > 0)
    with pytest.raises(TypeError, match=r"takes a bool mask, but got torch\.float32"):
        tileops.copy_(dst, src[0], src[0])
    assert not dst.any()


def test_lazy_views_are_resolved(device):
    z = torch.randn(8, dtype=torch.complex64, device=device)
    assert torch.equal(tileops.clone(z.conj()), z.conj())
    assert torch.equal(tileops.cast(z.conj().imag, torch.float64), -z.imag.double())
    for view, src in ((torch.conj, z), (lambda x: x.conj().imag, z.real)):
        dst = torch.zeros_like(z)
        tileops.copy_(view(dst), src)
        assert torch.equal(view(dst), src)


@pytest.mark.cuda
def test_a_cpu_scalar_is_read_on_every_call(gpu):
    dst = torch.zeros(3, 37, dtype=torch.bfloat16, device=gpu)
    for value in (2.0, -0.1):
        assert_same(tileops.copy_(dst, torch.tensor(value)), torch.full_like(dst, value))
