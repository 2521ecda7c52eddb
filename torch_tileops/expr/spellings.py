"""PyTorch's functions that are one step of a graph, or a view. Each takes the `Recording` first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import compat
from ..runtime.operands import HALVES, widened
from .composites.rows import dims_of
from .numbers import pinned
from .operations import CLAMP_SPLITS_TIES, COMPARISONS, DIVISIONS, FAST, GELUS, ROUNDINGS
from .recording import Recording, Reduction
from .refusal import refuse

Spelling = Callable[..., Any]
DType = torch.dtype | None

CASTS = {name: getattr(torch, name) for name in "bool int long half bfloat16 float double".split()}
OUT_OF_RANGE = "gather: an index is out of range"


def _unary(op: str, r: Recording, input: Any) -> Tensor:
    return r.apply(op, input)


def _binary(op: str, r: Recording, input: Any, other: Any) -> Tensor:
    return r.apply(op, input, other)


def _reflected(op: str, r: Recording, input: Any, other: Any) -> Tensor:
    return r.apply(op, other, input)


def _scaled(op: str, r: Recording, input: Any, other: Any, alpha: Any = 1) -> Tensor:
    if type(alpha) is int and alpha == 1:
        return r.apply(op, input, other)
    if isinstance(alpha, Tensor):
        refuse(f"{op} with a tensor as alpha")
    y = r.apply(f"{op}_scaled", input, other, alpha)
    r.limit(alpha, widened(y.dtype) if y.is_floating_point() else y.dtype)
    return y


def _div(r: Recording, input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    return r.apply(DIVISIONS[rounding_mode], input, other)


def _pow(r: Recording, input: Any, exponent: Any) -> Tensor:
    if not any(map(_is_float, (input, exponent))):
        if isinstance(exponent, Tensor) or exponent < 0:
            refuse("an integer power whose exponent is not a number of at least 0")
        exponent = r.constant(exponent)
    return r.apply("pow", input, exponent)


def _is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)


def _rounding(op: str, r: Recording, input: Tensor) -> Tensor:
    return r.apply(op, input) if input.is_floating_point() else _clone(r, input)


def _where(r: Recording, condition: Tensor, input: Any, other: Any) -> Tensor:
    y = r.apply("where", condition, input, other)
    for choice in (input, other):
        r.limit(choice, y.dtype)
    return y


def _clamp(op: str, r: Recording, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    (bound,) = *args, *kwargs.values()
    if CLAMP_SPLITS_TIES and isinstance(bound, Tensor):
        op = "maximum" if op == "clamp_min" else "minimum"
    y = r.apply(op, input, bound)
    r.limit(bound, widened(y.dtype) if y.is_floating_point() else y.dtype)
    return y


def _invert(r: Recording, input: Tensor) -> Tensor:
    return r.apply("logical_not" if input.dtype == torch.bool else "bitwise_not", input)


def _cast(r: Recording, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else r.apply("cast", x, detail=dtype)


def _check_device(r: Recording, device: Any) -> None:
    wanted = r.device if device is None else torch.device(device)
    if wanted.type != r.device.type or wanted.index not in (None, r.device.index):
        refuse(f"a move to the device {wanted}")


def _to(r: Recording, x: Tensor, *args: Any, copy: bool = False, **options: Any) -> Tensor:
    dtype = x.dtype
    for arg in (*args, options.pop("dtype", None), options.pop("device", None)):
        if isinstance(arg, Tensor):
            dtype, arg = arg.dtype, device_of(r, arg)
        if isinstance(arg, torch.dtype):
            dtype = arg
        elif arg is not None and arg != device_of(r, x):
            _check_device(r, device_of(r, x))
            _check_device(r, arg)
    if options.keys() - {"non_blocking"}:
        refuse("a call of to() with these arguments")
    return r.apply("cast", x, detail=dtype) if copy else _cast(r, x, dtype)


def device_of(r: Recording, x: Tensor) -> torch.device:
    symbol = r.symbol(x)
    is_on_host = r.kinds[symbol.term.value].on_host and any(
        isinstance(r.leaves[term].source, Tensor)
        for term in r.builder.needed([symbol.term])
        if term in r.leaves
    )
    return torch.device("cpu") if is_on_host else r.device


def _clone(r: Recording, input: Tensor, *, memory_format: None = None) -> Tensor:
    if memory_format is not None:
        refuse("clone with a memory_format")
    return r.apply("cast", input, detail=input.dtype)


def _contiguous(
    r: Recording, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    if x.is_contiguous(memory_format=memory_format):
        return x
    return r.view(x, r.symbol(x).dims, _twin(x).contiguous(memory_format=memory_format).stride())


def _full_like(
    r: Recording, input: Tensor, fill_value: Any, *, dtype: DType = None, device: Any = None
) -> Tensor:
    return r.apply("fill", _scalar(r, fill_value, dtype=dtype or input.dtype, device=device), input)


def _scalar(r: Recording, data: Any, *, dtype: DType = None, device: Any = None) -> Tensor:
    if not isinstance(data, int | float):
        refuse("a new tensor that is not one number")
    _check_device(r, device)
    dtype = dtype or torch.tensor(data.__class__()).dtype
    r.limit(data, dtype)
    return r.apply("cast", data, detail=dtype)


def _full(r: Recording, size: Any, fill_value: Any, **options: Any) -> Tensor:
    return _scalar(r, None if size else fill_value, **options)


def _arange(r: Recording, end: int, *, dtype: DType = None, device: Any = "cpu") -> Tensor:
    _check_device(r, device)
    if not isinstance(end, int):
        refuse("arange of a float")
    return _cast(r, r.columns(r.axes.new(pinned(end))), dtype or torch.int64)


def _sum(
    r: Recording, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    if dtype != torch.int64 and not dtype.is_floating_point:
        refuse(f"a sum in {dtype}")
    x = _wide(
        r, input if dtype == widened(input.dtype) == torch.float32 else _cast(r, input, dtype)
    )
    return _narrowed(r, r.reduce("sum", x, dims_of(x, dim), keepdim), dtype)


def _extremum(op: str, r: Recording, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """It compares, so it sees the rounded values."""
    x = _cast(r, input, widened(input.dtype))
    y = r.reduce(op, x, dims_of(x, dim), keepdim)
    if op.startswith("arg"):
        return y
    return _narrowed(r, y, input.dtype)


def _gather(r: Recording, input: Tensor, dim: int, index: Tensor) -> Tensor:
    if dim not in (-1, input.dim() - 1) or index.shape != (*input.shape[:-1], 1):
        refuse("a gather of anything but one element from each row")
    return r.gather(input, _cast(r, index, torch.int64), OUT_OF_RANGE)


def _wide(r: Recording, x: Tensor) -> Tensor:
    return r.apply("widen", x) if x.dtype in HALVES else x


def _narrowed(r: Recording, x: Tensor, dtype: torch.dtype) -> Tensor:
    is_narrowing = dtype in HALVES and x.dtype == torch.float32
    return r.apply("narrow", x, detail=dtype) if is_narrowing else _cast(r, x, dtype)


def _primitive(r: Recording, op: str, *operands: Any) -> Tensor:
    if isinstance(operands[-1], torch.dtype):
        return r.apply(op, *operands[:-1], detail=operands[-1])
    return r.apply(op, *operands)


def _derived(
    r: Recording, name: str, dims: Sequence[int], value: Tensor, *sources: Tensor
) -> Tensor:
    """Rows of one element are not rows to the graph, and the steps' own derivatives serve them."""
    if all(sources[0].shape[dim] == 1 for dim in dims):
        return value
    return r.apply("derived", value, *sources, detail=name)


def _in_groups(r: Recording, x: Tensor) -> Tensor:
    """Without pixels, a group is a row like any other."""
    dims = r.symbol(x).dims
    if not r.axes.flat(dims[3:]):
        return x
    r.reductions.append(Reduction(dims, r.axes.flat(dims[2:])))
    term = r.node("in_groups", r.term(x), detail=len(r.reductions) - 1)
    return r.tensor(term, dims, [x], x.stride())


def _twin(x: Tensor) -> Tensor:
    """A meta tensor on which a view can be tried."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _reshaped(name: str, r: Recording, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def plain(arg: Any) -> Any:
        return _twin(r.symbol(arg).tensor) if isinstance(arg, Tensor) else pinned(arg)

    args, kwargs = compat.tree_map(plain, (args, kwargs))
    twin = _twin(x)
    y = getattr(twin, name)(*args, **kwargs)
    if y.dtype != x.dtype:
        refuse("a view as another dtype")
    if y is twin:
        return x
    dims = r.symbol(x).dims
    if name.startswith(("expand", "broadcast")):
        padded = ((),) * (y.dim() - x.dim()) + dims
        dims = tuple([dim or r.axes.new(size) for dim, size in zip(padded, y.shape, strict=True)])
    else:
        dims = r.axes.regroup(dims, y.shape)
    return r.alias(r.view(x, dims, y.stride()), x)


def _broadcast_tensors(r: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = [r.axes.size(dim) for dim in r.axes.broadcast([r.symbol(x).dims for x in tensors])]
    return tuple(
        [x if list(x.shape) == shape else _reshaped("expand", r, x, shape) for x in tensors]
    )


def _chunk(r: Recording, input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    chunks, dim = pinned(chunks), range(input.dim())[pinned(dim)]
    if input.shape[dim] % chunks:
        refuse("chunks of unequal sizes")
    return tuple([r.part(input, dim, number, chunks) for number in range(chunks)])


def _split(r: Recording, input: Tensor, size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    sizes = {part.shape[dim] for part in _twin(input).split(size, dim)}
    if len(sizes) > 1:
        refuse("a split into unequal sizes")
    return _chunk(r, input, input.shape[dim] // sizes.pop(), dim)


def _unbind(r: Recording, input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple([_reshaped("squeeze", r, x, dim) for x in _chunk(r, input, input.shape[dim], dim)])


def _getitem(r: Recording, x: Tensor, index: Any) -> Tensor:
    items: Sequence[Any] = index if isinstance(index, tuple) else (index,)
    if not all(i is None or i is ... or type(pinned(i)) in (int, slice) for i in items):
        refuse("indexing by a tensor or a list")
    shape = _twin(x)[tuple(map(pinned, items))].shape
    dim, named = 0, [item for item in items if item is not None]
    for item in map(pinned, named):
        if item is ...:
            dim += x.dim() - len(named) + 1
            continue
        whole = range(x.shape[dim])
        taken = whole[item] if isinstance(item, slice) else whole[item:][:1]
        if taken != whole:
            if not taken or taken.step != 1 or len(whole) % len(taken) or taken.start % len(taken):
                refuse("indexing by a slice that is not one of equal chunks")
            x = r.part(x, dim, taken.start // len(taken), len(whole) // len(taken))
        dim += 1
    return _reshaped("view", r, x, shape)


_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh erf sigmoid silu neg abs sign "
    "logical_not"
).split()
_BINARY = (
    "mul remainder maximum minimum xlogy logaddexp logical_and logical_or "
    "bitwise_and bitwise_or bitwise_xor"
).split()
_RESHAPES = (
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as "
    "broadcast_to"
).split()

STEPS: dict[str, Spelling] = {
    **{name: partial(_unary, name) for name in (*_UNARY, *FAST)},
    **{name: partial(_binary, name) for name in (*_BINARY, *COMPARISONS)},
    **{name: partial(_rounding, name) for name in ROUNDINGS},
    **{name: partial(_scaled, name) for name in ("add", "sub")},
    **{name: partial(_clamp, name) for name in ("clamp_min", "clamp_max")},
    **{name: partial(_extremum, name) for name in ("amax", "amin", "argmax", "argmin")},
    "div": _div,
    "floor_divide": partial(_binary, "div_floor"),
    "rfloordiv": partial(_reflected, "div_floor"),
    "rmod": partial(_reflected, "remainder"),
    "pow": _pow,
    "rpow": lambda r, input, other: _pow(r, other, input),
    "bitwise_not": _invert,
    "gelu": lambda r, input, approximate="none": r.apply(GELUS[approximate], input),
    "where": _where,
    "sum": _sum,
    "gather": _gather,
}
"""Those that compute. The tracer tries PyTorch's own on tiny tensors, for its errors and dtypes."""

MOVES: dict[str, Spelling] = {
    **{name: partial(_reshaped, name) for name in _RESHAPES},
    **{name: partial(_cast, dtype=dtype) for name, dtype in CASTS.items()},
    "to": _to,
    "type": lambda r, x, dtype: _to(r, x, dtype=dtype),
    "type_as": lambda r, x, other: _to(r, x, other),
    "clone": _clone,
    "contiguous": _contiguous,
    "pos": lambda r, x: x,
    "detach": lambda r, input: r.alias(r.apply("detach", input), input),
    "broadcast_tensors": _broadcast_tensors,
    "chunk": _chunk,
    "split": _split,
    "unbind": _unbind,
    "getitem": _getitem,
    "full_like": _full_like,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "tensor": _scalar,
    "full": _full,
    "zeros": partial(_full, fill_value=0.0),
    "ones": partial(_full, fill_value=1.0),
    "new_tensor": lambda r, x, data: _scalar(r, data, dtype=x.dtype),
    "arange": _arange,
}
"""Views, casts and constants."""

INTRINSICS: dict[str, Spelling] = {
    "wide": _wide,
    "narrowed": _narrowed,
    "primitive": _primitive,
    "sum_exp": lambda r, x, dims: r.reduce("sum_exp", x, dims),
    "moments": lambda r, x, dims: (r.reduce("centre", x, dims), r.reduce("squares", x, dims)),
    "count": lambda r, x, dims=(-1,): r.size(x, dims, "count"),
    "share": lambda r, x, dims=(-1,): r.size(x, dims, "share"),
    "derived": _derived,
    "in_groups": _in_groups,
    "columns": lambda r, x: r.columns(r.symbol(x).dims[-1]),
    "take": Recording.gather,
}
