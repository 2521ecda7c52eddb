"""States a product of 8-bit operands as a `Problem`."""

import math

import torch

from ...primitives.hardware import VECTOR_BYTES
from ...runtime.geometry import Geometry, Target
from ...runtime.layout import contiguous_strides
from ...runtime.operands import FLOATS, HALVES
from ...runtime.plan import Buffer, Decline, Plan, PlanBuilder
from .. import arguments, formulas
from ..planner import plan_products, product_launches
from ..problem import Problem, Site, matrix_of
from .ops import FP8, WEIGHTS, has_plain_scales


def _site(x: Geometry, row_stride: int, column_stride: int) -> Site:
    return Site(x.address, x.misalignment, x.dtype, row_stride, column_stride)


def linear(
    target: Target, x: Geometry, values: Geometry, scales: Geometry, bias: Geometry | None
) -> Plan | Decline:
    """The product is made transposed, since only its first operand can come from registers."""
    if x.dtype not in HALVES or values.dtype not in WEIGHTS or scales.dtype not in FLOATS:
        return Decline("the input is not f16 or bf16, or the values are not int8 or fp8")
    if not x.shape or len(values.shape) != 2 or values.shape[1] != x.shape[-1]:
        return arguments.MISMATCH
    (n, k), tokens = values.shape, math.prod(x.shape[:-1])
    if scales.shape not in ((n,), (n, 1)) or (bias and (bias.shape, bias.dtype) != ((n,), x.dtype)):
        return arguments.MISMATCH
    a = matrix_of(values, (1, n, k), (0, *values.strides), must_be_k_major=True)
    given = [scales, *filter(None, [bias])]
    builder, shape = PlanBuilder(), (*x.shape[:-1], n)
    result = Site(builder.add(Buffer(shape, contiguous_strides(shape), x.dtype)), 0, x.dtype, 1, n)
    problem = Problem(
        *("quantized_linear", 1, n, tokens, k, a, (arguments.rows_of(x),), shape),
        formulas.scaled(x.dtype, (scales.dtype,), bias and bias.dtype),
        tuple([_site(each, each.strides[0], 0) for each in given]),
        (result,),
    )
    found = product_launches(target, builder, problem)
    return found if isinstance(found, Decline) else builder.plan(found[0], 1, found[1])


def scaled_mm(
    target: Target,
    a: Geometry,
    b: Geometry,
    scale_a: Geometry,
    scale_b: Geometry,
    bias: Geometry | None,
    scale_result: Geometry | None,
    out_dtype: torch.dtype | None,
    is_fast: bool,
) -> Plan | Decline:
    if a.dtype not in FP8 or b.dtype not in FP8 or a.dtype == b.dtype == torch.float8_e5m2:
        return Decline("the operands are not fp8, or are both e5m2")
    if out_dtype not in FLOATS:
        return Decline(f"out_dtype is {out_dtype}, not float16, bfloat16 or float32")
    if scale_result:
        return Decline("no kernel applies a scale_result")
    if not len(a.shape) == len(b.shape) == 2 or a.shape[1] != b.shape[0]:
        return arguments.MISMATCH
    (m, k), n = a.shape, b.shape[1]
    if k % VECTOR_BYTES or n % VECTOR_BYTES or (a.strides[1], b.strides[0]) != (1, 1):
        return Decline("K or N is no multiple of 16, or K is not contiguous in both operands")
    if not has_plain_scales(a, b, scale_a, scale_b):
        return Decline("the scales are not float32, for each tensor or for each row and column")
    if bias and (bias.shape, bias.dtype, out_dtype in HALVES) != ((n,), out_dtype, True):
        return Decline("the bias is not a vector of the result's 16-bit dtype")
    left = matrix_of(a, (1, m, k), (0, *a.strides), must_be_k_major=True)
    right = matrix_of(b, (1, n, k), (0, *b.strides[::-1]), must_be_k_major=True)
    operands = [
        _site(scale_a, scale_a.strides[0] if math.prod(scale_a.shape) > 1 else 0, 0),
        _site(scale_b, 0, scale_b.strides[1] if math.prod(scale_b.shape) > 1 else 0),
        *[_site(each, 0, each.strides[0]) for each in filter(None, [bias])],
    ]
    formula = formulas.scaled(out_dtype, (torch.float32,) * 2, bias and bias.dtype)
    problem = Problem("scaled_mm", 1, m, n, k, left, (right,), (m, n), formula, tuple(operands))
    return plan_products(target, problem._replace(promotes=not is_fast))
