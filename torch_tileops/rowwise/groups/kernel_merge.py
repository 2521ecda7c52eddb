"""Combines, in a fixed order, the partial states of a pass into values of groups or channels."""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ...primitives.arithmetic import divide_unsigned, select
from ...primitives.control import repeat, when
from ...primitives.convert import ELEMENT_TYPES, pack
from ...primitives.hardware import MAX_THREADS
from ...primitives.memory import load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel, threads_in_cta
from ...reductions import folding
from ...reductions.params import VECTORS_IN_FLIGHT
from ...reductions.traits import State, pairwise
from ...runtime.compiler import Program
from .kernel_pass import TRAITS
from .params import Merge, MergeParams


class Setup(NamedTuple):
    merges: tuple[Merge, ...]
    arch: int


@cute.kernel
def merge_kernel(p: tuple[Any, ...], setup: Constexpr) -> None:
    """Each fold has CTAs of its own. A result has a part of a warp, or the whole CTA."""
    _run(setup, *p)


def _run(setup: Setup, folds: Any, slots: Value, channels: Value, shift: Value) -> None:
    follow_previous_kernel(setup.arch)
    smem, cta = cutlass.memory.SmemAllocator(), cute.arch.block_idx()[0]
    for merge, p in zip(setup.merges, folds, strict=True):
        by_warp = folding.warp_states(smem, TRAITS[merge.kind]())
        own = partial(_merge, merge, p, slots, channels, shift, by_warp)
        when((cta >= p.first) & (cta < p.end), own)


def _merge(
    merge: Merge, p: MergeParams, slots: Value, channels: Value, shift: Value, by_warp: list[Any]
) -> None:
    number = (cute.arch.block_idx()[0] - p.first) * (threads_in_cta() >> shift)
    number += cute.arch.thread_idx()[0] >> shift
    trait, exists, lanes = TRAITS[merge.kind](), number < p.count, Int32(1) << shift
    down, across = divide_unsigned(number, p.across)
    start, size = down * p.lines * channels + across * p.width, p.lines * p.width

    def load(place: Value) -> State:
        line, column = divide_unsigned(place, p.width)
        address = p.partials + Int64(start + line * channels + column) * 4
        loads = [
            load_global(address + Int64(slots) * 4 * i, 32, place < size)
            for i in range(len(trait.identity()))
        ]
        return tuple([word.bitcast(Float32) for (word,) in loads])  # Zeros are the identity.

    def step(carried: tuple[Value, State]) -> tuple[Value, State]:
        place, state = carried
        batch = [load(place + i * lanes) for i in range(VECTORS_IN_FLIGHT)]
        state = trait.combine(state, pairwise(trait.combine, batch))
        return place + VECTORS_IN_FLIGHT * lanes, state

    lane = cute.arch.thread_idx()[0] & lanes - 1
    begun = select(exists, lane, size), trait.identity()
    _, state = repeat(lambda carried: carried[0] < size, begun, step)
    state = folding.combine_lanes(trait, state, lanes, by_warp=by_warp)
    values = (state[1] + state[2], state[3]) if merge.kind == "moments" else state
    for address, dtype, value in zip(p.results, merge.results, values, strict=True):
        words, is_wanted = pack([value], ELEMENT_TYPES[dtype]), (lane == 0) & exists
        store_global(address + Int64(number) * dtype.itemsize, words, 8 * dtype.itemsize, is_wanted)


def param_types(merge: Merge) -> MergeParams:
    results = tuple([Int64(0) for _ in merge.results])
    return MergeParams(Int64(0), results, *[Int32(0) for _ in range(6)])


def program(merges: tuple[Merge, ...], arch: int) -> Program:
    params = tuple(map(param_types, merges)), Int32(0), Int32(0), Int32(0)
    return Program(merge_kernel, params, Setup(merges, arch), MAX_THREADS)
