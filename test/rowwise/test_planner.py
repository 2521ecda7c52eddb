"""The planner's promises to the row kernel, on random geometries and every architecture."""

import collections
import math
import random

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, meta
from torch_tileops.rowwise import contract, norms, softmax
from torch_tileops.rowwise.cross_entropy import plan_backward as plan_loss_backward
from torch_tileops.rowwise.cross_entropy import plan_forward as plan_loss
from torch_tileops.rowwise.linear_cross_entropy import chunk_size
from torch_tileops.runtime.geometry import TYPICAL_GPUS, Geometry, Scalar, Target
from torch_tileops.runtime.plan import Decline, Source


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
        "cross_entropy backward": plan_loss_backward(False, target, x, *saved),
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
    loops = bool(config.named(contract.SUM))
    assert (
        launch.block == lanes * groups <= (contract.loop_threads(config.pieces) if loops else 1024)
    )
    assert launch.block % 32 == 0 and (lanes % 32 == 0 or lanes & (lanes - 1) == 0)
    assert launch.grid == teams * splits < 2**31 and launch.cluster <= gpu.max_cluster
    assert lanes >= (config.vector if config.peeled else 1) and lanes * config.pieces >= span
    assert splits == 1 or (groups == 1 and lanes > 32) or config.formula == "CrossEntropyBackward"
    if p.phase != contract.FINISH or config.named(contract.OUTPUT):
        assert span * splits >= p.width // config.vector
    if p.phase == contract.WHOLE and config.formula != "CrossEntropyBackward":
        assert launch.cluster == splits and (splits > 1) == (route == "cluster")
    if teams * groups < p.rows:
        assert loops and (not config.peeled or teams * groups % config.vector == 0)


def check_alignment(launch, x):
    config, p = launch.kernel.config, launch.params

    def start(view, row):
        is_x = (view.address.source, view.address.index) == (Source.ARGUMENT_ADDRESS, 0)
        return is_x * x.misalignment + (row * view.strides[0] if view.strides else 0)

    leader = config.operands.index(
        (config.named(contract.OUTPUT) or config.named(contract.INPUT))[0]
    )
    for row in range(min(p.rows, 9)):
        head = (
            -start(p.views[leader], row) // config.operands[leader].dtype.itemsize % config.vector
        )
        assert config.peeled or head == p.width % config.vector == 0
        for operand, view in zip(config.operands, p.views, strict=True):
            size = operand.dtype.itemsize
            if operand.role in (contract.INPUT, contract.OUTPUT, contract.COLUMN):
                assert operand.access == contract.STRIDED or view.step == size
                if operand.access == contract.ALIGNED:
                    assert (start(view, row) + head * size) % min(config.vector * size, 16) == 0


@pytest.mark.parametrize("arch", TYPICAL_GPUS)
@pytest.mark.parametrize("route", [None, "resident", "cluster", "split"])
def test_every_element_is_held_once_by_aligned_accesses_within_the_limits(arch, route):
    rng, gpu = random.Random(arch), TYPICAL_GPUS[arch]
    for _ in range(120):
        x = random_rows(rng)
        for plan in plans(Target(gpu, True, route), x).values():
            if isinstance(plan, Decline):
                assert route in ("resident", "cluster"), (x, plan)
                continue
            assert route in (None, plan.route)
            for launch in plan.launches:
                if isinstance(launch.kernel.config, contract.Config):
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


def test_chunks_are_even_and_bounded():
    for tokens in (1, 1000, 1025, 4096, 8192, 8193, 100_000):
        for features in (64, 768, 4096, 16384):
            size = chunk_size(tokens, features, trains_weight=True)
            assert chunk_size(tokens, features, trains_weight=False) <= 1024
            assert 0 < size <= min(tokens, 4096) and size <= max(features, 1024, tokens // 4 + 128)
            assert tokens <= 1024 or 512 < size < tokens
