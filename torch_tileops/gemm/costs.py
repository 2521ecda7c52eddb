"""Estimates of GPU time, in microseconds. The constants are fitted to random shapes on an H100.

Half of the estimates of our kernels are within 8% of the measurement, and nine in ten within 25%.
`benchmarks/sweep_matmul.py` checks the decisions that follow from them.
"""

import math
from collections.abc import Callable

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from .params import BOX, ITEMSIZE, Tile
from .problem import Matrix, Problem

LAUNCH = 2.3
"""Of a kernel with next to nothing to do."""
READ_RATE, WRITE_RATE = 2.85e6, 2e6
"""Bytes per microsecond."""
MERGE, MERGE_PER_BYTE = 0.85, 6e-7
"""The second launch, and the partial sums' way through the L2."""
REPACK, REPACK_RATE = 0.95, 1.3e6
"""One more launch, and bytes of the operand per microsecond."""

TENSOR_STEP, LEAST_STEP = 2e-5, 0.085
"""For 64 of K on WGMMA: per element of the tile, and in all."""
BARRIER_STEP = 0.01
"""For each stage, however deep."""
LINE_LOAD, STRADDLE_PENALTY = 1.56e-3, 1.6
"""Per line of a box while every multiprocessor loads, and the factor if it spans two in the L2."""
STORE = 3.7e-5
"""Per element of a tile."""
WMMA_EXTRA_STEPS = 1.5
"""Filling the pipeline and storing the tile take as long as so many items."""
WMMA_UNSPLIT_FACTOR = 1.3
"""Measured on odd operands, when K is not split."""
SECTOR = 16
"""Elements. A line of a tile that starts inside one takes one more."""

CUBLAS_LAUNCH, CUBLAS_PER_K, CUBLAS_MOST_FOR_K = 2.5, 3.5e-3, 2.5
"""On odd shapes cuBLAS walks K slowly, up to where it splits it."""
CUBLAS_RATES = {1: (1.48e6, 72e6), 2: (2.35e6, 128e6)}
"""Bytes and multiplications per microsecond, by whether all its lines start on 4 bytes."""


def _memory(p: Problem) -> float:
    read = (p.a.elements + p.b.elements) * ITEMSIZE
    return read / READ_RATE + p.batch * p.m * p.n * p.out_dtype.itemsize / WRITE_RATE


def _merge_per_split(p: Problem) -> float:
    return 4 * p.batch * p.m * p.n * MERGE_PER_BYTE


def wgmma_model(gpu: Gpu, p: Problem) -> Callable[[Tile, int, int, int], float]:
    """`estimate(tile, width, splits, items)`, with the work that all tilings share done once."""
    memory, sms, m, k, a_is_k_major = _memory(p) ** 3, gpu.sms, p.m, p.k, p.a.k_major
    per_split = _merge_per_split(p)
    a_line = LINE_LOAD * (STRADDLE_PENALTY if p.a.line_stride % BOX else 1)
    b_line = LINE_LOAD * (STRADDLE_PENALTY if p.b.line_stride % BOX else 1)

    def estimate(tile: Tile, width: int, splits: int, items: int) -> float:
        rows, columns, depth = tile
        height = rows if rows < m else m
        loads = a_line * (height if a_is_k_major else rows) + b_line * width
        loads = loads * items / sms if items < sms else loads
        step = max(TENSOR_STEP * rows * columns, LEAST_STEP, loads)
        stage = step * depth / BOX + BARRIER_STEP
        item = ceil_div(k, depth * splits) * stage + STORE * height * width
        # The slower of the two limits counts, and the other a little if it is close.
        time = LAUNCH + math.cbrt((ceil_div(items, sms) * item) ** 3 + memory)
        return time + MERGE + splits * per_split if splits > 1 else time

    return estimate


def wmma(gpu: Gpu, p: Problem, step: float, depth: int, items: int, splits: int) -> float:
    busiest = ceil_div(items, gpu.sms) * (ceil_div(p.k, depth * splits) + WMMA_EXTRA_STEPS) * step
    memory, slowdown = _memory(p), 1.0
    if not p.is_aligned:
        if splits == 1:
            slowdown = WMMA_UNSPLIT_FACTOR
        elif p.a.k_major and p.b.k_major:
            memory *= 1 + SECTOR / depth
    time = LAUNCH + slowdown * max(busiest, memory)
    return time + MERGE + splits * _merge_per_split(p) if splits > 1 else time


def repack(x: Matrix) -> float:
    return 0 if x.is_aligned else REPACK + x.elements * ITEMSIZE / REPACK_RATE


def cublas_at_best(p: Problem) -> float:
    """On an odd product. It was faster than this on one random shape in twenty, by 14% at most."""
    starts = [x.misalignment // ITEMSIZE | x.line_stride | x.batch_stride for x in (p.a, p.b)]
    byte_rate, multiply_rate = CUBLAS_RATES[math.gcd(2, p.pitch, *starts)]
    moved = (p.a.elements + p.b.elements + p.batch * p.m * p.n) * ITEMSIZE
    work = math.hypot(moved / byte_rate, p.batch * p.m * p.n * p.k / multiply_rate)
    return CUBLAS_LAUNCH + work + min(CUBLAS_PER_K * p.k, CUBLAS_MOST_FOR_K)
