"""Traces the package's own elementwise functions, once for each choice of operands."""

import functools
from collections.abc import Callable

import torch

from .graph import Expression
from .recording import Recording
from .trace import Tracer, apart
from .types import Kind, Rank


@functools.cache
def expression_of(
    function: Callable[..., dict[str, torch.Tensor]],
    operands: tuple[tuple[str, Kind], ...],
    options: tuple[tuple[str, bool | str], ...] = (),
) -> tuple[Expression, tuple[str, ...]]:
    """With the names of its results. The function gets operands and options by name.

    While it is traced, a number is a tensor without dimensions.
    """

    def record() -> tuple[Expression, tuple[str, ...]]:
        recording = Recording(torch.device("meta"), None)
        given = {
            name: torch.empty([2] * (rank is Rank.DIMENSIONED), dtype=dtype, device="meta")
            for name, (dtype, rank, _) in operands
        }
        inputs = [recording.term(x) for x in given.values()]
        with Tracer(recording):
            results = function(**given, **dict(options))
        outputs = [recording.term(y) for y in results.values()]
        return recording.builder.finish(outputs, inputs), tuple(results)

    return apart(record)
