"""Values that trip reductions up, on each route."""

import math

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, offset_copy
from support.accuracy import assert_same, check_accuracy

LAYOUTS = {
    "lanes": (37, False),
    "warp": (1001, False),
    "cluster": (65537, False),
    "merge": (1_200_007, False),
    "column": (9001, True),
}


@pytest.fixture(params=LAYOUTS)
def rows(request, gpu):
    """Makes four misaligned rows of `fill`, which one route or another will reduce."""
    length, transposed = LAYOUTS[request.param]

    def make(fill, dtype=torch.float32):
        x = torch.full((length, 4) if transposed else (4, length), fill, dtype=dtype, device=gpu)
        x = offset_copy(x, 1)
        return x.t() if transposed else x

    return make


def plant(x, value):
    """In the first, a middle and the last position of three rows. The fourth stays as it is."""
    x[0, 0] = x[1, x.shape[1] // 2] = x[2, -1] = value
    return x


def assert_equal_along_rows(names, x):
    for name in names.split():
        assert_same(getattr(tileops, name)(x, dim=1), getattr(torch, name)(x, dim=1))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_spike_counts_wherever_it_is(rows, dtype):
    x = plant(rows(0, dtype), 64)
    assert_equal_along_rows("sum nansum amax aminmax max argmax any count_nonzero", x)
    for name in ("mean", "var_mean", "logsumexp"):
        check_accuracy(getattr(tileops, name), getattr(torch, name), x, 1)


def test_one_nan_is_never_dropped(rows):
    x = plant(rows(0), math.nan)
    assert_equal_along_rows("sum nansum mean amax amin aminmax max min argmax argmin any var", x)
    for order in (1, 2, math.inf, -math.inf):
        assert tileops.vector_norm(x, order, 1).isnan().tolist() == [True, True, True, False]
    assert tileops.logsumexp(x, 1).isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("fill", [1.0, -math.inf, math.inf, math.nan])
def test_the_lowest_index_wins_among_equals(rows, fill):
    x = rows(fill)
    assert tileops.argmax(x, 1).tolist() == tileops.argmin(x, 1).tolist() == [0] * 4


@pytest.mark.parametrize(("first", "second"), [(math.nan, math.nan), (-0.0, 0.0), (0.0, -0.0)])
def test_the_lowest_index_wins_between_two(rows, first, second):
    x = rows(-1.0)
    x[:, 5], x[:, -2] = first, second
    assert tileops.argmax(x, 1).tolist() == tileops.argmin(-x, 1).tolist() == [5] * 4


def test_logsumexp_of_infinities(rows):
    assert_equal_along_rows("logsumexp", plant(rows(-math.inf), 2.0))
    assert tileops.logsumexp(plant(rows(0), math.inf), 1)[:3].tolist() == [math.inf] * 3
    assert_equal_along_rows("logsumexp", rows(torch.finfo(torch.float32).min))


def test_idle_lanes_do_not_leak_into_the_result(rows):
    x = rows(-3e4)
    x += torch.rand_like(x) * 100
    assert_equal_along_rows("amax", x)
    assert_equal_along_rows("amin", -x)
    for name in ("logsumexp", "var"):
        torch.testing.assert_close(
            getattr(tileops, name)(x, 1),
            getattr(torch, name)(x.double(), 1).float(),
            rtol=1e-4,
            atol=0,
        )


def test_variance_does_not_cancel(rows):
    draws = [rows(1e4) for _ in range(8)]
    for x in draws:
        x += torch.randn_like(x)

    def each(function):
        return lambda *xs: torch.cat([function(x, 1) for x in xs])

    check_accuracy(each(tileops.var), each(torch.var), *draws)
    for constant in (0.1, 1e4 + 0.1, 3e38):
        x = rows(constant)
        assert_same(tileops.var_mean(x, 1), (torch.zeros_like(x[:, 0]), x[:, 0]))


@pytest.mark.parametrize("value", [300.0, 60000.0])
def test_float16_intermediates_do_not_overflow(rows, value):
    x = rows(value, torch.float16)
    assert tileops.mean(x, 1).tolist() == [value] * 4
    check_accuracy(tileops.vector_norm, torch.linalg.vector_norm, x, 2, 1, dtype=torch.float32)
    x[:, 1:] = 0
    assert tileops.vector_norm(x, 2, 1).tolist() == [value] * 4


def test_a_plan_is_not_reused_for_another_scalar_or_address(gpu):
    x = torch.rand(2, 4097, device=gpu).flatten()
    for part in (x[:-2], x[1:-1], x[2:]):
        part = part.view(2, -1)
        for order in (1, 2, math.inf, 3, 4):
            wanted = torch.linalg.vector_norm(part, order, 1)
            torch.testing.assert_close(tileops.vector_norm(part, order, 1), wanted)
        for correction in (None, 0, 1000, 0.5):
            wanted = torch.var(part, 1, correction=correction)
            torch.testing.assert_close(tileops.var(part, 1, correction=correction), wanted)


def test_empty_and_0d_tensors(gpu):
    for shape in ((0, 8), (8, 0), ()):
        x = torch.ones(shape, device=gpu)
        for name in ("sum", "mean", "prod", "logsumexp", "all", "any", "count_nonzero"):
            results = (getattr(module, name)(x, -1) for module in (tileops, torch))
            assert_same(*results)
    assert tileops.amax(torch.ones(0, 8, device=gpu), 1).shape == (0,)
    with pytest.raises(IndexError, match="non-zero size"):
        tileops.amax(torch.ones(8, 0, device=gpu), 1)


def test_an_empty_list_of_dimensions(gpu):
    x = torch.tensor([[1.0, 0.0], [2.0, 4.0]], device=gpu)
    assert tileops.sum(x, []).item() == 7
    assert tileops.any(x, []).tolist() == [[True, False], [True, True]]


def test_outputs_and_scratch_need_not_start_clean(rows):
    x = rows(1.0)
    torch.use_deterministic_algorithms(True)  # This fills new tensors with NaN.
    try:
        assert tileops.sum(x, 1).tolist() == [x.shape[1]] * 4
        assert tileops.var(x, 1).tolist() == [0] * 4
    finally:
        torch.use_deterministic_algorithms(False)
