"""Splits a graph into passes over the elements. A reduction's result is known to the later ones."""

import functools
from typing import NamedTuple

from ...expr.fusion import Fusion
from ...expr.graph import needed_for, restricted
from ...expr.stages import simplified
from ...expr.types import Formula, formula_for
from ...runtime.plan import Decline

OF_GROUPS = "ng"


class Fold(NamedTuple):
    kind: str
    operand: int
    kept: str
    """What its results vary with, as the detail of a "sum_to" node says."""
    output: int | None = None
    """The output that it is. Otherwise its results are values of the groups, for later passes."""


class Pass(NamedTuple):
    formula: Formula
    inputs: tuple[int | tuple[Fold, int], ...]
    """Each is one of the graph's, or an earlier fold and the number of one of its results."""
    stores: tuple[int, ...]
    """Outputs of the graph."""
    folds: tuple[Fold, ...]


@functools.lru_cache(maxsize=1024)
def passes_of(fusion: Fusion, arch: int) -> list[Pass] | Decline:
    whole = formula_for(simplified(fusion), fusion.kinds, arch)
    if isinstance(whole, Decline):
        return whole
    expression, stores = whole.expression, []
    sources: dict[int, int | tuple[Fold, int]] = {i: i for i in range(expression.inputs)}
    ready = [0] * expression.inputs
    for value, (op, args, _) in expression.numbered():
        if op in ("sum", "centre", "squares"):
            fold = Fold("sum" if op == "sum" else "moments", args[0], OF_GROUPS)
            sources[value] = fold, int(op == "squares")
        ready.append(max([ready[arg] for arg in args], default=0) + (value in sources))
    folds = list(dict.fromkeys([x[0] for x in sources.values() if isinstance(x, tuple)]))
    for i, value in enumerate(expression.outputs):
        node = expression.node(value)
        node = expression.node(node.args[0]) if node.op == "cast" else node
        if node.op == "sum_to":
            folds.append(Fold("sum", node.args[0], node.detail, i))
        else:
            stores.append(i)

    passes = []
    for number in range(max(ready) + 1):
        stored = stores if number == max(ready) else []
        own = [fold for fold in folds if ready[fold.operand] == number]
        outputs = [expression.outputs[i] for i in stored] + [fold.operand for fold in own]
        needed = sorted(needed_for(expression, outputs, sources))
        read = [value for value in needed if value in sources]
        types = [whole.types[value] for value in read + [v for v in needed if v not in sources]]
        part = whole._replace(expression=restricted(expression, outputs, read), types=tuple(types))
        passes.append(Pass(part, tuple(map(sources.__getitem__, read)), tuple(stored), tuple(own)))
    return passes
