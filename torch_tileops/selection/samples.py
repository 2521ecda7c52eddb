"""Calls that reach the kernels for rows with no gaps, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from ..runtime.operands import FLOATS
from .functions import sample, topk

DTYPES = FLOATS


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    for width in (32, 64, 128, 256, 512, 1024, 8192):
        for length in (width, width - 1):
            yield from (partial(topk, make(4, length), 4, largest=flag) for flag in (True, False))
    logits, floats = make(4, 8192), make(4, dtype=torch.float32)
    yield partial(sample, logits)
    for top_k in (make(4, dtype=torch.int32), make(4, dtype=torch.int64)):
        yield partial(sample, logits, temperature=floats, top_k=top_k, top_p=floats)
        yield partial(sample, logits, temperature=floats, top_k=top_k, top_p=floats, min_p=floats)
