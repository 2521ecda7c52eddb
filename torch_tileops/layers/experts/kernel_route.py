"""Sorts the slots by expert. The slots of one expert keep their order."""

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from ...primitives.arithmetic import divide_unsigned, select
from ...primitives.combine import scan_lanes
from ...primitives.control import require
from ...primitives.convert import ELEMENT_TYPES, unpack
from ...primitives.hardware import MAX_THREADS, WARP
from ...primitives.memory import load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import (
    follow_previous_kernel,
    read_lane,
    reduce_warp,
    threads_in_cta,
    voters,
)
from ...runtime.compiler import Program
from .params import LOADS, RouteParams

OUT_OF_RANGE = "moe: an index is not the number of an expert"


@cute.kernel
def route_kernel(p: RouteParams, setup: Constexpr) -> None:
    """A CTA takes one expert, and each of its warps a run of the slots, which it reads twice.

    The first time it counts those of earlier experts and of its own, which tells it where they go.
    """
    dtype, arch = setup
    expert, lane, warp = cute.arch.block_idx()[0], cute.arch.lane_idx(), cute.arch.warp_idx()
    warps = threads_in_cta() // WARP
    counts = cutlass.memory.SmemAllocator().allocate_array(Int32, 2 * WARP)
    length = cute.ceil_div(p.slots, warps * WARP) * WARP
    start, stop = warp * length, cutlass.min((warp + 1) * length, p.slots)

    follow_previous_kernel(arch)
    earlier, own, valid = Int32(0), Int32(0), Int32(0)
    for first in range(start, stop, LOADS * WARP):
        chosen = _load(p, dtype, first + lane, stop)
        for i in cutlass.range_constexpr(LOADS):
            earlier += Int32(chosen[i] < Uint32(expert))
            own += Int32(chosen[i] == Uint32(expert))
            valid += Int32(chosen[i] < Uint32(cute.arch.grid_dim()[0]))
    require(reduce_warp("add", valid) == cutlass.max(stop - start, 0), OUT_OF_RANGE)
    earlier, own = reduce_warp("add", earlier), reduce_warp("add", own)
    if lane == 0:
        counts[warp], counts[WARP + warp] = earlier, own
    cute.arch.sync_threads()
    has_warp, place = lane < warps, cutlass.min(lane, warps - 1)
    earlier = reduce_warp("add", select(has_warp, counts[place], Int32(0)))
    before, total = scan_lanes(select(has_warp, counts[WARP + place], Int32(0)))
    _store(p.ends, expert, earlier + total, cute.arch.thread_idx()[0] == 0)

    row = earlier + read_lane(before, warp)
    for first in range(start, select(own > 0, stop, start), LOADS * WARP):
        chosen = _load(p, dtype, first + lane, stop)
        for i in cutlass.range_constexpr(LOADS):
            is_own = chosen[i] == Uint32(expert)
            ahead, count = voters(is_own)
            _store(p.rows, first + lane + i * WARP, row + ahead, is_own)
            row += count


def _load(p: RouteParams, dtype: torch.dtype, first: Value, stop: Value) -> list[Value]:
    """The expert of each of a lane's slots. What is no expert gives a huge number."""
    slots, loads = [first + i * WARP for i in range(LOADS)], []
    for slot in slots:
        token, choice = divide_unsigned(slot, p.k)
        address = p.index + Int64(token) * p.strides[0] + Int64(choice) * p.strides[1]
        loads.append(load_global(address, 8 * dtype.itemsize, slot < stop))
    found = []
    for slot, words in zip(slots, loads, strict=True):
        (value,) = unpack(words, ELEMENT_TYPES[dtype], 1)
        fits = (slot < stop) & (type(value)(Int32(value)) == value)
        found.append(select(fits, Uint32(value), Uint32(2**32 - 1)))
    return found


def _store(vector: Value, at: Value, value: Value, predicate: Value) -> None:
    store_global(vector + Int64(at) * 4, [Uint32(value)], 32, predicate)


def program(dtype: torch.dtype, arch: int) -> Program:
    addresses = [Int64(0) for _ in range(2)]
    params = RouteParams(Int64(0), (Int64(0), Int64(0)), Int32(0), Int32(0), *addresses)
    return Program(route_kernel, params, (dtype, arch), MAX_THREADS)
