"""Calls that between them reach the kernels of ordinary use, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from ..expr.types import ARITHMETIC, FP8
from ..runtime.operands import FLOATS
from . import functions

DTYPES = (*FLOATS, torch.bool, torch.int32, torch.int64)


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """A named route turns an aligned call into a peeled or a strided one, so most are aligned."""
    dense, sliced = make(256, 256), make(256, 512)[:, :256]
    broadcast = [make(*shape).expand(256, 256) for shape in ((), (256, 1))]
    shapes = (256, 256), (1023, 1025), (255, 257), (256, 16), (255, 17)
    transposed = [make(*shape).t() for shape in shapes]
    for x in (dense, sliced, make(256, 512)[:, ::2], *broadcast, *transposed):
        yield partial(functions.clone, x, memory_format=torch.contiguous_format)
        for other in dict.fromkeys((dtype, *FLOATS)):
            yield partial(functions.copy_, make(*x.shape, dtype=other), x)
        for mask in (make(*x.shape, dtype=torch.bool), make(x.shape[0], 1, dtype=torch.bool)):
            yield partial(functions.copy_, make(*x.shape), x, mask)
    yield from (partial(functions.copy_, dst, 0) for dst in (dense, sliced))
    for other in (dtype, torch.float32):
        yield from (
            partial(torch.cat, [x, make(256, 256, dtype=other)]) for x in (sliced, dense.t())
        )
    for other in ARITHMETIC + FP8:
        yield from (partial(functions.cast, x, other) for x in (dense, sliced))
        yield partial(functions.cast, make(256, 256, dtype=other), dtype)
