"""`topk` on each route, against a stable sort."""

import math

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, offset_copy
from support.accuracy import assert_same

ROUTES = [("warp", 60), ("warp", 1024), ("row", 5001), ("xcta", 5001), ("xcta", 151936)]
each_route = pytest.mark.parametrize(("route", "length"), ROUTES)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def check(x, k, route=None, dim=-1):
    for largest in (True, False):
        order = x.cpu().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
        with tileops.mode("force", route=route):
            values, indices = tileops.topk(x, k, dim, largest)
        assert_same((values.cpu(), indices.cpu()), (x.cpu().gather(dim, order), order))


@each_route
@each_dtype
def test_every_size_of_k(route, length, dtype, gpu):
    x = torch.randn(3, length, dtype=dtype, device=gpu)
    for k in (1, 5, 50, 257, 2048):
        check(x, min(k, length), route)


@each_route
@each_dtype
def test_the_lowest_index_wins_a_tie_and_nan_is_largest(route, length, dtype, gpu):
    x = torch.zeros(8, length, dtype=dtype)
    x[0, ::2] = -0.0
    x[1], x[2], x[3] = math.nan, -math.inf, torch.randint(3, (length,))
    x[4], x[4, -3:] = -math.inf, torch.tensor([1, math.inf, 2])
    x[5], x[5, 1::17], x[5, 2::17] = math.inf, math.nan, -math.nan
    x[6], x[7] = torch.randn(length), torch.randn(length) * torch.finfo(dtype).tiny
    x[6, [0, length // 2, -1]] = math.nan
    for k in (2, 50):
        check(x.to(gpu), k, route)


@each_route
def test_values_that_differ_in_their_last_bits(route, length, gpu):
    x = 1 + torch.stack([torch.randperm(length), torch.arange(length)]) * 2.0**-23
    check(torch.cat([x, -x]).to(gpu), 9, route)


def test_only_the_last_result_is_close_to_another_element(gpu):
    x = torch.arange(128.0, device=gpu).flip(0)
    x[8] = x[7] + 2.0**-17
    check(x, 8)


@pytest.mark.parametrize("route", ["row", "xcta"])
def test_the_best_elements_all_belong_to_a_few_threads(route, gpu):
    x = torch.randn(2, 2**18, device=gpu)
    x.view(2, -1, 2048)[:, :, :8] += 100
    check(x, 100, route)


@pytest.mark.parametrize("route", ["warp", "row", "xcta"])
def test_every_alignment_and_the_ends_of_a_row(route, gpu):
    for offset, length in enumerate((1, 7, 8, 9, 31, 33, 128, 257, 512)):
        x = torch.randn(9, length, dtype=torch.bfloat16, device=gpu)
        x[:, 0], x[:, -1] = 9, -9
        check(offset_copy(x, offset), min(length, 20), route)


@pytest.mark.parametrize("route", ["warp", "row", "xcta"])
def test_any_dimension_and_any_strides(route, gpu):
    x = torch.randn(5, 300, 4, 14, device=gpu)[..., ::2].transpose(0, 2)
    for dim in range(4):
        check(x, 3, route, dim)


def test_a_larger_k_is_declined(device):
    x = torch.randn(2, 5000, device=device)
    assert "above 2048" in tileops.explain("topk", x, 2049, arch="sm_90").reason
    with tileops.mode("auto"):
        assert_same(tileops.topk(x, 2049), torch.topk(x, 2049))


@pytest.mark.cuda
def test_rows_past_2_to_the_31_elements(gpu):
    x = torch.empty(16384, 151936, dtype=torch.bfloat16, device=gpu).normal_()
    for rows in (x, x.view(-1, 128)):
        assert torch.equal(tileops.topk(rows, 8).values[-99:], rows[-99:].topk(8).values)
    assert torch.equal(tileops.sample(x, temperature=0), x.argmax(1))
