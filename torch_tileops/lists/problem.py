"""Each ATen overload's planner: from PyTorch's arguments to lists that the kernels take.

It serves what ATen itself takes as whole lists. ATen goes through any others one by one, or raises.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..reductions.params import Config
from ..reductions.problem import NORM_TRAITS, unserved
from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.operands import FLOATS
from ..runtime.plan import Decline, Plan
from . import library
from .planner import plan_fold, plan_map

Tensors = Sequence[Any]
ORDERS = (1, 2, math.inf)
UNLIKE = Decline(
    "the lists must hold dense tensors on one GPU, all float16, all bfloat16 or all float32, "
    "with the same sizes and strides in each list"
)
BAD_VALUE = Decline("a step, lr, grad_scale or found_inf is not one float32 on the GPU")


def adam(
    decoupled: bool,
    target: Target,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *args: Any,
) -> Plan | Decline:
    *numbers, amsgrad, maximize, grad_scale, found_inf = args
    lists = {"param": params, "grad": grads, "exp_avg": means, "exp_avg_sq": squares}
    lists |= {"max_exp_avg_sq": peaks} if amsgrad else {}
    if not _are_alike(*lists.values()) or len(steps) != len(params):
        return UNLIKE
    shared = dict(zip(("lr", "beta1", "beta2", "weight_decay", "eps"), numbers, strict=True))
    scaler = {"grad_scale": grad_scale, "found_inf": found_inf}
    scaler = {name: x for name, x in scaler.items() if x is not None}
    on_gpu = [*steps, *scaler.values(), *[x for x in numbers if not _is_float_number(x)]]
    if not all(map(_is_one_float32, on_gpu)):
        return BAD_VALUE
    options = {"decoupled": decoupled, "maximize": maximize}
    name = "adamw" if decoupled else "adam"
    return plan_map(name, target, library.adam, lists, {"step": steps}, shared | scaler, **options)


def multiply(target: Target, tensors: Tensors, factor: Any) -> Plan | Decline:
    if not _are_alike(tensors):
        return UNLIKE
    if not isinstance(factor, Geometry) or factor.shape or factor.dtype != tensors[0].dtype:
        return Decline("the factor must be a 0-d tensor with the list's dtype and device")
    return plan_map("foreach_mul", target, library.multiply, {"x": tensors}, {}, {"factor": factor})


def norm(target: Target, tensors: Tensors, order: Any, dtype: torch.dtype | None) -> Plan | Decline:
    if not _are_alike(tensors):
        return UNLIKE
    own = tensors[0].dtype
    if order not in ORDERS or type(order) is bool:
        return Decline(f"the order is {order}, and the kernels take 1, 2 or infinity")
    if dtype not in (None, own, torch.float32):
        return unserved(dtype, (own, torch.float32), "the result")
    if order == math.inf and any(0 in x.shape for x in tensors):
        return Decline("a norm of this order has no value for an empty tensor")
    config = Config(NORM_TRAITS[order], torch.float32, own, (dtype or own,))
    return plan_fold("foreach_norm", config, tensors)


def _is_float_number(x: Any) -> bool:
    return isinstance(x, Scalar) and x.kind in (float, torch.float32, torch.float64)


def _is_one_float32(x: Any) -> bool:
    return isinstance(x, Geometry) and x.dtype == torch.float32 and math.prod(x.shape) == 1


def _are_alike(first: Tensors, *others: Tensors) -> bool:
    def layouts(tensors: Tensors) -> list[Any]:
        return [isinstance(x, Geometry) and x.dtype == dtype and _dense(*x[:2]) for x in tensors]

    dtype = first[0].dtype if first and isinstance(first[0], Geometry) else None
    own = layouts(first)
    return dtype in FLOATS and all(own) and all(layouts(other) == own for other in others)


@functools.lru_cache(maxsize=1024)
def _dense(shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes] | None:
    """The shape and the strides that matter, if the elements fill a run of memory."""
    if 0 in shape:
        return shape, ()
    if [dim.strides for dim in coalesce(shape, [strides], reorder=True)] not in ([], [(1,)]):
        return None
    return shape, tuple([stride for size, stride in zip(shape, strides, strict=True) if size > 1])
