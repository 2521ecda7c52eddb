"""Every route, layout and epilogue against float64."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional

import torch_tileops as tileops
from support import offset_copy
from support.accuracy import assert_accurate, assert_same, check_accuracy
from torch_tileops.gemm import arguments, costs, tiling
from torch_tileops.runtime import geometry, kernels, wire

HALVES = (torch.float16, torch.bfloat16)
LAYOUTS = ["".join(pair) for pair in itertools.product("rc", repeat=2)]

# Between them: ragged tiles in each dimension, several tiles for a CTA, and splits of K.
SHAPES = {
    "wmma": [(1, 1, 1), (70, 67, 133), (33, 40, 3000), (1100, 2100, 136)],
    "wgmma": [(1, 8, 8), (300, 520, 200), (131, 301, 133), (2100, 4104, 72), (2100, 4101, 72)],
    "skinny": [(1, 2049, 520), (16, 9000, 264), (100, 1000, 1100), (40, 33, 9001)],
}


@pytest.fixture(params=SHAPES)
def route(request, gpu):
    with tileops.mode("force", route=request.param):
        probe = torch.empty(8, 8, dtype=torch.bfloat16, device=gpu)
        if (reason := tileops.explain("mm", probe, probe).reason) and request.param != "wmma":
            pytest.skip(reason)
        yield request.param


def matrix(*shape, layout="r", device, dtype=torch.bfloat16, padded=True):
    """If `padded`, its lines start on 16 bytes. NaN surrounds it, to spoil any stray read."""
    if layout == "c":
        flipped = (*shape[:-2], shape[-1], shape[-2])
        return matrix(*flipped, device=device, dtype=dtype, padded=padded).mT
    values = torch.randn(shape, device=device).to(dtype)
    if not padded:
        return offset_copy(values, 1)
    *batch, rows, columns = shape
    frame = values.new_full((*batch, rows + 1, columns // 8 * 8 + 8), torch.nan)
    return frame[..., :rows, :columns].copy_(values)


def operands(m, n, k, layouts="rc", batch=(), **options):
    return (
        matrix(*batch, m, k, layout=layouts[0], **options),
        matrix(*batch, k, n, layout=layouts[1], **options),
    )


def geometries(*tensors):
    return [geometry.geometry_of(x, slot) for slot, x in enumerate(tensors)]


def target_for(route):
    return geometry.Target(geometry.installed_gpu(0), force=True, route=route)


def run(plan, *tensors):
    """A plan that writes to one of `tensors`, as those for ATen's `out=` overloads do."""
    card = geometry.installed_gpu(0)
    loaded = [kernels.kernel(launch.kernel, card, 0, "mm") for launch in plan.launches]
    assert torch.ops._tileops.run(tensors, wire.encode(plan, loaded)) == []


def whole_numbers(*tensors):
    """Small integers, whose sums are exact in f32 in any order."""
    return [x.mul_(2).round_() for x in tensors]


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_each_layout_is_as_accurate_as_eager(route, layouts, gpu):
    for shape in SHAPES[route]:
        a, b = operands(*shape, layouts, device=gpu)
        assert tileops.explain("mm", a, b).route == route
        check_accuracy(tileops.mm, torch.mm, a, b)


@pytest.mark.parametrize("layouts", ["rc", "cr"])
def test_float16_operands_off_sixteen_bytes_are_served(route, layouts, gpu):
    for shape in SHAPES[route]:
        a, b = operands(*shape, layouts, device=gpu, dtype=torch.float16, padded=False)
        check_accuracy(tileops.mm, torch.mm, a, b)


def test_a_float32_result_is_exact_on_whole_numbers(route, gpu):
    for shape in SHAPES[route]:
        a, b = whole_numbers(*operands(*shape, device=gpu))
        assert_same(tileops.mm(a, b, torch.float32), (a.double() @ b.double()).float())


@pytest.mark.parametrize("n", range(297, 305))
def test_rows_are_stored_whole_at_every_alignment(route, n, gpu):
    a, b = whole_numbers(*operands(21, n, 16, device=gpu))
    assert_same(tileops.mm(a, b), (a.double() @ b.double()).to(a.dtype))


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("n", [301, 304])
def test_addends_of_every_broadcast_are_scaled_and_added(route, n, out_dtype, gpu):
    m, dtype = 131, out_dtype or torch.bfloat16
    for k in (72, 2200):
        a, b = whole_numbers(*operands(m, n, k, device=gpu))
        full = functools.partial(matrix, m, n, device=gpu, dtype=dtype)
        addends = [full(), full(layout="c"), full(padded=False), full()[0], full()[:, :1]]
        for c in whole_numbers(*addends, full()[0, 0]):
            exact = torch.addmm(c.double(), a.double(), b.double(), beta=-3, alpha=0.5)
            assert_same(tileops.addmm(c, a, b, out_dtype, beta=-3, alpha=0.5), exact.to(dtype))


def test_a_half_precision_addend_may_join_a_float32_result(route, gpu):
    a, b, c = whole_numbers(*operands(70, 130, 72, device=gpu), matrix(70, 130, device=gpu))
    exact = torch.addmm(c.double(), a.double(), b.double())
    assert_same(tileops.addmm(c, a, b, torch.float32), exact.float())


def test_one_plan_follows_beta_and_does_not_read_the_addend_at_zero(route, gpu):
    for k, shape in itertools.product((72, 2200), ((40, 72), (72,))):
        a, b = operands(40, 72, k, device=gpu)
        c = torch.full(shape, torch.nan, dtype=a.dtype, device=gpu)
        assert tileops.addmm(c, a, b, beta=1.0).isnan().all()
        assert_same(tileops.addmm(c, a, b, beta=0.0), tileops.mm(a, b))


@pytest.mark.parametrize("shape", [(130, 72, 40), (130, 71, 41), (5, 24, 2500)], ids=str)
def test_each_matrix_of_a_batch_gets_its_own_product(route, shape, gpu):
    for layouts, padded in (("rc", True), ("cr", True), ("rc", False)):
        a, b = operands(*shape, layouts, batch=(3,), device=gpu, padded=padded)
        check_accuracy(tileops.bmm, torch.bmm, a, b)
        check_accuracy(tileops.bmm, torch.bmm, a, b[:1].expand_as(b))
        check_accuracy(tileops.bmm, torch.bmm, a[:1].expand_as(a), b)


@pytest.mark.cuda
def test_a_batch_may_exceed_a_grids_second_dimension(route, gpu):
    check_accuracy(tileops.bmm, torch.bmm, *operands(3, 8, 8, batch=(70_000,), device=gpu))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_given_result_is_filled_and_its_padding_is_left_alone(route, dtype, gpu):
    for (n, start), k in itertools.product(((136, 0), (136, 1), (131, 0)), (72, 2200)):
        a, b = whole_numbers(*operands(70, n, k, batch=(2,), device=gpu))
        frame = torch.full((2, 70, 144), torch.nan, dtype=dtype, device=gpu)
        expected, out = frame.clone(), frame[..., start : start + n]
        expected[..., start : start + n] = a.double() @ b.double()
        left, right, given = geometries(a, b, out)
        run(arguments.bmm(target_for(route), left, right, dtype, given), a, b, out)
        assert_same(frame, expected)


def test_a_sum_in_place_adds_the_product_once(route, gpu):
    a, b, c = whole_numbers(*operands(1300, 1700, 8, device=gpu), matrix(1300, 1700, device=gpu))
    expected = (c.double() + a.double() @ b.double()).to(c.dtype)
    one = geometry.Scalar(torch.float32, 3)
    left, right, both = geometries(a, b, c)
    run(
        arguments.addmm(target_for(route), both, left, right, None, one, one, both),
        a,
        b,
        c,
        torch.ones(()),
    )
    assert_same(c, expected)


def test_expanded_stepped_and_negated_operands_are_served(route, gpu):
    a, b = operands(80, 96, 144, device=gpu)
    for left in (a[:1].expand_as(a), a[:, :1].expand_as(a), a[0, 0].expand_as(a), a._neg_view()):
        check_accuracy(tileops.mm, torch.mm, left, b)
    check_accuracy(tileops.mm, torch.mm, a[::2, ::2], b[::2, ::3])
    check_accuracy(tileops.mm, torch.mm, a[:, 5:6], b[7:8])
    check_accuracy(tileops.mm, torch.mm, a[:, 5:6].T, a[:, 9:10])


def test_a_plan_is_not_reused_at_another_alignment(route, gpu):
    flat = torch.randn(64 * 72 + 1, device=gpu).bfloat16()
    b = matrix(72, 40, layout="c", device=gpu)
    for x in (flat[:-1], flat[1:]):
        check_accuracy(tileops.mm, torch.mm, x.view(64, 72), b)


def test_an_empty_sum_is_zero_or_the_addend(gpu):
    a, b = (torch.empty(shape, dtype=torch.float16, device=gpu) for shape in ((70, 0), (0, 9)))
    c = matrix(70, 9, device=gpu, dtype=torch.float16)
    assert_same(tileops.mm(a, b), torch.zeros_like(c))
    assert_same(tileops.addmm(c, a, b, beta=2, alpha=torch.inf), 2 * c)
    assert tileops.mm(b, c.T).shape == (0, 70)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_long_sum_keeps_every_term_and_its_bits(route, dtype, gpu):
    k = 262_144 if gpu == "cuda" else 20_000
    a, b = operands(16, 24, k, device=gpu, dtype=dtype)
    first = tileops.mm(a, b)
    assert all(torch.equal(tileops.mm(a, b), first) for _ in range(3))
    counts = tileops.mm(a.fill_(1), b.fill_(1), torch.float32)
    assert (counts == k).all()


def test_a_nan_or_an_infinity_stays_in_its_row_or_column(route, gpu):
    a, b = operands(21, 75, 133, device=gpu)
    a[20, 132], b[0, 74] = torch.nan, torch.inf
    expected = torch.ones(21, 75, dtype=torch.bool, device=gpu)
    expected[20], expected[:, 74] = False, False
    assert torch.equal(tileops.mm(a, b).isfinite(), expected)


@pytest.mark.parametrize("n", [200, 201])
def test_linear_and_its_gradients_are_as_accurate_as_eagers(route, n, gpu):
    x, weight = matrix(3, 50, 72, device=gpu).contiguous(), matrix(n, 72, device=gpu)
    bias, grad = matrix(1, n, device=gpu)[0], matrix(3, 50, n, device=gpu).contiguous()

    def with_gradients(linear, *tensors):
        *inputs, grad = (x.detach() for x in tensors)
        y = linear(*(x.requires_grad_() for x in inputs))
        return y, *torch.autograd.grad(y, inputs, grad)

    for given in ((x, grad), (x.transpose(0, 1), grad[0, 0, 0].expand(50, 3, n))):
        tensors = (given[0], weight, bias, given[1])
        assert_accurate(
            with_gradients(tileops.linear, *tensors),
            with_gradients(functional.linear, *tensors),
            with_gradients(functional.linear, *(x.double() for x in tensors)),
        )


@pytest.mark.parametrize("k", [64, 61])
def test_linear_takes_leading_dimensions_in_any_order(route, k, gpu):
    weight = matrix(8, k, device=gpu)
    for shape in ((2, 5, 6), (130, 2), (2, 3, 2, 3, 2, 3)):
        x = torch.randn(*shape, k, device=gpu).bfloat16()
        backwards = x.permute(*reversed(range(len(shape))), -1)
        check_accuracy(tileops.linear, functional.linear, backwards, weight)


@pytest.mark.cuda
@pytest.mark.parametrize("n", [151_936, 151_937])
def test_offsets_past_two_to_the_31_reach_the_last_rows(route, n, gpu):
    a, b = operands(16_384, n, 16, device=gpu)
    result = tileops.mm(a, b)
    assert_accurate(result[-3:], a[-3:] @ b, a[-3:].double() @ b.double())
    back = tileops.mm(result, b.T)[-3:]
    assert_accurate(back, result[-3:] @ b.T, result[-3:].double() @ b.T.double())


@pytest.mark.parametrize("route", ["wgmma", "skinny", "wmma"])
def test_an_alpha_of_zero_keeps_a_nan_of_the_product_out(route, gpu):
    c, a = torch.ones(64, 128, device=gpu).half(), torch.ones(64, 4096, device=gpu).half()
    b = torch.full((4096, 128), torch.nan, device=gpu).half()
    with tileops.mode("force", route=route):
        assert torch.equal(tileops.addmm(c, a, b, alpha=0, beta=2), 2 * c)


def odd_weight(*shape, gap, device, dtype):
    """It starts on 16 bytes, and its rows do not. NaN fills the `gap` after each."""
    *rows, k = shape
    frame = torch.full((*rows, k + gap), torch.nan, dtype=dtype, device=device)
    return frame[..., :k].normal_()


@pytest.mark.parametrize("shape", tiling.SHIFTING_SHAPES, ids=str)
@pytest.mark.parametrize(
    ("route", "dtype"), [("wgmma", HALVES[0]), ("skinny", HALVES[1])], indirect=["route"]
)
def test_a_weight_with_odd_rows_is_read_in_place(route, dtype, shape, gpu, monkeypatch):
    monkeypatch.setattr(tiling, "SHIFTING_SHAPES", (shape,))
    monkeypatch.setattr(costs, "REPACK", 1e3)
    sizes = (100, 72, 3), (128, 1000, 1021), (65, 20008, 130), (300, 136, 4093), (77, 8, 204)
    for (m, n, k), gap, batch in itertools.product(sizes, (0, 1), (1, 3)):
        x = matrix(batch, m + shape.rows + shape.columns, k, device=gpu, dtype=dtype)
        n = max(n, shape.columns - 56)  # Or the tile would be too wide to be offered.
        weight = odd_weight(batch, n, k, gap=gap, device=gpu, dtype=dtype)
        x, weight = whole_numbers(x, weight)
        weight[:, 5, 0] = weight[:, 2, -1] = torch.inf  # Their neighbours must not see them.
        assert "repack" not in repr(tileops.explain("bmm", x, weight.mT))
        assert_same(tileops.bmm(x, weight.mT), (x.double() @ weight.double().mT).to(dtype))
