"""How the WMMA kernel's tiles get from global memory into its ring of stages.

Lines are contiguous. One that does not start on 16 bytes is copied with the aligned vectors
around it, the last of which lands in the padding, and is then moved into place.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from ..primitives import async_copy
from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.control import when
from ..primitives.convert import shift_down
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.memory import load_shared, store_shared
from ..primitives.ptx import Value, address_of
from .params import HALF_BYTES, VECTOR, Lines, WmmaConfig
from .scheduler import Item


class Stream(NamedTuple):
    """A thread's share of an operand's tiles: the same place in every few lines."""

    source: Value
    """The address of its first element at K = 0, less `shift`."""
    shift: Value
    """Its first element's bytes into a vector. Its lines are a multiple of 8 apart: all agree."""
    is_shifted: Value
    ends_line: Value
    line_bytes: Value
    k_bytes: Value
    rows_left: Value
    """From its first row to the operand's end."""
    k_offset: Value
    target: Value
    """The address of its first element in stage 0."""
    end: Value
    """The address past the operand's last element."""


def _line_pitch(config: WmmaConfig, operand: int) -> int:
    return config.pitch(operand) * HALF_BYTES


def _own_lines(config: WmmaConfig, operand: int) -> range:
    """A thread's lines of a tile, counted from its first."""
    lines, length = config.lines(operand)
    step = math.prod(config.warps) * WARP * VECTOR // length
    assert step % VECTOR == 0 and lines % step == 0
    return range(0, lines, step)


def stream_of(
    config: WmmaConfig, position: int, x: Lines, item: Item, row: Value, rows: Value, ring: Any
) -> Stream:
    operand = config.operands[position]
    length = config.lines(operand)[1]
    line, place = divide_unsigned(cute.arch.thread_idx()[0] * VECTOR, length)
    if config.k_major[operand]:
        row, row_stride, k, k_stride = row + line, x.line_stride, place, Int64(1)
    else:
        row, row_stride, k, k_stride = row + place, Int64(1), line, x.line_stride
    source = (
        x.address + (item.batch * x.batch_stride + row * row_stride + k * k_stride) * HALF_BYTES
    )
    first = source + item.k_start * k_stride * HALF_BYTES  # A group may start at any line.
    shift = Int32(first) & (VECTOR_BYTES - 1) if config.is_shifted else Int32(0)
    target = ring + (config.start(position) + line * config.pitch(operand) + place)
    return Stream(
        source=source - shift,
        shift=shift,
        is_shifted=x.is_shifted != 0,
        ends_line=place == length - VECTOR,
        line_bytes=x.line_stride * HALF_BYTES,
        k_bytes=k_stride * HALF_BYTES,
        rows_left=rows - row,
        k_offset=k,
        target=address_of(target),
        end=x.end,
    )


def fetch(
    config: WmmaConfig,
    streams: list[Stream],
    k: Value,
    k_stop: Value,
    stage: Value,
    part: int,
    parts: int,
) -> None:
    """Start one of `parts` shares of the copies of the tiles at `k`. Past an edge they give 0."""
    for operand, stream in zip(config.operands, streams, strict=True):
        run = _Run(config, operand, stream, k, k_stop, stage)
        for line in run.lines[part::parts]:
            for target, source, count, wanted in run.vectors(line):
                async_copy.copy_vector(target, source, count, wanted & ~run.is_at_end)
        if part == parts - 1:
            _rarely_for_each(run.is_at_end, run.lines, run.copy_with_care)
    if part == parts - 1:
        async_copy.commit_vectors()


class _Run:
    """A stream's copies at one step."""

    def __init__(
        self,
        config: WmmaConfig,
        operand: int,
        stream: Stream,
        k: Value,
        k_stop: Value,
        stage: Value,
    ) -> None:
        self.stream, self.lines = stream, _own_lines(config, operand)
        self.pitch = _line_pitch(config, operand)
        self.source = stream.source + k * stream.k_bytes
        self.target = stream.target + stage * (config.stage_elements * HALF_BYTES)
        left = stream.rows_left, k_stop - k - stream.k_offset
        self.lines_left, elements_left = left if config.k_major[operand] else left[::-1]
        self.bytes_left = cutlass.min(elements_left, 2 * VECTOR) * HALF_BYTES + stream.shift
        self.wanted = [Boolean(True)]
        if config.is_shifted:
            self.wanted.append(stream.ends_line & (stream.shift > 0))

        reach = len(self.wanted) * VECTOR_BYTES
        is_ragged = (Uint32(self.bytes_left) < reach) & (self.bytes_left & VECTOR_BYTES - 1 != 0)
        furthest = self.source + self.lines[-1] * stream.line_bytes + reach
        self.is_at_end = is_ragged & (furthest > stream.end) & (self.lines_left > 0)
        """Whether a vector may reach past the operand's last element."""

    def vectors(self, line: Value | int) -> Iterator[tuple[Value, Value, Value, Value]]:
        source = self.source + line * self.stream.line_bytes
        for i, wanted in enumerate(self.wanted):
            at = i * VECTOR_BYTES
            count = cutlass.max(cutlass.min(self.bytes_left - at, VECTOR_BYTES), 0)
            count = select(self.lines_left > line, count, Int32(0))
            yield self.target + line * self.pitch + at, source + at, count, wanted

    def copy_with_care(self, line: Value) -> None:
        for target, source, count, wanted in self.vectors(line):
            crosses = (count > 0) & (source + VECTOR_BYTES > self.stream.end)
            async_copy.copy_vector(target, source, count, wanted & ~crosses)
            copy = partial(async_copy.copy_elements, target, source, Int32(0), count, HALF_BYTES)
            when(wanted & crosses, copy)


@cute.jit
def _rarely_for_each(condition: Boolean, lines: Constexpr, action: Constexpr) -> None:
    """Unrolled, it would double the kernel."""
    if condition:
        for line in cutlass.range(0, lines.stop, lines.step, unroll=1):
            action(line)


def await_stage(config: WmmaConfig, streams: list[Stream], stage: Value) -> None:
    """Make the oldest tiles that are still unread ready for every warp."""
    async_copy.wait_for_vectors(config.stages - 2)
    if config.is_shifted:
        for operand, stream in zip(config.operands, streams, strict=True):
            tile = stream.target + stage * (config.stage_elements * HALF_BYTES)
            pitch = _line_pitch(config, operand)
            offsets = tuple(line * pitch for line in _own_lines(config, operand))
            _realign(tile, offsets, stream.shift, stream.is_shifted)
    cute.arch.sync_threads()


@cute.jit
def _realign(tile: Int32, offsets: Constexpr, shift: Int32, is_shifted: Boolean) -> None:
    """Move lines `shift` bytes back. Each was copied by one warp, which is all that must meet."""
    if is_shifted:
        cute.arch.sync_warp()
        vectors = [_load_shifted(tile + offset, shift) for offset in offsets]
        cute.arch.sync_warp()
        for i in cutlass.range_constexpr(len(offsets)):
            store_shared(tile + offsets[i], vectors[i], 128)


def _load_shifted(address: Value, shift: Value) -> list[Value]:
    words = load_shared(address, 128) + load_shared(address + VECTOR_BYTES, 128)
    return shift_down(words, VECTOR_BYTES // 4, shift, HALF_BYTES)
