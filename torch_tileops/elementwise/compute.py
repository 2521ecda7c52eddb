"""Evaluates a formula on one unit, in registers."""

from collections.abc import Sequence
from typing import Any

import torch

from ..expr.emit import Elements, apply
from ..primitives.convert import ELEMENT_TYPES, join_elements, unpack
from ..primitives.memory import Words
from ..primitives.ptx import Value
from .params import Access, Config


def compute(config: Config, inputs: Sequence[Any]) -> tuple[list[Words], list[Value]]:
    """The words of each output and the mask, from each input's words or scalar."""
    formula, vector = config.formula, config.vector
    expression, types = formula.expression, formula.types
    counts = [
        1 if access in (Access.SCALAR, Access.ELEMENT) else vector for access in config.accesses
    ]
    mask = []
    if formula.masked:
        mask = [x != 0 for x in unpack(inputs[-1], ELEMENT_TYPES[torch.bool], counts[-1])]
    if expression.outputs == (0,) and config.accesses[0] != Access.SCALAR:
        is_whole = counts[0] == vector
        words = (
            inputs[0] if is_whole else join_elements([inputs[0]] * vector, types[0].dtype.itemsize)
        )
        return [words], mask

    values = [
        Elements.of(formula, i, [given])
        if access == Access.SCALAR
        else Elements.loaded(formula, i, given, count)
        for i, (given, access, count) in enumerate(
            zip(inputs, config.accesses, counts, strict=True)
        )
    ]
    for value, node in expression.numbered():
        values.append(apply(formula, value, [values[arg] for arg in node.args]))
    return [values[output].words(vector) for output in expression.outputs], mask
