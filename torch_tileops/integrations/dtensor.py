"""Sharding rules: where each rank can work on its own shard, the op runs on that shard.

Any other call runs the op's reference, and PyTorch moves what it must.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..elementwise import functions as elementwise
from ..reductions import functions as reductions
from ..runtime.compat import tree_map, tree_map_only
from ..runtime.geometry import tensors_in
from ..runtime.op import Op

Arguments = dict[str, Any]
Rule = Callable[[Op, Arguments, DTensor, int], Placement | None]
"""The results' placement if the first tensor is sharded on a dimension. None: it must move."""


def _elementwise(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    is_widest = all(other.ndim <= x.ndim for other in tensors_in(list(args.values())))
    return Shard(dim) if is_widest and x.shape[dim] > 1 else None


def _norm(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    row_dims = len(args["normalized_shape"]) if "normalized_shape" in args else 1
    return Shard(dim) if dim < x.ndim - row_dims else None


def _by_sample(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    return Shard(0) if dim == 0 else None


def _along_one(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    return Shard(dim) if dim != args["dim"] % x.ndim else None


def _reduction(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    named = args.get("dim")
    reduced = {d % x.ndim for d in ([named] if isinstance(named, int) else named or range(x.ndim))}
    if dim in reduced:
        is_sum = op.name in ("sum", "nansum", "count_nonzero") and args.get("dtype") != torch.bool
        return Partial() if is_sum else None
    return Shard(dim if args.get("keepdim") else dim - sum(d < dim for d in reduced))


def _loss(op: Op, args: Arguments, x: DTensor, dim: int) -> Placement | None:
    if dim != 0 or x.ndim < 2 or args["target"].is_floating_point():
        return None
    return Shard(0) if args["reduction"] == "none" else Partial()


NORMS = ("rms_norm", "add_rms_norm", "layer_norm")
LOSSES = ("cross_entropy", "linear_cross_entropy")
RULES: dict[str, Rule] = {
    **dict.fromkeys(elementwise.__all__, _elementwise),
    **dict.fromkeys(reductions.__all__, _reduction),
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "topk"), _along_one),
    **dict.fromkeys(LOSSES, _loss),
    "group_norm": _by_sample,
}
GATHERING = (*NORMS, "group_norm", "nansum", "aminmax", "var_mean", "std_mean", "count_nonzero")
"""Where their rule does not hold, eager fails in some releases of PyTorch."""


def run(op: Op, *values: Any) -> Any:
    if op.is_random:  # Each rank has a generator of its own, and they need not agree.
        raise TypeError(f"tileops.{op.name} takes no DTensor: pass to_local() or full_tensor()")
    args = {formal.name: v for formal, v in zip(op.formal_schema.arguments, values, strict=True)}
    placements = _placements(op, args)
    if placements is None and op.name in GATHERING:
        args = tree_map_only(DTensor, _replicated, args)
        placements = _placements(op, args)
    if placements is None:
        return op.eager(*values)
    x: Any = tensors_in(list(args.values()))[0]
    local = tree_map(lambda value: _local(x, value), args)
    if op.name in LOSSES and args["reduction"] == "mean" and Partial() in placements:
        return _mean_loss(op, local, x, placements)
    return tree_map(lambda result: _global(x, result, placements), op.call(*local.values()))


def _placements(op: Op, args: Arguments) -> list[Placement] | None:
    """The results', if the rule lets every tensor stay where it is."""
    tensors: list[Any] = tensors_in(list(args.values()))
    x = tensors[0]
    if op.name not in RULES or not all(isinstance(each, DTensor) for each in tensors):
        return None
    if any(each.device_mesh != x.device_mesh for each in tensors):
        return None
    placements: list[Placement] = []
    for axis, placement in enumerate(x.placements):
        result = placement if placement == Replicate() else None
        if type(placement) is Shard:
            result = RULES[op.name](op, args, x, placement.dim)
        if result is None:
            return None
        for other in tensors[1:]:
            if other.placements[axis] != _beside(op, args, x, placement, other):
                return None
        placements.append(result)
    return placements


def _beside(op: Op, args: Arguments, x: DTensor, placement: Placement, other: DTensor) -> Placement:
    """Where an operand must be to match `x`. But for those of a loss, it broadcasts against `x`."""
    if not isinstance(placement, Shard):
        return placement
    if op.name in LOSSES:
        return placement if other is args["target"] else Replicate()
    dim = placement.dim - (x.ndim - other.ndim)
    return Shard(dim) if dim >= 0 and other.shape[dim] == x.shape[placement.dim] else Replicate()


def _replicated(x: DTensor) -> DTensor:
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)


def _local(x: DTensor, value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    # What is replicated beside a sharded input gets a part of its gradient on each rank.
    pairs = zip(value.placements, x.placements, strict=True)
    gradient = [own if own.is_shard() or own == its else Partial() for own, its in pairs]
    return value.to_local(grad_placements=gradient)


def _global(x: DTensor, local: torch.Tensor, placements: list[Placement]) -> DTensor:
    """Shards may be uneven, so the full size comes from the input."""
    shape = list(local.shape)
    for ours, its in zip(placements, x.placements, strict=True):
        if isinstance(ours, Shard) and isinstance(its, Shard):
            shape[ours.dim] = x.shape[its.dim]
    layout = torch.empty_permuted(shape, local.dim_order(), device="meta")
    return DTensor.from_local(
        local, x.device_mesh, placements, shape=layout.shape, stride=layout.stride()
    )


def _mean_loss(op: Op, local: Arguments, x: DTensor, placements: list[Placement]) -> torch.Tensor:
    """Ranks count different numbers of targets, so the sum is divided by the count of all."""
    target, weight = local["target"], local["weight"]
    counted = target != (-100 if local["ignore_index"] is None else local["ignore_index"])
    count = counted.sum() if weight is None else (weight[target * counted].float() * counted).sum()
    losses = op.call(*(local | {"reduction": "none"}).values())
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    total, count = [_replicated(_global(x, part, placements)) for part in (total, count)]
    return (total / count).to(losses.dtype)
