"""Calls that between them reach every route, tile and variant of the family, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import functions
from .recipes import HALVES

DTYPES = HALVES
SHAPES = (
    (8192, 8192, 4096),
    (8192, 50257, 768),
    (8192, 768, 4096),
    (4095, 4097, 4093),
    (2048, 1024, 1024),
    (128, 8192, 4096),
    (128, 4096, 4093),
    (16, 14336, 4096),
    (16, 4096, 4096),
    (16, 4096, 4093),
    (64, 64, 262144),
    (61, 61, 61),
)
"""M, N and K."""


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    for m, n, k in SHAPES:
        yield partial(functions.linear, make(m, k), make(n, k))
    for m, n, k in SHAPES[:2]:
        x, weight, grad = make(m, k), make(n, k), make(m, n)
        yield partial(functions.linear, x, weight, make(n))
        yield partial(functions.mm, grad, weight)
        yield partial(functions.mm, grad.T, x)
        yield partial(functions.mm, weight.T, grad.T)
        yield partial(functions.mm, x, weight.T, torch.float32)
        yield partial(functions.addmm, grad, x, weight.T)
        yield partial(functions.addmm, make(n, k, dtype=torch.float32), grad.T, x, torch.float32)
    yield partial(functions.bmm, make(64, 512, 64), make(64, 64, 512))
