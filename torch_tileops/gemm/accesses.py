"""How the epilogue of the WGMMA kernel reads each operand and writes each result."""

from ..runtime.plan import Reference
from .params import (
    COLUMN,
    GROUP,
    HALF_BYTES,
    NUMBER,
    PAIRS,
    ROW,
    SHIFTED,
    SINGLY,
    VECTOR,
    VECTORS,
    Epilogue,
)
from .problem import Problem, Site

MAX_STAGED = 4
"""Operands that are read in vectors. Each takes shared memory from the ring."""


def epilogue_of(p: Problem) -> Epilogue:
    reads: list[str] = []
    for x in p.operands:
        read = _read(x, p.n)
        reads.append(PAIRS if read == VECTORS and reads.count(VECTORS) == MAX_STAGED else read)
    writes = [_whole(y, p.n) for y in p.results]
    if writes in ([SINGLY], [PAIRS]) and (
        p.results[0].dtype.itemsize,
        p.results[0].column_stride,
    ) == (HALF_BYTES, 1):
        writes = [SHIFTED]
    return Epilogue(p.formula, tuple(reads), tuple(writes))


def _read(x: Site | Reference, n: int) -> str:
    if isinstance(x, Reference):
        return NUMBER
    if x.is_grouped:
        return GROUP
    return ROW if not x.column_stride else COLUMN if not x.row_stride else _whole(x, n)


def _whole(x: Site, n: int) -> str:
    alignment = x.alignment(n) if x.column_stride == 1 else 1
    if x.dtype.itemsize == HALF_BYTES and alignment % VECTOR == 0:
        return VECTORS
    return SINGLY if alignment % 2 else PAIRS
