"""Each op's planner: it checks the arguments and states them as a `Problem`.

Arguments that eager rejects are declined, so that it is eager that raises.
"""

import math
from typing import Any

import torch

from ..elementwise.planner import kind_of
from ..expr.types import Formula, Kind, Rank, checked_numbers, formula_for, types_of
from ..runtime.dims import coalesce
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.layout import expanded_strides
from ..runtime.operands import HALVES, range_of
from ..runtime.plan import Decline, Plan, Reference
from . import accumulating, formulas
from .fused import Layer, with_biases
from .planner import plan_products
from .problem import Matrix, Problem, Site, matrix_of
from .tiling import SKINNY_ROWS

MISMATCH = Decline("the shapes do not fit together")

Answer = Plan | Decline
DType = torch.dtype | None
Out = Geometry | None
"""Given one, the plan writes to it and has no outputs of its own."""


def mm(
    target: Target, a: Geometry, b: Geometry, out_dtype: DType = None, out: Out = None
) -> Answer:
    problem = _product("mm", 2, a, b, out_dtype, out)
    return problem if isinstance(problem, Decline) else plan_products(target, problem)


def bmm(
    target: Target, a: Geometry, b: Geometry, out_dtype: DType = None, out: Out = None
) -> Answer:
    problem = _product("bmm", 3, a, b, out_dtype, out)
    return problem if isinstance(problem, Decline) else plan_products(target, problem)


def addmm(
    target: Target,
    c: Geometry,
    a: Geometry,
    b: Geometry,
    out_dtype: DType,
    beta: Scalar,
    alpha: Scalar,
    out: Out = None,
) -> Answer:
    problem = _product("addmm", 2, a, b, out_dtype, out)
    if isinstance(problem, Decline):
        return problem
    plan = _plan_with_addend(target, problem, c, alpha, beta)
    if isinstance(plan, Decline):
        return plan
    ends = range_of(torch.float32)
    return plan._replace(bounds=alpha.within(*ends) + beta.within(*ends))


def linear_problem(name: str, x: Geometry, *weights: Geometry) -> Problem | Decline:
    """`F.linear` with each weight, and no more than a rounding for an epilogue."""
    weight = weights[0]
    if not x.shape or len(weight.shape) not in (1, 2) or weight.shape[-1] != x.shape[-1]:
        return MISMATCH
    if weights[-1].shape != weight.shape:
        return MISMATCH
    if refusal := check_dtypes(x, weight, None) or check_dtypes(x, weights[-1], None):
        return refusal
    leading = _leading(x)
    (batch, batch_stride), (m, row_stride) = [(1, 0), (1, 0), *leading][-2:]
    n, k = math.prod(weight.shape[:-1]), x.shape[-1]
    if len(leading) > 2 or (batch > 1 and m < SKINNY_ROWS):
        batch, m, a = 1, math.prod(x.shape[:-1]), rows_of(x)
    else:
        a = matrix_of(x, (batch, m, k), (batch_stride, row_stride, x.strides[-1]))
    bs = tuple([matrix_of(w, (batch, n, k), (0, w.strides[0], w.strides[-1])) for w in weights])
    if bs[0].k_major != bs[-1].k_major:
        return Decline("one weight of a gate is transposed in memory, and the other is not")
    shape, formula = x.shape[:-1] + weight.shape[:-1], formulas.rounded(x.dtype, len(bs))
    return Problem(name, batch, m, n, k, a, bs, shape, formula)


def rows_of(x: Geometry) -> Matrix:
    """All of a tensor's, as one K-major matrix."""
    m, k, ((_, stride), *others) = math.prod(x.shape[:-1]), x.shape[-1], _leading(x) or [(1, 0)]
    if others:
        return Matrix(x.address, x.misalignment, x.dtype, True, 1, m, k, 0, 0, 0, scattered=x)
    return matrix_of(x, (1, m, k), (0, stride, x.strides[-1]), must_be_k_major=True)


def linear(target: Target, x: Geometry, weight: Geometry, bias: Geometry | None) -> Answer:
    problem = linear_problem("linear", x, weight)
    if isinstance(problem, Decline):
        return problem
    if bias is None:
        return plan_products(target, problem)
    most = 2 if len(x.shape) == 2 else 1
    if len(weight.shape) == 1 or len(bias.shape) > most:
        return Decline("a bias is served if it is a vector and the weight is a matrix")
    return _plan_with_addend(target, problem, bias, None, None)


def fused(name: str, layer: Layer, target: Target, *args: Any) -> Answer:
    x, pairs, others = layer.split(args)
    tensors = [x, *[each for pair in pairs for each in pair if each]]
    if not all(isinstance(each, Geometry) for each in tensors) or len(pairs[0][0].shape) != 2:
        return MISMATCH
    problem = linear_problem(name, x, *[weight for weight, _ in pairs])
    if isinstance(problem, Decline):
        return problem
    given = [bias for _, bias in pairs if bias] + others
    kinds = [Kind(x.dtype, Rank.DIMENSIONED)] * len(pairs) + [*map(kind_of, given)]
    formula = formula_for(with_biases(layer), tuple(kinds), target.gpu.arch)
    if isinstance(formula, Decline):
        return formula
    if any(kind.dtype.itemsize > 4 and not kind.on_host for kind in formula.types):
        return Decline("the epilogue computes in 64 bits")
    operands: list[Site | Reference] = []
    for each, kind in zip(given, kinds[len(pairs) :], strict=True):
        if isinstance(each, Scalar):
            operands.append(each.as_float64 if kind.dtype.is_floating_point else each.as_int64)
        elif site := site_of(each, problem.shape):
            operands.append(site)
        else:
            return Decline("an operand of the epilogue has rows that are not evenly spaced")
    problem = problem._replace(formula=formula, operands=tuple(operands), is_fused=True)
    plan = plan_products(target, problem)
    if isinstance(plan, Decline):
        return plan
    checked = checked_numbers(formula.expression, formula.types)
    numbers = [
        (given[i - len(pairs)], ends) for i, *ends in checked if len(pairs) <= i < len(kinds)
    ]
    bounds = [y for x, ends in numbers if isinstance(x, Scalar) for y in x.within(*ends)]
    return plan._replace(bounds=tuple(bounds))


def site_of(x: Geometry, shape: tuple[int, ...]) -> Site | None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if len(x.shape) > len(shape) or any(own not in (1, size) for own, size in pairs):
        return None
    strides = expanded_strides(x.shape, x.strides, shape)
    (_, row_stride), *others = _leading(Geometry(shape, strides, x.dtype)) or [(1, 0)]
    column_stride = strides[-1] if shape[-1] > 1 else 0
    return None if others else Site(x.address, x.misalignment, x.dtype, row_stride, column_stride)


def add_product(
    target: Target,
    name: str,
    a: Geometry,
    b: Geometry,
    factor: Geometry | None,
    read: int,
    written: int,
    *parts: Geometry,
) -> Answer:
    problem = _product(name, 2, a, b, None, None)
    if isinstance(problem, Decline):
        return problem
    given = [*parts[:read], *filter(None, [factor])]
    expression = accumulating.epilogue(parts[0].dtype, read, bool(factor), written)
    kinds = Kind(torch.float32, Rank.DIMENSIONED), *map(kind_of, given)
    formula = Formula(expression, types_of(expression, kinds, torch.float32))
    sites = tuple([site for x in given if (site := site_of(x, problem.shape))])
    if len(sites) < len(given):
        return MISMATCH
    problem = problem._replace(formula=formula, operands=sites, is_fused=True)
    placed = writing_to(problem, *parts[:written])
    if isinstance(placed, Decline):
        return placed
    return plan_products(target, placed._replace(is_in_place=bool(read)))


def linear_backward(target: Target, grad: Geometry, x: Geometry, weight: Geometry) -> Answer:
    """`grad @ weight` and `grad.T @ x`, all three being matrices."""
    flipped = grad._replace(shape=grad.shape[::-1], strides=grad.strides[::-1])
    of_x, of_weight = [
        _product("mm", 2, *pair, None, None) for pair in ((grad, weight), (flipped, x))
    ]
    if isinstance(of_x, Decline):
        return of_x
    return of_weight if isinstance(of_weight, Decline) else plan_products(target, of_x, of_weight)


def _product(
    name: str, dims: int, a: Geometry, b: Geometry, out_dtype: DType, out: Out
) -> Problem | Decline:
    if not len(a.shape) == len(b.shape) == dims:
        return MISMATCH
    (batch, m, k), (b_batch, b_k, n) = (1, *a.shape)[-3:], (1, *b.shape)[-3:]
    if (batch, k) != (b_batch, b_k):
        return MISMATCH
    if refusal := check_dtypes(a, b, out_dtype):
        return refusal
    left = matrix_of(a, (batch, m, k), (a.strides[0], a.strides[-2], a.strides[-1]))
    right = matrix_of(b, (batch, n, k), (b.strides[0], b.strides[-1], b.strides[-2]))
    shape, out_dtype = (*a.shape[:-1], n), out_dtype or a.dtype
    problem = Problem(name, batch, m, n, k, left, (right,), shape, formulas.rounded(out_dtype))
    return problem if out is None else writing_to(problem, out)


def writing_to(problem: Problem, *outs: Geometry) -> Problem | Decline:
    results = []
    for out, dtype in zip(outs, problem.formula.output_dtypes, strict=True):
        if (out.shape, out.dtype) != (problem.shape, dtype):
            return Decline("out does not have the result's shape and dtype")
        (_, pitch), *others = _leading(out) or [(1, problem.n)]
        if others or pitch < problem.n or (problem.n > 1 and out.strides[-1] != 1):
            return Decline("the rows of out are not contiguous and evenly spaced")
        results.append(Site(out.address, out.misalignment, dtype, pitch))
    return problem._replace(results=tuple(results))


def check_dtypes(a: Geometry, b: Geometry, out_dtype: DType) -> Decline | None:
    if a.dtype != b.dtype:
        return Decline("the operands have different dtypes")
    if a.dtype not in HALVES:
        return Decline(f"the operands are {a.dtype}, and the kernels take float16 or bfloat16")
    if out_dtype not in (None, a.dtype, torch.float32):
        return Decline("out_dtype is neither the operands' dtype nor float32")
    return None


def _plan_with_addend(
    target: Target, problem: Problem, c: Geometry, alpha: Scalar | None, beta: Scalar | None
) -> Answer:
    (out_dtype,) = problem.formula.output_dtypes
    if c.dtype not in (problem.dtype, out_dtype):
        return Decline("the added tensor has neither the operands' dtype nor the result's")
    rows, columns = (1, 1, *c.shape)[-2:]
    if len(c.shape) > 2 or rows not in (1, problem.m) or columns not in (1, problem.n):
        return MISMATCH
    strides = c.strides[0] if rows > 1 else 0, c.strides[-1] if columns > 1 else 0
    factors = [factor.as_float64 for factor in (alpha, beta) if factor]
    problem = problem._replace(
        formula=formulas.added(out_dtype, c.dtype, bool(factors), not problem.k),
        operands=(Site(c.address, c.misalignment, c.dtype, *strides), *factors),
        is_in_place=bool(problem.results),
    )
    return plan_products(target, problem)


def _leading(x: Geometry) -> list[tuple[int, int]]:
    """The sizes and strides of all dimensions but the last, coalesced and slowest first."""
    if 0 in x.shape[:-1]:
        return [(0, x.shape[-1])]
    return [(size, stride) for size, (stride,) in coalesce(x.shape[:-1], [x.strides[:-1]])][::-1]
