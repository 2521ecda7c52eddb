"""What the planner and the matmul kernels agree on. It does not import CuTeDSL.

Both operands are seen as (batch, rows, K): A's rows are the result's rows, and B's rows are its
columns. An operand is K-major if K is its contiguous dimension, and MN-major otherwise. A *gate*
multiplies one A by two Bs, and its epilogue gets both sums of each element.
"""

from typing import Any, NamedTuple

import torch

from ..expr.types import Formula
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..runtime.plan import ceil_div

HALF_BYTES = 2
VECTOR = VECTOR_BYTES // HALF_BYTES
"""16-bit elements. WMMA's operands have that width, and so has what an epilogue stages."""

LINE_BYTES = 128
"""Of a line of a TMA box, which is what its widest swizzle covers."""
WARP_ROWS, STRIP_ROWS = 16, 64
"""Of one WGMMA instruction: those that a warp accumulates, and those of its warpgroup."""
BARRIER_BYTES = 1024
"""Ahead of the tiles, which it keeps aligned."""
MAX_STAGES = 16
"""The barriers of all are initialised, used or not. So many of the smallest fill shared memory."""
ROOMY_SUMS = 128
"""With more accumulators than this, a thread has few registers left for an epilogue."""

MERGE_THREADS = 128
"""Only small results are merged, and small CTAs spread them over more of the GPU."""
MERGE_COLUMNS = 4
"""Per thread: 16 bytes of f32 partial sums, whose rows are padded to a multiple of this."""
MERGE_LOADS = 8
"""In flight for each thread."""

PHASES = VECTOR
"""After so many lines of an odd operand, they start at the same offsets from 16 bytes again."""
COVER_BYTES = LINE_BYTES + VECTOR_BYTES
"""The whole vectors that hold a box's line of such an operand."""

WMMA_PADDING = VECTOR
"""Elements after each line of a tile, which put eight successive lines on different banks."""

NUMBER, ROW, COLUMN, GROUP = "number", "row", "column", "group"
"""An epilogue's operand that is a kernel parameter, or has one value for each row, for each column,
or for each column of each group."""
SINGLY, PAIRS, VECTORS = "singly", "pairs", "vectors"
"""How a matrix is read or written. Vectors are of 16-bit elements, and pass shared memory."""
SHIFTED = "shifted"
"""How an only result of 16 bits may be written too: in vectors, at any alignment."""
TRANSPOSED = "transposed"
"""Likewise: in vectors that run down its columns."""

ALONG_M, ALONG_K = "m", "k"
"""Where a product is cut into groups, whose ends only the GPU knows. Along M each group has a B of
its own, and along K a result."""
ENTRY_BYTES = 16
"""Of the table that lists groups, or their rows of tiles: the group, a start and an end."""


class Epilogue(NamedTuple):
    """How sums become results."""

    formula: Formula
    """Its inputs are the sums of each product, and then the operands."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def products(self) -> int:
        return self.formula.expression.inputs - len(self.reads)

    @property
    def operand_dtypes(self) -> list[torch.dtype]:
        return [kind.dtype for kind in self.formula.types[self.products :][: len(self.reads)]]

    def singly(self) -> "Epilogue":
        reads = tuple([read if read in (NUMBER, GROUP) else SINGLY for read in self.reads])
        return Epilogue(self.formula, reads, (SINGLY,) * len(self.writes))


class Tile(NamedTuple):
    """What a CTA multiplies in one step. A gate has so many columns of each product."""

    rows: int
    columns: int
    depth: int


class Shape(NamedTuple):
    """How the WGMMA kernel divides its work."""

    rows: int
    columns: int
    """Of a tile, with those of both products of a gate."""
    lines: int
    """A stage's depth, in lines of a box."""
    groups: int
    """The warpgroups that share a tile's rows."""
    turns: int = 1
    """With 2 (ping-pong), two warpgroups take alternate tiles, and one multiplies at a time."""


class Tiling(NamedTuple):
    microseconds: float
    tile: Tile
    width: int
    splits: int
    pairs: tuple[int, int] = (0, 0)
    """As in `Work`."""
    shape: Shape = Shape(0, 0, 0, 0)
    stages: int = 0
    """Of the WMMA kernel. WGMMA's follow from the rest."""


class WmmaConfig(NamedTuple):
    dtype: torch.dtype
    k_major: tuple[bool, bool]
    """Of A and of B."""
    tile: Tile
    epilogue: Epilogue
    is_shifted: bool
    """An operand's lines may start off 16 bytes."""
    stages: int
    grouping: str = ""

    @property
    def operands(self) -> tuple[int, ...]:
        """For each tile of a stage, whether it is of A (0) or of a B (1)."""
        return (0, *[1] * self.epilogue.products)

    @property
    def warps(self) -> tuple[int, int]:
        """Along M and N."""
        rows = self.tile.rows
        return (1, 4) if rows < 64 else (2, 2) if rows == 64 else (2, 4)

    def lines(self, operand: int) -> tuple[int, int]:
        """The lines of an operand's tile in shared memory, and their length without padding."""
        rows, depth = self.tile[operand], self.tile.depth
        return (rows, depth) if self.k_major[operand] else (depth, rows)

    def pitch(self, operand: int) -> int:
        """The elements from one of those lines to the next."""
        return self.lines(operand)[1] + WMMA_PADDING

    def start(self, position: int) -> int:
        """The elements of a stage that come before one of its tiles."""
        return sum([self.lines(x)[0] * self.pitch(x) for x in self.operands[:position]])

    @property
    def stage_elements(self) -> int:
        return self.start(len(self.operands))


class WgmmaConfig(NamedTuple):
    dtypes: tuple[torch.dtype, torch.dtype]
    """Of A and of B. An 8-bit A beside a 16-bit B is widened in registers."""
    k_major: tuple[bool, bool]
    tile: Tile
    epilogue: Epilogue
    groups: int
    turns: int
    """As in `Shape`."""
    grouping: str = ""
    promotes: bool = False
    """Sums leave the tensor cores after each line, since those of fp8 lose bits in there."""
    shifts: bool = False
    """B's lines start off 16 bytes, and the consumers align them in shared memory."""

    @property
    def line(self) -> int:
        """Elements, of B."""
        return LINE_BYTES // self.dtypes[1].itemsize

    @property
    def widening(self) -> int:
        """The lines of B for one of A."""
        return self.dtypes[1].itemsize // self.dtypes[0].itemsize

    @property
    def strips(self) -> int:
        """Of `STRIP_ROWS`, for each warpgroup."""
        return self.tile.rows // (self.groups * STRIP_ROWS)

    @property
    def strip_sums(self) -> int:
        """For each thread."""
        return self.tile.columns * self.epilogue.products // 2

    @property
    def consumer_warps(self) -> int:
        return 4 * self.groups * self.turns

    @property
    def trades_registers(self) -> bool:
        """Whether the accumulators need the registers of a whole producer warpgroup."""
        return self.consumer_warps > 4 and (self.strips + self.promotes) * self.strip_sums > 64

    @property
    def threads(self) -> int:
        return WARP * (self.consumer_warps + (4 if self.trades_registers else 1))

    @property
    def span(self) -> int:
        """The columns that the epilogue finishes at a time."""
        is_light = self.epilogue.products == 1 and set(self.epilogue.reads) <= {
            NUMBER,
            COLUMN,
            GROUP,
        }
        is_roomy = self.strips * self.strip_sums <= ROOMY_SUMS
        return 64 if is_light and is_roomy else 32

    @property
    def ahead(self) -> int:
        """The spans of each operand that are on their way. Their buffers shorten the ring."""
        return 2 if self.epilogue.reads.count(VECTORS) <= 2 else 1

    @property
    def buffer_bytes(self) -> int:
        return WARP_ROWS * self.span * HALF_BYTES

    @property
    def staging_bytes(self) -> int:
        """The shared memory of one warp's epilogue: its operands' buffers, then its results'."""
        reads, writes = self.epilogue[1:]
        shifted = WARP_ROWS // 2 * (self.tile.columns + VECTOR) * HALF_BYTES
        buffers = reads.count(VECTORS) * self.ahead + (VECTORS in writes or TRANSPOSED in writes)
        return buffers * self.buffer_bytes + shifted * (SHIFTED in writes)

    @property
    def ring_offset(self) -> int:
        return BARRIER_BYTES + ceil_div(self.consumer_warps * self.staging_bytes, 1024) * 1024


class Work(NamedTuple):
    """An item is one split of K, for one cluster's tiles of one matrix of the batch."""

    items: Any
    tiles_m: Any
    tiles_n: Any
    """Counted in clusters."""
    pairs: tuple[Any, Any]
    """1 if a cluster has two tiles along M, and likewise along N. They share the other operand."""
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
    m: Any
    table: Any = 0
    """Of groups: an entry for each row of tiles if they lie along M, and else for each group."""


class View(NamedTuple):
    """An operand or a result of the epilogue. Its rows are those of all planes, in order."""

    address: Any
    row_bytes: Any
    column_bytes: Any


class Sink(NamedTuple):
    """There is an (m, n) plane for each split of each matrix."""

    m: Any
    n: Any
    operands: tuple[Any, ...]
    """Views, and numbers."""
    results: tuple[View, ...]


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
    operands: tuple[Lines, ...]
    work: Work
    sink: Sink


class Ring(NamedTuple):
    """The stages of the WGMMA kernel. Each has, for every line of A, its tile and those of B."""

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
    b_stride: Any
    """The elements from line to line, if B is shifted."""
    work: Work
    sink: Sink


class MergeParams(NamedTuple):
    parts: tuple[Any, ...]
    """The partial sums of each product."""
    splits: Any
    rows: Any
    """Of all the matrices of the batch."""
    shift: Any
    """`1 << shift` neighbouring lanes share the splits of the same columns."""
    sink: Sink
