"""PyTorch's functions in terms of simpler ones, with its arguments. The tracer runs these.

A function need not check its arguments, since the tracer also tries PyTorch's on tiny tensors.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime.compat import legacy_reduction
from ..runtime.operands import widened
from . import intrinsics
from .intrinsics import derived, narrowed, primitive, share, take, wide
from .operations import CLAMP_SPLITS_TIES
from .refusal import refuse

Function = Callable[..., Any]
DType = torch.dtype | None

COMPOSITES: dict[str, Function] = {}
NOT_A_CLASS = "cross_entropy: a target is not a class, nor ignore_index"


def composite(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        COMPOSITES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


@composite()
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not 0 <= p <= 1 or (training and p):
        refuse("dropout that is active")
    return input


def _in_float32(function: Function) -> Function:
    """For a function whose result has the dtype of its first argument."""
    return lambda input, *args, **kwargs: narrowed(
        function(wide(input), *args, **kwargs), input.dtype
    )


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1:
        return torch.where(x > threshold, x, primitive("softplus", x))
    return torch.where(x * beta > threshold, x, primitive("softplus", x * beta) / beta)


def _elu(x: Tensor, alpha: float = 1.0, divisor: float | None = None) -> Tensor:
    below = torch.where(x > 0, 0, x)
    return torch.where(x > 0, x, alpha * (below if divisor is None else below / divisor).expm1())


def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """It has no gradient at the ends, whatever `clamp` has."""
    return torch.where(x <= min_val, min_val, torch.where(x >= max_val, max_val, x))


def _root(x: Tensor, order: float = 2) -> Tensor:
    """With a gradient of 0 at 0, as norms have."""
    safe = torch.where(x == 0, 1, x)
    return torch.where(x == 0, 0, safe.sqrt() if order == 2 else safe ** (1 / order))


_ACTIVATIONS: dict[str, Function] = {
    "softplus": _softplus,
    "log_sigmoid": lambda x: -primitive("softplus", -x),
    "leaky_relu": lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, alpha),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "mish": lambda x: x * primitive("softplus", x).tanh(),
    "hardtanh": _hardtanh,
    "relu6": partial(_hardtanh, min_val=0, max_val=6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "softsign": lambda x: x / (1 + x.abs()),
}
COMPOSITES |= {name: _in_float32(function) for name, function in _ACTIVATIONS.items()}
COMPOSITES |= {
    "relu": lambda input: torch.where(input <= 0, 0, input),
    "square": lambda input: input**2,
    "reciprocal": lambda input: primitive("div", 1, input),
    "rdiv": lambda input, other: input.reciprocal() * other,
    "rsub": lambda input, other: primitive("sub", other, input),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf,
    "isfinite": lambda input: input.abs() < math.inf,
    "logical_xor": lambda input, other: input.bool() != other.bool(),
}


@composite()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    a, b = input.chunk(2, dim)
    return a * b.sigmoid()


@composite("clamp", "clip")
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    y = input if min is None else input.clamp_min(min)
    y = y if max is None else y.clamp_max(max)
    if not (isinstance(min, Tensor) and isinstance(max, Tensor)):
        return y
    # The rest changes no value. It gives eager's gradients where the bounds are equal.
    if not CLAMP_SPLITS_TIES:
        return torch.where((min == max) & (input < min), y.detach(), y) if min.requires_grad else y
    whole = torch.where(input < min, min, torch.where(input > max, max, input))
    return torch.where((min == max) | input.isnan(), whole, y)


@composite()
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) or not input.is_floating_point():
        value = (
            torch.full((), value, dtype=input.dtype, device=input.device)
            if isinstance(value, int | float)
            else value.to(input.dtype)
        )
    return torch.where(mask, value, input).contiguous()


@composite()
def nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = torch.finfo(input.dtype).max
    x = torch.where(input == math.inf, largest if posinf is None else posinf, input)
    x = torch.where(input == -math.inf, -largest if neginf is None else neginf, x)
    return torch.where(input != input, 0.0 if nan is None else nan, x)


@composite()
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 0 or 1 is exact."""
    a, b = wide(input), wide(end)
    w = wide(weight) if isinstance(weight, Tensor) else primitive("cast", weight, a.dtype)
    y = torch.where(w.abs() < 0.5, primitive("fma", b - a, w, a), primitive("fma", b - a, w - 1, b))
    return narrowed(y, torch.result_type(input, end))


@composite()
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    if type(value) is int and value == 1:
        return primitive("fma", tensor1, tensor2, input)
    return torch.add(input, tensor1 * tensor2, alpha=value)


@composite()
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return torch.add(input, tensor1 / tensor2, alpha=value)


def dims_of(x: Tensor, dim: Any) -> list[int]:
    listed = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    return [int(each) for each in listed] if x.dim() else []


def _kept(y: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return y if keepdim else y.squeeze(dims)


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


def _reduced(losses: Tensor, dtype: torch.dtype, reduction: str, count: Any = None) -> Tensor:
    if reduction == "mean":
        losses = losses.mean() if count is None else losses.sum() / count.sum()
    return narrowed(losses.sum() if reduction == "sum" else losses, dtype)


def _loss(name: str, terms: Function) -> None:
    """`terms(input, target, **options)` gives a loss for each element."""

    def loss(input: Tensor, target: Tensor, **options: Any) -> Tensor:
        reduction = _reduction_of(options)
        losses = terms(wide(input), wide(target), **options)
        if reduction == "batchmean":
            losses, reduction = losses.sum() / (input.shape or [1])[0], "none"
        return _reduced(losses, torch.result_type(input, target), reduction)

    COMPOSITES[name] = loss


def _reduction_of(options: dict[str, Any]) -> str:
    legacy = [options.pop(name, None) for name in ("size_average", "reduce")]
    reduction = options.pop("reduction", "mean")
    return reduction if legacy == [None, None] else legacy_reduction(legacy[0], legacy[1], False)


def _divergence(x: Tensor, target: Tensor, log_target: bool = False) -> Tensor:
    return target.exp() * (target - x) if log_target else torch.xlogy(target, target) - target * x


def _binary_entropy(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None
) -> Tensor:
    lost = primitive("softplus", -x)
    lost = lost if pos_weight is None else lost * (1 + (wide(pos_weight) - 1) * target)
    return affine((1 - target) * x + lost, weight, None)


_loss("kl_div", _divergence)
_loss("mse_loss", lambda x, target: (x - target).square())
_loss("l1_loss", lambda x, target: (x - target).abs())
_loss("binary_cross_entropy_with_logits", _binary_entropy)


def _picked(
    log_p: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its loss, its target's weight, and whether it counts."""
    if log_p.dim() > 2 or target.shape != log_p.shape[:-1]:
        refuse("a loss whose classes are not the last dimension")
    counts = target != ignore_index
    at = torch.where(counts, target.long(), 0).unsqueeze(-1)
    weights = counts.to(log_p.dtype)
    if weight is not None:
        weights = torch.where(counts, take(wide(weight), at, NOT_A_CLASS).squeeze(-1), 0)
    losses = -take(log_p, at, NOT_A_CLASS).squeeze(-1) * weights
    return torch.where(counts, losses, 0), weights, counts


@composite()
def nll_loss(input: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
    losses, weights, _ = _picked(wide(input), target, weight, options.pop("ignore_index", -100))
    return _reduced(losses, input.dtype, _reduction_of(options), weights)


@composite()
def cross_entropy(input: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
    log_p = F.log_softmax(wide(input), min(input.dim() - 1, 1))
    smoothing, reduction = options.get("label_smoothing", 0.0), _reduction_of(options)
    weighted = affine(log_p, weight, None)
    if target.is_floating_point():
        if input.dim() > 2 or target.shape != input.shape:
            refuse("a loss whose classes are not the last dimension")
        wanted = wide(target) * (1 - smoothing) + smoothing * share(input) if smoothing else target
        return _reduced(-(weighted * wanted).sum(-1), torch.result_type(input, target), reduction)
    losses, weights, counts = _picked(log_p, target, weight, options.get("ignore_index", -100))
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * torch.where(counts, weighted.mean(-1), 0)
    return _reduced(losses, input.dtype, reduction, weights)
