"""Reduces each run of `FOLDED_BYTES` in a list of dense tensors to a partial state."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, cute

from ..primitives.arithmetic import minimum
from ..primitives.combine import scratch_planes, store_state
from ..primitives.convert import ELEMENT_TYPES
from ..primitives.table import Table
from ..reductions import folding
from ..reductions.params import Config
from ..runtime.compiler import Program, pointer_to
from .entries import own_entry
from .params import FOLD_ADDRESSES, FOLDED_BYTES, THREADS


@cute.kernel
def fold_kernel(p: tuple[Any, ...], table: Table, setup: Constexpr) -> None:
    """A CTA takes one run, at any alignment, and has the slot of its own number in scratch."""
    scratch, slots = p
    config, trait = setup.config, setup.trait
    by_warp = folding.warp_states(cutlass.memory.SmemAllocator(), trait)
    cta, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    entry, run = own_entry(table, FOLD_ADDRESSES), FOLDED_BYTES // config.dtype.itemsize
    start = Int64(cta - entry.first) * run
    tensor = cutlass.inttoptr(
        entry.addresses[0], cutlass.AddressSpace.gmem, ELEMENT_TYPES[config.dtype]
    )
    length, lanes = minimum(entry.length - start, Int64(run)), Int32(THREADS)
    jump = Int64(THREADS * config.row_loads)
    state = folding.fold_row(
        trait, setup, tensor + start, length, Int64(1), Int64(thread), lanes, jump, ()
    )
    state = folding.combine_lanes(trait, state, lanes, by_warp)
    if thread == 0:
        store_state(scratch_planes(scratch, slots, trait), cta, state)


def program(config: Config, arch: int) -> Program:
    params, setup = (pointer_to(Uint8), Int64(0)), folding.setup_for(config, arch)
    return Program(fold_kernel, params, setup, THREADS, has_table=True)
