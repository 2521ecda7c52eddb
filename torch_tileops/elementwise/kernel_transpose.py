"""Inputs whose rows cross those of the outputs. They pass through shared memory, tile by tile."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, Uint32, cute

from ..primitives.convert import join_elements
from ..primitives.memory import Words, load_shared, store_shared
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from ..runtime.plan import ceil_div
from . import steps
from .contract import CHUNK_BYTES, Access, Config, Params, Tile
from .steps import Tensor, Unit


@cute.kernel
def transpose_kernel(p: Params, setup: Constexpr) -> None:
    """A CTA writes `tile.units` units in each of `tile.rows` rows of the outputs.

    It first copies each staged input to shared memory in 16-byte chunks, one line for each column
    of the tile. Then every thread collects its units from there, an element from each line.
    If peeled, each row's units start up to `peel` columns early, so that many more are staged.
    """
    _Cta(p, setup.config).run(setup.arch)


class _Cta:
    def __init__(self, p: Params, config: Config) -> None:
        assert config.tile is not None
        self.p, self.config = p, config
        self.tile: Tile = config.tile
        self.thread = cute.arch.thread_idx()[0]
        self.width = self.tile.units * config.vector
        self.lines = self.width + config.peel
        (along, down), (self.offsets,) = steps.locate(p, [Uint32(cute.arch.block_idx()[0])], 2)
        self.column, self.row = Int32(along[0]) * self.width, Int32(down[0]) * self.tile.rows

        tensors = steps.tensors_of(config)
        self.staged = [x for x in tensors if x.access == Access.STAGED]
        self.direct = [x for x in tensors if x.access != Access.STAGED]
        smem = cutlass.memory.SmemAllocator()
        self.bases = {}
        for x in self.staged:
            size = (
                self.lines * self.tile.rows * x.itemsize + self.lines // config.vector * CHUNK_BYTES
            )
            memory = smem.allocate_array(Uint8, size, byte_alignment=128)
            self.bases[x.position] = address_of(memory.raw_ptr())

    def run(self, arch: int) -> None:
        p, config, vector = self.p, self.config, self.config.vector
        chunks = [(x, *chunk) for x in self.staged for chunk in self.chunks(x)]
        places = [self.place(i) for i in range(config.units_per_thread)]

        follow_previous_kernel(arch)
        loads = [
            steps.start_load(p, config, x, unit, CHUNK_BYTES // x.itemsize) for x, unit, _ in chunks
        ]
        pending = [
            [steps.start_load(p, config, x, unit, vector) for x in self.direct]
            for unit, _ in places
        ]
        for (x, unit, address), words in zip(chunks, loads, strict=True):
            words = steps.finish_load(p, x, unit, CHUNK_BYTES // x.itemsize, words)
            store_shared(address, words, 8 * CHUNK_BYTES, unit.live)
        cute.arch.sync_threads()

        for (unit, row), direct in zip(places, pending, strict=True):
            loaded = {x.position: self.collect(x, unit, row) for x in self.staged}
            for x, words in zip(self.direct, direct, strict=True):
                loaded[x.position] = steps.finish_load(p, x, unit, vector, words)
            steps.compute_and_store(p, config, unit, loaded)

    def shared_address(self, x: Tensor, line: Value, row: Value) -> Value:
        """The lines of each further unit lie a chunk further round the banks."""
        skew = (line >> self.config.vector.bit_length() - 1) * CHUNK_BYTES
        return self.bases[x.position] + (line * self.tile.rows + row) * x.itemsize + skew

    def chunks(self, x: Tensor) -> list[tuple[Unit, Value]]:
        """What this thread stages of one input, and where. Neighbours take one line's chunks."""
        p, peel, count = self.p, self.config.peel, CHUNK_BYTES // x.itemsize
        per_line = self.tile.rows // count
        found = []
        for turn in range(ceil_div(self.lines * per_line, self.config.threads)):
            number = self.thread + turn * self.config.threads
            line, row = number >> per_line.bit_length() - 1, (number & per_line - 1) * count
            live = Uint32(self.column + line - peel) < Uint32(p.length)
            live &= (line < self.lines) & (self.row + row < p.count)
            offsets = list(self.offsets)
            offsets[x.column] += Int64(line - peel) * p.cross[x.column] + Int64(row)
            unit = Unit(offsets, self.row + row, p.count, live)
            found.append((unit, self.shared_address(x, line, row)))
        return found

    def place(self, turn: int) -> tuple[Unit, Any]:
        """One of this thread's units, and its row in the tile.

        A warp takes eight neighbouring units in each of four rows. The eight lie in different
        chunks of the banks and the four in different words of a chunk, so no two lanes conflict.
        """
        p, config = self.p, self.config
        number = self.thread + turn * config.threads
        groups = self.tile.units // 8
        column = ((number & 7) + ((number >> 5) & groups - 1) * 8) * config.vector
        per_word = max(4 // min(x.itemsize for x in self.staged), 1)
        band, lane_row = number >> 4 + groups.bit_length(), (number >> 3) & 3
        row = (band & -per_word) * 4 + lane_row * per_word + (band & per_word - 1)

        offsets = [o + Int64(row) * stride for o, stride in zip(self.offsets, p.cross, strict=True)]
        for moved in (0, *[x.column for x in self.direct if x.access == Access.VECTOR]):
            offsets[moved] += Int64(column)
        live = self.row + row < p.count
        if not config.peel:
            live &= self.column + column < p.length
        return steps.unit_at(p, config, offsets, self.column + column, live), row

    def collect(self, x: Tensor, unit: Unit, row: Value) -> Words:
        line = unit.first - self.column + self.config.peel
        addresses = [self.shared_address(x, line + i, row) for i in range(self.config.vector)]
        return join_elements([load_shared(at, 8 * x.itemsize) for at in addresses], x.itemsize)


def program(config: Config, arch: int) -> Program:
    setup = steps.Setup(config, arch)
    return Program(transpose_kernel, steps.param_types(config), setup, config.threads)
