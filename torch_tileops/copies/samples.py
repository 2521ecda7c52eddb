"""Calls that between them reach every route of the family, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import functions

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
DTYPES = (*FLOATS, torch.bool, torch.int64)


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    flat = (make(4096), make(4096, offset=1))
    rows = (make(256, 512)[:, :256], make(256, 512)[:, 1:], make(256, 512)[:, ::2])
    for x in (*flat, *rows, make(256, 256).t(), make(255, 257).t()):
        yield partial(functions.clone, x, memory_format=torch.contiguous_format)
        yield partial(functions.copy_, make(*x.shape), x)
    yield partial(functions.copy_, make(8192)[::2], make(4096))
    for x in flat:
        yield partial(functions.copy_, make(4096), x, make(4096, dtype=torch.bool))
        yield from (partial(functions.cast, x, other) for other in FLOATS if other != dtype)
