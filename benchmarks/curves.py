"""The cases behind the plots of bandwidth against row length, and of matrix rate against N."""

from .case import Case
from .cases.gemm import linear
from .cases.rowwise import row_op

ROW_OPS = ("softmax", "rms_norm")
ELEMENTS = 2**26
ROW_LENGTHS = [2**power - odd for power in range(5, 18, 2) for odd in (0, 1)]
"""One short of a power of two, since one over it would double the blocks of Triton's kernels."""
M = K = 4096
NS = [384 * 2**power + odd for power in range(7) for odd in (0, 1)]


def cases() -> list[Case]:
    rows = [row_op(op, (ELEMENTS // n, n)) for n in reversed(ROW_LENGTHS) for op in ROW_OPS]
    return [linear((M, n, K)) for n in NS] + rows
