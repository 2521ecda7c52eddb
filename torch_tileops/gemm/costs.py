"""Estimates of GPU time, in microseconds. The constants are fitted to random shapes on an H100.

`python -m benchmarks.refit` fits `RATES` again, and `benchmarks.sweep_matmul` checks the decisions.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..expr.types import Formula
from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from .params import LINE_BYTES, STRIP_ROWS, Tiling
from .problem import Matrix, Problem


class Rates(NamedTuple):
    """Those of the WGMMA kernel. A step is one line's worth of K."""

    launch: float = 2.3
    """Of a kernel with next to nothing to do."""
    pair: float = 0.3
    """More for one in clusters."""
    read: float = 3.5e-7
    write: float = 5e-7
    """For each byte of the GPU's memory."""
    tensor: float = 2e-5
    """A step, for each element of the tile."""
    shared: float = 1e-5
    """More for each line that WGMMA reads from shared memory."""
    least: float = 0.085
    """No step is shorter."""
    barrier: float = 0.01
    """For each stage, however deep."""
    load: float = 1.56e-3
    """For each line of a box, while every multiprocessor loads."""
    straddle: float = 1.6
    multicast: float = 0.6
    """Factors on that, for a line that spans two in the L2, and for one that a pair shares."""
    store: float = 1.8e-5
    """For each byte that a tile's epilogue moves."""
    exposed: float = 0.3
    """The share of an epilogue that ping-pong does not hide."""
    merge: float = 0.85
    partial: float = 6e-7
    """The second launch, and each byte of the partial sums."""


RATES = Rates()
INSTRUCTION = 5e-6
"""For each element of a tile: a multiprocessor issues 128 in a cycle."""
INSTRUCTIONS = {"silu": 5, "sigmoid": 4, "gelu_tanh": 8, "div": 8, "exp": 8, "pow": 2, "cast": 1}
INSTRUCTIONS |= dict.fromkeys("add sub mul fma neg where maximum clamp_min clamp_max".split(), 1)
INSTRUCTIONS |= {"constant": 0, "view": 0, "silu_backward": 8, "gelu_tanh_backward": 14}
OTHER_INSTRUCTIONS = 20
"""Roughly, for each step of an epilogue."""

REPACK, REPACK_RATE = 0.95, 1.3e6
"""One more launch, and bytes of the operand per microsecond."""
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


def _memory(p: Problem, rates: Rates = RATES) -> float:
    read = p.a.bytes + p.b.bytes * len(p.bs)
    return read * rates.read + p.batch * p.m * p.n * p.element_bytes * rates.write


def _merge(p: Problem, splits: int, rates: Rates = RATES) -> float:
    return rates.merge + 4 * splits * p.batch * p.m * p.n * len(p.bs) * rates.partial


@functools.lru_cache(maxsize=1024)
def _instructions(formula: Formula) -> int:
    """Beyond the rounding of one result."""
    return sum([INSTRUCTIONS.get(x.op, OTHER_INSTRUCTIONS) for x in formula.expression.nodes]) - 1


def wgmma_model(gpu: Gpu, p: Problem, rates: Rates = RATES) -> Callable[[Tiling], float]:
    """With the work that all tilings share done once."""
    memory, sms, m, products = _memory(p, rates) ** 3, gpu.sms, p.m, len(p.bs)
    a_line, b_line = [
        rates.load * (rates.straddle if x.line_stride * x.itemsize % LINE_BYTES else 1)
        for x in (p.a, p.b)
    ]
    element = rates.store * p.element_bytes + INSTRUCTION * _instructions(p.formula)

    def estimate(tiling: Tiling) -> float:
        _, tile, width, splits, pairs, (rows, columns, lines, _, turns), _ = tiling
        ctas = math.prod(tiling.clusters(m, p.n)) * p.batch * splits << sum(pairs)
        height, waves = min(rows, m), ceil_div(ctas, sms)
        loads = a_line * (height if p.a.k_major else rows) * rates.multicast ** pairs[1]
        loads += b_line * width * products * rates.multicast ** pairs[0]
        tensor = rates.tensor * rows * columns + rates.shared * rows * (1 + columns / STRIP_ROWS)
        step = max(tensor, rates.least, loads * min(ctas / sms, 1))
        mainloop = ceil_div(p.k, tile.depth * splits) * (step * lines + rates.barrier)
        epilogue = height * width * (element if splits == 1 else 4 * products * rates.store)
        busy = waves * (mainloop + epilogue)
        if turns > 1:
            turn = max(mainloop + rates.exposed * epilogue, epilogue)
            busy = (waves - 1) * turn + mainloop + epilogue
        # The slower of the two limits counts, and the other a little if it is close.
        time = rates.launch + rates.pair * sum(pairs) + math.cbrt(busy**3 + memory)
        return time + _merge(p, splits, rates) if splits > 1 else time

    return estimate


def second_pass(p: Problem) -> float:
    """What the epilogue costs as a kernel of its own, after cuBLAS has stored the sums."""
    moved = p.batch * p.m * p.n * (p.element_bytes + p.dtype.itemsize * len(p.bs))
    return REPACK + moved * RATES.read


def wmma(gpu: Gpu, p: Problem, step: float, depth: int, items: int, splits: int) -> float:
    busiest = ceil_div(items, gpu.sms) * (ceil_div(p.k, depth * splits) + WMMA_EXTRA_STEPS) * step
    memory, slowdown = _memory(p), 1.0
    if not p.is_aligned:
        if splits == 1:
            slowdown = WMMA_UNSPLIT_FACTOR
        elif p.a.k_major and p.b.k_major:
            memory *= 1 + SECTOR / depth
    time = RATES.launch + slowdown * max(busiest, memory)
    return time + _merge(p, splits) if splits > 1 else time


def repack(x: Matrix) -> float:
    return 0 if x.is_aligned else REPACK + x.bytes / REPACK_RATE


def cublas_at_best(p: Problem) -> float:
    """On an odd product. It was faster than this on one random shape in twenty, by 14% at most."""
    starts = [x.misalignment // x.itemsize | x.line_stride | x.batch_stride for x in (p.a, p.b)]
    byte_rate, multiply_rate = CUBLAS_RATES[math.gcd(2, p.results[0].row_stride, *starts)]
    moved = p.a.bytes + p.b.bytes + p.batch * p.m * p.n * p.dtype.itemsize
    work = math.hypot(moved / byte_rate, p.batch * p.m * p.n * p.k / multiply_rate)
    return CUBLAS_LAUNCH + work + min(CUBLAS_PER_K * p.k, CUBLAS_MOST_FOR_K)
