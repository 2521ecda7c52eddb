"""An elementwise computation as plain, hashable data. `operations.py` says what each step means."""

import functools
from collections.abc import Sequence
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
        """The target of a "cast" node."""
        dtype: torch.dtype = getattr(torch, self.detail.removeprefix("torch."))
        return dtype


class Expression(NamedTuple):
    """Values are numbered: first the inputs, then one for each node.

    It has no shapes and no dtypes, and any input may be a tensor or a Python number.
    """

    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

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
def single(op: str, inputs: int, detail: str = "") -> Expression:
    """One operation on all the inputs."""
    return Expression(inputs, (Node(op, tuple(range(inputs)), detail),), (inputs,))


def restricted(
    expression: Expression, outputs: Sequence[int], inputs: Sequence[int] | None = None
) -> Expression:
    """What computes the values `outputs` from the values `inputs`, by default the old inputs."""
    inputs = range(expression.inputs) if inputs is None else inputs
    needed = needed_for(expression, outputs)
    numbers = {value: number for number, value in enumerate(inputs)}
    nodes: list[Node] = []
    for value, node in enumerate(expression.nodes, expression.inputs):
        if value in needed:
            numbers[value] = len(inputs) + len(nodes)
            nodes.append(node._replace(args=tuple(numbers[arg] for arg in node.args)))
    return Expression(len(inputs), tuple(nodes), tuple(numbers[value] for value in outputs))


def needed_for(expression: Expression, outputs: Sequence[int]) -> set[int]:
    """The values `outputs`, and all that they are computed from."""
    needed = set(outputs)
    for value, node in reversed(list(enumerate(expression.nodes, expression.inputs))):
        if value in needed:
            needed.update(node.args)
    return needed
