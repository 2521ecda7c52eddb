"""Seeded properties of the plans, which need no GPU."""

import math
import random

import pytest
import torch

import torch_tileops as tileops
from support import meta, run_python
from torch_tileops.gemm import ROUTES, arguments
from torch_tileops.gemm import params as limits
from torch_tileops.runtime.geometry import TYPICAL_GPUS, Geometry, Target
from torch_tileops.runtime.plan import Decline, Reference, Source, TensorMap

HOPPER = TYPICAL_GPUS[90]


def draw_operand(draw, shape, slot):
    """Row- or column-major, and sometimes padded, stepped, expanded or misaligned."""
    batch, *sizes = shape
    step, is_transposed = draw.choice((1, 1, 1, 1, 2, 0)), draw.random() < 0.5
    lines, length = sizes[::-1] if is_transposed else sizes
    pitch = length * step + draw.choice((0, 0, -length % 8, 3))
    strides = (step, pitch) if is_transposed else (pitch, step)
    batch_stride = draw.choice((lines * pitch, lines * pitch, lines * pitch + 1, 0))
    misalignment = draw.choice((0, 0, 0, 16, 2, 8))
    return Geometry((batch, *sizes), (batch_stride, *strides), torch.bfloat16, misalignment, slot)


def plans(gpu, route, count=600):
    draw = random.Random(0)
    for _ in range(count):
        sides = [(round(2 ** draw.uniform(0, 15)), draw.choice((1, 8, 64))) for _ in "mnk"]
        m, n, k = (-(-side // multiple) * multiple for side, multiple in sides)
        batch, out_dtype = draw.choice((1, 1, 1, 3, 100)), draw.choice((None, torch.float32))
        a, b = draw_operand(draw, (batch, m, k), 0), draw_operand(draw, (batch, k, n), 1)
        plan = arguments.bmm(Target(gpu, True, route), a, b, out_dtype)
        assert not isinstance(plan, Decline) and plan.route == (route or plan.route)
        yield (a, b), plan


def product_of(plan):
    """The launch that multiplies, and its parameters."""
    (launch,) = [x for x in plan.launches if x.kernel.module.endswith("mma")]
    is_wmma = isinstance(launch.params, limits.WmmaParams)
    return launch, launch.params if is_wmma else launch.params[-1]


def extent(plan, operands, address):
    """The misalignment of what `address` points to, and its bytes."""
    assert isinstance(address, Reference)
    if address.source == Source.ARGUMENT_ADDRESS:
        x = operands[address.index]
    else:
        x = Geometry(*(*plan.outputs, *plan.scratch)[address.index])
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    return (x.misalignment + address.offset) % 32, (last + 1) * x.dtype.itemsize - address.offset


each_target = pytest.mark.parametrize(
    ("gpu", "route"),
    [(HOPPER, route) for route in (None, *ROUTES)]
    + [(HOPPER._replace(sms=114), None)]
    + [(gpu, None) for arch, gpu in TYPICAL_GPUS.items() if arch != 90],
    ids=lambda value: f"sm_{value.arch}x{value.sms}" if hasattr(value, "arch") else value,
)


@each_target
def test_items_cover_the_product_and_none_is_empty(gpu, route):
    for (a, b), plan in plans(gpu, route):
        launch, params = product_of(plan)
        (batch, m, k), n, work = a.shape, b.shape[2], params.work
        rows, columns, depth = launch.kernel.config.tile
        spans = (
            (m, work.tiles_m, rows << work.pairs[0]),
            (n, work.tiles_n, work.width << work.pairs[1]),
        )
        assert launch.cluster == 1 << sum(work.pairs) <= 2 and launch.grid % launch.cluster == 0
        (out,) = params.sink.results
        for size, count, each in (*spans, (k, work.splits, work.split_length)):
            assert (count - 1) * each < size <= count * each
        assert work.last_row + rows >= m and work.last_column + work.width >= n
        assert work.items == batch * work.splits * work.tiles_m * work.tiles_n
        assert work.split_length % depth == 0 and work.width <= columns and work.band >= 1
        if work.splits > 1:
            merge = plan.launches[-1]
            assert (merge.params.parts, merge.params.splits) == ((out.address,), work.splits)
            threads = batch * m * out.row_bytes // (4 * limits.MERGE_COLUMNS) << merge.params.shift
            assert threads <= merge.grid * merge.block < 2**31
        planes = batch * work.splits
        written = planes * m * out.row_bytes
        misalignment, size = extent(plan, (a, b), out.address)
        assert misalignment == 0 and written <= size


@each_target
def test_operand_accesses_are_aligned_and_in_bounds(gpu, route):
    for operands, plan in plans(gpu, route):
        launch, params = product_of(plan)
        config = launch.kernel.config
        for view in filter(lambda param: isinstance(param, TensorMap), launch.params):
            misalignment, size = extent(plan, operands, view.base)
            assert math.gcd(misalignment, *view.strides) % 16 == 0 and min(view.strides) > 0
            strides = zip(view.sizes, (view.itemsize, *view.strides), strict=True)
            assert sum((count - 1) * stride for count, stride in strides) < size
            assert max(view.box) <= 256
            assert view.box[0] * view.itemsize == (view.swizzle or limits.COVER_BYTES)
        if plan.route == "wmma":
            (batch, m, k), n = operands[0].shape, operands[1].shape[2]
            for x, rows, k_major in zip(params.operands, (m, n), config.k_major, strict=True):
                misalignment, size = extent(plan, operands, x.address)
                sizes = (batch, rows, k) if k_major else (batch, k, rows)
                strides = zip(sizes, (x.batch_stride, x.line_stride, 1), strict=True)
                assert 2 * sum((count - 1) * stride for count, stride in strides) < size
                if not config.is_shifted or not x.is_shifted:
                    assert math.gcd(misalignment // 2, x.batch_stride, x.line_stride) % 8 == 0


@pytest.mark.parametrize("route", ["wgmma", "skinny"])
def test_the_ring_fits_shared_memory_and_holds_all_that_wgmma_reads(route):
    for _, plan in plans(HOPPER, route):
        launch, params = product_of(plan)
        config, ring = launch.kernel.config, params.ring
        rows, columns, depth = config.tile
        used = config.ring_offset + ring.stages * ring.stage_bytes
        assert used <= launch.shared_bytes <= HOPPER.shared_bytes
        assert 2 <= ring.stages <= limits.MAX_STAGES
        assert math.gcd(ring.stage_bytes, ring.a_bytes, ring.b_bytes) % 1024 == 0
        last = (depth // config.line - 1) * (ring.a_bytes + ring.b_bytes)
        shared = params.work.pairs[::-1]
        boxes = [view.box[1] << pair for view, pair in zip(launch.params, shared, strict=False)]
        tiles = zip(boxes, (rows, columns), config.k_major, strict=True)
        lines = [box if k_major else -(-extent // 64) * 64 for box, extent, k_major in tiles]
        if config.shifts:  # Each line has one more vector, which makes a ninth box for eight.
            lines[1] *= limits.PHASES + 1
        assert ring.loaded_bytes == sum(lines) * depth * 2
        assert all(count * 128 <= size for count, size in zip(lines, ring[3:], strict=True))
        halves = zip(launch.params, shared, strict=False)
        assert all(view.box[1] % 8 == 0 for view, pair in halves if pair)
        assert last + max(rows * 128, ring.a_bytes + columns * 128) <= ring.stage_bytes


@each_target
def test_wmma_stages_fit_shared_memory(gpu, route):
    for _, plan in plans(gpu, route):
        config = product_of(plan)[0].kernel.config
        assert plan.route != "wmma" or 2 * config.stage_elements * config.stages <= gpu.shared_bytes


def explain_linear(m, n, k, arch="sm_90"):
    return tileops.explain("linear", meta(m, k), meta(n, k), arch=arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_auto_serves_large_odd_products_and_leaves_aligned_ones_to_cublas(arch):
    assert explain_linear(8192, 50257, 768, arch).route
    assert explain_linear(4095, 4097, 4093, arch).route
    assert "cuBLAS" in explain_linear(4096, 4096, 4096, arch).reason


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_auto_declines_aligned_decoding_except_where_it_was_measured(arch):
    assert explain_linear(1, 4096, 4096).route == "skinny"
    assert "cuBLAS" in explain_linear(1, 4096, 4096, arch).reason


def test_hoppers_routes_decline_elsewhere():
    with tileops.mode("force", route="wgmma"):
        assert "sm_90" in explain_linear(256, 256, 256, "sm_100").reason


@pytest.mark.parametrize("layouts", ["rr", "rc", "cr", "cc"])
def test_aligned_operands_of_any_layout_are_read_in_place(layouts):
    a, b = (meta(2048, 2048) if layout == "r" else meta(2048, 2048).T for layout in layouts)
    with tileops.mode("force"):
        assert "scratch: 0 bytes" in repr(tileops.explain("mm", a, b, arch="sm_90"))


def test_an_odd_result_is_written_in_place_and_an_odd_operand_is_repacked():
    assert "scratch: 0 bytes" in repr(explain_linear(8192, 50257, 768))
    assert repr(explain_linear(4095, 4097, 4093)).count("repack") == 2


def test_with_few_rows_only_the_input_of_an_odd_weight_is_repacked():
    assert repr(explain_linear(128, 4096, 4093)).count("repack") == 1


def test_both_gradients_of_linear_share_one_copy_of_an_odd_gradient():
    shapes = (8192, 50257), (8192, 768), (50257, 768)
    tensors = [
        Geometry(shape, (shape[1], 1), torch.bfloat16, 0, i) for i, shape in enumerate(shapes)
    ]
    plan = arguments.linear_backward(Target(HOPPER), *tensors)
    assert [x.kernel.name.partition("_")[0] for x in plan.launches] == ["repack", "mm", "mm"]
    assert [output.shape for output in plan.outputs] == list(shapes[1:])


def test_a_thousand_shapes_share_a_few_kernels():
    draw, kernels = random.Random(0), set()
    for _ in range(1000):
        m, n, k = (round(2 ** draw.uniform(0, 16)) for _ in "mnk")
        a, w = (Geometry((rows, k), (k, 1), torch.bfloat16, 0, i) for i, rows in enumerate((m, n)))
        plan = arguments.linear(Target(HOPPER, True), a, w, None)
        kernels.add(product_of(plan)[0].kernel.config[2:])
    assert len(kernels) <= 42


def test_k_is_not_split_if_pytorch_is_told_not_to():
    run_python("""
        import torch, torch_tileops as tileops
        from support import meta
        def is_split():
            with tileops.mode("force"):
                plan = tileops.explain("mm", meta(16, 2**16), meta(2**16, 64), arch="sm_90")
            return "merge" in repr(plan)
        assert is_split()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        assert not is_split()
    """)
