"""Each op's planner: it checks the arguments and states them as a `Problem`.

Arguments that eager rejects are declined, so that it is eager that raises.
"""

import math

import torch

from ..runtime.dims import coalesce
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.operands import HALVES, range_of
from ..runtime.plan import Decline, Plan
from .planner import plan_products
from .problem import Addend, Matrix, Problem, matrix_of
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


def linear(target: Target, x: Geometry, weight: Geometry, bias: Geometry | None) -> Answer:
    if not x.shape or len(weight.shape) not in (1, 2) or weight.shape[-1] != x.shape[-1]:
        return MISMATCH
    if refusal := _check_dtypes(x, weight, None):
        return refusal
    leading = _leading(x)
    (batch, batch_stride), (m, row_stride) = [(1, 0), (1, 0), *leading][-2:]
    n, k = math.prod(weight.shape[:-1]), x.shape[-1]
    if len(leading) > 2 or (batch > 1 and m < SKINNY_ROWS):
        batch, m = 1, math.prod(x.shape[:-1])
        a = Matrix(x.address, x.misalignment, True, 1, m, k, 0, 0, 0, scattered=x)
    else:
        a = matrix_of(x, (batch, m, k), (batch_stride, row_stride, x.strides[-1]))
    b = matrix_of(weight, (batch, n, k), (0, weight.strides[0], weight.strides[-1]))
    shape = x.shape[:-1] + weight.shape[:-1]
    problem = Problem("linear", x.dtype, batch, m, n, k, a, b, None, x.dtype, shape)
    if bias is None:
        return plan_products(target, problem)
    most = 2 if len(x.shape) == 2 else 1
    if len(weight.shape) == 1 or len(bias.shape) > most:
        return Decline("a bias is served if it is a vector and the weight is a matrix")
    return _plan_with_addend(target, problem, bias, None, None)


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
    if refusal := _check_dtypes(a, b, out_dtype):
        return refusal
    left = matrix_of(a, (batch, m, k), (a.strides[0], a.strides[-2], a.strides[-1]))
    right = matrix_of(b, (batch, n, k), (b.strides[0], b.strides[-1], b.strides[-2]))
    shape, out_dtype = (*a.shape[:-1], n), out_dtype or a.dtype
    problem = Problem(name, a.dtype, batch, m, n, k, left, right, None, out_dtype, shape, out)
    if out is None:
        return problem
    if (out.shape, out.dtype) != (shape, out_dtype):
        return Decline("out does not have the result's shape and dtype")
    if len(_leading(out)) > 1 or problem.pitch < n or (n > 1 and out.strides[-1] != 1):
        return Decline("the rows of out are not contiguous and evenly spaced")
    return problem


def _check_dtypes(a: Geometry, b: Geometry, out_dtype: DType) -> Decline | None:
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
    if c.dtype not in (problem.dtype, problem.out_dtype):
        return Decline("the added tensor has neither the operands' dtype nor the result's")
    rows, columns = (1, 1, *c.shape)[-2:]
    if len(c.shape) > 2 or rows not in (1, problem.m) or columns not in (1, problem.n):
        return MISMATCH
    strides = c.strides[0] if rows > 1 else 0, c.strides[-1] if columns > 1 else 0
    return plan_products(target, problem._replace(addend=Addend(c, *strides, alpha, beta)))


def _leading(x: Geometry) -> list[tuple[int, int]]:
    """The sizes and strides of all dimensions but the last, coalesced and slowest first."""
    if 0 in x.shape[:-1]:
        return [(0, 0)]
    return [(size, stride) for size, (stride,) in coalesce(x.shape[:-1], [x.strides[:-1]])][::-1]
