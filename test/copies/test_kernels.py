"""Every route moves the right bytes, and writes no others."""

import itertools

import pytest
import torch

import torch_tileops as tileops
from support import offset_copy

WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
each_width = pytest.mark.parametrize("dtype", WIDTHS, ids=str)


def noise(*shape, dtype, device):
    """Any bit patterns, NaNs included."""
    data = torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8, device=device)
    return data.view(dtype).squeeze(-1)


def bits(x):
    return x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8)


def check_copy(src, view, buffer_shape, dtype=None, mask=None):
    """Copy into `view` of a buffer, all of which is compared."""
    ours = noise(*buffer_shape, dtype=dtype or src.dtype, device=src.device)
    expected = ours.clone()
    dst = view(ours)
    assert tileops.copy_(dst, src, mask) is dst
    if mask is None:
        view(expected).copy_(src)
    else:
        chosen = mask.expand_as(dst)
        view(expected)[chosen] = src.expand_as(dst)[chosen].to(dst.dtype)
    assert torch.equal(bits(ours), bits(expected))


@each_width
def test_every_pair_of_alignments_and_odd_lengths(dtype, gpu):
    offsets = {0, 1, 3, 16 // dtype.itemsize - 1}
    source = noise(5100, dtype=dtype, device=gpu)
    for length, into, out_of in itertools.product((1, 7, 33, 4096, 5003), offsets, range(16)):
        src = source[out_of : out_of + length]
        check_copy(src, lambda x, a=32 + into, n=length: x[a : a + n], (length + 96,))


@each_width
@pytest.mark.parametrize("width", [2, 3, 32, 64, 197, 1001])
def test_rows_at_different_alignments(dtype, width, gpu):
    source = noise(37, width + 3, dtype=dtype, device=gpu)
    for src in (source[:, 3:], source[:, :width].contiguous(), source[0, :width], source[:, :1]):
        for pitch in (width, width + 1, (width + 31) // 16 * 16):
            check_copy(src, lambda x: x[1:-1, :width], (39, pitch))


@each_width
@pytest.mark.parametrize("shape", [(256, 384), (144, 272), (131, 259), (257, 67), (5, 3), (3, 300)])
def test_transposes(dtype, shape, gpu):
    rows, columns = shape
    source = noise(columns, rows + 1, dtype=dtype, device=gpu)
    with tileops.mode("force", route="transpose"):
        for src in (source[:, :rows].contiguous().t(), source[:, 1:].t()):
            check_copy(src, lambda x: x[16:-16], (rows + 32, columns))
            check_copy(src, lambda x: x[1:-1, 1:-2], (rows + 2, columns + 3))


@pytest.mark.parametrize("dtype", WIDTHS[1:3], ids=str)
@pytest.mark.parametrize("shape", [(3, 72, 2, 80), (2, 67, 3, 65), (70, 3, 66, 2)])
def test_every_permutation(dtype, shape, gpu):
    x = noise(*shape, dtype=dtype, device=gpu)
    for order in itertools.permutations(range(4)):
        result = tileops.contiguous(x.permute(order))
        assert result.is_contiguous() and torch.equal(bits(result), bits(x.permute(order)))


def test_any_number_of_dimensions_and_steps(gpu):
    x = noise(*[2, 3] * 5, dtype=torch.float32, device=gpu)
    for view in (x.permute(*reversed(range(10))), x[..., ::2], x[:, ::2, :, 1:, :, ::2, :, 1:]):
        assert torch.equal(bits(tileops.contiguous(view)), bits(view))
    check_copy(x.flatten()[:500], lambda y: y[1::3], (1500,))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.int8, torch.int64),
        (torch.int64, torch.bool),
        (torch.float32, torch.int8),
    ],
    ids=str,
)
def test_casts_take_every_route(source, target, gpu):
    x = torch.randint(-3, 100, (144, 160), device=gpu).to(source)
    for src in (x, offset_copy(x, 1), x[:, 3:], x[:, ::2], x.t(), x[1:, 3:].t()):
        check_copy(src, lambda y: y[16:-16], (src.shape[0] + 32, src.shape[1]), target)


@pytest.mark.parametrize("dtype", WIDTHS[:3], ids=str)
def test_a_mask_leaves_the_other_elements_alone(dtype, gpu):
    src = noise(80, 96, dtype=dtype, device=gpu)
    full = torch.rand(80, 96, device=gpu) < 0.8
    for mask in (full, full[:, :1], full.t().contiguous().t(), full | True, full & False):
        check_copy(src, lambda x: x[16:-16], (112, 96), mask=mask)
        check_copy(src, lambda x: x[:, 1:-2], (80, 99), mask=mask)
    check_copy(src, lambda x: x[:, ::2], (80, 192), mask=full)


def test_a_masked_copy_can_cast(gpu):
    src = torch.randn(1001, device=gpu)
    check_copy(src, lambda x: x[3:-4], (1008,), torch.float16, src > 0)


@pytest.mark.cuda
@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_two_to_the_32(transposed, gpu):
    x = torch.zeros(65536, 65537, dtype=torch.uint8, device=gpu)
    x[-3:].random_(1, 256)
    x[:, -3:].random_(1, 256)
    view = x.t() if transposed else x[:, 1:]
    result = tileops.contiguous(view)
    assert torch.equal(result[-4:], view[-4:]) and torch.equal(result[:, -4:], view[:, -4:])
