"""Lists the groups of a product for the scheduler, or along M each of their rows of tiles."""

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from ...primitives.arithmetic import divide_unsigned, select
from ...primitives.combine import scan_lanes
from ...primitives.control import require
from ...primitives.hardware import WARP
from ...primitives.memory import load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from ..params import ENTRY_BYTES

DISORDER = "grouped_mm: offs must not decrease, and must lie within the grouped dimension"


@cute.kernel
def table_kernel(p: tuple, arch: Constexpr) -> None:
    """One warp. A lane takes a group, and a scan tells where its entries go.

    With `rows` of 0 each group has one entry. Otherwise it has one for each so many of its rows,
    and so have the rows after the last group, which belong to group -1.
    """
    ends, table, groups, length, rows, entries = p
    lane, written = cute.arch.lane_idx(), Int32(0)
    follow_previous_kernel(arch)
    for first in range(0, groups + Int32(rows > 0), WARP):
        group = first + lane
        start = _end(ends, group - 1, (group > 0) & (group <= groups))
        stop = select(group == groups, length, _end(ends, group, group < groups))
        require((start >= 0) & (start <= stop) & (stop <= length), DISORDER)
        tiles = divide_unsigned(stop - start + rows - 1, cutlass.max(rows, 1))[0]
        count = select(rows > 0, tiles, Int32(group < groups))
        before, total = scan_lanes(count)
        for i in range(count):
            owner = select(group < groups, group, Int32(-1))
            _store(table, written + before + i, owner, start + i * rows, stop)
        written += total
    for entry in range(written + lane, entries, WARP):
        _store(table, entry, Int32(-1), Int32(0), Int32(0))


def _end(ends: Value, group: Value, exists: Value) -> Value:
    return Int32(load_global(ends + Int64(group) * 4, 32, exists)[0])


def _store(table: Value, entry: Value, *fields: Value) -> None:
    words = [Uint32(x) for x in (*fields, 0)]
    store_global(table + Int64(entry) * ENTRY_BYTES, words, 8 * ENTRY_BYTES)


def program(config: None, arch: int) -> Program:
    params = Int64(0), Int64(0), Int32(0), Int32(0), Int32(0), Int32(0)
    return Program(table_kernel, params, arch, WARP)
