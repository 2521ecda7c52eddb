"""`tileops.NAME` for each reduction, with the arguments of its PyTorch namesake.

A call with `out=` is left to eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, return_types

from ..runtime.dispatch import run_declined
from . import ops as ops

__all__ = [
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nansum",
    "prod",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
    "vector_norm",
]

Dims = Sequence[int] | int | None
DType = torch.dtype | None
Out = Tensor | None
Outs = tuple[Tensor, Tensor] | None

_ops = torch.ops.tileops


def _into(name: str, namesake: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return run_declined(name, "out= is not served", lambda: namesake(*args, **kwargs))


def _renamed(dim: Any, keepdim: bool, /, axis: Any = None, keepdims: Any = None) -> tuple[Any, Any]:
    """PyTorch's functions take NumPy's names for these two."""
    if (axis is not None and dim is not None) or (keepdims is not None and keepdim):
        raise TypeError("dim and axis, or keepdim and keepdims, are one argument, given twice")
    return dim if axis is None else axis, keepdim if keepdims is None else keepdims


def _listed(dim: Dims, default: Sequence[int] | None = None) -> Sequence[int] | None:
    """The ops take a lone integer too, but not one that `torch.compile` has made symbolic."""
    if dim is None:
        return default
    if isinstance(dim, bool):
        raise TypeError("dim must be an integer or several, but got a bool")
    return dim if isinstance(dim, (list, tuple)) else [dim]  # type: ignore[list-item]


def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    out: Out = None,
    **numpy: Any,
) -> Tensor:
    """`torch.sum`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("sum", torch.sum, input, dim, keepdim, dtype=dtype, out=out)
    return _ops.sum.default(input, _listed(dim), keepdim, dtype=dtype)


def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    out: Out = None,
    **numpy: Any,
) -> Tensor:
    """`torch.nansum`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("nansum", torch.nansum, input, dim, keepdim, dtype=dtype, out=out)
    return _ops.nansum.default(input, _listed(dim), keepdim, dtype=dtype)


def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    out: Out = None,
    **numpy: Any,
) -> Tensor:
    """`torch.mean`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("mean", torch.mean, input, dim, keepdim, dtype=dtype, out=out)
    return _ops.mean.default(input, _listed(dim), keepdim, dtype=dtype)


def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    out: Out = None,
    **numpy: Any,
) -> Tensor:
    """`torch.prod`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("prod", torch.prod, input, dim, keepdim, dtype=dtype, out=out)
    if dim is None and not keepdim:
        return _ops.prod.default(input, dtype=dtype)
    return _ops.prod.dim_int(input, dim, keepdim, dtype=dtype)


def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.amax`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("amax", torch.amax, input, dim, keepdim, out=out)
    return _ops.amax.default(input, _listed(dim, ()), keepdim)


def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.amin`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("amin", torch.amin, input, dim, keepdim, out=out)
    return _ops.amin.default(input, _listed(dim, ()), keepdim)


def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: Outs = None, **numpy: Any
) -> return_types.aminmax:
    """`torch.aminmax`. It has a gradient in every version of PyTorch."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("aminmax", torch.aminmax, input, dim=dim, keepdim=keepdim, out=out)
    return return_types.aminmax(_ops.aminmax.default(input, dim=dim, keepdim=keepdim))


def _extremum(name: str) -> Callable[..., Any]:
    namesake, overloads = getattr(torch, name), getattr(_ops, name)
    overall, along, pair = overloads.default, overloads.dim, getattr(return_types, name)

    def function(
        input: Tensor,
        dim: int | Tensor | None = None,
        keepdim: bool = False,
        *,
        other: Tensor | None = None,
        out: Out | Outs = None,
        **numpy: Any,
    ) -> Any:
        if numpy:
            dim, keepdim = _renamed(dim, keepdim, **numpy)
        if other is not None or isinstance(dim, Tensor):
            second = dim if other is None else other
            reason = "two tensors are compared elementwise"
            return run_declined(name, reason, lambda: namesake(input, second, out=out))
        if out is not None:
            return _into(name, namesake, input, *(() if dim is None else (dim, keepdim)), out=out)
        return overall(input) if dim is None and not keepdim else pair(along(input, dim, keepdim))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.{name}`: one value, or with `dim` the values and their indices."
    return function


max = _extremum("max")
min = _extremum("min")


def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.argmax`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("argmax", torch.argmax, input, dim, keepdim, out=out)
    return _ops.argmax.default(input, dim, keepdim)


def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.argmin`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("argmin", torch.argmin, input, dim, keepdim, out=out)
    return _ops.argmin.default(input, dim, keepdim)


def _moment(name: str) -> Callable[..., Any]:
    namesake, op = getattr(torch, name), getattr(_ops, name).default

    def function(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        out: Out = None,
        **numpy: Any,
    ) -> Any:
        if numpy:
            dim, keepdim = _renamed(dim, keepdim, **numpy)
        if isinstance(dim, bool):  # The form `var(input, unbiased)`.
            dim, unbiased = None, dim
        if unbiased is not None:
            if correction is not None:
                raise TypeError(f"{name}() takes unbiased or correction, but not both")
            correction = int(unbiased)
        if out is not None:
            return _into(
                name, namesake, input, dim, correction=correction, keepdim=keepdim, out=out
            )
        return op(input, _listed(dim), correction=correction, keepdim=keepdim)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.{name}`."
    return function


var = _moment("var")
std = _moment("std")
var_mean = _moment("var_mean")
std_mean = _moment("std_mean")


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    out: Out = None,
    **numpy: Any,
) -> Tensor:
    """`torch.linalg.vector_norm`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        namesake = torch.linalg.vector_norm
        return _into("vector_norm", namesake, x, ord, dim, keepdim, dtype=dtype, out=out)
    return _ops.vector_norm.default(x, ord, _listed(dim), keepdim, dtype=dtype)


def logsumexp(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.logsumexp`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if dim is None:
        raise TypeError("logsumexp() needs the argument dim")
    if out is not None:
        return _into("logsumexp", torch.logsumexp, input, dim, keepdim, out=out)
    return _ops.logsumexp.default(input, _listed(dim), keepdim)


def all(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.all`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("all", torch.all, input, dim, keepdim, out=out)
    return _ops.all.default(input, _listed(dim), keepdim)


def any(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None, **numpy: Any
) -> Tensor:
    """`torch.any`."""
    if numpy:
        dim, keepdim = _renamed(dim, keepdim, **numpy)
    if out is not None:
        return _into("any", torch.any, input, dim, keepdim, out=out)
    return _ops.any.default(input, _listed(dim), keepdim)


def count_nonzero(input: Tensor, dim: Dims = None, **numpy: Any) -> Tensor:
    """`torch.count_nonzero`."""
    if numpy:
        dim, _ = _renamed(dim, True, **numpy)
    return _ops.count_nonzero.default(input, _listed(dim, ()))
