"""Each op's planner: from PyTorch's arguments to rows and a configuration.

Arguments that the reference rejects are declined, so that it raises its own error.
"""

from typing import Any

import torch

from ..reductions.axes import along, as_outer
from ..reductions.params import Axis, Source
from ..reductions.problem import unserved
from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Generator, Geometry, Scalar, Target
from ..runtime.layout import contiguous_strides, expanded_strides
from ..runtime.operands import FLOATS
from ..runtime.plan import Buffer, Decline, Plan, random_state
from . import planner
from .params import MAX_K, MAX_LENGTH, Settings
from .references import RANGES

INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def topk(
    target: Target, x: Geometry, k: int, dim: int, largest: bool, sorted: bool
) -> Plan | Decline:
    shape = tuple([k if d in (dim, dim + len(x.shape)) else n for d, n in enumerate(x.shape)])
    strides = contiguous_strides(shape)
    rows = _rows(x, dim, strides)
    if isinstance(rows, Decline):
        return rows
    source, inner = rows
    if not 0 <= k <= source.length or (k == 0 and not shape):
        return Decline(f"k is {k}, and a row has {source.length} elements")
    if k > MAX_K:
        return Decline(f"k is above {MAX_K}")
    outputs = Buffer(shape, strides, x.dtype), Buffer(shape, strides, torch.int64)
    if 0 in shape:
        return Plan(target.route or "row", outputs, ())
    return planner.plan_topk(target, x, source, outputs, inner.out_stride, k, largest)


def sample(target: Target, x: Geometry, *args: Any) -> Plan | Decline:
    numbers, tensors, generator = args[:4], args[4:8], args[8]
    if not x.shape or x.shape[-1] == 0:
        return Decline("there are no logits to draw from")
    if isinstance(generator, Generator) and not generator.is_on_device:
        return Decline("the generator is for another kind of device")
    shape = x.shape[:-1]
    output = Buffer(shape, contiguous_strides(shape), torch.int64)
    rows = _rows(x, -1, (*output.strides, 0))
    if isinstance(rows, Decline):
        return rows
    settings = [_setting(shape, *each) for each in zip(RANGES, numbers, tensors, strict=True)]
    if declined := [setting for setting in settings if isinstance(setting, Decline)]:
        return declined[0]
    dtypes = tuple([tensor and tensor.dtype for tensor in tensors])
    random = random_state(generator and generator.slot)
    plan = planner.plan_sample(target, x, rows[0], output, Settings(*settings), dtypes, random)
    ranges = zip(numbers, RANGES.values(), strict=True)
    bounds = [bound for number, (high, _) in ranges for bound in number.within(0, high)]
    return plan._replace(bounds=tuple(bounds)) if isinstance(plan, Plan) else plan


def _rows(x: Geometry, dim: int, out_strides: Sizes) -> tuple[Source, Axis] | Decline:
    if x.dtype not in FLOATS:
        return unserved(x.dtype, FLOATS)
    axes = along(x, dim, out_strides)
    if isinstance(axes, Decline):
        return axes
    inner, others = axes
    if inner.size > MAX_LENGTH:
        return Decline(f"a row has more than {MAX_LENGTH} elements")
    step = inner.stride if inner.size > 1 else 1
    return Source(x.address, inner.size, step, as_outer(others)), inner


def _setting(shape: Sizes, name: str, number: Scalar, tensor: Geometry | None) -> Any:
    """One of `SampleParams.settings`, or a `Decline`."""
    if tensor is None:
        return number.as_int64 if name == "top_k" else number.as_float64, 0
    served = INTEGERS if name == "top_k" else (*FLOATS, torch.float64, *INTEGERS)
    if tensor.dtype not in served:
        return unserved(tensor.dtype, served, name)
    if tensor.shape not in (shape, ()):
        return Decline(f"{name} does not have a value for each row")
    dims = coalesce(shape, [expanded_strides(tensor.shape, tensor.strides, shape)])
    if len(dims) > 1:
        return Decline(f"the values of {name} are not evenly spaced; pass a contiguous tensor")
    return tensor.address, dims[0].strides[0] if dims else 0
