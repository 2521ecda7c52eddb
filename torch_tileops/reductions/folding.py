"""The steps that every reduction kernel is made of: locate, fold, combine, emit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint8, Uint64, const_expr, cute

from ..primitives.arithmetic import minimum
from ..primitives.combine import (
    combine_groups,
    load_state,
    scratch_planes,
    shared_states,
    store_state,
)
from ..primitives.convert import ELEMENT_TYPES, unpack
from ..primitives.hardware import MAX_THREADS, WARP
from ..primitives.indexing import advanced
from ..primitives.memory import Words, load_global
from ..primitives.ptx import Value
from ..primitives.sync import exchange, follow_previous_kernel
from ..runtime.compiler import pointer_to
from . import shortcuts, traits
from .params import MINOR_AXES, Axis, Config, Outer, Params, Sink, Source
from .traits import State, Trait


class Setup(NamedTuple):
    """A reduction kernel's compile-time argument."""

    config: Config
    trait: Trait
    arch: int


def setup_for(config: Config, arch: int) -> Setup:
    trait = config.trait
    if isinstance(trait, str):
        trait = getattr(traits, trait)(acc=ELEMENT_TYPES[config.acc])
    return Setup(config, trait, arch)


def sink_types(config: Config) -> Sink:
    outputs = tuple(pointer_to(ELEMENT_TYPES[dtype]) for dtype in config.outputs)
    return Sink(outputs, pointer_to(Uint8), Int64(0), Int64(0), Float32(0), Float32(0))


def source_types(dtype: torch.dtype) -> Source:
    minor = tuple(Axis(Int64(0), Int64(0), Int64(0)) for _ in range(MINOR_AXES))
    outer = Outer(minor, Int64(0), Int64(0), Int64(0))
    return Source(pointer_to(ELEMENT_TYPES[dtype]), Int64(0), Int64(0), outer)


def param_types(config: Config) -> Params:
    return Params(source_types(config.dtype), sink_types(config), Int32(0), Int32(0), Int64(0))


@cute.jit
def locate(outer: Outer, number: Int64) -> list[Any]:
    """The offsets, in the input and in the output, of the `number`-th outer position."""
    offset, out_offset = Int64(0), Int64(0)
    if outer.minor[0].size > 1:
        for i in cutlass.range_constexpr(MINOR_AXES):
            size, stride, out_stride = outer.minor[i]
            if size > 1:
                rest = Int64(Uint64(number) // Uint64(size))
                offset, out_offset = advanced(
                    (offset, out_offset), number - rest * size, (stride, out_stride)
                )
                number = rest
    return advanced((offset, out_offset), number, (outer.stride, outer.out_stride))


def values_in(words: Words, count: int, trait: Trait, config: Config) -> list[Value]:
    """The elements of one load, in the trait's accumulator type."""
    values = unpack(words, ELEMENT_TYPES[config.dtype], count)
    if config.dtype == torch.bool:  # Any byte but 0 is true.
        values = [Int32(value != 0) for value in values]
    if config.through is not None:
        values = [ELEMENT_TYPES[config.through](value) for value in values]
    return [trait.acc(value) for value in values]


def remaining(count: Value) -> Value:
    """Narrow a positive count for comparisons with the size of one batch."""
    return Int32(minimum(count, Int64(2**30)))


@cute.jit
def fold_row(
    trait: Constexpr,
    setup: Constexpr,
    row: cutlass.Pointer,
    length: Int64,
    step: Int64,
    first: Int64,
    lanes: Int32,
    jump: Int64,
    ready: tuple[Value, ...],
) -> State:
    """One thread's share of a row, once the previous kernel is done.

    The thread takes batches of vectors that start at `first`, `first + jump` and so on, and
    whose members lie `lanes` vectors apart. In the peeled variant, the vectors start at the row's
    first aligned address, and the threads with the lowest `first` also take one element each
    before and after them: there must be a thread for every element of a vector.
    """
    config = setup.config
    vector, loads = config.row_vector, config.row_loads
    bits = 8 * config.dtype.itemsize
    head = Int64(0)
    if const_expr(config.variant == "peeled"):
        head = minimum((-row.toint() >> (bits // 8).bit_length() - 1) & (vector - 1), length)
    vectors = (length - head) >> vector.bit_length() - 1
    pitch = step if const_expr(config.variant == "scalar") else vector

    follow_previous_kernel(setup.arch, row.toint(), head, vectors, first, jump, *ready)
    # Loaded now and folded last, so that their latency is hidden behind the body's.
    edges = []
    if const_expr(config.variant == "peeled"):
        for index, end in ((first, head), (head + vectors * vector + first, length)):
            edges.append((load_global(row + index, bits, index < end), index, end))

    state = trait.identity()
    at = first
    while at < vectors:
        left = remaining(vectors - at)
        start = row + (head + at * pitch)
        batch = [load_global(start, bits * vector)]
        for i in cutlass.range_constexpr(1, loads):
            batch.append(
                load_global(start + i * Int64(lanes) * pitch, bits * vector, i * lanes < left)
            )

        base = head + at * vector
        if const_expr(vector > 1 and shortcuts.picks_one(trait, config)):
            present = [i * lanes < left for i in range(loads)]
            best, number = shortcuts.best_vector(trait, ELEMENT_TYPES[config.dtype], batch, present)
            index = base + number * lanes * vector
            state = _fold_vectors(trait, config, state, [best], index, lanes)
        elif (loads - 1) * lanes < left:
            state = _fold_vectors(trait, config, state, batch, base, lanes)
        else:
            for i in cutlass.range_constexpr(loads - 1):
                if i * lanes < left:
                    index = base + i * lanes * vector
                    state = _fold_vectors(trait, config, state, [batch[i]], index, lanes)
        at += jump

    for words, index, end in edges:
        if index < end:
            state = trait.combine(state, trait.lift(values_in(words, 1, trait, config)[0], index))
    return state


def _fold_vectors(
    trait: Trait, config: Config, state: State, batch: Sequence[Words], base: Value, lanes: Value
) -> State:
    vector = config.row_vector
    values = [value for words in batch for value in values_in(words, vector, trait, config)]

    def position(place: Any) -> Value:
        return base + Int64((place & -vector) * lanes + (place & (vector - 1)))

    return trait.fold(state, values, position)


def warp_states(smem: Any, trait: Trait) -> list[Any]:
    """What `combine_lanes` needs: a state for each warp."""
    return shared_states(smem, trait, MAX_THREADS // WARP)


def combine_warp(trait: Trait, state: State, lanes: Value | None = None) -> State:
    """Combine a warp's states. Given `lanes`, a power of two, they repeat with that period."""

    def butterfly(trait: Trait, state: State) -> State:
        if lanes is not None:
            return combine_groups(trait, state, lanes)
        for distance in (16, 8, 4, 2, 1):
            state = trait.combine(state, tuple([exchange(field, distance) for field in state]))
        return state

    return shortcuts.combine_quickly(trait, state, butterfly)


@cute.jit
def combine_lanes(trait: Constexpr, state: State, lanes: Int32, by_warp: list[Any]) -> State:
    """The first of each `lanes` threads gets their states, combined.

    `lanes` is a power of two: up to a warp, or the whole CTA.
    """
    if lanes < WARP:
        state = combine_groups(trait, state, lanes)
    else:
        state = combine_warp(trait, state)
        if lanes > WARP:
            thread, warps = cute.arch.thread_idx()[0], lanes >> 5
            if thread & (WARP - 1) == 0:
                store_state(by_warp, thread >> 5, state)
            cute.arch.sync_threads()
            if thread < WARP:
                state = combine_warp(trait, load_state(by_warp, thread & (warps - 1)), warps)
    return state


def destination(sink: Sink, slot: Value) -> tuple[Value, ...]:
    """What `emit` reads, to have it ready before a kernel's wait."""
    return slot, sink.slots, sink.scratch.toint(), *[output.toint() for output in sink.outputs]


@cute.jit
def emit(trait: Constexpr, state: State, sink: Sink, slot: Int64) -> None:
    if sink.slots == 0:
        _store_results(trait.finish(state), sink.outputs, slot)
    else:
        store_state(scratch_planes(sink.scratch, sink.slots, trait), slot, state)


def _store_results(results: Sequence[Value], outputs: Sequence[Any], slot: Value) -> None:
    if len(results) != len(outputs):
        raise ValueError(f"the trait has {len(results)} results, not {len(outputs)}")
    for output, result in zip(outputs, results, strict=True):
        (output.raw_ptr() + slot).store(output.dtype(result))


@cute.jit
def emit_part(trait: Constexpr, state: State, p: Params, slot: Int64, parts: Int32) -> None:
    """`emit`, for one of the `parts` of a dimension. Other dimensions may be reduced as well."""
    if const_expr(trait.has_index):
        span = p.sink.results * parts
        # The slot's number says where along the other reduced dimensions the state belongs.
        if (slot >= span) & (state[-1] < p.source.length):
            state = (*state[:-1], state[-1] + Int64(Uint64(slot) // Uint64(span)) * p.source.length)
    emit(trait, state, p.sink, slot)
