"""Copies each token to the `k` rows that its slots have once they are sorted."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from ...primitives.arithmetic import divide_unsigned
from ...primitives.memory import Words, load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from .params import LOADS, ROW_THREADS, SpreadParams


@cute.kernel
def spread_kernel(p: SpreadParams, setup: Constexpr) -> None:
    """A thread takes one vector of a token, so the input is read once and in order.

    The planner guarantees that the threads can be counted in 31 bits.
    """
    size, arch = setup
    number = cute.arch.block_idx()[0] * ROW_THREADS + cute.arch.thread_idx()[0]
    token, vector = divide_unsigned(number, p.vectors)
    follow_previous_kernel(arch)
    if token < p.tokens:
        offset = Int64(token) * p.strides[0] + Int64(vector) * p.strides[1]
        words = load_global(p.source + offset, 8 * size)
        for first in cutlass.range(0, p.k, LOADS, unroll=1):
            _store(p, size, token, vector, first, words)


def _store(
    p: SpreadParams, size: int, token: Value, vector: Value, first: Value, words: Words
) -> None:
    start, exist = p.rows + Int64(token * p.k + first) * 4, [first + i < p.k for i in range(LOADS)]
    rows = [load_global(start + 4 * i, 32, exists)[0] for i, exists in enumerate(exist)]
    for row, exists in zip(rows, exist, strict=True):
        store_global(
            p.out + (Int64(row) * p.vectors + Int64(vector)) * size, words, 8 * size, exists
        )


def program(size: int, arch: int) -> Program:
    """`size` is a vector's bytes."""
    sizes = [Int32(0) for _ in range(3)]
    params = SpreadParams(Int64(0), (Int64(0), Int64(0)), Int64(0), Int64(0), *sizes)
    return Program(spread_kernel, params, (size, arch), ROW_THREADS)
