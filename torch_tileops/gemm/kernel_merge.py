"""Adds up, in a fixed order, the partial products of the splits of K, and applies the epilogue."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..primitives.arithmetic import divide_unsigned
from ..primitives.convert import unpack
from ..primitives.memory import load_global
from ..primitives.sync import exchange, follow_previous_kernel
from ..runtime.compiler import Program
from .epilogue import Cell, finish_cells, sink_types
from .params import MERGE_COLUMNS, MERGE_LOADS, MERGE_THREADS, Epilogue, MergeParams


class Setup(NamedTuple):
    epilogue: Epilogue
    arch: int


@cute.kernel
def merge_kernel(p: MergeParams, setup: Constexpr) -> None:
    """`1 << p.shift` lanes take turns at the splits of four columns, and the first emits them.

    The planner splits only small results, so their elements are counted in 32 bits.
    """
    sink, lanes = p.sink, Int32(1) << p.shift
    thread = cute.arch.block_idx()[0] * MERGE_THREADS + cute.arch.thread_idx()[0]
    lane, vectors = thread & (lanes - 1), cute.ceil_div(sink.n, MERGE_COLUMNS)
    line, vector = divide_unsigned(thread >> p.shift, vectors)
    batch, row = divide_unsigned(line, sink.m)
    plane_bytes = Int64(sink.m * vectors) * 16
    first = batch * p.splits * plane_bytes + Int64(row * vectors + vector) * 16

    follow_previous_kernel(setup.arch)
    sums = [_add_splits(p, part + first, plane_bytes, lane, line < p.rows) for part in p.parts]
    emits = (lane == 0) & (line < p.rows)
    columns = [vector * MERGE_COLUMNS + j for j in range(MERGE_COLUMNS)]
    cells = [Cell(line, column, emits & (column < sink.n)) for column in columns]
    finish_cells(setup.epilogue, sink, cells, sums)


@cute.jit
def _add_splits(
    p: MergeParams, first: Int64, plane_bytes: Int64, lane: Int32, is_inside: Boolean
) -> list[Float32]:
    lanes = Int32(1) << p.shift
    sums = [Float32(0) for _ in range(MERGE_COLUMNS)]
    for start in range(lane, p.splits, lanes * MERGE_LOADS):
        loaded = []
        for i in cutlass.range_constexpr(MERGE_LOADS):
            split = start + i * lanes
            wanted = (split < p.splits) & is_inside
            loaded.append(load_global(first + split * plane_bytes, 128, wanted))
        for i in cutlass.range_constexpr(MERGE_LOADS):
            part = unpack(loaded[i], Float32, MERGE_COLUMNS)
            sums = [sums[j] + part[j] for j in range(MERGE_COLUMNS)]
    for bit in range(p.shift):
        sums = [total + exchange(total, Int32(1) << bit) for total in sums]
    return sums


def program(epilogue: Epilogue, arch: int) -> Program:
    parts = tuple([Int64(0) for _ in range(epilogue.products)])
    params = MergeParams(parts, Int32(0), Int32(0), Int32(0), sink_types(epilogue))
    return Program(merge_kernel, params, Setup(epilogue, arch), MERGE_THREADS)
