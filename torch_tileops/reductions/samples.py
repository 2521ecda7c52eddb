"""Calls that reach the kernels of all but unusual `dtype` arguments, for `precompile`."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import functions
from .problem import ALL_DTYPES
from .scans.ops import cumsum, cumsum_from_end

DTYPES = ALL_DTYPES
SHAPES = ((8, 2**22), (8, 2**22 + 1), (2**22, 8), (2**22, 9))
"""On one route or another, these take every variant, with a merge where the route has one."""


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    variants: list[tuple[str, dict[str, object]]] = [(name, {}) for name in functions.__all__]
    variants += [("vector_norm", {"ord": order}) for order in (0, 1, 3, math.inf, -math.inf)]
    if dtype != torch.float32:  # As under autocast, and for the mean of a mask.
        widened = ("sum", "nansum", "mean", "prod", "vector_norm")
        variants += [(name, {"dtype": torch.float32}) for name in widened]
    if dtype in (torch.bool, torch.int32):
        variants += [("sum", {"dtype": torch.int32})]
    for name, options in variants:
        function = partial(getattr(functions, name), **options)
        everything = (0, 1) if name == "logsumexp" else None
        for shape in SHAPES:
            yield from (partial(function, make(*shape), dim=dim) for dim in (0, 1, everything))
        # Rows that do not coalesce leave parts to merge on the row route too.
        for length in (512, 513, 7):
            yield partial(function, make(64, 1024)[:, :length], dim=everything)
    for scan in (cumsum, cumsum_from_end) if dtype.is_floating_point else (cumsum,):
        for result in (None, torch.int32) if dtype == torch.int32 else (None, torch.float32):
            yield from (partial(scan, make(64, n), 1, dtype=result) for n in (4096, 4097))
