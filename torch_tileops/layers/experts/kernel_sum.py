"""Each row of the result is a weighted sum of `k` chosen rows."""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ...primitives.arithmetic import divide_unsigned
from ...primitives.convert import ELEMENT_TYPES, pack, unpack
from ...primitives.memory import load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from .params import ROW_THREADS, SumConfig, SumParams


@cute.kernel
def sum_kernel(p: SumParams, setup: Constexpr) -> None:
    """A thread makes a few vectors of one row, in f32 and in the order of the slots.

    The planner guarantees that the threads can be counted in 31 bits.
    """
    config, arch = setup
    number = cute.arch.block_idx()[0] * ROW_THREADS + cute.arch.thread_idx()[0]
    row, thread = divide_unsigned(number, p.threads)
    vectors = [thread + i * p.threads for i in range(config.runs)]
    follow_previous_kernel(arch)
    if row < p.rows:
        sums = [Float32(0) for _ in range(config.runs * config.vector)]
        for first in cutlass.range(0, p.k, config.loads, unroll=1):
            sums = _add(config, p, row, vectors, first, sums)
        _store(config, p, row, vectors, sums)


def _add(
    config: SumConfig,
    p: SumParams,
    row: Value,
    vectors: list[Value],
    first: Value,
    sums: list[Value],
) -> list[Value]:
    slots = [(first + i, first + i < p.k) for i in range(config.loads)]
    index = p.index + Int64(row) * p.k * 4
    chosen = [Int32(load_global(index + 4 * slot, 32, exists)[0]) for slot, exists in slots]
    columns = [(Int64(i) * config.vector * p.strides[1], i < p.vectors) for i in vectors]
    bits, loads = 8 * config.vector * config.dtype.itemsize, []
    for source, (slot, exists) in zip(chosen, slots, strict=True):
        at = p.weights + Int64(row) * p.weight_strides[0] + Int64(slot) * p.weight_strides[1]
        weight = load_global(at, 8 * config.weights.itemsize, exists) if config.weights else []
        start = p.source + Int64(source) * p.strides[0]
        loads.append(([load_global(start + x, bits, exists & fits) for x, fits in columns], weight))
    for runs, weight in loads:
        values = [
            x for run in runs for x in unpack(run, ELEMENT_TYPES[config.dtype], config.vector)
        ]
        factor = unpack(weight, ELEMENT_TYPES[config.weights], 1)[0] if config.weights else 1.0
        sums = [total + factor * x for total, x in zip(sums, values, strict=True)]
    return sums


def _store(
    config: SumConfig, p: SumParams, row: Value, vectors: list[Value], sums: list[Value]
) -> None:
    size = config.vector * config.dtype.itemsize
    for i, vector in enumerate(vectors):
        words = pack(sums[i * config.vector :][: config.vector], ELEMENT_TYPES[config.dtype])
        address = p.out + (Int64(row) * p.vectors + Int64(vector)) * size
        store_global(address, words, 8 * size, vector < p.vectors)


def program(config: SumConfig, arch: int) -> Program:
    def strides() -> tuple[Value, Value]:
        return Int64(0), Int64(0)

    sizes = [Int32(0) for _ in range(4)]
    params = SumParams(Int64(0), strides(), Int64(0), Int64(0), strides(), Int64(0), *sizes)
    return Program(sum_kernel, params, (config, arch), ROW_THREADS)
