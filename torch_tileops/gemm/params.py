"""What the planner and the matmul kernels agree on. It does not import CuTeDSL.

Both operands are seen as (batch, rows, K): A's rows are the result's rows, and B's rows are its
columns. An operand is K-major if K is its contiguous dimension, and MN-major otherwise.
"""

from typing import Any, NamedTuple

import torch

from ..primitives.hardware import VECTOR_BYTES, WARP
from ..runtime.plan import ceil_div

ITEMSIZE = 2
VECTOR = VECTOR_BYTES // ITEMSIZE

BOX = 64
"""Elements in a line of a TMA box: the 128 bytes that its widest swizzle covers."""
WARP_ROWS = 16
"""Of a WGMMA tile, which one warp accumulates and stores."""
BARRIER_BYTES = 1024
"""Ahead of the tiles, which it keeps aligned."""
MAX_STAGES = 16
"""The barriers of all are initialised, used or not. So many of the smallest fill shared memory."""

MERGE_THREADS = 128
"""Only small results are merged, and small CTAs spread them over more of the GPU."""
MERGE_COLUMNS = 4
"""Per thread: 16 bytes of f32 partial sums, whose rows are padded to a multiple of this."""
MERGE_LOADS = 8
"""In flight for each thread."""

WMMA_PADDING = VECTOR
"""Elements after each line of a tile, which put eight successive lines on different banks."""

Tile = tuple[int, int, int]
"""M, N and K of one step."""


class Epilogue(NamedTuple):
    """How sums become results."""

    out: torch.dtype
    addend: torch.dtype | None = None
    access: str = "scalar"
    """How the addend may be read: "bias" if its rows are all one, in "pairs", or by "scalar"."""


class Config(NamedTuple):
    dtype: torch.dtype
    k_major: tuple[bool, bool]
    """Of A and of B."""
    tile: Tile
    epilogue: Epilogue
    variant: str
    """WMMA loads "aligned" or "shifted". WGMMA stores "boxes", "shifted", "pairs" or "scalar"."""
    stages: int = 0
    """Of the WMMA kernel. The WGMMA kernel is told at run time."""


class Work(NamedTuple):
    """An item is one split of K for one tile of one matrix of the batch."""

    items: Any
    tiles_m: Any
    tiles_n: Any
    band: Any
    """Tiles are walked down and then across bands of this many tile rows, for reuse in the L2."""
    width: Any
    """The columns of a tile. WGMMA may use fewer than it computes, if B is K-major."""
    last_row: Any
    last_column: Any
    """No tile starts further on. A ragged one may be moved back to overlap its neighbour."""
    splits: Any
    split_length: Any
    """A multiple of the tile's K. No split is empty, unless K is 0."""
    k: Any


class Sink(NamedTuple):
    """`out = alpha * sums + beta * addend`. Strides are in elements."""

    out: Any
    """One (m, pitch) plane for each split of each matrix."""
    m: Any
    n: Any
    pitch: Any
    addend: Any
    addend_row_stride: Any
    addend_column_stride: Any
    alpha: Any
    beta: Any


class Lines(NamedTuple):
    """For the WMMA kernel. Strides are in elements."""

    address: Any
    end: Any
    """The address past its last element."""
    batch_stride: Any
    line_stride: Any
    is_shifted: Any
    """Whether some line does not start on 16 bytes."""


class WmmaParams(NamedTuple):
    a: Lines
    b: Lines
    work: Work
    sink: Sink


class Ring(NamedTuple):
    """The stages of the WGMMA kernel. Each has, for every `BOX` of K, a tile of A and one of B."""

    stages: Any
    stage_bytes: Any
    loaded_bytes: Any
    """The part of a stage that TMA fills."""
    a_bytes: Any
    b_bytes: Any


class WgmmaParams(NamedTuple):
    ring: Ring
    last_batch: tuple[Any, Any]
    """Of A and of B: 0 for an operand that the whole batch shares."""
    work: Work
    sink: Sink


class MergeParams(NamedTuple):
    parts: Any
    splits: Any
    rows: Any
    """Of all the matrices of the batch."""
    shift: Any
    """`1 << shift` neighbouring lanes share the splits of the same columns."""
    sink: Sink


def wmma_warps(config: Config) -> tuple[int, int]:
    """Along M and N."""
    rows = config.tile[0]
    return (1, 4) if rows < 64 else (2, 2) if rows == 64 else (2, 4)


def wmma_tile_shape(config: Config, operand: int) -> tuple[int, int]:
    """The lines of an operand's tile in shared memory, and their length without padding."""
    rows, depth = config.tile[operand], config.tile[2]
    return (rows, depth) if config.k_major[operand] else (depth, rows)


def wmma_pitch(config: Config, operand: int) -> int:
    """The elements from one of those lines to the next."""
    return wmma_tile_shape(config, operand)[1] + WMMA_PADDING


def wmma_shared_bytes(tile: Tile, stages: int) -> int:
    """Enough for any layout."""
    depth = tile[2]
    return stages * ITEMSIZE * sum([x * depth + max(x, depth) * WMMA_PADDING for x in tile[:2]])


def trades_registers(config: Config) -> bool:
    """Whether WGMMA's accumulators need the registers of a whole producer warpgroup."""
    return config.tile[0] > 64 and config.tile[1] > 128


def wgmma_threads(config: Config) -> int:
    return 2 * config.tile[0] + (4 * WARP if trades_registers(config) else WARP)


def staging_bytes(config: Config) -> int:
    """The shared memory through which one WGMMA warp stores its results."""
    if config.variant == "boxes":
        return 2 * WARP_ROWS * BOX * ITEMSIZE
    if config.variant == "shifted":
        return WARP_ROWS // 2 * (config.tile[1] + VECTOR) * ITEMSIZE
    return 0


def ring_offset(config: Config) -> int:
    staging = config.tile[0] // WARP_ROWS * staging_bytes(config)
    return BARRIER_BYTES + ceil_div(staging, 1024) * 1024
