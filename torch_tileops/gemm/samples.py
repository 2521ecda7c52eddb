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
    (8192, 8192, 8192),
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
"""M, N and K. On an H100 they take the usual tiles, whole and with K split."""
ODD = ((0, 0, 0), (0, 1, 0), (1, 1, 1))
"""Taken off each shape: nothing, an odd result, and odd operands too."""
EXPERTS = ((128, 8, 2048, 768), (8, 2, 4096, 3584))
"""Their number, those of a token, and the hidden and inner widths."""

_ops = torch.ops.tileops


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
    yield from _grouped(make)
    yield from _narrow(make, dtype)


def _grouped(make: Callable[..., Tensor]) -> Iterator[Callable[[], object]]:
    for tokens, (experts, k, hidden, inner) in itertools.product((1, 64, 8192), EXPERTS):
        gate_up, down = make(experts, 2 * inner, hidden), make(experts, hidden, inner)
        routing = make(tokens, k, dtype=torch.int64), make(tokens, k)
        for op in (_ops.moe, _ops._moe_forward):
            yield partial(op, make(tokens, hidden), gate_up, down, *routing)
        slots, ends = make(tokens * k, hidden), make(experts, dtype=torch.int32)
        rows = make(tokens, k, dtype=torch.int32)
        yield partial(_ops._sum_rows, slots, rows)
        yield partial(_ops._spread_rows, make(tokens, hidden), rows)
        for a, b in ((slots, gate_up.mT), (slots, down), (slots.T, make(tokens * k, inner))):
            yield partial(functions.grouped_mm, a, b, offs=ends)


def _narrow(make: Callable[..., Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """With 8-bit operands."""
    fp8, float32 = torch.float8_e4m3fn, torch.float32
    for m, (n, k) in itertools.product((1, 64, 128, 8192), ((14336, 4096), (4096, 14336))):
        for kind in (torch.int8, fp8):
            weight = make(n, k, dtype=kind), make(n, 1, dtype=float32)
            yield partial(functions.quantized_linear, make(m, k), *weight)
        operands = make(m, k, dtype=fp8), make(n, k, dtype=fp8).T
        for shapes in (((), ()), ((m, 1), (1, n))):
            of_a, of_b = (make(*shape, dtype=float32) for shape in shapes)
            yield partial(functions.scaled_mm, *operands, of_a, of_b, out_dtype=dtype)
