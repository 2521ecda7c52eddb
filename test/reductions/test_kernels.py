"""Every route on large, odd and misaligned inputs."""

import functools
import random

import pytest
import torch

import torch_tileops as tileops
from fuzz.guards import Guarded
from support import FLOATS, as_tuple, offset_copy
from support.accuracy import assert_accurate, assert_same, check_accuracy

# Between them: every route and variant, every group size, a cluster, a merge and a chain of them.
SHAPES = [
    ((3001, 32), 1),
    ((1001, 33), 1),
    ((131, 1001), 1),
    ((67, 8192), 1),
    ((300_001, 3), 1),
    ((2, 65537), 1),
    ((3, 131072), 1),
    ((2, 1_300_001), 1),
    ((2, 4104), 0),
    ((1003, 264), 0),
    ((2003, 67), 0),
    ((100_003, 3), 0),
    ((7, 129, 24), 1),
    ((5, 9, 17, 19), (0, 2, 3)),
    ((9, 33, 8, 16), (0, 2)),
]
SINGLE_DIM = {"prod", "aminmax", "max", "min", "argmax", "argmin"}
EXACT = ["amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "all", "any", "count_nonzero"]
ROUNDED = ["sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "logsumexp"]


def cases(name):
    for shape, dim in SHAPES:
        if isinstance(dim, int) or name not in SINGLE_DIM:
            yield from ((shape, dim, offset) for offset in (0, 1))


def pooled(function, inputs):
    """A few results are too few to compare errors by, so draws are judged together."""
    results = [as_tuple(function(x)) for x in inputs]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def check_shapes(name, ours, eager, dtype, device, draw=torch.randn):
    for shape, dim, offset in cases(name):
        few = torch.empty(shape, device="meta").sum(dim).numel() < 16
        draws = [draw(shape, device=device).to(dtype) for _ in range(8 if few else 1)]
        inputs = [offset_copy(x, offset) for x in draws]
        assert_accurate(
            pooled(functools.partial(ours, dim=dim), inputs),
            pooled(functools.partial(eager, dim=dim), inputs),
            pooled(functools.partial(eager, dim=dim), [x.double() for x in inputs]),
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ROUNDED)
def test_rounded_results_are_as_accurate_as_eagers(name, dtype, gpu):
    check_shapes(name, getattr(tileops, name), getattr(torch, name), dtype, gpu)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1.5, torch.inf, -torch.inf])
def test_norms_are_as_accurate_as_eagers(order, dtype, gpu):
    norms = (
        functools.partial(f, ord=order) for f in (tileops.vector_norm, torch.linalg.vector_norm)
    )
    check_shapes("vector_norm", *norms, dtype, gpu)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_products_keep_every_factor(dtype, gpu):
    for shape, dim, offset in cases("prod"):
        x = torch.randint(2, shape, device=gpu) * 2 - 1
        x.select(dim, 0).mul_(3)
        x.select(dim, -1).mul_(5)
        x = offset_copy(x.to(dtype), offset)
        assert_same(tileops.prod(x, dim), torch.prod(x, dim))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("name", [*EXACT, "sum"])
def test_exact_results_equal_eagers(name, dtype, gpu):
    options = {"dtype": torch.float32} if name == "sum" and dtype.is_floating_point else {}
    for shape, dim, offset in cases(name):
        if name.startswith("arg") and dtype == torch.bool:
            with pytest.raises(RuntimeError, match=r"(?i)bool"):
                getattr(tileops, name)(torch.ones(shape, dtype=dtype, device=gpu), dim)
            continue
        length = torch.Size(shape).numel() // torch.empty(shape, device="meta").sum(dim).numel()
        rare = torch.rand(shape, device=gpu) < 1 / length  # So that `all` and `any` go both ways.
        x = torch.randint(-99, 99, shape, device=gpu)
        x = {"all": ~rare, "any": rare}.get(name, x if dtype != torch.bool else rare)
        x = offset_copy(x.to(dtype), offset)
        results = (getattr(module, name)(x, dim=dim, **options) for module in (tileops, torch))
        assert_same(*results)


@pytest.mark.parametrize(
    ("dtype", "vector"), [(torch.bfloat16, 8), (torch.float32, 4), (torch.int64, 2)], ids=str
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (3, 1, 2, 0)], ids=str)
def test_columns_that_are_one_vector_wide_keep_their_outer_dimensions(order, dtype, vector, gpu):
    x = torch.randint(-3, 4, (5, 7, 30, vector), device=gpu).to(dtype)[:, :6].permute(order)
    for name in ("sum", "max", "argmin", "cumsum"):
        assert tileops.explain(name, x, 2).route == "column"
        with Guarded() as guarded:
            ours = getattr(tileops, name)(x, 2)
        guarded.check()
        assert_same(ours, getattr(torch, name)(x, 2))


@pytest.mark.parametrize("route", ["row", "xcta", "column"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 1:],
        lambda x: x[:, ::2, ::3],
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, :1].expand(6, 5, 200),
        lambda x: x[:, :, :1].expand(6, 10, 77),
        lambda x: x.as_strided((1, 200, 1), (7, 1, 3)),
        lambda x: x.view(6, 10, 25, 8).contiguous(memory_format=torch.channels_last),
        lambda x: x.view(6, 10, 5, 5, 8)[1:, 1:, 1:, 1:, 1:].permute(3, 1, 4, 0, 2),
        lambda x: x._neg_view(),
    ],
)
def test_every_route_serves_every_layout(view, route, gpu):
    x = view(torch.randint(-9, 9, (6, 10, 200), device=gpu).float())
    with tileops.mode("force", route=route):
        for dim in (None, 0, 1, -1):
            assert_same(tileops.argmax(x, dim), torch.argmax(x, dim))
        for dim in (None, 0, 1, -1, (0, 2), (1, 2)):
            assert tileops.explain("sum", x, dim).route == route
            assert_same(tileops.sum(x, dim, keepdim=True), torch.sum(x, dim, keepdim=True))


def test_very_many_parts_are_merged_in_stages(gpu):
    x = torch.randint(-9, 9, (70_000, 65), device=gpu).float()[:, 1:]
    x[69_000, 5] = 10
    assert repr(tileops.explain("sum", x)).count("merge") == 2
    assert_same(tileops.sum(x), x.sum())
    assert_same(tileops.argmax(x), x.argmax())


@pytest.mark.parametrize("result", [*FLOATS, torch.float64, torch.int32, torch.int64], ids=str)
def test_the_dtype_argument_converts_each_element_first(result, gpu):
    x = torch.full((3, 40), 1 + 3 * 2**-9, device=gpu)
    x[:, 20:] = -1
    assert_same(tileops.sum(x, 1, dtype=result), torch.sum(x, 1, dtype=result))


def test_integer_sums_are_exact_beyond_float64(gpu):
    x = torch.randint(2**53, 2**54, (3, 301), device=gpu)
    assert_same(tileops.sum(x, 1), x.sum(1))
    x = torch.full((2, 5000), 2**31 - 1, dtype=torch.int32, device=gpu)
    assert_same(tileops.sum(x, 1), x.sum(1))


@pytest.mark.cuda
def test_a_thousand_random_inputs_are_right_and_need_few_kernels(gpu):
    draw, kernels = random.Random(0), {}
    for _ in range(1000):
        rows, length = int(2 ** draw.uniform(0, 6)), int(2 ** draw.uniform(0, 21))
        dtype, offset = draw.choice(FLOATS[1:]), draw.randrange(16)
        x = torch.randint(-3, 4, (rows, length), device=gpu, dtype=dtype)
        x[:, draw.choice([0, -1, draw.randrange(length)])] = 7
        x = offset_copy(x, offset)
        for name, options in (("sum", {"dtype": torch.float32}), ("argmax", {}), ("aminmax", {})):
            compiles = tileops.stats().compiles
            results = [getattr(module, name)(x, dim=1, **options) for module in (tileops, torch)]
            key = name, dtype, tileops.explain(name, x, dim=1, **options).route
            kernels[key] = kernels.get(key, 0) + tileops.stats().compiles - compiles
            assert_same(*results)
    assert max(kernels.values()) <= 4


@pytest.mark.cuda
def test_offsets_past_32_bits(gpu):
    x = torch.zeros(2**31 + 2**24, dtype=torch.bfloat16, device=gpu)
    row = x[: 2**31 + 8]
    row[-1] = 3
    assert tileops.argmax(row[None], 1).item() == 2**31 + 7
    assert tileops.sum(row[None, 1:], 1).item() == 3
    x[-1] = 5
    for matrix in (x.view(16512, -1), x.view(-1, 64)):
        assert tileops.amax(matrix, 1)[-1] == 5
        assert tileops.argmax(matrix, 0)[-1] == len(matrix) - 1
        assert tileops.sum(matrix, 1).sum() == tileops.sum(matrix, 0).sum() == 8


@pytest.mark.cuda
def test_more_ctas_than_a_grids_second_dimension_allows(gpu):
    x = torch.randn(70_000, 2048, device=gpu)
    check_accuracy(tileops.sum, torch.sum, x, 1)
    check_accuracy(tileops.sum, torch.sum, x.view(70_000, 32, 64), 1)
