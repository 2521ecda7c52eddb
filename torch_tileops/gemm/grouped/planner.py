"""States a grouped product as a `Problem`."""

import torch

from ...runtime.geometry import Geometry, Target
from ...runtime.plan import Decline, Plan, Reference
from .. import arguments, formulas
from ..params import ALONG_K, ALONG_M
from ..planner import plan_products
from ..problem import Groups, Matrix, Problem, Site, matrix_of

NAME = "grouped_mm"


def plan(
    target: Target,
    a: Geometry,
    b: Geometry,
    ends: Geometry | None,
    bias: Geometry | None,
    out_dtype: torch.dtype | None,
) -> Plan | Decline:
    if ends is None:
        return Decline("a bias needs offs") if bias else arguments.bmm(target, a, b, out_dtype)
    if refusal := arguments.check_dtypes(a, b, out_dtype):
        return refusal
    if len(a.shape) != 2 or len(b.shape) not in (2, 3) or a.shape[1] != b.shape[-2]:
        return Decline("the groups lie along neither M nor K, or the shapes do not fit together")
    if len(ends.shape) != 1 or ends.dtype != torch.int32 or (ends.shape[0] > 1 != ends.strides[0]):
        return Decline("offs is not a contiguous int32 vector")
    (m, k), n, count, out_dtype = a.shape, b.shape[-1], ends.shape[0], out_dtype or a.dtype
    if len(b.shape) == 2:
        left = matrix_of(a, (1, m, k), (0, *a.strides), must_be_k_major=False)
        right = matrix_of(b, (1, n, k), (0, *b.strides[::-1]), must_be_k_major=False)
        problem = Problem(
            NAME, count, m, n, k, left, (right,), (count, m, n), formulas.rounded(out_dtype)
        )
        problem = problem._replace(groups=Groups(ALONG_K, count, ends.address))
        return arguments.MISMATCH if bias else plan_products(target, problem)
    if (
        b.shape[0] != count
        or not count
        or (bias and (bias.shape, bias.dtype) != ((count, n), a.dtype))
    ):
        return arguments.MISMATCH
    left = matrix_of(a, (1, m, k), (0, *a.strides), must_be_k_major=True)
    right = matrix_of(b, (count, n, k), (b.strides[0], b.strides[2], b.strides[1]))
    return plan_products(target, along_m(NAME, left, right, count, ends.address, bias, out_dtype))


def along_m(
    name: str,
    a: Matrix,
    b: Matrix,
    count: int,
    ends: Reference,
    bias: Geometry | None,
    out_dtype: torch.dtype,
) -> Problem:
    """`a` is K-major, so that a tile can start at any row."""
    m, n, k = a.lines, b.lines if b.k_major else b.length, a.length
    problem = Problem(name, 1, m, n, k, a, (b,), (m, n), formulas.rounded(out_dtype))
    if bias:
        formula = formulas.added(out_dtype, bias.dtype, False, False)
        site = Site(
            bias.address, bias.misalignment, bias.dtype, bias.strides[0], bias.strides[1], True
        )
        problem = problem._replace(formula=formula, operands=(site,))
    return problem._replace(groups=Groups(ALONG_M, count, ends))
