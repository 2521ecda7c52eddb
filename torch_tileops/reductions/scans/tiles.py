"""What both scan kernels do with their tiles: convert, sum across threads, and carry."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import torch
from cutlass import Int32, Int64, cute

from ...primitives.arithmetic import divide_unsigned, minimum, select
from ...primitives.combine import scan_lanes
from ...primitives.control import repeat, replace_if, when
from ...primitives.convert import ELEMENT_TYPES, from_words, pack, to_words, unpack
from ...primitives.hardware import WARP
from ...primitives.memory import Words, load_global, load_shared, store_global, store_shared
from ...primitives.ptx import Value, address_of
from ...primitives.sync import threads_in_cta
from ...runtime.compiler import Program
from ...runtime.operands import HALVES, widened
from ..folding import locate, source_types
from .params import MAX_LANES, Config, Params

Sums = list[Value]


class Tiles:
    """A thread's place in the tiles of one part.

    A tile has `width` threads side by side, each with an outer position of its own, and the rest
    of its `lanes` threads follow those along the scan. It is either a part of a warp, or the CTA.
    """

    def __init__(self, p: Params, config: Config, sums: int, width_shift: Any) -> None:
        """A thread has so many independent `sums`."""
        self.p, self.config, self.sums = p, config, sums
        self.acc = ELEMENT_TYPES[widened(config.result)]
        self.thread = thread = cute.arch.thread_idx()[0]
        self.lanes, self.width = Int32(1) << p.lanes_shift, 1 << width_shift
        self.span = minimum(self.lanes, Int32(WARP))
        self.lane = thread & (self.lanes - 1)
        self.column, self.level = thread & (self.width - 1), self.lane >> width_shift

        group, self.part = divide_unsigned(cute.arch.block_idx()[0], p.parts)
        per_cta = threads_in_cta() >> p.lanes_shift
        tile = Int64(group) * per_cta + (thread >> p.lanes_shift)
        self.position = tile * self.width + self.column
        self.exists = self.position < p.source.outer.count
        offset, self.out_offset = locate(p.source.outer, self.position)
        self.x = p.source.x.toint() + offset * config.dtype.itemsize
        self.y = p.y + self.out_offset * config.result.itemsize
        self.length = select(self.exists, p.source.length, Int64(0))

        self._columns = 1 if isinstance(width_shift, int) else WARP
        count = MAX_LANES // WARP * self._columns * sums
        by_warp = cutlass.memory.SmemAllocator().allocate_array(self.acc, count)
        self._by_warp = address_of(by_warp.raw_ptr())

    def values(self, words: Words, count: int) -> list[Value]:
        """The elements of a load, converted to the result's dtype and then widened."""
        config = self.config
        values = unpack(words, ELEMENT_TYPES[config.dtype], count)
        if config.dtype == torch.bool:  # Any byte but 0 is true.
            values = [Int32(value != 0) for value in values]
        values = [self.acc(value) for value in values]
        if config.result in HALVES and config.result != config.dtype:
            return unpack(self.words(values), ELEMENT_TYPES[config.result], count)
        return values

    def words(self, values: Sequence[Value]) -> Words:
        return pack(values, ELEMENT_TYPES[self.config.result])

    def across_lanes(self, value: Value) -> tuple[Value, ...]:
        """Within a warp: the sum over the threads before this one in the scan, and over all."""
        return scan_lanes(value, self.span, self.width)

    def across_warps(self, totals: Sums) -> tuple[Sums, Sums]:
        """Given each warp's sums: those over the earlier warps of the tile, and over all."""
        size, zeros = self.acc.width // 8, [self.acc(0) for _ in totals]
        first = self._by_warp + size * self.column
        pitch, own = size * self._columns, self.thread >> 5

        def add(carried: tuple[Value, Sums, Sums]) -> tuple[Value, Sums, Sums]:
            warp, before, so_far = carried
            places = [first + pitch * (warp * self.sums + i) for i in range(self.sums)]
            loaded = [from_words(load_shared(at, 8 * size), self.acc) for at in places]
            before = [select(warp == own, *pair) for pair in zip(so_far, before, strict=True)]
            return warp + 1, before, added(so_far, loaded)

        def exchange(_: Any) -> tuple[Sums, Sums]:
            cute.arch.sync_threads()  # The last tile's have been read.
            for i, total in enumerate(totals):
                at, is_first = first + pitch * (own * self.sums + i), self.lane & 31 < self.width
                store_shared(at, to_words(total), 8 * size, is_first)
            cute.arch.sync_threads()
            start = Int32(0), zeros, list(zeros)
            return repeat(lambda carried: carried[0] * WARP < self.lanes, start, add)[1:]

        return replace_if(self.lanes > WARP, (zeros, totals), exchange)

    def run(self, load: Callable[[Value], Any], scan: Callable[[Value, Any, Sums], Sums]) -> None:
        """For each tile, `scan(tile, load(tile), carry)` writes the results and gives its sums.

        The planner guarantees a thread along the scan for each part, to read that part's total.
        """
        p, bits = self.p, self.acc.width

        def totals_of(part: Value) -> list[Value]:
            slot = (Int64(part) * p.source.outer.count + self.position) * self.sums
            return [p.totals + (slot + i) * (bits // 8) for i in range(self.sums)]

        is_earlier = self.exists & (self.level < self.part) & (p.y != 0)
        earlier = [load_global(at, bits, is_earlier) for at in totals_of(self.level)]
        first = Int64(self.part) * p.tiles

        def carry_in(_: Sums) -> Sums:
            totals = [self.across_lanes(from_words(words, self.acc))[1] for words in earlier]
            return self.across_warps(totals)[1]

        def step(carried: tuple[Value, Sums]) -> tuple[Value, Sums]:
            tile, carry = carried
            loaded = load(tile)  # These loads and those of the totals are in flight together.
            carry = replace_if((tile == first) & (self.part > 0) & (p.y != 0), carry, carry_in)
            return tile + 1, added(carry, scan(tile, loaded, carry))

        def store_totals() -> None:
            for at, total in zip(totals_of(self.part), totals, strict=True):
                store_global(at, to_words(total), bits)

        start = first, [self.acc(0) for _ in range(self.sums)]
        _, totals = repeat(lambda carried: carried[0] < first + p.tiles, start, step)
        when(self.exists & (self.level == 0) & (p.y == 0), store_totals)


def added(a: Sums, b: Sums) -> Sums:
    return [x + y for x, y in zip(a, b, strict=True)]


def program_of(kernel: Any, config: Config, arch: int, ctas_per_sm: int = 2) -> Program:
    wide, narrow = [Int64(0) for _ in range(4)], [Int32(0) for _ in range(3)]
    params = Params(source_types(config.dtype), *wide, *narrow)
    return Program(kernel, params, (config, arch), MAX_LANES, ctas_per_sm)
