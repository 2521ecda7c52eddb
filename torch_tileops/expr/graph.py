"""A computation as plain, hashable data. `operations.py` says what each step means."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch

Number = bool | int | float


class Node(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    """Earlier values, by number."""
    detail: str = ""
    """A constant, a dtype or a variant. As text, since 1 == 1.0 == True and 0.0 == -0.0."""

    @property
    def number(self) -> Number:
        """The value of a "constant" node."""
        if self.detail in ("True", "False"):
            return self.detail == "True"
        return int(self.detail) if self.detail.lstrip("-").isdigit() else float(self.detail)

    @property
    def dtype(self) -> torch.dtype:
        """The target of a node that converts."""
        dtype: torch.dtype = getattr(torch, self.detail.removeprefix("torch."))
        return dtype


INPUT = Node("input")


class Expression(NamedTuple):
    """Values are numbered: first the inputs, then one for each node.

    It has no shapes and no dtypes, and any input may be a tensor or a Python number.
    """

    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def numbered(self) -> Iterator[tuple[int, Node]]:
        return enumerate(self.nodes, self.inputs)

    def node(self, value: int) -> Node:
        return self.nodes[value - self.inputs] if value >= self.inputs else INPUT

    @property
    def text(self) -> str:
        """One line, such as "2; silu(0); mul(2,1); 3", that `parse` reads back."""
        steps = [f"{op}({','.join(map(str, args))}){detail}" for op, args, detail in self.nodes]
        return "; ".join([str(self.inputs), *steps, ",".join(map(str, self.outputs))])


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    inputs, *steps, outputs = text.split("; ")
    nodes = []
    for step in steps:
        op, _, rest = step.partition("(")
        args, _, detail = rest.partition(")")
        nodes.append(Node(op, _numbers(args), detail))
    return Expression(int(inputs), tuple(nodes), _numbers(outputs))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


@functools.cache
def single(op: str, inputs: int) -> Expression:
    """One operation on all the inputs."""
    return Expression(inputs, (Node(op, tuple(range(inputs))),), (inputs,))


def restricted(
    expression: Expression, outputs: Sequence[int], inputs: Sequence[int] | None = None
) -> Expression:
    """What computes the values `outputs` from the values `inputs`, by default the old inputs."""
    inputs = range(expression.inputs) if inputs is None else inputs
    needed = needed_for(expression, outputs, inputs).difference(inputs)
    numbers = {value: number for number, value in enumerate(inputs)}
    nodes: list[Node] = []
    for value, node in enumerate(expression.nodes, expression.inputs):
        if value in needed:
            numbers[value] = len(inputs) + len(nodes)
            nodes.append(node._replace(args=tuple(numbers[arg] for arg in node.args)))
    return Expression(len(inputs), tuple(nodes), tuple(numbers[value] for value in outputs))


def needed_for(
    expression: Expression, outputs: Collection[int], known: Collection[int] = ()
) -> set[int]:
    """The values `outputs`, and all that they are computed from, back to those that are `known`."""
    needed = set(outputs)
    for value, node in reversed(list(expression.numbered())):
        if value in needed and value not in known:
            needed.update(node.args)
    return needed


def data_args(node: Node) -> tuple[int, ...]:
    """The operands that give the result its shape: not `alpha`, and not one read for its dtype."""
    if node.op in ("derived", "cast_like"):
        return node.args[:1]
    return node.args[:-1] if node.op in ("add_scaled", "sub_scaled") else node.args


class Builder:
    """An expression under construction. Equal nodes are made once, and inputs at any time."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._known: dict[Node, Term] = {}

    def input(self, is_number: bool = False) -> "Term":
        return self._add(INPUT._replace(detail=str(len(self.terms))), is_number)

    def apply(self, op: str, *operands: "Term | Number", detail: object = "") -> "Term":
        node = Node(op, tuple([self.term(operand).value for operand in operands]), str(detail))
        is_number = all(self.terms[arg].is_number for arg in data_args(node))
        return self._add(node, is_number and op not in ("cast", "cast_like", "column"))

    def term(self, operand: "Term | Number") -> "Term":
        return operand if isinstance(operand, Term) else self.apply("constant", detail=operand)

    def replay(self, expression: Expression, inputs: Sequence["Term"]) -> list["Term"]:
        """A term for each of the expression's values."""
        values = list(inputs)
        for op, args, detail in expression.nodes:
            values.append(self.apply(op, *[values[arg] for arg in args], detail=detail))
        return values

    def needed(self, outputs: Sequence["Term"], known: Sequence["Term"] = ()) -> list["Term"]:
        found = needed_for(self._whole(), _values(outputs), _values(known))
        return [self.terms[value] for value in sorted(found)]

    def finish(self, outputs: Sequence["Term"], inputs: Sequence["Term"]) -> Expression:
        """Any values may be the `inputs`, which must cover all that the outputs need."""
        return restricted(self._whole(), _values(outputs), _values(inputs))

    def _whole(self) -> Expression:
        return Expression(0, tuple([term.node for term in self.terms]), ())

    def _add(self, node: Node, is_number: bool) -> "Term":
        if node not in self._known:
            self._known[node] = Term(self, len(self.terms), node, is_number)
            self.terms.append(self._known[node])
        return self._known[node]


def _values(terms: Sequence["Term"]) -> list[int]:
    return [term.value for term in terms]


def _operators(op: str) -> tuple[Callable[..., "Term"], Callable[..., "Term"]]:
    """The plain form and the reflected one."""
    return lambda a, b: a.builder.apply(op, a, b), lambda b, a: b.builder.apply(op, a, b)


class Term:
    """A value of a `Builder`. Its operators add nodes, but `==` is left to compare terms."""

    def __init__(self, builder: Builder, value: int, node: Node, is_number: bool) -> None:
        self.builder, self.value, self.node = builder, value, node
        self.is_number = is_number
        """It is a Python number, and not a tensor."""

    @property
    def args(self) -> list["Term"]:
        return [self.builder.terms[arg] for arg in self.node.args]

    def to(self, dtype: torch.dtype) -> "Term":
        return self.builder.apply("cast", self, detail=dtype)

    def __neg__(self) -> "Term":
        return self.builder.apply("neg", self)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __pow__, __and__ = _operators("pow")[0], _operators("bitwise_and")[0]
    __lt__, __gt__ = _operators("lt")[0], _operators("gt")[0]
    __le__, __ge__ = _operators("le")[0], _operators("ge")[0]
