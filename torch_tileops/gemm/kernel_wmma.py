"""A tiled, pipelined product on `wmma` instructions, for sm_80 and later and for any alignment."""

import itertools
import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from ..primitives import async_copy, wmma
from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.convert import ELEMENT_TYPES, permute_bytes
from ..primitives.memory import load_shared, store_shared
from ..primitives.ptx import Value, address_of
from ..primitives.sync import WARP, follow_previous_kernel
from ..primitives.wmma import SIDE, Fragment
from ..runtime.compiler import Program
from . import steps
from .contract import (
    ITEMSIZE,
    VECTOR,
    VECTOR_BYTES,
    WMMA_PADDING,
    Config,
    Operand,
    Sink,
    WmmaParams,
    wmma_tile_shape,
    wmma_warps,
)

SLAB_PADDING = 8
"""After each row of f32 sums, which lanes store two at a time: it keeps four rows apart."""
CELLS_IN_FLIGHT = 8


class Setup(NamedTuple):
    config: Config
    arch: int


class Stream(NamedTuple):
    """A thread's share of an operand's tiles: the same place in every few lines."""

    source: Value
    """The aligned address at or before its first element at K = 0."""
    shift: Value
    """The bytes between the two. Its lines are a multiple of 8 apart, so all have the same."""
    is_shifted: Value
    ends_line: Value
    line_bytes: Value
    k_bytes: Value
    rows_left: Value
    """From its first row to the operand's end."""
    k_offset: Value
    target: Value
    """The address of its first element in stage 0."""


@cute.kernel
def wmma_kernel(p: WmmaParams, setup: Constexpr) -> None:
    """A CTA computes one item, and each warp a block of its tile, as a grid of fragments.

    Tiles are copied `stages - 1` steps ahead of their use, and fragments are loaded one ahead.
    Lines are contiguous. One that does not start on 16 bytes is copied with the aligned vectors
    around it, the last of which lands in the padding, and is then moved into place.
    """
    config = setup.config
    depth, slices, stages = config.tile[2], config.tile[2] // SIDE, config.stages
    smem = cutlass.memory.SmemAllocator()
    ring = smem.allocate_array(
        ELEMENT_TYPES[config.dtype], stages * _stage_elements(config), byte_alignment=128
    )
    item = steps.locate(p.work, cute.arch.block_idx()[0], config)
    streams = [
        _stream(config, 0, p.a, item.batch, item.row, p.sink.m, ring),
        _stream(config, 1, p.b, item.batch, item.column, p.sink.n, ring),
    ]
    warp = cute.arch.warp_idx()
    down, across = divide_unsigned(warp, wmma_warps(config)[1])
    corner = (down * _warp_extent(config, 0), across * _warp_extent(config, 1))

    follow_previous_kernel(setup.arch)
    for ahead in cutlass.range_constexpr(stages - 1):
        _fetch(config, streams, item.k_start + ahead * depth, item.k_stop, Int32(ahead), 0, 1)
    _await_stage(config, streams, Int32(0))
    fragments = _load_fragments(config, ring, corner, Int32(0), 0)

    sums = [wmma.zeros() for _ in range(len(fragments[0]) * len(fragments[1]))]
    stage, free = Int32(0), Int32(stages - 1)
    for k in range(item.k_start + (stages - 1) * depth, item.k_stop + (stages - 1) * depth, depth):
        for index in cutlass.range_constexpr(slices):
            if const_expr(index == slices - 1):
                stage, free = select(stage == stages - 1, Int32(0), stage + 1), stage
                _await_stage(config, streams, stage)
            following = _load_fragments(config, ring, corner, stage, (index + 1) % slices)
            if const_expr(index < slices - 1):
                _fetch(config, streams, k, item.k_stop, free, index, slices - 1)
            sums = _multiply(config, fragments, sums)
            fragments = following

    async_copy.wait_for_vectors(0)
    cute.arch.sync_threads()
    slab = cute.recast_ptr(ring, dtype=Float32) + warp * SIDE * _slab_pitch(config)
    row, column = item.row + corner[0], item.column + corner[1]
    count = _warp_extent(config, 1) // SIDE
    for i in cutlass.range_constexpr(len(sums) // count):
        strip = sums[i * count : (i + 1) * count]
        _store_strip(config, p.sink, slab, strip, item.plane, row + i * SIDE, column)


def _warp_extent(config: Config, operand: int) -> int:
    return config.tile[operand] // wmma_warps(config)[operand]


def _slab_pitch(config: Config) -> int:
    return _warp_extent(config, 1) + SLAB_PADDING


def _tile_elements(config: Config, operand: int) -> int:
    lines, length = wmma_tile_shape(config, operand)
    return lines * (length + WMMA_PADDING)


def _stage_elements(config: Config) -> int:
    return _tile_elements(config, 0) + _tile_elements(config, 1)


def _own_lines(config: Config, operand: int) -> list[tuple[int, int]]:
    """A thread's lines of a tile, counted from its first, each with its offset in bytes."""
    lines, length = wmma_tile_shape(config, operand)
    step = math.prod(wmma_warps(config)) * WARP * VECTOR // length
    assert step % VECTOR == 0 and lines % step == 0
    return [(line, line * (length + WMMA_PADDING) * ITEMSIZE) for line in range(0, lines, step)]


def _stream(
    config: Config, operand: int, x: Operand, batch: Value, row: Value, rows: Value, ring: Any
) -> Stream:
    length = wmma_tile_shape(config, operand)[1]
    line, place = divide_unsigned(cute.arch.thread_idx()[0] * VECTOR, length)
    if config.k_major[operand]:
        row, row_stride, k, k_stride = row + line, x.line_stride, place, Int64(1)
    else:
        row, row_stride, k, k_stride = row + place, Int64(1), line, x.line_stride
    source = x.address + (batch * x.batch_stride + row * row_stride + k * k_stride) * ITEMSIZE
    shift = Int32(source) & (VECTOR_BYTES - 1) if config.variant == "shifted" else Int32(0)
    target = ring + (operand * _tile_elements(config, 0) + line * (length + WMMA_PADDING) + place)
    return Stream(
        source=source - shift,
        shift=shift,
        is_shifted=x.is_shifted != 0,
        ends_line=place == length - VECTOR,
        line_bytes=x.line_stride * ITEMSIZE,
        k_bytes=k_stride * ITEMSIZE,
        rows_left=rows - row,
        k_offset=k,
        target=address_of(target),
    )


def _fetch(
    config: Config,
    streams: list[Stream],
    k: Value,
    k_stop: Value,
    stage: Value,
    part: int,
    parts: int,
) -> None:
    """Start one of `parts` shares of the copies of the tiles at `k`. Past an edge they give 0."""
    for operand, stream in enumerate(streams):
        lines_left, elements_left = stream.rows_left, k_stop - k - stream.k_offset
        if not config.k_major[operand]:
            lines_left, elements_left = elements_left, lines_left
        left = cutlass.min(elements_left, 2 * VECTOR) * ITEMSIZE + stream.shift
        counts = [cutlass.max(cutlass.min(left - i, VECTOR_BYTES), 0) for i in (0, VECTOR_BYTES)]
        first = stream.source + k * stream.k_bytes
        tile = stream.target + stage * (_stage_elements(config) * ITEMSIZE)
        for line, offset in _own_lines(config, operand)[part::parts]:
            source, target = first + line * stream.line_bytes, tile + offset
            own, further = (select(lines_left > line, count, Int32(0)) for count in counts)
            async_copy.copy_vector(target, source, own)
            if config.variant == "shifted":
                spills = stream.ends_line & (stream.shift > 0)
                async_copy.copy_vector(
                    target + VECTOR_BYTES, source + VECTOR_BYTES, further, spills
                )
    if part == parts - 1:
        async_copy.commit_vectors()


def _await_stage(config: Config, streams: list[Stream], stage: Value) -> None:
    """Make the oldest tiles that are still unread ready for every warp."""
    async_copy.wait_for_vectors(config.stages - 2)
    if config.variant == "shifted":
        for operand, stream in enumerate(streams):
            tile = stream.target + stage * (_stage_elements(config) * ITEMSIZE)
            offsets = tuple(offset for _, offset in _own_lines(config, operand))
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
    for step in (2, 1):
        moves = (shift & 4 * step) != 0
        words = [select(moves, far, near) for near, far in zip(words, words[step:], strict=False)]
    selector = select((shift & 2) != 0, Uint32(0x5432), Uint32(0x3210))
    return [permute_bytes(low, high, selector) for low, high in itertools.pairwise(words)]


def _layouts(config: Config) -> tuple[str, str]:
    return "row" if config.k_major[0] else "col", "col" if config.k_major[1] else "row"


def _load_fragments(
    config: Config, ring: Any, corner: tuple[Value, Value], stage: Value, index: int
) -> list[list[Fragment]]:
    """A warp's fragments of A and of B, for the `index`-th 16 steps of K in a stage."""
    both = []
    for operand, load in enumerate((wmma.load_a, wmma.load_b)):
        pitch = wmma_tile_shape(config, operand)[1] + WMMA_PADDING
        row_stride, k_stride = (pitch, 1) if config.k_major[operand] else (1, pitch)
        first = ring + (stage * _stage_elements(config) + corner[operand] * row_stride)
        first += operand * _tile_elements(config, 0) + index * SIDE * k_stride
        rows, layout = range(0, _warp_extent(config, operand), SIDE), _layouts(config)[operand]
        both.append([load(first + row * row_stride, pitch, layout) for row in rows])
    return both


def _multiply(
    config: Config, fragments: list[list[Fragment]], sums: list[Fragment]
) -> list[Fragment]:
    pairs = [(a, b) for a in fragments[0] for b in fragments[1]]
    options = (*_layouts(config), ELEMENT_TYPES[config.dtype])
    return [wmma.mma(a, b, c, *options) for (a, b), c in zip(pairs, sums, strict=True)]


@cute.jit
def _store_strip(
    config: Constexpr,
    sink: Sink,
    slab: Any,
    strip: list[Fragment],
    plane: Int32,
    row: Int32,
    column: Int32,
) -> None:
    """A row of fragments passes through shared memory, which tells where each element belongs."""
    width, pitch = _warp_extent(config, 1), _slab_pitch(config)
    for i in cutlass.range_constexpr(len(strip)):
        wmma.store_d(slab + i * SIDE, strip[i], pitch, "row")
    cute.arch.sync_warp()
    filled = cutlass.min(sink.m - row, SIDE) * width
    for start in range(cute.arch.lane_idx(), filled, CELLS_IN_FLIGHT * WARP):
        cells, sums = [], []
        for i in cutlass.range_constexpr(CELLS_IN_FLIGHT):
            down, across = divide_unsigned(start + i * WARP, width)
            inside = (row + down < sink.m) & (column + across < sink.n)
            cells.append(steps.Cell(row + down, column + across, inside))
            sums.append(slab[down * pitch + across])
        steps.emit(sink, config.epilogue, plane, cells, sums)
    cute.arch.sync_warp()


def program(config: Config, arch: int) -> Program:
    a, b = (Operand(Int64(0), Int64(0), Int64(0), Int32(0)) for _ in range(2))
    params = WmmaParams(a, b, steps.work_types(), steps.sink_types())
    return Program(wmma_kernel, params, Setup(config, arch), math.prod(wmma_warps(config)) * WARP)
