"""Reductions, softmax and norms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime.operands import widened
from .. import intrinsics
from ..intrinsics import derived, narrowed, primitive, share, wide
from ..refusal import refuse
from .table import COMPOSITES, Function, composite

DType = torch.dtype | None


def dims_of(x: Tensor, dim: Any) -> list[int]:
    listed = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    return [int(each) for each in listed] if x.dim() else []


def _kept(y: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return y if keepdim else y.squeeze(dims)


def _root(x: Tensor, order: float = 2) -> Tensor:
    """With a gradient of 0 at 0, as norms have."""
    safe = torch.where(x == 0, 1, x)
    return torch.where(x == 0, 0, safe.sqrt() if order == 2 else safe ** (1 / order))


def _as(x: Tensor, dtype: DType) -> Tensor:
    """`x.to(dtype)`, with no rounding of a value that is widened."""
    return (
        x if dtype is None else wide(x) if dtype == torch.float32 == wide(x).dtype else x.to(dtype)
    )


@composite()
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    x, dims = _as(input, dtype), dims_of(input, dim)
    return narrowed(wide(x).sum(dims, keepdim) * share(x, dims), x.dtype)


def _truth(reducer: Function, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if dim is not None and not isinstance(dim, int) and not dim:
        refuse("any or all over no dimension")
    y = reducer(input.bool().int(), dims_of(input, dim), keepdim) != 0
    return y.to(torch.uint8) if input.dtype == torch.uint8 else y


COMPOSITES |= {"any": partial(_truth, torch.amax), "all": partial(_truth, torch.amin)}
COMPOSITES["count_nonzero"] = lambda input, dim=None: (input != 0).sum(dim)


def _extremum(
    name: str, input: Tensor, dim: Any = None, keepdim: bool = False, **other: Any
) -> Any:
    if other or isinstance(dim, Tensor):
        return primitive(f"{name}imum", input, other.get("other", dim))
    if dim is None:
        return getattr(input, f"a{name}")()
    x = input.to(widened(input.dtype))
    at = getattr(x, f"arg{name}")(dim, True)
    values = x.gather(dim, at) if x.dim() and x.shape[dim] > 1 else x
    values = narrowed(values, input.dtype)
    return getattr(torch.return_types, name)([_kept(y, [dim], keepdim) for y in (values, at)])


COMPOSITES |= {name: partial(_extremum, name) for name in ("max", "min")}


@composite()
def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = (1 if unbiased is None else int(unbiased)) if correction is None else correction
    x, dims = wide(input), dims_of(input, dim)
    centre, squares = intrinsics.moments(x, dims)
    if correction == 0:
        variance = squares * share(x, dims)
    else:
        variance = squares / primitive("clamp_min", intrinsics.count(x, dims) - correction, 0)
    centre = derived("centre", dims, centre, x, share(x, dims))
    variance, centre = (narrowed(_kept(y, dims, keepdim), input.dtype) for y in (variance, centre))
    return variance, centre


@composite()
def std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(wide(input), *args, **kwargs)
    return narrowed(_root(variance), input.dtype), narrowed(centre, input.dtype)


COMPOSITES["var"] = lambda *args, **kwargs: var_mean(*args, **kwargs)[0]
COMPOSITES["std"] = lambda *args, **kwargs: std_mean(*args, **kwargs)[0]


@composite("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    x, dims = _as(x, dtype), dims_of(x, dim)
    if abs(ord) == math.inf:
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dims, keepdim)
    if ord < 1:
        refuse(f"a norm of order {ord}")
    terms = wide(x).square() if ord == 2 else wide(x).abs() ** ord
    total = terms.sum(dims, keepdim)
    return narrowed(total if ord == 1 else _root(total, ord), x.dtype)


@composite()
def norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: DType = None
) -> Tensor:
    if p == "nuc":
        refuse("a nuclear norm")
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@composite()
def linalg_norm(x: Tensor, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    if ord is not None and len(dims_of(x, dim)) > 1:
        refuse("a matrix norm")
    return vector_norm(x, 2 if ord is None else ord, dim, *args, **kwargs)


@composite()
def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


@composite()
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype, (a, b) = torch.result_type(x1, x2), torch.broadcast_tensors(wide(x1), wide(x2))
    lengths = [vector_norm(x, 2, dim, True) for x in (a, b)]
    # Eager's lower bound is invisible to its gradient.
    lengths = [x + (x.clamp_min(eps) - x).detach() for x in lengths]
    return narrowed(((a * b).sum(dim, True) / lengths[0] / lengths[1]).squeeze(dim), dtype)


def _shifted(input: Tensor, dim: Any, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """The input in float32, its maximum, and the sum of the exponentials of their difference."""
    if dim is None:
        refuse("softmax without a dim")
    x, dims = wide(_as(input, dtype)), dims_of(input, dim)
    return x, x.detach().amax(dims, keepdim=True), intrinsics.sum_exp(x, dims)


@composite()
def softmax(input: Tensor, dim: Any = None, dtype: DType = None) -> Tensor:
    x, peak, total = _shifted(input, dim, dtype)
    y = derived("softmax", dims_of(x, dim), (x - peak).exp() * total.reciprocal(), x)
    return narrowed(y, dtype or input.dtype).contiguous()


@composite()
def log_softmax(input: Tensor, dim: Any = None, dtype: DType = None) -> Tensor:
    x, peak, total = _shifted(input, dim, dtype)
    y = derived("log_softmax", dims_of(x, dim), (x - peak) - total.log(), x)
    return narrowed(y, dtype or input.dtype).contiguous()


@composite()
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    dtype = input.dtype if input.is_floating_point() else torch.get_default_dtype()
    x, peak, total = _shifted(input, dim, dtype)
    y = derived(
        "logsumexp", dims_of(x, dim), torch.where(peak.isinf(), peak, peak + total.log()), x
    )
    return narrowed(_kept(y, dims_of(input, dim), keepdim), dtype)


def _normalised_dims(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[int]:
    """The tracer cannot try a norm on tiny tensors, since its shape is an argument."""
    dims, shape = list(range(-len(shape), 0)), tuple(map(int, shape))
    fits = all(p is None or (p.shape, p.dtype) == (shape, x.dtype) for p in parameters)
    if not (dims and fits and x.shape[dims[0] :] == shape and x.is_floating_point()):
        raise RuntimeError("the weight or the shape of a norm does not fit its input")
    return dims


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None or bias is None:
        return x * wide(weight) if weight is not None else x if bias is None else x + wide(bias)
    return torch.addcmul(wide(bias), x, wide(weight))


def standardised(x: Tensor, dims: Sequence[int], eps: Any) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the reciprocal of the deviation."""
    centre, squares = intrinsics.moments(x, dims)
    rstd = (squares * share(x, dims) + eps).rsqrt()
    return derived("standardised", dims, (x - centre) * rstd, x, rstd, share(x, dims)), centre, rstd


@composite()
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    y = standardised(wide(input), _normalised_dims(input, normalized_shape, weight, bias), eps)[0]
    return narrowed(affine(y, weight, bias), input.dtype).contiguous()


@composite()
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    x = wide(input)
    dims = _normalised_dims(x, normalized_shape, None if weight is None else wide(weight))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    y = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return narrowed(affine(y, weight, None), input.dtype).contiguous()


@composite()
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups, channels = int(num_groups), input.shape[1]
    fits = all(
        p is None or (p.shape, p.dtype) == ((channels,), input.dtype) for p in (weight, bias)
    )
    if not (fits and input.is_floating_point() and input.numel() > groups > 0):
        raise RuntimeError("the weight or the groups of a norm do not fit its input")
    x = intrinsics.in_groups(wide(input).unflatten(1, (groups, -1)))
    y = standardised(x, list(range(2, x.dim())), eps)[0].flatten(1, 2).clone()
    each = [p if p is None else p.view(-1, *[1] * (input.dim() - 2)) for p in (weight, bias)]
    return narrowed(affine(y, *each), input.dtype).contiguous()
