"""Inputs whose rows cross those of the outputs. They pass through shared memory, tile by tile."""

from functools import partial

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, Uint32, cute

from ..primitives.arithmetic import minimum, select
from ..primitives.async_copy import commit_vectors, copy_elements, copy_vector, wait_for_vectors
from ..primitives.control import when
from ..primitives.convert import join_elements, shift_down
from ..primitives.hardware import VECTOR_BYTES
from ..primitives.memory import Words, load_shared
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from ..runtime.plan import ceil_div
from . import access
from .access import TensorInput, Unit
from .params import Access, Config, Params


@cute.kernel
def transpose_kernel(p: Params, setup: Constexpr) -> None:
    """A CTA writes `tile.units` units in each of `tile.rows` rows of the outputs.

    It first copies each staged input to shared memory: for each column of the tile, one line of
    the aligned 16-byte chunks that cover it. Then every thread collects its units from there, an
    element from each line. If peeled, a row's units start up to `peel` columns early, so that
    many more lines are staged.
    """
    _run(_Cta(p, setup.config), setup.arch)


def _run(cta: "_Cta", arch: int) -> None:
    p, config = cta.p, cta.config
    follow_previous_kernel(arch)
    for lines in cta.staged:
        lines.fill()
    commit_vectors()
    wait_for_vectors(0)
    cute.arch.sync_threads()

    places = [cta.place(turn) for turn in range(config.units_per_thread)]
    pending = [[access.start_load(p, config, x, unit) for x in cta.direct] for unit, _ in places]
    for (unit, row), loads in zip(places, pending, strict=True):
        loaded = {lines.x.position: lines.collect(unit, row) for lines in cta.staged}
        for x, words in zip(cta.direct, loads, strict=True):
            loaded[x.position] = access.finish_load(p, config, x, unit, words)
        access.compute_and_store(p, config, unit, loaded)


class _Cta:
    """Where the tile lies, and which of its units a thread takes."""

    def __init__(self, p: Params, config: Config) -> None:
        assert config.tile is not None
        self.p, self.config, self.tile = p, config, config.tile
        self.thread = cute.arch.thread_idx()[0]
        (along, down), (self.offsets,) = access.locate(p, [Uint32(cute.arch.block_idx()[0])], 2)
        self.column = Int32(along[0]) * (self.tile.units * config.vector)
        self.row = Int32(down[0]) * self.tile.rows

        smem, tensors = cutlass.memory.SmemAllocator(), access.tensors_of(config)
        self.direct = [x for x in tensors if x.access != Access.STAGED]
        self.staged = [_Lines(self, x, smem) for x in tensors if x.access == Access.STAGED]

    def place(self, turn: int) -> tuple[Unit, Value]:
        """One of this thread's units, and its row in the tile.

        A warp takes eight neighbouring units in each of four rows. The eight lie in different
        chunks of the banks and the four in different words of a chunk, so no two lanes conflict.
        """
        p, config, groups = self.p, self.config, self.tile.units // 8
        column = ((self.thread & 7) + ((self.thread >> 5) & groups - 1) * 8) * config.vector
        per_word = max(4 // min(lines.x.itemsize for lines in self.staged), 1)
        band, lane_row = self.thread >> 4 + groups.bit_length(), (self.thread >> 3) & 3
        row = (band & -per_word) * 4 + lane_row * per_word + (band & per_word - 1)

        offsets = [o + row * stride for o, stride in zip(self.offsets, p.cross, strict=True)]
        for moved in (0, *[x.column for x in self.direct if x.access == Access.VECTOR]):
            offsets[moved] += column
        further = turn * config.threads // self.tile.units
        offsets = [o + further * stride for o, stride in zip(offsets, p.cross, strict=True)]
        live = self.row + row + further < p.count
        if not config.peel:
            live &= self.column + column < p.length
        return access.unit_at(p, config, offsets, self.column + column, live), row + further


class _Lines:
    """One input's part of the tile, in shared memory."""

    def __init__(self, cta: _Cta, x: TensorInput, smem: cutlass.memory.SmemAllocator) -> None:
        self.cta, self.x = cta, x
        p, config = cta.p, cta.config
        self.count = cta.tile.units * config.vector + config.peel
        self.chunks = cta.tile.rows * x.itemsize // VECTOR_BYTES + bool(config.peel)
        self.unit_bytes = (config.vector * self.chunks + 1) * VECTOR_BYTES
        """An odd number of chunks, so that neighbouring units start in different banks."""
        size = self.count // config.vector * self.unit_bytes
        self.shared = address_of(smem.allocate_array(Uint8, size, byte_alignment=128).raw_ptr())
        self.stride = Int64(p.cross[x.column]) * x.itemsize
        first = access.address_in(p, x, cta.offsets)
        self.source = first + Int64(cta.column - config.peel) * self.stride

    def _address(self, line: Value) -> Value:
        unit = line >> self.cta.config.vector.bit_length() - 1
        return self.shared + (line * self.chunks + unit) * VECTOR_BYTES

    def _shift(self, line: Value | int) -> Value:
        """The bytes between the start of a line and its first element."""
        return (Int32(self.source) + line * Int32(self.stride)) & VECTOR_BYTES - 1

    def fill(self) -> None:
        """Neighbouring threads take the chunks of one line. No copy goes past a line's end."""
        cta, p, peel = self.cta, self.cta.p, self.cta.config.peel
        per_turn = cta.config.threads // self.chunks
        first = Int32(Uint32(cta.thread) // Uint32(self.chunks))
        at = (cta.thread - first * self.chunks) * VECTOR_BYTES
        left = minimum(p.count - cta.row, Int32(cta.tile.rows)) * self.x.itemsize - at
        # Threads beyond a whole number of lines idle.
        first = select(first < per_turn, first, Int32(self.count))
        start = self.source + Int64(first) * self.stride + Int64(at)
        ends = [(Int32(0), Int32(0))] * 2
        for turn in range(ceil_div(self.count, per_turn)):
            line, source = first + turn * per_turn, start + turn * per_turn * self.stride
            live = (line < self.count) & (Uint32(cta.column + line - peel) < Uint32(p.length))
            shared = self._address(line) + at
            if not peel:
                copy_vector(shared, source, Int32(VECTOR_BYTES), live & (left > 0))
                continue
            count = minimum(left + (Int32(source) & VECTOR_BYTES - 1), Int32(VECTOR_BYTES))
            live, source = live & (count > 0), source & -VECTOR_BYTES
            is_head = source < self._ends()[0]
            is_tail = ~is_head & (source + VECTOR_BYTES > self._ends()[1])
            copy_vector(shared, source, count, live & ~is_head & ~is_tail)
            # Lines that share the chunk at an end are neighbours, so a thread has one at most.
            ends = [
                (select(live & is_end, shared, place), select(live & is_end, count, size))
                for is_end, (place, size) in zip((is_head, is_tail), ends, strict=True)
            ]
        if peel:
            self._fill_ends(*ends)

    def _ends(self) -> tuple[Value, Value]:
        """The addresses of the tensor's first element, and past its last."""
        base, extent = self.cta.p.inputs[self.x.position], self.cta.p.extents[self.x.column - 1]
        return base, base + Int64(extent) * self.x.itemsize

    def _fill_ends(self, head: tuple[Value, Value], tail: tuple[Value, Value]) -> None:
        """The chunks that reach outside the tensor, each given by its place and its bytes."""
        base, end = self._ends()
        skips = Int32(base) & VECTOR_BYTES - 1, Int32(0)
        for address, skip, (shared, count) in zip((base, end), skips, (head, tail), strict=True):
            chunk = address & -VECTOR_BYTES
            when(count > 0, partial(copy_elements, shared, chunk, skip, count, self.x.itemsize))

    def collect(self, unit: Unit, row: Value) -> Words:
        config, size, pitch = self.cta.config, self.x.itemsize, self.chunks * VECTOR_BYTES
        vector, line = config.vector, unit.first - self.cta.column + config.peel
        if config.peel and vector * size < VECTOR_BYTES:
            places = [self._address(line + i) + self._shift(line + i) for i in range(vector)]
            return join_elements([load_shared(at + row * size, 8 * size) for at in places], size)
        start = self._address(line & -vector) + row * size
        if not config.peel:
            loads = [load_shared(start + i * pitch, 8 * size) for i in range(vector)]
            return join_elements(loads, size)

        # Lines that are a unit apart have one shift. So each load takes lines of one shift in all
        # lanes, which keeps their words apart, and the elements are put in order afterwards.
        skipped = line & vector - 1
        starts = [select(i < skipped, start + self.unit_bytes, start) for i in range(vector)]
        loads = [
            load_shared(at + self._shift(i) + i * pitch, 8 * size) for i, at in enumerate(starts)
        ]
        words = join_elements(loads, size)
        return shift_down(words * 2, len(words), skipped * size, size)


def program(config: Config, arch: int) -> Program:
    return access.program(transpose_kernel, config, arch)
