"""Each op's planner: from PyTorch's arguments to a trait, its dtypes and the dimensions.

Arguments that PyTorch rejects are declined, so that eager raises its own error.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ..runtime.geometry import Geometry, Target
from ..runtime.operands import FLOATS, widened
from ..runtime.plan import Decline, Plan
from .params import Config
from .planner import Reduction, plan_reduction

Dims = Sequence[int] | int | None
Answer = Plan | Decline

NUMBERS = (*FLOATS, torch.int32, torch.int64)
ALL_DTYPES = (*NUMBERS, torch.bool)

# For the traits whose state is not one accumulator: accumulators, and further bytes.
STATE_LAYOUTS = {
    "AMinMaxOps": (2, 0),
    "LogSumExpOps": (2, 0),
    "CountNonzeroOps": (0, 8),
    **dict.fromkeys(("AnyOps", "AllOps"), (0, 4)),
    **dict.fromkeys(("VarOps", "StdOps", "VarMeanOps", "StdMeanOps"), (0, 16)),
    **dict.fromkeys(("MaxOps", "MinOps", "ArgMaxOps", "ArgMinOps"), (1, 8)),
}
INDEXED = frozenset(("MaxOps", "MinOps", "ArgMaxOps", "ArgMinOps"))
WITHOUT_IDENTITY = INDEXED | {"AMaxOps", "AMinOps", "AMinMaxOps", "AbsMaxOps", "AbsMinOps"}
NORM_TRAITS = {
    0: "CountNonzeroOps",
    1: "Norm1Ops",
    2: "Norm2Ops",
    math.inf: "AbsMaxOps",
    -math.inf: "AbsMinOps",
}
MAX_RANK = 64
"""PyTorch's own limit."""
BAD_DIMS = Decline("the dimensions are out of range or repeated")


def accumulate(
    name: str,
    trait: str,
    target: Target,
    x: Geometry,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
) -> Answer:
    """sum, nansum, mean and prod."""
    result = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    floats_only = trait == "MeanOps" or (trait == "NanSumOps" and x.dtype.is_floating_point)
    results = FLOATS if floats_only else (*ALL_DTYPES, torch.float64)
    if x.dtype not in ALL_DTYPES:
        return unserved(x.dtype, ALL_DTYPES)
    if result not in results:
        return unserved(result, results, "the result")
    through = result if result != x.dtype and result.itemsize == 2 else None
    config = Config(trait, widened(result), x.dtype, (result,), through)
    if result == torch.bool:
        trait = "AllOps" if trait == "ProdOps" else "AnyOps"
        config = Config(trait, widened(x.dtype), x.dtype, (result,))
    return _plan(target, name, config, x, _dims(x, dim), keepdim)


def extremum(
    name: str, trait: str, target: Target, x: Geometry, dim: Dims = None, keepdim: bool = False
) -> Answer:
    """amax, amin, aminmax, max, min, argmax and argmin."""
    only_index = trait.startswith("Arg")
    served = NUMBERS if only_index else ALL_DTYPES
    if x.dtype not in served:
        return unserved(x.dtype, served)
    if only_index and not target.force and _count(x, _dims(x, dim) or set()) == 1:
        return Decline("every index is zero, and eager writes that without reading the input")
    outputs = () if only_index else (x.dtype,) * (2 if trait == "AMinMaxOps" else 1)
    outputs += (torch.int64,) * (trait in INDEXED)
    config = Config(trait, widened(x.dtype), x.dtype, outputs)
    return _plan(target, name, config, x, _dims(x, dim), keepdim)


def truth(name: str, trait: str, target: Target, x: Geometry, dim: Dims, keepdim: bool) -> Answer:
    """all and any, for which an empty list means no dimensions."""
    if x.dtype not in ALL_DTYPES:
        return unserved(x.dtype, ALL_DTYPES)
    config = Config(trait, widened(x.dtype), x.dtype, (torch.bool,))
    return _plan(target, name, config, x, set() if dim == [] else _dims(x, dim), keepdim)


def count_nonzero(target: Target, x: Geometry, dim: Dims) -> Answer:
    if x.dtype not in ALL_DTYPES:
        return unserved(x.dtype, ALL_DTYPES)
    config = Config("CountNonzeroOps", widened(x.dtype), x.dtype, (torch.int64,))
    return _plan(target, "count_nonzero", config, x, _dims(x, dim), keepdim=False)


def moments(
    name: str,
    trait: str,
    target: Target,
    x: Geometry,
    dim: Dims,
    correction: float | None,
    keepdim: bool,
) -> Answer:
    """var, std, var_mean and std_mean."""
    if x.dtype not in FLOATS:
        return unserved(x.dtype, FLOATS)
    dims = _dims(x, dim)
    correction = 1 if correction is None else correction
    if not target.force and dims is not None and _count(x, dims) <= correction:
        return Decline("there are no degrees of freedom, and eager warns of that")
    config = Config(trait, torch.float32, x.dtype, (x.dtype,) * (2 if "Mean" in trait else 1))
    return _plan(target, name, config, x, dims, keepdim, correction)


def logsumexp(target: Target, x: Geometry, dim: Sequence[int], keepdim: bool) -> Answer:
    result = x.dtype if x.dtype.is_floating_point else torch.get_default_dtype()
    if x.dtype not in ALL_DTYPES:
        return unserved(x.dtype, ALL_DTYPES)
    if result not in FLOATS:
        return unserved(result, FLOATS, "the result")
    if not dim and x.shape:
        return Decline("dim is empty; name the dimensions to reduce")
    config = Config("LogSumExpOps", torch.float32, x.dtype, (result,))
    return _plan(target, "logsumexp", config, x, _dims(x, dim), keepdim)


def vector_norm(
    target: Target, x: Geometry, order: float, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Answer:
    if x.dtype not in FLOATS:
        return unserved(x.dtype, FLOATS)
    if dtype not in (None, x.dtype, torch.float32):
        return unserved(dtype, (x.dtype, torch.float32), "the result")
    if 0 in x.shape and (order < 0 or order == math.inf):
        return Decline("a norm of this order has no value for an empty tensor")
    dims = _dims(x, dim)
    trait = NORM_TRAITS.get(order, "NormOps")
    if order != 0 and dims is not None and _count(x, dims) == 1:
        trait = "AbsMaxOps"  # As in eager, the norm of one element cannot overflow.
    config = Config(trait, torch.float32, x.dtype, (dtype or x.dtype,))
    return _plan(target, "vector_norm", config, x, dims, keepdim, order)


def _plan(
    target: Target,
    name: str,
    config: Config,
    x: Geometry,
    dims: set[int] | None,
    keepdim: bool,
    scalar: float = 0.0,
) -> Answer:
    if dims is None:
        return BAD_DIMS
    if len(x.shape) > MAX_RANK:
        return Decline(f"the input has more than {MAX_RANK} dimensions")
    if config.trait in WITHOUT_IDENTITY and 0 in x.shape and _count(x, dims) == 0:
        return Decline("an empty dimension has no extremum")
    what = Reduction(name, config, state_bytes(config), config.trait in INDEXED, scalar)
    return plan_reduction(target, what, x, dims, keepdim)


def state_bytes(config: Config) -> int:
    accumulators, further = STATE_LAYOUTS.get(config.trait, (1, 0))
    return accumulators * config.acc.itemsize + further


def _dims(x: Geometry, dim: Dims) -> set[int] | None:
    """The dimensions to reduce, from 0. None if they are not valid."""
    rank = len(x.shape)
    named = [dim] if isinstance(dim, int) else dim
    if not named:
        return set(range(rank))
    bound = rank or 1  # A 0-d tensor takes 0 and -1.
    dims = {d % bound for d in named if -bound <= d < bound}
    if len(dims) != len(named):
        return None
    return dims if rank else set()


def _count(x: Geometry, dims: set[int]) -> int:
    return math.prod([x.shape[dim] for dim in dims])


@functools.cache
def unserved(
    dtype: torch.dtype | None, served: tuple[torch.dtype, ...], what: str = "the input"
) -> Decline:
    names = ", ".join(str(kind).removeprefix("torch.") for kind in dict.fromkeys(served))
    return Decline(f"{what} is {dtype}, and the kernels take {names}")
