"""The backend of `torch.compile(model, backend="tileops")`."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime import compat
from ..runtime.modes import log

MAX_REMEMBERED = 1000
"""Lines of `rewritten`, so that a process that keeps compiling does not keep growing."""


class Backend:
    """Gives our kernels the calls on which they beat Inductor, and Inductor the rest."""

    compiler_name = __name__ = "tileops"

    def __init__(self) -> None:
        self.rewritten: collections.deque[str] = collections.deque(maxlen=MAX_REMEMBERED)
        """A line for each call that was taken, the latest last."""

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        from . import inductor, regions, rewriting

        compiler = compat.inductor_compiler(mode, options)
        inductor.prepare()
        for line in rewriting.rewrite(graph):
            log.info(line)
            self.rewritten.append(line)
        if not regions.is_differentiated(graph):
            return compiler(graph, example_inputs)
        # Tracing a region's backward declares the ops that it calls, so it must not be skipped.
        with compat.without_cached_traces():
            return compiler(graph, example_inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        compat.inductor("cudagraph_trees").reset_cudagraph_trees()


backend = Backend()
