"""Brings a K-major B whose lines start off 16 bytes to the WGMMA kernel, without a copy in memory.

TMA starts only on 16 bytes. So it sees `PHASES` lines of B as one, and loads a box for each of
those phases, which starts a little early and ends a little late. The consumers then rewrite these
boxes in place, as the tile that TMA would have made of an aligned B.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Uint32, cute

from ..primitives import async_copy
from ..primitives.arithmetic import select
from ..primitives.control import replace_if
from ..primitives.convert import shift_down
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.memory import Words, load_shared, store_shared
from ..primitives.ptx import Value
from ..primitives.sync import wait_at
from .params import COVER_BYTES, HALF_BYTES, LINE_BYTES, PHASES, VECTOR, WgmmaConfig, WgmmaParams

BITS = 8 * VECTOR_BYTES


def _box_bytes(config: WgmmaConfig) -> int:
    return config.tile.columns // PHASES * COVER_BYTES


def load(
    config: WgmmaConfig,
    p: WgmmaParams,
    view: Any,
    tile: Value,
    corner: Sequence[Value],
    barrier: Value,
) -> None:
    """The `corner` is that of the aligned tile, and its line a multiple of `PHASES`."""
    k, line, batch = corner
    for phase in range(PHASES):
        start = (phase * p.b_stride & -VECTOR) + k, Int32(Uint32(line) // PHASES), batch
        async_copy.load_box(tile + phase * _box_bytes(config), view, start, barrier)


def align(config: WgmmaConfig, p: WgmmaParams, tiles: Sequence[Value], k: Value) -> None:
    """All consumers call this on a stage that starts at `k`. Eight threads share a line."""
    threads, thread = config.consumer_warps * WARP, cute.arch.thread_idx()[0]
    vector, phase, rows = thread & 7, thread >> 3 & PHASES - 1, threads // 8
    shift = (phase * p.b_stride & VECTOR - 1) * HALF_BYTES
    source = phase * _box_bytes(config) + (thread >> 6) * COVER_BYTES + vector * VECTOR_BYTES
    target = (thread >> 3) * LINE_BYTES + (vector ^ phase) * VECTOR_BYTES
    places = [(i, row) for i in range(len(tiles)) for row in range(0, config.tile.columns, rows)]

    def shifted(address: Value) -> Words:
        cover = load_shared(address, BITS) + load_shared(address + VECTOR_BYTES, BITS)
        return shift_down(cover, 4, shift, HALF_BYTES)

    def cut(vectors: list[Words]) -> list[Words]:
        """Past the end of K lies the next line, whose NaN would survive A's zeros."""
        left = p.work.k - k - vector * VECTOR
        pairs = zip(places, vectors, strict=True)
        return [_first(left - i * config.line, words) for (i, _), words in pairs]

    vectors = [shifted(tiles[i] + source + row // PHASES * COVER_BYTES) for i, row in places]
    vectors = replace_if(p.work.k - k < config.tile.depth, vectors, cut)
    wait_at(Int32(1), threads, True)
    for (i, row), words in zip(places, vectors, strict=True):
        store_shared(tiles[i] + target + row * LINE_BYTES, words, BITS)
    async_copy.publish_shared()
    wait_at(Int32(1), threads, True)


def _first(count: Value, words: Words) -> Words:
    """So many elements, and then zeros."""
    return [
        select(count > 2 * i + 1, word, select(count > 2 * i, word & 0xFFFF, Uint32(0)))
        for i, word in enumerate(words)
    ]
