"""Calls that between them reach every route and variant of the family, for `precompile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import functions
from .eager_losses import STATISTICS
from .planner import FLOATS
from .quantize import LIMITS

DTYPES = FLOATS
WIDTHS = (7, 32, 65, 197, 768, 2**15, 2**15 + 1)
"""Scalars, and each tile both aligned and peeled."""
ROWS = 4096

Make = Callable[..., torch.Tensor]
Calls = Iterator[Callable[[], object]]

_ops = torch.ops.tileops


def calls(make: Make, dtype: torch.dtype) -> Calls:
    for width in WIDTHS:
        yield from _rows(make, dtype, width)
    q, table = make(2, 4, 8, 128), make(8, 128)
    for rope in (functions.rope, _ops._rope_backward):
        yield partial(rope, q, q, table, table)


def _rows(make: Make, dtype: torch.dtype, width: int) -> Calls:
    x, weight, target = make(ROWS, width), make(width), make(ROWS, dtype=torch.int64)
    for name in ("softmax", "log_softmax"):
        yield partial(getattr(functions, name), x, 1)
        yield partial(getattr(_ops, f"_{name}_backward"), x, x, 1, dtype)
    yield from (partial(functions.quantize_rowwise, x, result) for result in LIMITS)

    rstd = make(ROWS, 1, dtype=torch.float32)
    yield partial(functions.rms_norm, x, [width], weight)
    yield partial(functions.add_rms_norm, x, x, weight)
    yield partial(functions.layer_norm, x, [width], weight, weight)
    for mean, dsum, bias_dtype in ((None, None, None), (None, x, None), (rstd, None, dtype)):
        yield partial(
            _ops._norm_backward, x, x, 1, mean, rstd, weight, 0.0, dsum, dtype, bias_dtype
        )

    statistics = make(len(STATISTICS), ROWS, dtype=torch.float32)
    total = make(dtype=torch.float32)
    yield from (partial(functions.cross_entropy, x, target, reduction=r) for r in ("mean", "sum"))
    options = -100, 0.0, None
    yield partial(
        _ops._cross_entropy_backward, x, make(), target, None, statistics, total, *options
    )
    yield partial(functions.linear_cross_entropy, make(ROWS, 8), make(width, 8), target)
    yield partial(_ops._rescale, make(ROWS, width, dtype=torch.float32), total, dtype)
