"""Short and medium rows: each belongs to one thread, a part of a warp, a warp or a CTA."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from ..primitives.arithmetic import select
from ..primitives.hardware import MAX_THREADS
from ..primitives.sync import threads_in_cta
from ..runtime.compiler import Program
from . import folding
from .params import Config, Params


@cute.kernel
def row_kernel(p: Params, setup: Constexpr) -> None:
    """A row has `1 << p.shift` threads. If that is more than a warp, it is the whole CTA."""
    source, trait = p.source, setup.trait.bound(p.sink.count, p.sink.scalar)
    by_warp = folding.warp_states(cutlass.memory.SmemAllocator(), trait)
    thread, lanes = cute.arch.thread_idx()[0], Int32(1) << p.shift
    lane = thread & (lanes - 1)
    row = (Int64(cute.arch.block_idx()[0]) * threads_in_cta() + thread) >> Int64(p.shift)
    offset, slot = folding.locate(source.outer, row)
    # Threads past the last row read nothing, but stay for the shuffles.
    length = select(row < source.outer.count, source.length, Int64(0))

    start, jump = source.x.raw_ptr() + offset, Int64(lanes * setup.config.row_loads)
    ready = folding.destination(p.sink, slot)
    state = folding.fold_row(
        trait, setup, start, length, source.step, Int64(lane), lanes, jump, ready
    )
    state = folding.combine_lanes(trait, state, lanes, by_warp)
    if (lane == 0) & (row < source.outer.count):
        folding.emit_part(trait, state, p, slot, Int32(1))


def program(config: Config, arch: int) -> Program:
    return Program(
        row_kernel, folding.param_types(config), folding.setup_for(config, arch), MAX_THREADS
    )
