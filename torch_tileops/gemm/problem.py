"""A product as the planner sees it, whichever op it came from."""

import math
from typing import NamedTuple

import torch

from ..expr.types import Formula
from ..primitives.hardware import VECTOR_BYTES
from ..runtime.geometry import Geometry
from ..runtime.plan import Reference, ceil_div
from .params import ALONG_M, HALF_BYTES, PHASES

MAX_TMA_STRIDE = 2**40
"""Bytes."""
MAX_SHIFTED_STRIDE = 2**27
"""Elements. TMA's coordinates have 32 bits, and one of them runs along `PHASES` lines."""


class Matrix(NamedTuple):
    """An operand as some matrices of `lines` lines, each of `length` elements."""

    address: Reference
    misalignment: int
    dtype: torch.dtype
    k_major: bool
    matrices: int
    """1 if the whole batch shares it."""
    lines: int
    length: int
    batch_stride: int
    line_stride: int
    element_stride: int
    scattered: Geometry | None = None
    """The tensor, if one stride cannot walk its rows. Then the strides above are 0."""

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.matrices, self.lines, self.length

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.batch_stride, self.line_stride, self.element_stride

    @property
    def is_aligned(self) -> bool:
        """Whether TMA and `cp.async` can read it in place, or have nothing to read."""
        itemsize = self.dtype.itemsize
        line, matrix = self.line_stride * itemsize, self.batch_stride * itemsize
        return not (self.lines and self.length) or (
            self.element_stride == 1
            and (self.misalignment | line | matrix) % VECTOR_BYTES == 0
            and self.length <= self.line_stride
            and max(line, matrix) < MAX_TMA_STRIDE
        )

    @property
    def is_shiftable(self) -> bool:
        """Whether only its line stride is odd, and `shifting` can make up for that."""
        return (
            (self.k_major, self.itemsize, self.element_stride) == (True, HALF_BYTES, 1)
            and (self.misalignment | self.batch_stride * HALF_BYTES) % VECTOR_BYTES == 0
            and self.lines % PHASES == 0
            and 0 < self.length <= self.line_stride < MAX_SHIFTED_STRIDE
            and self.batch_stride * HALF_BYTES < MAX_TMA_STRIDE
        )

    @property
    def end(self) -> Reference:
        """The address past its last element, if its lines are contiguous."""
        last = (self.matrices - 1) * self.batch_stride + (self.lines - 1) * self.line_stride
        return self.address + (last + self.length) * self.itemsize

    @property
    def bytes(self) -> int:
        return self.matrices * self.lines * self.length * self.itemsize


class Site(NamedTuple):
    """A tensor of the epilogue, broadcast to the rows of all matrices and to their columns."""

    address: Reference
    misalignment: int
    dtype: torch.dtype
    row_stride: int
    column_stride: int = 1
    is_grouped: bool = False
    """It has a row for each group."""

    def alignment(self, n: int) -> int:
        """The elements that divide the start and the end of every row."""
        return math.gcd(self.misalignment // self.dtype.itemsize, self.row_stride, n)


class Groups(NamedTuple):
    along: str
    number: int
    ends: Reference
    """Of a contiguous int32 vector."""


class Problem(NamedTuple):
    name: str
    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    bs: tuple[Matrix, ...]
    """One, or the two of a gate, which are both K-major or both not."""
    shape: tuple[int, ...]
    """Of each result."""
    formula: Formula
    operands: tuple[Site | Reference, ...] = ()
    """The formula's inputs after the sums: tensors, and numbers."""
    results: tuple[Site, ...] = ()
    """The caller's tensors to write to. Without them, the plan allocates some."""
    is_in_place: bool = False
    """A result may be an operand too."""
    is_fused: bool = False
    """cuBLAS would need a second kernel for the epilogue."""
    groups: Groups | None = None
    promotes: bool = False
    """As in `WgmmaConfig`."""

    @property
    def dtype(self) -> torch.dtype:
        """What is multiplied."""
        return self.b.dtype

    @property
    def grouping(self) -> str:
        return self.groups.along if self.groups else ""

    @property
    def typical(self) -> tuple[int, int, int]:
        """The number of products that are not empty, and their average M and K."""
        if self.groups and self.grouping == ALONG_M:
            count = max(min(self.groups.number, self.m), 1)
            return count, ceil_div(self.m, count), self.k
        return self.batch, self.m, ceil_div(self.k, self.batch) if self.groups else self.k

    def row_tiles(self, rows: int) -> float:
        """Of each of those. The last tile of a group is half empty, on average."""
        m = self.typical[1]
        return max(m / rows + 0.5, 1) if self.grouping == ALONG_M else ceil_div(m, rows)

    @property
    def may_split(self) -> bool:
        """PyTorch has a switch for split K, so that a row's bits do not depend on the others."""
        name = "fp16" if self.dtype == torch.float16 else "bf16"
        switch = f"allow_{name}_reduced_precision_reduction_split_k"
        return not self.groups and bool(getattr(torch.backends.cuda.matmul, switch))

    @property
    def b(self) -> Matrix:
        return self.bs[0]

    @property
    def is_aligned(self) -> bool:
        return self.a.is_aligned and self.bs[0].is_aligned and self.bs[-1].is_aligned

    @property
    def element_bytes(self) -> int:
        """What the epilogue reads and writes for each element."""
        sites = [x for x in (*self.operands, *self.results) if isinstance(x, Site)]
        read = [
            x
            for x in sites[: -len(self.results)]
            if x.row_stride and x.column_stride and not x.is_grouped
        ]
        return sum([x.dtype.itemsize for x in (*read, *self.results)])


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def matrix_of(
    x: Geometry,
    sizes: tuple[int, int, int],
    strides: tuple[int, ...],
    must_be_k_major: bool | None = None,
) -> Matrix:
    """`sizes` and `strides` are those of the batch, the rows and K.

    A dimension of size 1 may be given any stride, so it gets the one that allows vector loads.
    """
    (batch, rows, k), (batch_stride, row_stride, k_stride) = sizes, strides
    count = batch if batch_stride else 1

    def view(k_major: bool, lines: int, length: int, line_stride: int, stride: int) -> Matrix:
        return Matrix(
            x.address,
            x.misalignment,
            x.dtype,
            k_major,
            count,
            lines,
            length,
            batch_stride if count > 1 else 0,
            line_stride if lines > 1 else round_up(length, VECTOR_BYTES // x.dtype.itemsize),
            stride if length > 1 else 1,
        )

    along_k = view(True, rows, k, row_stride, k_stride)
    if must_be_k_major or (must_be_k_major is None and along_k.is_aligned):
        return along_k
    along_rows = view(False, k, rows, k_stride, row_stride)
    is_nearer = rows > 1 and (k == 1 or row_stride < k_stride)
    return along_rows if must_be_k_major is False or along_rows.is_aligned or is_nearer else along_k
