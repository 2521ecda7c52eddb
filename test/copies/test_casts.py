"""Every pair of dtypes, bit for bit as eager."""

import math

import pytest
import torch

import torch_tileops as tileops

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (*FP8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, *FLOATS)
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def patterns(dtype, device):
    """All there are for 8 and 16 bits. For wider types, the ties of the narrow ones and noise."""
    if dtype == torch.bool:
        return torch.rand(256, device=device) < 0.5
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize, device=device).to(BITS[dtype.itemsize]).view(dtype)
    info, bits = torch.iinfo(BITS[dtype.itemsize]), BITS[dtype.itemsize]
    noise = torch.randint(info.min, info.max, (2**14,), dtype=bits, device=device)
    if dtype.is_floating_point:
        # A tie of any narrower float has its low bits clear.
        ties = (torch.arange(2**20, device=device)[::4] << 12).int().view(torch.float32)
        ties = ties.to(dtype).view(bits)
        halves = torch.arange(2**10, 2**15, 7, device=device).short().view(torch.float16).to(dtype)
        ties = torch.cat([ties, (halves * (1 + 2**-11)).view(bits)])
    else:
        powers = 2 ** torch.arange(info.bits, device=device, dtype=bits)
        ties = torch.cat([powers + (powers >> shift) for shift in (3, 4, 8, 11, 24, 30)])
        ties = torch.cat([ties, -ties, torch.arange(-600, 600, device=device, dtype=bits)])
    return torch.cat([noise, ties - 1, ties, ties + 1]).view(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_give_eagers_bits(source, gpu):
    everything = patterns(source, gpu)  # C++ leaves an overflow to an integer to the processor.
    for dtype in DTYPES:
        x = everything[: len(everything) // 16 * 16]
        if gpu == "cpu" and source in FLOATS and dtype not in (*FLOATS, torch.bool):
            x = x.view(BITS[source.itemsize]).where(x.double().abs() < 2**31, 0).view(source)
        ours, eager = tileops.cast(x, dtype), x.to(dtype)
        same = ours.view(BITS[dtype.itemsize]) == eager.view(BITS[dtype.itemsize])
        if dtype in FLOATS:
            same |= x.double().isnan() & ours.double().isnan() & eager.double().isnan()
        assert ours.dtype == dtype
        assert same.all(), f"{dtype}: {x.double()[~same][:5]} gave {ours.double()[~same][:5]}"


def test_fp8_overflows_as_in_the_installed_pytorch(device):
    limits = [448, 464, 465, 480, 57344, 61439, 61440, 1e30, math.inf]
    x = torch.tensor(limits + [-limit for limit in limits], device=device)
    for dtype in FP8:
        assert torch.equal(tileops.cast(x, dtype).view(torch.int8), x.to(dtype).view(torch.int8))


def test_any_value_but_zero_is_true(device):
    x = torch.tensor([0.5, -0.0, 0.0, math.nan, 1e-45, 256.0], device=device)
    assert tileops.cast(x, torch.bool).tolist() == [True, False, False, True, True, True]
