"""The epilogues of the plain products, in the language that fused functions are traced into."""

import functools
import operator

import torch

from ..expr.graph import Builder
from ..expr.types import Formula, Kind, Rank, number_kind, types_of

F32 = torch.float32


@functools.cache
def rounded(out: torch.dtype, products: int = 1) -> Formula:
    builder = Builder()
    sums = [builder.input() for _ in range(products)]
    expression = builder.finish([total.to(out) for total in sums], sums)
    return Formula(expression, types_of(expression, (_matrix(F32),) * products, F32))


@functools.cache
def added(out: torch.dtype, addend: torch.dtype, is_scaled: bool, is_empty: bool) -> Formula:
    """`sums + c`, or `alpha * sums + beta * c`. The operands are `c`, then `alpha` and `beta`.

    As in eager, a factor of 0 keeps a NaN out, and `alpha` is ignored if the sum `is_empty`.
    """
    builder = Builder()
    f, inputs = builder.apply, [builder.input(i > 1) for i in range(4 if is_scaled else 2)]
    sums, c, *factors = [x.to(F32) for x in inputs]
    total = sums + c
    if is_scaled:
        alpha, beta = factors
        total = f("where", f("ne", beta, 0), beta * c, 0)
        if not is_empty:
            total = f("where", f("ne", alpha, 0), f("fma", alpha, sums, total), total)
    expression = builder.finish([total.to(out)], inputs)
    kinds = _matrix(F32), _matrix(addend), *[number_kind(float)] * len(factors)
    return Formula(expression, types_of(expression, kinds, F32))


def _matrix(dtype: torch.dtype) -> Kind:
    return Kind(dtype, Rank.DIMENSIONED)


@functools.cache
def scaled(out: torch.dtype, scales: tuple[torch.dtype, ...], bias: torch.dtype | None) -> Formula:
    """The sums times each of the scales, plus the bias. The operands are in that order."""
    builder, dtypes = Builder(), (F32, *scales, *filter(None, [bias]))
    inputs = [builder.input() for _ in dtypes]
    values = [x.to(F32) for x in inputs]
    total = functools.reduce(operator.mul, values[: 1 + len(scales)])
    expression = builder.finish([(total + values[-1] if bias else total).to(out)], inputs)
    return Formula(expression, types_of(expression, tuple(map(_matrix, dtypes)), F32))
