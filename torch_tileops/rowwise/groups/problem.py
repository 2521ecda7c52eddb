"""From the arguments of a group norm, or of a fused function, to operands in a frame."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...expr.fusion import Fusion, Port
from ...runtime.dims import Sizes
from ...runtime.geometry import Geometry, Scalar, Target
from ...runtime.layout import contiguous_strides, dense_strides
from ...runtime.operands import FLOATS
from ...runtime.plan import Buffer, Decline, Plan, PlanBuilder, Reference
from .. import library
from ..problem import CHANNELS, GROUPS, IMAGES, ONE, Number
from ..references import is_channels_last
from ..tracing import fusion_of
from . import planner
from .operands import Frame, Site

DType = torch.dtype | None
Tensor = Geometry | None


def forward(
    target: Target,
    x: Geometry,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: Scalar,
    out_dtype: DType,
    statistics: DType = None,
) -> Plan | Decline:
    """The results are y, and with a dtype for the `statistics`, each group's mean and rstd."""
    inputs = {"x": (IMAGES, x), "weight": (CHANNELS, weight), "bias": (CHANNELS, bias)}
    outputs = {"y": (IMAGES, out_dtype or x.dtype)}
    outputs |= dict.fromkeys(("mean", "rstd"), (GROUPS, statistics)) if statistics else {}
    return _plan("group_norm", target, library.group_norm, groups, inputs, outputs, eps=eps)


def backward(
    target: Target,
    dy: Geometry,
    x: Geometry,
    mean: Geometry,
    rstd: Geometry,
    weight: Tensor,
    *dtypes: DType,
) -> Plan | Decline:
    """`dtypes` are those of the gradients of the input, the weight and the bias, or None."""
    if not any(dtypes):
        return Decline("no gradient is wanted")
    if len(mean.shape) != 2:
        return Decline("the mean is not (samples, groups)")
    inputs = {"x": (IMAGES, x), "dy": (IMAGES, dy), "weight": (CHANNELS, weight)}
    inputs |= {"mean": (GROUPS, mean), "rstd": (GROUPS, rstd)}
    extents = zip((IMAGES, CHANNELS, CHANNELS), dtypes, strict=True)
    outputs = dict(zip(("dx", "dweight", "dbias"), extents, strict=True))
    function = library.group_norm_backward
    return _plan("group_norm_backward", target, function, mean.shape[1], inputs, outputs)


def _plan(
    name: str,
    target: Target,
    function: Callable[..., Any],
    groups: int,
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    **numbers: Scalar,
) -> Plan | Decline:
    """Each input is what it has a value for and a tensor, and each output that and a dtype."""
    x = inputs["x"][1]
    if len(x.shape) < 2 or groups < 1 or x.shape[1] % groups or math.prod(x.shape) <= groups:
        return Decline("the channels do not make that many groups, of more than one value in all")
    samples, channels, *pixels = x.shape
    if math.prod(pixels) == 1 and not target.force:
        return Decline("eager is faster where a channel has one value")
    depth, flat = channels // groups, (0,) * len(pixels)
    shapes = {IMAGES: x.shape, CHANNELS: (channels,), GROUPS: (samples, groups)}

    def site(extent: str, y: Geometry, address: Any) -> Site:
        first, *rest = (0, *y.strides, *flat) if extent == CHANNELS else y.strides
        rest = [*rest, 0, *flat] if extent == GROUPS else [rest[0] * depth, *rest]
        return Site(address, y.dtype, y.misalignment, (first, *rest))

    kinds = [(key, ONE, torch.float64) for key in numbers]
    given: list[Any] = [number.as_float64 for number in numbers.values()]
    for key, (extent, y) in inputs.items():
        if y and (y.shape != shapes[extent] or y.dtype not in FLOATS):
            return Decline(f"{key} is not {list(shapes[extent])} of float16, bfloat16 or float32")
        kinds += [(key, extent, y.dtype)] if y else []
        given += [site(extent, y, y.address)] if y else []

    builder, sites, rank = PlanBuilder(), [], len(x.shape)
    for extent, dtype in outputs.values():
        if dtype not in (None, *FLOATS):
            return Decline(f"a result would be {dtype}, not float16, bfloat16 or float32")
        y = Geometry(shapes[extent], contiguous_strides(shapes[extent]), dtype)
        if extent == IMAGES and is_channels_last(x.strides):
            y = y._replace(strides=dense_strides(x.shape, (1, *range(rank - 1, 1, -1), 0)))
        address = builder.add(Buffer(*y[:3]) if dtype else None)
        sites += [site(extent, y, address)] if dtype else []
    wanted = tuple([(key, *each) for key, each in outputs.items() if each[1]])
    fusion = fusion_of(function, tuple(kinds), wanted)
    operands = [given[port.position] if isinstance(port, Port) else port for port in fusion.inputs]
    frame = Frame((samples, groups, depth, *pixels), (1, 2, 3))
    return planner.plan(name, target, fusion, frame, operands, sites, builder)


class FusedProblem:
    """What `rowwise.problem.Problem` is to a fused function without a group norm."""

    def __init__(self, name: str, sizes: Sizes) -> None:
        self.name, self.sizes, self.builder = name, sizes, PlanBuilder()

    def site(self, name: str, address: Any, dtype: torch.dtype, start: int, strides: Sizes) -> Site:
        return Site(address, dtype, start * dtype.itemsize % 32, strides)

    def allocate(self, shape: Sizes, dtype: torch.dtype, strides: Sizes) -> Reference:
        return self.builder.add(Buffer(shape, strides, dtype))

    def planned(
        self, target: Target, fusion: Fusion, inputs: list[Any], outputs: list[Site], results: int
    ) -> Plan | Decline:
        assert fusion.group_axes
        given = [x.parameter if isinstance(x, Number) else x for x in inputs]
        frame = Frame(self.sizes, fusion.group_axes)
        return planner.plan(self.name, target, fusion, frame, given, outputs, self.builder)
