"""Columns and middle dimensions: neighbouring threads work on neighbouring results."""

from collections.abc import Sequence

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from ..primitives import combine
from ..primitives.arithmetic import minimum
from ..primitives.memory import Words, load_global
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import folding
from .params import COLUMN_CTAS, COLUMN_THREADS, VECTORS_IN_FLIGHT, Config, Params
from .traits import State, Trait

PITCH = COLUMN_THREADS + 4
"""States between one column of a vector and the next. The 4 spreads them over the banks."""


@cute.kernel
def column_kernel(p: Params, setup: Constexpr) -> None:
    """A CTA is `1 << p.shift` threads across and the rest down the reduced dimension.

    An outer position, or *unit*, is a vector of adjacent columns, or one column in the scalar
    variant. A thread keeps a state for each column of its units. `p.splits` CTAs take turns at
    the rows, and if there are several, each emits a part for a merge.
    """
    source, trait = p.source, setup.trait.bound(p.sink.count, p.sink.scalar)
    config = setup.config
    vector, units = config.column_vector, config.column_units
    shared = combine.shared_states(cutlass.memory.SmemAllocator(), trait, vector * units * PITCH)
    thread = cute.arch.thread_idx()[0]
    across, down = Int32(1) << p.shift, Int32(COLUMN_THREADS) >> p.shift
    cta, tiles = (
        Uint32(cute.arch.block_idx()[0]),
        Uint32(cute.arch.grid_dim()[0]) // Uint32(p.splits),
    )
    split, first_unit = Int64(cta // tiles), Int64(cta % tiles) * (across * units)

    # Threads past the last unit read that one again. Their states are never emitted.
    starts = []
    for u in cutlass.range_constexpr(units):
        unit = minimum(first_unit + (u * across + (thread & (across - 1))), source.outer.count - 1)
        starts.append(source.x.raw_ptr() + folding.locate(source.outer, unit)[0])

    follow_previous_kernel(setup.arch)
    states = [trait.identity() for _ in range(vector * units)]
    row = split * (down * VECTORS_IN_FLIGHT) + (thread >> p.shift)
    while row < source.length:
        left = folding.remaining(source.length - row)
        batch = []
        for i in cutlass.range_constexpr(VECTORS_IN_FLIGHT):
            offset = (row + i * down) * source.step
            batch.append(_load_row(config, starts, offset, i * down < left if i else None))
        if (VECTORS_IN_FLIGHT - 1) * down < left:
            states = _fold_rows(trait, config, states, batch, row, down)
        else:
            for i in cutlass.range_constexpr(VECTORS_IN_FLIGHT - 1):
                if i * down < left:
                    states = _fold_rows(trait, config, states, [batch[i]], row + i * down, down)
        row += Int64(p.splits) * (down * VECTORS_IN_FLIGHT)

    # Halve the rows of threads until one is left.
    for k in cutlass.range_constexpr(vector * units):
        combine.store_state(shared, k * PITCH + thread, states[k])
    cute.arch.sync_threads()
    half, half_shift = Int32(COLUMN_THREADS // 2), Int32(COLUMN_THREADS.bit_length() - 2)
    while half >= across:
        for item in range(thread, half * (vector * units), COLUMN_THREADS):
            at = (item >> half_shift) * PITCH + (item & (half - 1))
            pair = combine.load_state(shared, at), combine.load_state(shared, at + half)
            combine.store_state(shared, at, trait.combine(*pair))
        cute.arch.sync_threads()
        half, half_shift = half >> 1, half_shift - 1

    # Emit in the order of the columns, so that the stores coalesce.
    for column in range(thread, across * (vector * units), COLUMN_THREADS):
        place, element = Int32(Uint32(column) // vector), column & (vector - 1)
        if first_unit + place < source.outer.count:
            at = ((place >> p.shift) * vector + element) * PITCH + (place & (across - 1))
            slot = folding.locate(source.outer, first_unit + place)[1]
            slot += element * p.column_out_stride + split * p.sink.results
            folding.emit_part(trait, combine.load_state(shared, at), p, slot, p.splits)


def _load_row(
    config: Config, starts: Sequence[cutlass.Pointer], offset: Value, present: Value | None
) -> list[Words]:
    bits = 8 * config.dtype.itemsize * config.column_vector
    return [load_global(start + offset, bits, present) for start in starts]


def _fold_rows(
    trait: Trait,
    config: Config,
    states: Sequence[State],
    batch: Sequence[Sequence[Words]],
    row: Value,
    down: Value,
) -> list[State]:
    rows = [
        [
            x
            for words in loads
            for x in folding.values_in(words, config.column_vector, trait, config)
        ]
        for loads in batch
    ]
    return [
        trait.fold(state, column, lambda place: row + Int64(place * down))
        for state, column in zip(states, zip(*rows, strict=True), strict=True)
    ]


def program(config: Config, arch: int) -> Program:
    setup = folding.setup_for(config, arch)
    return Program(column_kernel, folding.param_types(config), setup, COLUMN_THREADS, COLUMN_CTAS)
