"""Calls that between them reach the kernels of ordinary products, for `precompile`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..runtime.operands import HALVES
from . import functions

DTYPES = HALVES
SHAPES = (
    (8192, 8192, 1024),
    (5120, 5120, 1024),
    (4096, 4104, 1024),
    (8192, 768, 1024),
    (2048, 1024, 1024),
    (1536, 1024, 16384),
    (768, 640, 16384),
    (512, 2048, 1024),
    (512, 512, 16384),
    (128, 8192, 4096),
    (128, 2048, 16384),
    (64, 4096, 4096),
    (64, 64, 262144),
    (16, 32768, 1024),
    (16, 14336, 4096),
    (16, 4096, 4096),
    (16, 1024, 4096),
    (64, 64, 64),
    (16, 64, 64),
)
"""M, N and K. On an H100 they take every tile, whole and with K split."""
ODD = ((0, 0, 0), (0, 1, 0), (1, 1, 1))
"""Taken off each shape: nothing, an odd result, and odd operands too."""


def calls(make: Callable[..., Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    for shape, odd in itertools.product(SHAPES, ODD):
        m, n, k = (size - less for size, less in zip(shape, odd, strict=True))
        a, a_columns, b, weight = make(m, k), make(k, m).T, make(k, n), make(n, k)
        for left, right in itertools.product((a, a_columns), (b, weight.T)):
            yield partial(functions.mm, left, right)
            yield partial(functions.bmm, left[None], right[None])
        for stored, bias in itertools.product((weight, b.T), (None, make(n))):
            yield partial(functions.linear, a, stored, bias)
        yield partial(functions.mm, a, weight.T, torch.float32)
        for addend, right in itertools.product((make(n), make(m, n)), (b, weight.T)):
            yield partial(functions.addmm, addend, a, right)
        # A weight's gradient, summed over chunks.
        yield partial(functions.mm, a_columns, b, torch.float32)
        yield partial(functions.addmm, make(m, n, dtype=torch.float32), a_columns, b, torch.float32)
    # The other copies that repack an operand: stepped, expanded, flat and batched.
    square, batch = make(512, 512), make(4, 511, 511)
    for a in (make(512, 1024)[:, ::2], make(1, 1).expand(512, 512), make(512, 512, offset=1)):
        yield partial(functions.mm, a, square)
    yield partial(functions.bmm, batch, batch)
