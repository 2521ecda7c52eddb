"""Declares `quantize_rowwise`."""

import torch
from torch import Tensor

from ..primitives.hardware import FP8_ARCH
from ..runtime.geometry import Geometry, Target
from ..runtime.op import Op
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import ROUTES
from .library import LIMITS, QUANTIZE
from .problem import LibraryProblem


def _plan(target: Target, x: Geometry, dtype: torch.dtype) -> Plan | Decline:
    if dtype not in LIMITS or not x.shape or x.shape[-1] == 0:
        return Decline("the dtype is not fp8 or int8, or a row has no elements")
    if dtype.is_floating_point and target.gpu.arch < FP8_ARCH:
        return Decline(f"fp8 conversions need sm_{FP8_ARCH} or later")
    problem = LibraryProblem("quantize_rowwise", x.shape, len(x.shape) - 1, len(x.shape))
    problem.read("x", x)
    problem.write("y", dtype)
    problem.write_statistic("scale", problem.allocate((*x.shape[:-1], 1), torch.float32))
    return problem.plan(target, QUANTIZE[dtype], 2)


def _eager(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype not in LIMITS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, LIMITS))}, but got {dtype}")
    if not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"the input must be rows of floats, but is {x.dtype} {list(x.shape)}")
    x = x.detach().float().contiguous()
    if not x.shape[-1]:
        return x.to(dtype), QUANTIZE[dtype](x.sum(-1, keepdim=True))["scale"]
    results = QUANTIZE[dtype](x)
    return results["y"], results["scale"]


define(
    Op(
        "quantize_rowwise(Tensor input, ScalarType dtype) -> (Tensor, Tensor)",
        _plan,
        ROUTES,
        reference=_eager,
    )
)
