"""The one language for formulas. It imports CuTeDSL only in `emit` and `instructions`.

`trace` turns a PyTorch function into a `graph` of `operations`, with the help of `spellings`,
`composites`, `axes` and `outside`. `framing` finds its rows and makes it a `fusion`. `autodiff` and
`row_autodiff` derive backward graphs, and `stages` orders a graph's reductions for a kernel.
`evaluate` runs a graph with PyTorch's ops, and `emit` in registers.
"""

import threading

tracers: set[int] = set()
"""The threads that are tracing. There a fused function is only a part of the one that calls it."""


def is_being_traced() -> bool:
    """Whether `fuse` is tracing the caller."""
    return bool(tracers) and threading.get_ident() in tracers
