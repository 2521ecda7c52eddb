"""Calls that between them reach every op and route of the family, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import functions
from .operations import COMPARISONS, FAST, PRECISE

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """Layouts multiply the kernels, so beyond contiguous operands only the usual ones are here."""
    x, mask = make(256, 256), make(256, 256, dtype=torch.bool)
    for name in (*FAST, *PRECISE, "silu", "gelu"):
        yield partial(getattr(functions, name), x)
    for name in ("add", "sub", "mul", "div", *COMPARISONS):
        yield from (partial(getattr(functions, name), x, other) for other in (x, 2.0))
    for name in ("add", "mul"):
        others = (make(256), make(256, 1), x.t())
        yield from (partial(getattr(functions, name), x, other) for other in others)
    for gate, up in ((x, x), make(256, 512).chunk(2, dim=1)):
        yield partial(functions.swiglu, gate, up)
        yield from (partial(functions.geglu, gate, up, form) for form in ("none", "tanh"))
    yield partial(functions.gelu, x, "tanh")
    yield from (partial(functions.where, mask, x, other) for other in (x, 0.0))
    yield from (partial(f, mask, mask) for f in (functions.logical_and, functions.logical_or))
    yield partial(functions.logical_not, mask)
