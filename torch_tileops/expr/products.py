"""Matrix products in a trace. A product cuts the graph: its operands and its result are tensors in
memory, and the formulas before it and after it are traced as functions of their own.

Such a tensor is a meta tensor, which the graph reads as it reads an argument.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import Term
from .numbers import pinned
from .recording import Recording, Symbol
from .refusal import refuse


class Method(NamedTuple):
    name: str
    args: tuple[Any, ...]

    def __call__(self, base: Any) -> Any:
        return getattr(base, self.name)(*self.args)


class Viewed(NamedTuple):
    """A step of PyTorch's that moves no data, or only where a reshape has to."""

    result: Any
    base: Any
    function: Method


class Product(NamedTuple):
    """`F.linear`."""

    result: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Computed(NamedTuple):
    result: Tensor
    symbol: Symbol


def twin(x: Tensor, requires_grad: bool) -> Tensor:
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=requires_grad
    )


def viewed(r: Recording, base: Any, name: str, *args: Any) -> Any:
    """`base.name(*args)`, as a step."""
    key = id(base), name, args
    if key not in r.made:
        function = Method(name, args)
        with torch.set_grad_enabled(r.has_gradients):
            result = function(twin(base, base.requires_grad) if isinstance(base, Tensor) else base)
        r.made[key] = result
        r.steps.append(Viewed(result, base, function))
    return r.made[key]


def reshaped(r: Recording, x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else viewed(r, x, "reshape", shape)


def chunk(r: Recording, x: Tensor, dim: int, number: int, parts: int) -> Tensor:
    return x if parts == 1 else viewed(r, viewed(r, x, "chunk", parts, dim), "__getitem__", number)


def stored(r: Recording, symbol: Symbol) -> Tensor:
    """The tensor in memory. From here on, a value that had to be computed is read from there."""
    term, x = symbol.term, symbol.tensor
    if term in r.leaves:
        source, _, part = r.leaves[term]
        return chunk(r, source, *part)
    if term.node.op in ("view", "detach"):
        (inner,) = term.args
        bases = [each for each in r.symbols.values() if each.term is inner]
        if inner in r.made or inner in r.leaves or bases:
            if inner in r.made:
                base = r.made[inner]
            else:
                base = stored(r, bases[0] if bases else dataclasses.replace(symbol, term=inner))
            if base.numel() == x.numel():
                detaches = term.node.op == "detach" and r.has_gradients
                return reshaped(r, viewed(r, base, "detach") if detaches else base, *x.shape)
    if r.kinds[term.value].on_host or 0 in x.stride():
        refuse("a product of an expanded tensor that is computed")
    if term not in r.made:
        r.made[term] = twin(x, symbol.requires_grad)
        r.steps.append(Computed(r.made[term], dataclasses.replace(symbol)))
    symbol.term = r.leaf(r.made[term], symbol.dims)
    return r.made[term]


def _read(r: Recording, source: Tensor) -> Tensor:
    """What the function gets for a tensor in memory."""
    dims = tuple([r.axes.new(size) for size in source.shape])
    x = twin(source, False)
    r.symbols[id(x)] = Symbol(
        x, r.leaf(source, dims), dims, source.requires_grad and r.has_gradients
    )
    return x


def _operand(r: Recording, x: Tensor) -> Tensor:
    source = stored(r, r.symbol(x))
    is_detached = source.requires_grad and r.has_gradients and not torch.is_grad_enabled()
    return viewed(r, source, "detach") if is_detached else source


def _transpose(r: Recording, input: Tensor, dim0: int, dim1: int) -> Tensor:
    source = viewed(r, _operand(r, input), "transpose", pinned(dim0), pinned(dim1))
    return r.alias(_read(r, source), input)


def _t(r: Recording, input: Tensor) -> Tensor:
    if input.dim() != 2:
        refuse("a transpose of what is not a matrix")
    return _transpose(r, input, 0, 1)


def _linear(r: Recording, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(r, input, weight, bias, is_transposed=False)


def _matmul(r: Recording, input: Tensor, other: Tensor) -> Tensor:
    return _product(r, input, other, None, is_transposed=True)


def _mm(r: Recording, input: Tensor, mat2: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() != 2:
        refuse("mm of what is not a matrix")
    return _product(r, input, mat2, bias, is_transposed=True)


def _addmm(
    r: Recording, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if beta == alpha == 1:
        return _mm(r, mat1, mat2, input)
    if 0 in (beta, alpha):
        refuse("addmm with a factor of 0")
    y = _mm(r, mat1, mat2)
    return _with_bias(r, r.apply("mul", y, alpha), r.apply("mul", input, beta))


def _with_bias(r: Recording, y: Tensor, bias: Tensor) -> Tensor:
    total = r.apply("add", y, bias)
    if bias.dtype != y.dtype or total.shape != y.shape:
        refuse("a bias that does not fit its product")
    return total


def _product(
    r: Recording, input: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Tensor:
    if weight.dim() != 2 or not input.dim():
        refuse("a product whose second operand is not a matrix")
    given = [x for x in (input, weight, bias) if x is not None]
    if any(x.dtype != input.dtype or not x.is_floating_point() for x in given):
        refuse("a product of different dtypes, or of integers")
    if any(r.kinds[r.symbol(x).term.value].on_host for x in given):
        refuse("a product with a tensor on the CPU")
    x, w = _operand(r, input), _operand(r, weight)
    if is_transposed:
        steps = [s for s in r.steps if s.result is w and w is r.made.get(_flipped(s))]
        w = steps[0].base if steps else viewed(r, w, "transpose", 0, 1)
    if x.shape[-1] != w.shape[1]:
        raise RuntimeError("the shapes of a product do not fit together")
    own = _operand(r, bias) if bias is not None and bias.shape == w.shape[:1] else None
    requires_grad = r.has_gradients and any(t is not None and t.requires_grad for t in (x, w, own))
    shape = *x.shape[:-1], len(w)
    result = torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=requires_grad)
    r.steps.append(Product(result, x, w, own))
    y = _read(r, result)
    return y if bias is None or own is not None else _with_bias(r, y, bias)


def _flipped(step: Any) -> Any:
    """The key of its base's transpose."""
    return isinstance(step, Viewed) and (id(step.base), "transpose", (0, 1))


PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "matmul": _matmul,
    "mm": lambda r, input, mat2: _mm(r, input, mat2),
    "addmm": _addmm,
}
"""Autocast narrows their operands."""
TRANSPOSES: dict[str, Callable[..., Tensor]] = {
    "t": _t,
    "T": _t,
    "mT": _t,
    "transpose": _transpose,
}


def differentiated(r: Recording, results: Sequence[Symbol]) -> set[int]:
    """The ids of the tensors in memory, arguments among them, that a gradient may reach."""
    makers, found = {id(step.result): step for step in r.steps}, set[int]()
    waiting: list[Any] = [y.term for y in results if y.requires_grad]
    while waiting:
        if id(x := waiting.pop()) in found:
            continue
        found.add(id(x))
        step = makers.get(id(x))
        if isinstance(x, Term) and x in r.leaves:
            waiting.append(r.leaves[x].source)
        elif isinstance(x, Term):
            if x.node.op != "detach" and r.kinds[x.value].dtype.is_floating_point:
                waiting += x.args
        elif isinstance(step, Viewed):
            waiting += [step.base] * (step.function.name != "detach")
        elif step is not None:
            waiting += [step.symbol.term] if isinstance(step, Computed) else step[1:]
    return found
