"""Combines, in a fixed order, the partial states of each tensor of a list."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, cute

from ..primitives.combine import load_state, scratch_planes
from ..primitives.convert import ELEMENT_TYPES
from ..primitives.hardware import MAX_THREADS
from ..primitives.sync import follow_previous_kernel, threads_in_cta
from ..primitives.table import Table
from ..reductions import folding
from ..reductions.params import Config
from ..runtime.compiler import Program, pointer_to
from .entries import entry_at
from .params import FOLD_ADDRESSES, FOLDED_BYTES


@cute.kernel
def merge_kernel(p: tuple[Any, ...], table: Table, setup: Constexpr) -> None:
    """A CTA takes one tensor. It has the parameters of the launch that left the states."""
    scratch, slots = p
    config, trait = setup.config, setup.trait
    by_warp = folding.warp_states(cutlass.memory.SmemAllocator(), trait)
    planes = scratch_planes(scratch, slots, trait)
    entry = entry_at(table, FOLD_ADDRESSES, cute.arch.block_idx()[0])
    run = FOLDED_BYTES // config.dtype.itemsize
    thread, threads = cute.arch.thread_idx()[0], threads_in_cta()
    slot, end = entry.first + thread, entry.first + Int32((entry.length + (run - 1)) // run)
    element, result = ELEMENT_TYPES[config.outputs[0]], entry.addresses[1]

    follow_previous_kernel(setup.arch, slot, end, result)
    state = trait.identity()
    while slot < end:
        state = trait.combine(state, load_state(planes, slot))
        slot += threads
    (value,) = trait.finish(folding.combine_lanes(trait, state, threads, by_warp))
    if thread == 0:
        cutlass.inttoptr(result, cutlass.AddressSpace.gmem, element).store(element(value))


def program(config: Config, arch: int) -> Program:
    params, setup = (pointer_to(Uint8), Int64(0)), folding.setup_for(config, arch)
    return Program(merge_kernel, params, setup, MAX_THREADS, has_table=True)
