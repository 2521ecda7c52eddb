"""The ATen overloads that `enable` serves, each with a planner that takes ATen's arguments.

They lie below autograd, so a backward pass reaches them too. No fast-math op is among them.
"""

import collections
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .. import elementwise
from ..elementwise import activations
from ..gemm import arguments as products
from ..reductions import functions as reductions
from ..rowwise import norms, softmax
from ..runtime import compat
from ..runtime.dims import coalesce
from ..runtime.geometry import Geometry, Target
from ..runtime.layout import contiguous_strides
from ..runtime.op import Deferred, Override, find_overload
from ..runtime.plan import Decline, Plan
from ..runtime.registry import OPS

Answer = Plan | Decline

OVERRIDES: dict[str, Override] = {}
"""By the name of the ATen overload."""
CHOICES: dict[str, set[str]] = collections.defaultdict(set)
"""The overloads behind each name that `enable` takes."""

MIXED = Decline("the operands' dtypes differ, so ATen's own kernel decides what to do")
NOT_IMAGES = Decline(
    "the tensors must be contiguous and of one dtype, with several values to a channel"
)
NO_SUCH_PARAMETER = Decline("a gradient is asked for a weight or a bias that is None")

_elementwise = Deferred("torch_tileops.elementwise", "aten")
_groups = Deferred("torch_tileops.rowwise.groups", "problem")
_joining = Deferred("torch_tileops.copies", "joining")
_lists = Deferred("torch_tileops.lists", "problem")


def _schema(aten: str) -> Any:
    return compat.schema_of(find_overload(torch.ops.aten, aten))


def _override(aten: str, planner: Callable[..., Answer], *names: str, **options: Any) -> None:
    """It is counted under the first of the `names` that choose it."""
    schema = str(_schema(aten)).removeprefix("aten::")
    options.setdefault("routes", ())
    OVERRIDES[aten] = Override(schema, planner, public_name=names[0], **options)
    for name in names:
        CHOICES[name].add(aten)


def _serve(aten: str, like: str, planner: Callable[..., Answer] | None, *names: str) -> None:
    """`like` is the op of ours whose routes and counters it shares, and by default its planner."""
    op = OPS[like]
    options = {key: getattr(op, key) for key in ("routes", "run_time", "takes_cpu_scalars")}
    _override(aten, planner or op.planner, op.counted_as(()), *names, **options)


def _serve_forms(name: str, planner: Callable[..., Answer], *overloads: str) -> None:
    """Of an elementwise op. `planner` gets the arguments by name, and what is written to."""

    def plan(formals: Sequence[Any], target: Target, *args: Any) -> Answer:
        pairs = list(zip(formals, args, strict=True))
        written = [x for formal, x in pairs if formal.alias_info]
        if not all(isinstance(x, Geometry) for x in written):
            return Decline("the destination is on the CPU")
        named = {formal.name: x for formal, x in pairs if not formal.is_out}
        return planner(target, named, written[0] if written else None)

    for aten in overloads:
        formals = _schema(aten).arguments
        numbers = tuple([formal.name for formal in formals if str(formal.type) == "number"])
        options = {"routes": elementwise.ROUTES, "run_time": numbers, "takes_cpu_scalars": True}
        _override(aten, partial(plan, formals), name, "elementwise", **options)


def _truth(
    name: str, target: Target, x: Geometry, dim: Any = None, keepdim: bool = False
) -> Answer:
    return OPS[name].planner(target, x, dim, keepdim)


def _copy(target: Target, dst: Any, src: Any, non_blocking: bool) -> Answer:
    if not isinstance(dst, Geometry) or not isinstance(src, Geometry):
        return Decline("the source or the destination is on the CPU")
    if not target.force and (src.dtype, src.strides) == (dst.dtype, dst.strides):
        return Decline("eager is as fast between tensors of one dtype and layout")
    return OPS["_copy_"].planner(target, dst, src, None)


def _into(planner: Callable[..., Answer], target: Target, *args: Any) -> Answer:
    *operands, out = args
    return planner(target, *operands, out=out)


def _addmm(target: Target, c: Any, a: Any, b: Any, beta: Any, alpha: Any, **out: Any) -> Answer:
    return products.addmm(target, c, a, b, None, beta, alpha, **out)


def _softmax(name: str, target: Target, x: Geometry, dim: int, half_to_float: bool) -> Answer:
    if half_to_float and x.dtype != torch.float16:
        return MIXED
    return softmax.plan_forward(name, target, x, dim, torch.float32 if half_to_float else None)


def _softmax_backward(name: str, target: Target, dy: Geometry, y: Geometry, *rest: Any) -> Answer:
    return softmax.plan_backward(name, target, dy, y, *rest) if dy.dtype == y.dtype else MIXED


def _differ(*tensors: Geometry | None) -> bool:
    return len({x.dtype for x in tensors if x is not None}) > 1


def _layer_norm(
    target: Target, x: Geometry, shape: Any, weight: Any, bias: Any, eps: Any
) -> Answer:
    if _differ(x, weight, bias):
        return MIXED
    return OPS["_layer_norm_forward"].planner(target, x, shape, weight, bias, eps, True, None)


def _layer_norm_backward(target: Target, dy: Geometry, x: Geometry, *args: Any) -> Answer:
    shape, mean, rstd, weight, bias, wanted = args
    return _norm_backward(target, dy, x, shape, mean, rstd, (weight, bias), wanted)


def _rms_norm(target: Target, x: Geometry, shape: Any, weight: Any, eps: Any) -> Answer:
    if _differ(x, weight):
        return MIXED
    return OPS["_rms_norm_forward"].planner(target, x, shape, weight, eps, None, 0.0, None)


def _rms_norm_backward(target: Target, dy: Geometry, x: Geometry, *args: Any) -> Answer:
    shape, rstd, weight, wanted = args
    plan = _norm_backward(target, dy, x, shape, None, rstd, (weight, None), [*wanted, False])
    if isinstance(plan, Decline):
        return plan
    # ATen's has no result for a bias. Its place stays, since buffers are known by number.
    return plan._replace(outputs=plan.outputs[:2], scratch=(None, *plan.scratch))


def _norm_backward(
    target: Target,
    dy: Geometry,
    x: Geometry,
    shape: Sequence[int],
    mean: Geometry | None,
    rstd: Geometry,
    affine: tuple[Geometry | None, Geometry | None],
    wanted: Sequence[bool],
) -> Answer:
    if _differ(dy, x, *affine):
        return MIXED
    if not wanted[0]:
        return Decline("the input needs no gradient, and the kernels always compute that one")
    if any(w and p is None for w, p in zip(wanted[1:], affine, strict=True)):
        return NO_SUCH_PARAMETER
    dtypes = [x.dtype if is_wanted else None for is_wanted in wanted[1:]]
    return norms.plan_backward(target, dy, x, len(shape), mean, rstd, affine[0], 0.0, None, *dtypes)


def _as_images(x: Geometry, sizes: Sequence[int]) -> Geometry | None:
    """ATen's group norm takes contiguous tensors, with their samples, channels and pixels."""
    fits = x.shape[:2] == tuple(sizes[:2]) and math.prod(x.shape[2:]) == sizes[2] > 1
    is_dense = [dim.strides for dim in coalesce(x.shape, [x.strides])] == [(1,)]
    return x._replace(strides=contiguous_strides(x.shape)) if fits and is_dense else None


def _group_norm(target: Target, x: Geometry, weight: Any, bias: Any, *args: Any) -> Answer:
    *sizes, groups, eps = args
    images = _as_images(x, sizes)
    if not images or _differ(x, weight, bias):
        return NOT_IMAGES
    return _groups.forward(target, images, groups, weight, bias, eps, None, x.dtype)


def _group_norm_backward(target: Target, dy: Geometry, x: Geometry, *args: Any) -> Answer:
    mean, rstd, weight, *sizes, groups, wanted = args
    images = [_as_images(each, sizes) for each in (dy, x)]
    if not all(images) or _differ(dy, x, weight) or mean.shape[1:] != (groups,):
        return NOT_IMAGES
    if weight is None and any(wanted[1:]):
        return NO_SUCH_PARAMETER
    dtypes = [x.dtype if is_wanted else None for is_wanted in wanted]
    return _groups.backward(target, *images, mean, rstd, weight, *dtypes)


for overload, op in OPS.items():
    if op.name in reductions.__all__ and op.aten:
        _serve(op.aten, overload, None, "reductions")
for name in ("all", "any"):
    for aten in (name, f"{name}.dim"):
        _serve(aten, name, partial(_truth, name), "reductions")
_serve("cumsum", "cumsum", partial(OPS["cumsum"].planner, same_bits=False), "reductions")
_serve("topk", "topk", None, "selection")

# ATen's clone, contiguous, reshape and conversions all allocate and then call this.
_serve("copy_", "_copy_", _copy, "copies", "clone", "contiguous", "cast")
for aten in ("cat", "cat.out"):
    _override(aten, _joining.plan_cat, "cat", "stack", "copies", routes=elementwise.ROUTES)

for name in ("add", "sub", "mul", "div"):
    forms = [f"{name}.Tensor", f"{name}_.Tensor", f"{name}.out"]
    _serve_forms(name, partial(_elementwise.arithmetic, forms[0]), *forms)
for name, function in activations.FORWARD.items():
    forms = [name, f"{name}_", *[f"{name}.out"] * (name != "relu")]  # Its own calls the first.
    _serve_forms(name, partial(_elementwise.activation, name, function), *forms)
for name, function in activations.BACKWARD.items():
    aten = "threshold_backward" if name == "relu" else f"{name}_backward"
    backward = partial(_elementwise.activation, f"{name}_backward", function)
    _serve_forms(name, backward, aten, f"{aten}.grad_input")

for name in ("adam", "adamw"):
    for aten in (f"_fused_{name}_", f"_fused_{name}_.tensor_lr"):
        numbers = "lr", "beta1", "beta2", "weight_decay", "eps"
        step = partial(_lists.adam, name == "adamw")
        _override(aten, step, name, "lists", run_time=numbers, takes_cpu_scalars=True)
CLIPPING = "clip_grad_norm_", "lists"
_override("_foreach_norm.Scalar", _lists.norm, "foreach_norm", *CLIPPING)
_override("_foreach_mul_.Tensor", _lists.multiply, "foreach_mul", *CLIPPING, bumps_versions=True)

for name, planner in (("mm", products.mm), ("bmm", products.bmm), ("addmm", _addmm)):
    aliases = ("gemm",) if name == "bmm" else ("gemm", "linear")
    _serve(name, name, planner, *aliases)
    _serve(f"{name}.out", name, partial(_into, planner), *aliases)  # What Inductor calls.

for name, aliases in (("softmax", ("rowwise",)), ("log_softmax", ("rowwise", "cross_entropy"))):
    _serve(f"_{name}", name, partial(_softmax, name), *aliases)
    _serve(f"_{name}_backward_data", name, partial(_softmax_backward, name), *aliases)
_serve("native_layer_norm", "layer_norm", _layer_norm, "rowwise")
_serve("native_layer_norm_backward", "layer_norm", _layer_norm_backward, "rowwise")
_serve("native_group_norm", "group_norm", _group_norm, "rowwise")
_serve("native_group_norm_backward", "group_norm", _group_norm_backward, "rowwise")
_serve("_fused_rms_norm", "rms_norm", _rms_norm, "rowwise")
_serve("_fused_rms_norm_backward", "rms_norm", _rms_norm_backward, "rowwise")
