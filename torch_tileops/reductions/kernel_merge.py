"""Combines, in a fixed order, the partial states that an earlier launch left in scratch."""

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, cute

from ..primitives import combine
from ..primitives.arithmetic import select
from ..primitives.hardware import MAX_THREADS
from ..primitives.sync import follow_previous_kernel, threads_in_cta
from ..runtime.compiler import Program, pointer_to
from . import folding
from .params import VECTORS_IN_FLIGHT, Config, MergeParams
from .traits import State, pairwise


@cute.kernel
def merge_kernel(p: MergeParams, setup: Constexpr) -> None:
    """A result has `1 << p.shift` threads. If that is more than a warp, it is the whole CTA."""
    trait = setup.trait.bound(p.sink.count, p.sink.scalar)
    by_warp = folding.warp_states(cutlass.memory.SmemAllocator(), trait)
    planes = combine.scratch_planes(p.parts, p.slots, trait)
    thread, lanes = cute.arch.thread_idx()[0], Int32(1) << p.shift
    lane = thread & (lanes - 1)
    result = (Int64(cute.arch.block_idx()[0]) * threads_in_cta() + thread) >> Int64(p.shift)
    stride = lanes * p.width

    state = trait.identity()
    slot = select(result < p.width, result + lane * p.width, p.slots)
    ready = folding.destination(p.sink, result)
    follow_previous_kernel(setup.arch, p.parts.toint(), slot, stride, *ready)
    while slot < p.slots:
        batch = []
        for i in cutlass.range_constexpr(VECTORS_IN_FLIGHT):
            batch.append(_load_or(trait.identity(), planes, slot, slot + i * stride, p.slots))
        state = trait.combine(state, pairwise(trait.combine, batch))
        slot += VECTORS_IN_FLIGHT * stride
    state = folding.combine_lanes(trait, state, lanes, by_warp)
    if (lane == 0) & (result < p.width):
        folding.emit(trait, state, p.sink, result)


def _load_or(
    default: State, planes: list[cutlass.Pointer], safe: Int64, slot: Int64, slots: Int64
) -> State:
    """Past the end it loads the `safe` slot instead, so that no branch separates the loads."""
    loaded = combine.load_state(planes, select(slot < slots, slot, safe))
    return tuple(select(slot < slots, a, b) for a, b in zip(loaded, default, strict=True))


def program(config: Config, arch: int) -> Program:
    params = MergeParams(
        pointer_to(Uint8), Int64(0), folding.sink_types(config), Int32(0), Int64(0)
    )
    return Program(merge_kernel, params, folding.setup_for(config, arch), MAX_THREADS)
