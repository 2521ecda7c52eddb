"""Adds up the teams' column sums: the gradients of a weight and of a bias, say, in one launch."""

from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.control import repeat, when
from ..primitives.convert import ELEMENT_TYPES, pack
from ..primitives.hardware import MAX_THREADS, WARP
from ..primitives.memory import load_global, store_global
from ..primitives.sync import follow_previous_kernel
from ..reductions.traits import total
from ..runtime.compiler import Program
from .params import COLUMN_LOADS, ColumnParams

WARPS = MAX_THREADS // WARP


@cute.kernel
def columns_kernel(p: ColumnParams, setup: Constexpr) -> None:
    """A CTA has columns of one output. The warps that share a column take turns at its teams.

    The CTAs start on whichever multiprocessors the row kernel leaves first. They are large so
    that they cannot all crowd onto those few, which with the general reductions takes 3 us more.
    """
    _add_up(p, *setup)


def _add_up(p: ColumnParams, dtypes: tuple[torch.dtype, ...], arch: int) -> None:
    table = cutlass.memory.SmemAllocator().allocate_array(Float32, MAX_THREADS).raw_ptr()
    thread, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    ways, warp, lane = Int32(1) << p.ways, thread >> 5, thread & (WARP - 1)
    output, way = cta % len(dtypes), warp & (ways - 1)
    index = ((cta // len(dtypes) * WARPS + warp) >> p.ways) * WARP + lane
    segment, column = divide_unsigned(index, p.width)
    exists = segment < p.segments
    start = p.planes + 4 * (Int64(output * p.segments + segment) * p.teams * p.width + column)

    def add(carried: Any) -> Any:
        first, so_far = carried
        teams = [first + i * ways for i in range(COLUMN_LOADS)]
        words = [load_global(start + 4 * Int64(t) * p.width, 32, t < p.teams) for t in teams]
        return first + COLUMN_LOADS * ways, so_far + total([w[0].bitcast(Float32) for w in words])

    def emit() -> None:
        places = [select(ways > i, thread + i * WARP, thread) for i in range(WARPS)]
        parts = [select(ways > i, (table + at).load(), Float32(0)) for i, at in enumerate(places)]
        result = total(parts)
        for i, ((address, stride), dtype) in enumerate(zip(p.outputs, dtypes, strict=True)):
            address += (Int64(segment) * stride + column) * dtype.itemsize
            words = pack([result], ELEMENT_TYPES[dtype])
            store_global(address, words, 8 * dtype.itemsize, output == i)

    follow_previous_kernel(arch)
    _, own = repeat(lambda c: (c[0] < p.teams) & exists, (way, Float32(0)), add)
    (table + thread).store(own)
    cute.arch.sync_threads()
    when((way == 0) & exists, emit)


def program(dtypes: tuple[torch.dtype, ...], arch: int) -> Program:
    outputs = tuple((Int64(0), Int64(0)) for _ in dtypes)
    params = ColumnParams(Int64(0), outputs, Int32(0), Int32(0), Int32(0), Int32(0))
    return Program(columns_kernel, params, (dtypes, arch), MAX_THREADS, min_ctas_per_sm=2)
