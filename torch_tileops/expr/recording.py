"""What a trace has found so far: a graph, and for each tensor its value there and its axes.

A tensor that the function computes is a meta tensor with eager's shape, strides and dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.geometry import PLAIN
from ..runtime.layout import contiguous_strides, result_layout
from ..runtime.operands import range_of, unwrapped
from .axes import Axes, Dim
from .fusion import Dims, Part
from .graph import Builder, Term, data_args
from .numbers import Host, Passed, pinned
from .operations import REDUCERS
from .refusal import refuse
from .types import ARITHMETIC, FP8, Kind, Rank, accepts, number_kind, result_of

SIMPLE = frozenset(
    repr(sign * n) for sign in (1, -1) for n in (0, 1, 2, 3, 0.0, 0.5, 1.0, 2.0, 3.0, torch.inf)
)
"""Like the function's literals, these become part of the kernel. Other numbers are parameters."""


class Leaf(NamedTuple):
    """An input of the graph: a tensor or a slice of one, a number, or the name of a size."""

    source: Any
    dims: Dims = ()
    part: Part = Part()


class Reduction(NamedTuple):
    dims: Dims
    """Of the operand."""
    axes: Dim


@dataclass
class Symbol:
    tensor: Tensor
    term: Term
    dims: Dims
    requires_grad: bool
    is_given: bool = False
    """It is a real tensor, from outside the function."""
    aliases: list["Symbol"] = field(default_factory=list)
    """All that share its memory, if any other does. They share this list too."""


class Recording:
    def __init__(self, device: torch.device, literals: set[str] | None) -> None:
        """Without `literals`, every number becomes part of the kernel."""
        self.device, self.literals = device, literals
        self.builder, self.axes, self.host = Builder(), Axes(), Host()
        self.symbols: dict[int, Symbol] = {}
        self.leaves: dict[Term, Leaf] = {}
        self.reductions: list[Reduction] = []
        """The detail of a node that reduces, gathers or numbers columns is a position here."""
        self.kinds: list[Kind] = []
        self.operand_dtypes: list[torch.dtype] = []
        self.spelled = ""
        self.spellings: dict[Term, str] = {}
        """What the function called that is being recorded, and the same for each node."""
        self.has_gradients = torch.is_grad_enabled()
        self.steps: list[Any] = []
        """With products: what puts tensors into memory ahead of the results. See `products`."""
        self.made: dict[Any, Any] = {}
        """The results of those steps, by what was asked for."""
        self._inputs: dict[Any, Term] = {}

    def symbol(self, x: Tensor) -> Symbol:
        if id(x) not in self.symbols:
            if type(x) not in PLAIN or x.layout is not torch.strided or x.is_nested:
                refuse("a tensor that is sparse, nested or of a subclass")
            on_host = x.device != self.device
            if on_host and (not x.is_cpu or x.dim()):
                raise RuntimeError("the tensors are on different devices")
            dims = tuple([self.axes.new(size) for size in x.shape])
            term = self._input(id(x), Leaf(x, dims), Kind(x.dtype, _rank(dims), on_host))
            self.symbols[id(x)] = Symbol(x, term, dims, x.requires_grad, is_given=True)
        return self.symbols[id(x)]

    def leaf(self, source: Tensor, dims: Dims) -> Term:
        """For a tensor that one of the `steps` makes."""
        return self._input((id(source), dims), Leaf(source, dims), Kind(source.dtype, _rank(dims)))

    def term(self, operand: Any) -> Term:
        if isinstance(operand, Tensor):
            return self.symbol(operand).term
        if type(operand) is Passed:
            return self._input(operand.name, Leaf(operand), number_kind(type(operand.value)))
        kinds = [kind for kind in (bool, int, float) if isinstance(unwrapped(operand), kind)]
        if not kinds:
            refuse(f"an operand of type {type(operand).__name__}")
        number = kinds[0](operand)
        text = repr(number)
        if self.literals is None or text in SIMPLE or text in self.literals or kinds[0] is bool:
            return self.node("constant", detail=text)
        return self._input(text, Leaf(number), number_kind(kinds[0]))

    def node(self, op: str, *operands: Term, detail: object = "") -> Term:
        term = self.builder.apply(op, *operands, detail=detail)
        if term.value == len(self.kinds):
            kind, dtype = result_of(term.node, self.kinds, torch.get_default_dtype())
            given = [self.kinds[operand.value].dtype for operand in operands]
            if operands and not (
                kind.dtype in ARITHMETIC + FP8 and accepts(term.node, dtype, given)
            ):
                refuse(f"{op} of {', '.join(map(str, given))}")
            self.kinds.append(kind)
            self.operand_dtypes.append(dtype)
            self.spellings[term] = self.spelled
        return term

    def apply(self, op: str, *operands: Any, detail: object = "") -> Tensor:
        """An operation that works element by element."""
        terms = [x if isinstance(x, Term) else self.term(x) for x in operands]
        term = self.node(op, *terms, detail=detail)
        shaping = operands[: len(data_args(term.node))]
        tensors = [x for x in shaping if isinstance(x, Tensor)]
        dims = self.axes.broadcast([self.symbol(x).dims for x in tensors])
        layout = result_layout([(tuple(x.shape), x.stride()) for x in tensors] or [((), ())])
        assert layout
        carriers = () if op in ("fill", "detach") else operands
        return self.tensor(term, dims, carriers, layout[1])

    def tensor(
        self, term: Term, dims: Dims, sources: Sequence[Any], strides: Sequence[int] | None = None
    ) -> Tensor:
        """A stand-in for a value that is computed from `sources`. By default it is contiguous."""
        shape, dtype = [self.axes.size(dim) for dim in dims], self.kinds[term.value].dtype
        symbols = [self.symbol(x) for x in sources if isinstance(x, Tensor)]
        requires_grad = dtype.is_floating_point and any(x.requires_grad for x in symbols)
        if requires_grad and not torch.is_grad_enabled():
            term, requires_grad = self.node("detach", term), False
        strides = contiguous_strides(shape) if strides is None else strides
        x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        self.symbols[id(x)] = Symbol(x, term, dims, requires_grad)
        return x

    def view(
        self, x: Tensor, dims: Dims, strides: Sequence[int], term: Term | None = None
    ) -> Tensor:
        term = self.node("view", term or self.term(x), detail=_rank(dims).name)
        return self.tensor(term, dims, [x], strides)

    def alias(self, y: Tensor, x: Tensor) -> Tensor:
        base, view = self.symbol(x), self.symbol(y)
        base.aliases += [view] if base.aliases else [base, view]
        view.aliases = base.aliases
        return y

    def limit(self, number: Any, dtype: torch.dtype) -> None:
        """Eager converts this operand to the dtype, and raises if it overflows."""
        if type(number) is Passed:
            self.host.require_within(number, *range_of(dtype))
        elif not isinstance(number, Tensor):
            low, high = range_of(dtype)
            if low > number > -torch.inf or high < number < torch.inf:
                raise RuntimeError("a number overflows")

    def reduce(self, op: str, x: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
        own = self.symbol(x).dims
        chosen = {dim % len(own) for dim in dims}
        axes = self.axes.flat([own[dim] for dim in sorted(chosen)])
        if axes:
            term = self.node(op, self.term(x), detail=self._position(Reduction(own, axes)))
        else:
            term = self.term(self._of_one_element(op, x))
        left = [() if i in chosen else d for i, d in enumerate(own) if keepdim or i not in chosen]
        return self.tensor(self.node("view", term, detail=_rank(left).name), tuple(left), [x])

    def _of_one_element(self, op: str, x: Tensor) -> Tensor:
        if op.startswith("arg"):
            return self.apply("fill", self.apply("cast", 0, detail=torch.int64), x)
        if op == "sum_exp":
            return self.apply("exp", self.apply("sub", x, self.apply("detach", x)))
        if op == "squares":
            return self.apply("pow", self.apply("sub", x, x), 2)
        return x

    def gather(self, x: Tensor, at: Tensor, fault: str) -> Tensor:
        *outer, row = self.symbol(x).dims
        if not row:
            refuse("a gather from rows of one element")
        dims = self.axes.broadcast([(*outer, ()), self.symbol(at).dims])
        position = self._position(Reduction((*dims, row), row))
        operands = self.term(x), self.term(at), self.term(self.size(x, [-1], "bound"))
        return self.tensor(self.node("gather", *operands, detail=f"{position} {fault}"), dims, [x])

    def columns(self, dim: Dim) -> Tensor:
        if not dim:
            return self.apply("cast", 0, detail=torch.int32)
        term = self.node("column", detail=self._position(Reduction((dim,), dim)))
        return self.tensor(term, (dim,), [])

    def size(self, x: Tensor, dims: Sequence[int], form: str) -> Tensor:
        axes = self.axes.flat([self.symbol(x).dims[dim] for dim in dims])
        dtype = torch.int64 if form == "bound" else torch.float32
        if not axes:
            return self.apply("cast", 1, detail=dtype)
        term = self._input((form, axes), Leaf(form, (axes,)), Kind(dtype, Rank.ZERO_DIM))
        return self.tensor(term, (), [])

    def part(self, x: Tensor, dim: int, number: int, parts: int) -> Tensor:
        """One of equal slices. It is computed from slices of the inputs."""
        dims = list(self.symbol(x).dims)
        chosen, dims[dim] = self.axes.take(dims[dim], parts)
        sliced: dict[Term, Term] = {}
        for term in self.builder.needed([self.term(x)]):
            op, _, detail = term.node
            if term in self.leaves:
                sliced[term] = self._part_of_leaf(term, chosen, number, parts)
                continue
            if op in (*REDUCERS, "gather", "column"):
                own = self.reductions[int(detail.split()[0])].dims
                if set(chosen) & set(self.axes.flat(own)):
                    refuse("a slice of what has been reduced")
            sliced[term] = self.node(op, *[sliced[arg] for arg in term.args], detail=detail)
        return self.alias(self.view(x, tuple(dims), x.stride(), sliced[self.term(x)]), x)

    def _part_of_leaf(self, term: Term, chosen: Dim, number: int, parts: int) -> Term:
        source, dims, part = self.leaves[term]
        dims = tuple([self.axes.resolved(dim) for dim in dims])
        if not isinstance(source, Tensor) or not set(chosen) & set(self.axes.flat(dims)):
            return term
        found = [i for i, dim in enumerate(dims) if dim[: len(chosen)] == chosen]
        if len(found) != 1 or part.parts > 1:
            refuse("a slice of a slice, or one that is not a run of its tensor")
        (dim,) = found
        dims = (*dims[:dim], dims[dim][len(chosen) :], *dims[dim + 1 :])
        leaf = Leaf(source, dims, Part(dim, number, parts))
        return self._input((id(source), leaf.part), leaf, self.kinds[term.value])

    def _position(self, reduction: Reduction) -> int:
        if reduction not in self.reductions:
            self.reductions.append(reduction)
        return self.reductions.index(reduction)

    def _input(self, key: Any, leaf: Leaf, kind: Kind) -> Term:
        if key not in self._inputs:
            self._inputs[key] = self.builder.input(kind.rank is Rank.NUMBER)
            self.leaves[self._inputs[key]] = leaf
            self.kinds.append(kind)
            self.operand_dtypes.append(kind.dtype)
        return self._inputs[key]

    def constant(self, number: Any) -> Term:
        """A number that must be part of the kernel."""
        return self.node("constant", detail=unwrapped(pinned(number)))


def _rank(dims: Sequence[Dim]) -> Rank:
    return Rank.DIMENSIONED if dims else Rank.ZERO_DIM
