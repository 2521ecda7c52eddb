"""The planner's promises to the row kernel, on random geometries and every architecture."""

import collections
import math
import random

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, meta
from torch_tileops.expr.stages import rounds_of
from torch_tileops.layers.heads import chunk_size
from torch_tileops.rowwise import ROUTES, norms, params, softmax
from torch_tileops.rowwise.cross_entropy import plan_backward as plan_loss_backward
from torch_tileops.rowwise.cross_entropy import plan_forward as plan_loss
from torch_tileops.runtime.geometry import TYPICAL_GPUS, Geometry, Scalar, Target
from torch_tileops.runtime.plan import Decline, Source

F32 = torch.float32


def dense(*shape, dtype=torch.float32, slot=1):
    return Geometry(shape, torch.empty(shape, device="meta").stride(), dtype, 0, slot)


def plans(target, x):
    """By op and direction. `x` is in slot 0, and every other tensor is aligned."""
    (rows, width), dtype, number = x.shape, x.dtype, Scalar(int, 9)
    like, weight = dense(rows, width, dtype=dtype), dense(width, dtype=dtype)
    classes, per_row = dense(rows, dtype=torch.int64), dense(rows, 1)
    loss = None, None, number, None, "mean", 0.0, None, None
    saved = dense(), classes, None, dense(4, rows), dense(), number, 0.0, None
    return {
        "softmax": softmax.plan_forward("softmax", target, x, 1, None),
        "softmax backward": softmax.plan_backward("softmax", target, x, like, 1, dtype),
        "add_rms_norm": norms.plan_forward(
            "add_rms_norm", target, x, [width], None, weight, None, like, 0.0, None, True
        ),
        "layer_norm": norms.plan_forward(
            "layer_norm", target, x, [width], None, weight, weight, None, 0.0, None, True
        ),
        "layer_norm backward": norms.plan_backward(
            target, like, x, 1, per_row, per_row, weight, 0.0, None, dtype, dtype
        ),
        "cross_entropy": plan_loss(3, target, x, classes, *loss),
        "mixed add_rms_norm": norms.plan_forward(
            "add_rms_norm", target, x, [width], None, dense(width), None, like, 0.0, F32, True
        ),
        "mixed rms_norm backward": norms.plan_backward(
            target, dense(rows, width), x, 1, None, per_row, weight, 0.0, like, F32, None
        ),
        "cross_entropy backward": plan_loss_backward(target, x, *saved),
    }


def random_rows(rng):
    dtype, width = rng.choice(FLOATS), int(2 ** rng.uniform(0, 20))
    width = rng.choice([width, -(-width // 8) * 8, 2 ** int(math.log2(width))])
    step, padding = rng.choice([1, 1, 1, 2, 0]), rng.choice([0, 0, 1, 8])
    shape, start = (int(2 ** rng.uniform(0, 17)), width), rng.choice([0, 0, 1, 4])
    return Geometry(shape, (width * step + padding, step), dtype, start * dtype.itemsize)


def check_coverage(gpu, launch, route):
    config, p = launch.kernel.config, launch.params
    lanes, groups, span, splits, teams = p.layout
    loops = bool(config.named(params.SUM))
    assert launch.block == lanes * groups <= (params.loop_threads(config.pieces) if loops else 1024)
    assert launch.block % 32 == 0 and (lanes % 32 == 0 or lanes & (lanes - 1) == 0)
    assert launch.grid == teams * splits < 2**31 and launch.cluster <= gpu.max_cluster
    assert lanes * config.pieces >= span
    rounds = len(rounds_of(config.formula))
    assert splits == 1 or (groups == 1 and lanes > 32) or not rounds
    if p.phase != rounds or config.maps:
        assert span * splits >= p.width // config.vector
    if p.phase == params.WHOLE and rounds and "_total_" not in launch.kernel.name:
        assert launch.cluster == splits and (splits > 1) == (route == "cluster")
    held = params.loop_threads(config.pieces) * (config.pieces * config.vector + 2)
    assert params.table_bytes(len(config.named(params.SUM)), held) + 2048 <= gpu.shared_bytes
    if teams * groups < p.rows:
        assert loops and (not config.peeled or teams * groups % config.vector == 0)


def check_alignment(launch, x):
    config, p = launch.kernel.config, launch.params

    def start(view, row):
        is_x = (view.address.source, view.address.index) == (Source.ARGUMENT_ADDRESS, 0)
        return is_x * x.misalignment + (row * view.strides[0] if view.strides else 0)

    leader = config.operands.index((config.named(params.OUTPUT) or config.named(params.INPUT))[0])
    for row in range(min(p.rows, 9)):
        first = start(p.views[leader], row) // config.operands[leader].dtype.itemsize
        head = p.margins[0] + (-first - p.margins[0]) % config.vector
        body = max(p.width - p.margins[1] - head, 0) // config.vector * config.vector
        assert p.width - body <= 2 * p.layout.lanes * config.peeled
        assert config.peeled or head == 0
        for operand, view in zip(config.operands, p.views, strict=True):
            size = operand.dtype.itemsize
            if operand.role in (params.INPUT, params.OUTPUT, params.COLUMN):
                assert operand.access == params.STRIDED or view.step == size
                if operand.access == params.ALIGNED:
                    assert (start(view, row) + head * size) % min(config.vector * size, 16) == 0
                elif operand.access == params.SHIFTED and body:
                    begin, block = start(view, row), min(config.vector * size, 16)
                    assert (begin + head * size) // block * block >= begin
                    assert -((begin + (head + body) * size) // -block) * block <= (
                        begin + p.width * size
                    ), "the blocks that a shifted vector is cut from lie within its row"


def check_packing(gpu, launch):
    config, p = launch.kernel.config, launch.params
    lanes, groups, span, _, teams = p.layout
    assert launch.block == lanes * groups <= params.PACKED_THREADS and launch.block % 32 == 0
    assert lanes * config.pieces >= p.width and span % groups == 0
    assert teams * span >= p.rows or config.named(params.SUM)
    assert launch.grid == teams <= -(-p.rows // span) and launch.shared_bytes < gpu.shared_bytes
    ends = [start for start, _ in p.areas[1:]] + [p.tables]
    staged = config.named(*params.WITH_VECTORS)
    for operand, (start, second), end in zip(staged, p.areas, ends, strict=True):
        rows = 1 if operand.role == params.COLUMN else span
        reach = 15 + ((rows - 1) * p.width + lanes * config.pieces) * operand.dtype.itemsize
        assert start % 16 == second % 16 == 0 and start + second + reach <= end
        assert second == 0 or second >= reach


@pytest.mark.parametrize("arch", TYPICAL_GPUS)
@pytest.mark.parametrize("route", [None, *ROUTES])
def test_every_element_is_held_once_by_aligned_accesses_within_the_limits(arch, route):
    rng, gpu = random.Random(arch), TYPICAL_GPUS[arch]
    for _ in range(120):
        x = random_rows(rng)
        for plan in plans(Target(gpu, True, route), x).values():
            if isinstance(plan, Decline):
                assert route in ("resident", "cluster", "packed"), (x, plan)
                continue
            assert route in (None, plan.route)
            for launch in plan.launches:
                if isinstance(launch.params, params.PackedParams):
                    check_packing(gpu, launch)
                elif isinstance(launch.params, params.Params):
                    check_coverage(gpu, launch, plan.route)
                    check_alignment(launch, x)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_thousand_widths_need_at_most_twelve_kernels(dtype):
    rng, kernels = random.Random(0), collections.defaultdict(set)
    for width in [*range(1, 401), *(int(2 ** rng.uniform(9, 20)) for _ in range(600))]:
        x = dense(rng.choice([1, 16, 4096]), width, dtype=dtype, slot=0)
        for name, plan in plans(Target(TYPICAL_GPUS[90]), x).items():
            kernels[name].update(launch.kernel for launch in plan.launches)
    assert max(map(len, kernels.values())) <= 12


@pytest.mark.parametrize(
    ("shape", "arch", "route"),
    [
        ((16384, 49), "sm_90", "packed"),
        ((16384, 4096), "sm_90", "resident"),
        ((4096, 50257), "sm_90", "cluster"),
        ((4096, 50257), "sm_80", "resident"),
        ((512, 2**20), "sm_90", "cluster"),
        ((512, 2**20), "sm_80", "split"),
        ((1, 2**20), "sm_90", "split"),
    ],
)
def test_a_row_is_read_once_where_it_fits_and_few_long_rows_are_spread(shape, arch, route):
    assert tileops.explain("softmax", meta(*shape), 1, arch=arch).route == route


@pytest.mark.parametrize(
    ("x", "weight", "reason"),
    [
        (torch.tensor(1.0), meta(8), "different devices"),
        (meta(4, 8, dtype=torch.float64), None, "input is torch.float64"),
        (meta(4, 8), meta(7), "weight has the shape [7]"),
    ],
)
def test_a_decline_names_the_fault(x, weight, reason):
    assert reason in tileops.explain("rms_norm", x, [8], weight, arch="sm_90").reason


def test_chunks_are_even_and_bounded():
    for tokens in (1, 1000, 1025, 4096, 8192, 8193, 100_000):
        for token_bytes in (128, 64_000, 303_872, 2**21, 2**31):
            size = chunk_size(tokens, token_bytes, trains_weight=True)
            assert chunk_size(tokens, token_bytes, trains_weight=False) <= 1024
            assert 0 < size <= min(tokens, 4096) and (size == 1 or size * token_bytes < 1.2 * 2**30)
            assert 2 * size >= min(tokens, 4096, 2**30 // token_bytes)
