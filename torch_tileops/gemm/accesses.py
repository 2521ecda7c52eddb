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
    TRANSPOSED,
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
    if writes in ([SINGLY], [PAIRS]) and (only := p.results[0]).dtype.itemsize == HALF_BYTES:
        if only.column_stride == 1:
            writes = [SHIFTED]
        elif (only.row_stride, p.batch, p.groups) == (1, 1, None):
            flipped = only._replace(row_stride=only.column_stride)
            writes = writes if flipped.alignment(p.m) % VECTOR else [TRANSPOSED]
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
