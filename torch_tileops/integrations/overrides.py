"""The ATen overloads that `enable` serves, each with a planner that takes ATen's arguments.

They lie below autograd, so a backward pass reaches them too. No fast-math op is among them.
"""

import collections
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..gemm import arguments as products
from ..reductions import functions as reductions
from ..rowwise import norms, softmax
from ..runtime import compat
from ..runtime.geometry import Geometry, Target
from ..runtime.op import Override, find_overload
from ..runtime.plan import Decline, Plan
from ..runtime.registry import OPS

Answer = Plan | Decline

OVERRIDES: dict[str, Override] = {}
"""By the name of the ATen overload."""
CHOICES: dict[str, set[str]] = collections.defaultdict(set)
"""The overloads behind each name that `enable` takes."""

MIXED = Decline("the operands' dtypes differ, so ATen's own kernel decides what to do")


def _serve(aten: str, like: str, planner: Callable[..., Answer] | None, *names: str) -> None:
    """`like` is the op of ours whose routes and counters it shares, and by default its planner."""
    op = OPS[like]
    schema = str(compat.schema_of(find_overload(torch.ops.aten, aten))).removeprefix("aten::")
    name = op.counted_as(())
    OVERRIDES[aten] = Override(
        schema,
        planner or op.planner,
        op.routes,
        run_time=op.run_time,
        takes_cpu_scalars=op.takes_cpu_scalars,
        public_name=name,
    )
    for choice in (name, *names):
        CHOICES[choice].add(aten)


def _truth(
    name: str, target: Target, x: Geometry, dim: Any = None, keepdim: bool = False
) -> Answer:
    return OPS[name].planner(target, x, dim, keepdim)


def _copy(target: Target, dst: Any, src: Any, non_blocking: bool) -> Answer:
    if not isinstance(dst, Geometry) or not isinstance(src, Geometry):
        return Decline("one side is on the CPU")
    if not target.force and (src.dtype, src.strides) == (dst.dtype, dst.strides):
        return Decline("eager is as fast between tensors of one dtype and layout")
    return OPS["_copy_"].planner(target, dst, src, None)


def _binary(name: str, target: Target, a: Any, b: Any, *rest: Any) -> Answer:
    if not isinstance(a, Geometry) or not isinstance(b, Geometry):
        return Decline("eager is as fast with a scalar")
    if not target.force and (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype):
        return Decline("eager is as fast on operands of one dtype and layout")
    return OPS[name].planner(target, a, b, *rest)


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
    if not wanted[0] or any(w and p is None for w, p in zip(wanted[1:], affine, strict=True)):
        return Decline("the input needs no gradient, or an absent weight or bias does")
    dtypes = [x.dtype if is_wanted else None for is_wanted in wanted[1:]]
    return norms.plan_backward(target, dy, x, len(shape), mean, rstd, affine[0], 0.0, None, *dtypes)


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
for name in ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"):
    _serve(name, name, partial(_binary, name), "elementwise")

for name, planner in (("mm", products.mm), ("bmm", products.bmm), ("addmm", _addmm)):
    aliases = ("gemm",) if name == "bmm" else ("gemm", "linear")
    _serve(name, name, planner, *aliases)
    _serve(f"{name}.out", name, partial(_into, planner), *aliases)  # What Inductor calls.

for name, aliases in (("softmax", ("rowwise",)), ("log_softmax", ("rowwise", "cross_entropy"))):
    _serve(f"_{name}", name, partial(_softmax, name), *aliases)
    _serve(f"_{name}_backward_data", name, partial(_softmax_backward, name), *aliases)
_serve("native_layer_norm", "layer_norm", _layer_norm, "rowwise")
_serve("native_layer_norm_backward", "layer_norm", _layer_norm_backward, "rowwise")
_serve("_fused_rms_norm", "rms_norm", _rms_norm, "rowwise")
_serve("_fused_rms_norm_backward", "rms_norm", _rms_norm_backward, "rowwise")
