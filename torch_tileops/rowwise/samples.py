"""Calls that between them reach the kernels that ordinary use needs, for `precompile`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, float32

from ..runtime.operands import FLOATS
from . import functions
from .cross_entropy import STATISTICS
from .library import LIMITS

DTYPES = FLOATS
WIDTHS = (3, 7, 8, 13, 49, 97, 197, 384, 385, 1536, 1537, 2**15, 2**15 + 1)
"""Scalars, and each tile aligned, peeled, and peeled with narrow vectors."""
ROWS = 4096
LOSS_OPTIONS = tuple(itertools.product((False, True), (0.0, 0.1), (None, 30.0)))
"""Class weights, label smoothing and a softcap."""

Make = Callable[..., Tensor]
Calls = Iterator[Callable[[], object]]

_ops = torch.ops.tileops


def calls(make: Make, dtype: torch.dtype) -> Calls:
    for width in WIDTHS:
        x = make(ROWS, width)
        for given in (x, make(width, ROWS).T, make(ROWS, width, offset=1)):
            yield from _in_any_layout(make, given, x)
        yield from _norm_options(make, x)
        yield from _loss_options(make, x)
    yield from _group_norms(make, dtype)
    for rotary, table_dtype in itertools.product((16, 8, 4, 2), {dtype, float32}):
        q, table = make(2, 4, 8, 128), make(8, rotary, dtype=table_dtype)
        for rope in (_ops.rope, _ops._rope_backward):
            yield partial(rope, q, q, table, table)


def _in_any_layout(make: Make, x: Tensor, dense: Tensor) -> Calls:
    """The plain form of each op, with `x` as its input and as its incoming gradient."""
    weight, target = make(x.shape[1]), make(ROWS, dtype=torch.int64)
    for name in ("softmax", "log_softmax"):
        yield partial(getattr(functions, name), x, 1)
        yield partial(getattr(_ops, f"_{name}_backward"), x, dense, 1, x.dtype)
    yield from (partial(functions.quantize_rowwise, x, result) for result in LIMITS)
    yield partial(functions.rms_norm, x, x.shape[1:], weight)
    yield partial(functions.add_rms_norm, x, dense, weight)
    yield partial(functions.layer_norm, x, x.shape[1:], weight, weight)
    for dy, saved in ((x, dense), (dense, x)):
        yield from _norm_backwards(make, dy, saved, weight, trains=True)
    for reduction in ("none", "mean", "sum"):
        yield partial(functions.cross_entropy, x, target, reduction=reduction)
    yield from _loss_backwards(make, x, x.dtype, None, 0.0, None)


def _group_norms(make: Make, dtype: torch.dtype) -> Calls:
    """With vectors and without, as under autocast too, and as `enable` serves them."""
    aten = torch.ops.aten
    for size in (16, 15):
        x, own, saved = make(2, size, size), make(size), make(2, 1)
        yield partial(aten.native_group_norm, x, own, own, *x.shape, 1, 1e-5)
        yield partial(
            aten.native_group_norm_backward, x, x, saved, saved, own, *x.shape, 1, [True] * 3
        )
        saved = make(2, 1, dtype=float32)
        for result, is_last in itertools.product({dtype, float32}, (False, True)):
            x, dy = (make(2, size, 1, size, dtype=each) for each in (dtype, result))
            x, dy = (y.transpose(1, 3) if is_last else y for y in (x, dy))
            own = make(size, dtype=result)
            for op in (_ops.group_norm, _ops._group_norm_forward):
                yield partial(op, x, 1, own, own, 1e-5, result)
            yield partial(
                _ops._group_norm_backward, dy, x, saved, saved, own, dtype, result, result
            )


def _norm_options(make: Make, x: Tensor) -> Calls:
    """Float32 results as under autocast, and weights that are absent, frozen or float32."""
    shape, wide = x.shape[1:], make(*x.shape, dtype=float32)
    for name in ("softmax", "log_softmax"):
        yield partial(getattr(functions, name), x, 1, float32)
        yield partial(getattr(_ops, f"_{name}_backward"), wide, wide, 1, x.dtype)
    own, master = make(*shape), make(*shape, dtype=float32)
    for weight, dy in ((None, x), (own, x), (master, x), (master, wide)):
        yield partial(functions.rms_norm, x, shape, weight, out_dtype=dy.dtype)
        yield partial(functions.rms_norm, x, shape, weight, weight_offset=1, out_dtype=dy.dtype)
        yield partial(functions.add_rms_norm, x, x, weight, out_dtype=dy.dtype)
        for bias in (None, weight):
            yield partial(functions.layer_norm, x, shape, weight, bias, out_dtype=dy.dtype)
        for trains in {False, weight is not None}:
            yield from _norm_backwards(make, dy, x, weight, trains)


def _norm_backwards(
    make: Make, dy: Tensor, x: Tensor, weight: Tensor | None, trains: bool
) -> Calls:
    rstd, dsum = make(ROWS, 1, dtype=float32), make(*x.shape)
    dtype = weight.dtype if weight is not None and trains else None
    backward = partial(_ops._norm_backward, dy, x, 1)
    yield partial(backward, None, rstd, weight, 0.0, None, dtype, None)
    yield partial(backward, rstd, rstd, weight, 0.0, None, dtype, dtype)
    if x.is_contiguous() and dy.is_contiguous():
        yield partial(backward, None, rstd, weight, 0.0, dsum, dtype, None)
        yield partial(backward, None, rstd, weight, 1.0, None, dtype, None)
        yield partial(backward, rstd, rstd, weight, 0.0, None, dtype, None)


def _loss_options(make: Make, x: Tensor) -> Calls:
    target = make(ROWS, dtype=torch.int64)
    for is_weighted, smoothing, softcap in LOSS_OPTIONS:
        weight = make(x.shape[1]) if is_weighted else None
        loss = partial(functions.cross_entropy, x, target, weight, label_smoothing=smoothing)
        for out_dtype in (x.dtype, float32):
            for reduction in ("none", "mean", "sum"):
                yield partial(loss, reduction=reduction, softcap=softcap, out_dtype=out_dtype)
            yield from _loss_backwards(make, x, out_dtype, weight, smoothing, softcap)
    for tokens, reduction in ((1024, "mean"), (8192, "mean"), (1024, "none")):
        yield partial(_train_head, make, tokens, x.shape[1], reduction)


def _train_head(make: Make, tokens: int, classes: int, reduction: str) -> None:
    x, weight = (make(rows, 1024, requires_grad=True) for rows in (tokens, classes))
    with torch.enable_grad():
        target = make(tokens, dtype=torch.int64)
        _ops.linear_cross_entropy(x, weight, target, reduction=reduction).sum().backward()


def _loss_backwards(
    make: Make, x: Tensor, loss_dtype: torch.dtype, weight: Tensor | None, *options: float | None
) -> Calls:
    """Of a mean, and of the other reductions."""
    grad, target = make(dtype=loss_dtype), make(ROWS, dtype=torch.int64)
    saved = grad, target, weight, make(len(STATISTICS), ROWS, dtype=float32)
    for total in (make(dtype=float32), None):
        yield partial(_ops._cross_entropy_backward, x, *saved, total, -100, *options)
