"""Estimates of GPU time, in microseconds. The constants are an H100's.

`python -m benchmarks refit` fits `RATES` again, and the part `random` checks the decisions.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..expr.types import Formula
from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from .params import ALONG_M, HALF_BYTES, LINE_BYTES, VECTOR, Tiling
from .problem import Matrix, Problem, round_up


class Rates(NamedTuple):
    """Those of the WGMMA kernel. A step is one line's worth of K."""

    launch: float = 2.21
    """Of a kernel with next to nothing to do."""
    pair_m: float = 0.0663
    pair_n: float = 0.207
    """More for one in clusters along M, or along N."""
    read: float = 3.38e-7
    write: float = 2.82e-7
    """For each byte of the GPU's memory."""
    reread: float = 0.178
    """The share that is read again, of an operand that many clusters want."""
    tensor: float = 1.95e-5
    """A step, for each element of the tile."""
    narrow: float = 0.0346
    """More for a tile half as wide, which reads shared memory more often for the same work."""
    boost: float = 0.178
    """The share of that which a higher clock saves, times the share of idle multiprocessors."""
    least: float = 0.0884
    """No step is shorter."""
    load: float = 0.0012
    """For each line of a box, while every multiprocessor loads."""
    straddle: float = 2.12
    multicast: float = 0.255
    """Factors on that, for a line that spans two in the L2, and for one that a pair shares."""
    unshared: float = 0.263
    """The share of a large 16-bit A's loads that a tile half as wide does not hide.

    Neighbouring CTAs read the same lines of B, but each its own of A.
    """
    store: float = 2.65e-5
    """For each byte that a tile's epilogue moves."""
    shifted: float = 2.03
    """A factor on that, where the result's rows are odd."""
    exposed: float = 0.476
    """The share of an epilogue that ping-pong does not hide."""
    merge: float = 0.858
    partial: float = 4.49e-7
    """The second launch, and each byte of the partial sums."""


RATES = Rates()
WIDEST = 256
LARGE_BYTES = 2**24
"""Of an A that `Rates.unshared` applies to in full."""
STORED_COLUMNS = 32
"""An epilogue takes as long as for the next multiple of this."""
WIDEN = 3.3e-3
"""For each line of 8-bit elements that is widened. The products hide a part of that."""
SHIFT = 5.2e-3
"""For each line of an odd B that is aligned in shared memory."""
INSTRUCTION = 5e-6
"""For each element of a tile: a multiprocessor issues 128 in a cycle."""
INSTRUCTIONS = {"silu": 5, "sigmoid": 4, "gelu_tanh": 8, "div": 8, "exp": 8, "pow": 2, "cast": 1}
INSTRUCTIONS |= dict.fromkeys("add sub mul fma neg where maximum clamp_min clamp_max".split(), 1)
INSTRUCTIONS |= dict.fromkeys("abs minimum eq ne lt le gt ge bitwise_and bitwise_or".split(), 1)
INSTRUCTIONS |= {"constant": 0, "view": 0, "silu_backward": 8, "gelu_tanh_backward": 14}
INSTRUCTIONS |= {"gelu": 14, "gelu_backward": 16}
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


def _memory_model(p: Problem, rates: Rates = RATES) -> Callable[[float, int], float]:
    """A function of the clusters down and across the result."""
    used = p.typical[0] / p.b.matrices if p.grouping == ALONG_M else 1
    of_a, of_b = p.a.bytes, p.b.bytes * used * len(p.bs)
    writing = p.batch * p.m * p.n * p.element_bytes * rates.write

    def estimate(down: float, across: int) -> float:
        read = of_a * (1 + rates.reread * (1 - 1 / across))
        read += of_b * (1 + rates.reread * (1 - 1 / down))
        return read * rates.read + writing

    return estimate


def _merge(p: Problem, splits: int, rates: Rates = RATES) -> float:
    return rates.merge + 4 * splits * p.batch * p.m * p.n * len(p.bs) * rates.partial


@functools.lru_cache(maxsize=1024)
def _instructions(formula: Formula) -> int:
    """Beyond the rounding of one result."""
    return sum([INSTRUCTIONS.get(x.op, OTHER_INSTRUCTIONS) for x in formula.expression.nodes]) - 1


def wgmma_model(gpu: Gpu, p: Problem, rates: Rates = RATES) -> Callable[[Tiling], float]:
    """With the work that all tilings share done once."""
    sms, (batch, m, k), products, line = gpu.sms, p.typical, len(p.bs), LINE_BYTES // p.b.itemsize
    widening, shift = p.b.itemsize // p.a.itemsize, 0 if p.b.is_aligned else SHIFT
    a_line, b_line = [
        rates.load * (rates.straddle if x.line_stride * x.itemsize % LINE_BYTES else 1)
        for x in (p.a, p.b)
    ]
    is_odd = p.results[0].column_stride == 1 and p.results[0].row_stride % VECTOR
    element = rates.store * p.element_bytes * (rates.shifted if is_odd else 1)
    element += INSTRUCTION * _instructions(p.formula)
    unshared = rates.unshared * min(p.a.bytes / LARGE_BYTES, 1) * (p.a.itemsize == HALF_BYTES)
    memory = _memory_model(p, rates)

    def estimate(tiling: Tiling) -> float:
        _, tile, width, splits, (pair_m, pair_n), (rows, columns, lines, _, turns), _ = tiling
        down, across = p.row_tiles(rows << pair_m), ceil_div(p.n, width << pair_n)
        ctas = math.ceil(down * batch) * across * splits << pair_m + pair_n
        height, waves = min(rows, m), ceil_div(ctas, sms)
        of_b = width * b_line
        if width % line and not p.b.k_major:
            of_b = line * ceil_div(width, line) * b_line
        of_a = a_line * (min(rows, p.m) if p.a.k_major else rows) * rates.multicast**pair_n
        active = min(ctas / sms, 1)
        loads = (of_a + of_b * products * widening * rates.multicast**pair_m) * active
        tensor = rates.tensor * rows * columns * (1 - rates.boost * (1 - ctas / (waves * sms)))
        narrowness = WIDEST / columns - 1
        tensor *= 1 + rates.narrow * narrowness
        tensor = math.hypot(tensor * widening, WIDEN * rows) if widening > 1 else tensor
        tensor = max(tensor, shift * columns)
        step = max(math.cbrt(tensor**3 + loads**3 / 4), rates.least, loads)
        if across > 1:  # Otherwise A is read once, and the memory's limit covers that.
            step += unshared * of_a * active * (1 - 1 / down) * narrowness
        mainloop = ceil_div(k, tile.depth * splits) * step * lines
        stored = height * round_up(width, STORED_COLUMNS)
        epilogue = stored * (element if splits == 1 else 4 * products * rates.store)
        busy = waves * (mainloop + epilogue)
        if turns > 1:
            turn = max(mainloop + rates.exposed * epilogue, epilogue)
            busy = (waves - 1) * turn + mainloop + epilogue
        # The slower of the two limits counts, and the other a little if it is close.
        time = math.cbrt(busy**3 + memory(down, across) ** 3)
        time += rates.launch + rates.pair_m * pair_m + rates.pair_n * pair_n
        return time + _merge(p, splits, rates) if splits > 1 else time

    return estimate


def second_pass(p: Problem) -> float:
    """What the epilogue costs as a kernel of its own, after cuBLAS has stored the sums."""
    moved = p.batch * p.m * p.n * (p.element_bytes + p.dtype.itemsize * len(p.bs))
    return REPACK + moved * RATES.read


def wmma(gpu: Gpu, p: Problem, step: float, depth: int, items: int, splits: int) -> float:
    busiest = (
        ceil_div(items, gpu.sms)
        * (ceil_div(p.typical[2], depth * splits) + WMMA_EXTRA_STEPS)
        * step
    )
    memory, slowdown = _memory_model(p)(1, 1), 1.0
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
