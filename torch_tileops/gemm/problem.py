"""A product as the planner sees it, whichever op it came from."""

from typing import NamedTuple

import torch

from ..runtime.geometry import Geometry, Scalar
from ..runtime.plan import Reference, ceil_div
from .params import ITEMSIZE, VECTOR

MAX_TMA_STRIDE = 2**40 // ITEMSIZE


class Matrix(NamedTuple):
    """An operand as some matrices of `lines` lines, each of `length` elements."""

    address: Reference
    misalignment: int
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
    def shape(self) -> tuple[int, int, int]:
        return self.matrices, self.lines, self.length

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.batch_stride, self.line_stride, self.element_stride

    @property
    def is_aligned(self) -> bool:
        """Whether TMA and `cp.async` can read it in place, or have nothing to read."""
        return not (self.lines and self.length) or (
            self.element_stride == 1
            and (self.misalignment // ITEMSIZE | self.line_stride | self.batch_stride) % VECTOR == 0
            and self.length <= self.line_stride
            and max(self.line_stride, self.batch_stride) < MAX_TMA_STRIDE
        )

    @property
    def end(self) -> Reference:
        """The address past its last element, if its lines are contiguous."""
        last = (self.matrices - 1) * self.batch_stride + (self.lines - 1) * self.line_stride
        return self.address + (last + self.length) * ITEMSIZE

    @property
    def elements(self) -> int:
        return self.matrices * self.lines * self.length


class Addend(NamedTuple):
    """The `input` of `addmm`, or a bias, broadcast to the result. None stands for a factor of 1."""

    tensor: Geometry
    row_stride: int
    column_stride: int
    alpha: Scalar | None = None
    beta: Scalar | None = None


class Problem(NamedTuple):
    name: str
    dtype: torch.dtype
    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    addend: Addend | None
    out_dtype: torch.dtype
    out_shape: tuple[int, ...]
    out: Geometry | None = None
    """The caller's tensor to write to, whose rows are contiguous and `pitch` apart."""

    @property
    def may_split(self) -> bool:
        """PyTorch has a switch for split K, so that a row's bits do not depend on the others."""
        name = "fp16" if self.dtype == torch.float16 else "bf16"
        switch = f"allow_{name}_reduced_precision_reduction_split_k"
        return bool(getattr(torch.backends.cuda.matmul, switch))

    @property
    def pitch(self) -> int:
        if self.out is None or self.batch * self.m == 1:
            return self.n
        return self.out.strides[-2 if self.m > 1 else 0]

    @property
    def is_aligned(self) -> bool:
        return self.a.is_aligned and self.b.is_aligned


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def matrix_of(x: Geometry, sizes: tuple[int, int, int], strides: tuple[int, int, int]) -> Matrix:
    """`sizes` and `strides` are those of the batch, the rows and K.

    A dimension of size 1 may be given any stride, so it gets the one that allows vector loads.
    """
    (batch, rows, k), (batch_stride, row_stride, k_stride) = sizes, strides
    count = batch if batch_stride else 1

    def view(k_major: bool, lines: int, length: int, line_stride: int, stride: int) -> Matrix:
        return Matrix(
            x.address,
            x.misalignment,
            k_major,
            count,
            lines,
            length,
            batch_stride if count > 1 else 0,
            line_stride if lines > 1 else round_up(length, VECTOR),
            stride if length > 1 else 1,
        )

    along_k = view(True, rows, k, row_stride, k_stride)
    if along_k.is_aligned:
        return along_k
    along_rows = view(False, k, rows, k_stride, row_stride)
    if along_rows.is_aligned or (rows > 1 and (k == 1 or row_stride < k_stride)):
        return along_rows
    return along_k
