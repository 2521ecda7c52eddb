"""GPU time per call: CUDA graphs over rotating inputs, the contenders taking turns."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .case import Function

ROTATED_BYTES = 200_000_000
"""Four times the L2, so that no call finds its input there."""
MAX_SETS = 400
"""So inputs of under 125 KB do stay in the L2, for every contender alike."""
MIN_CALLS = 6
REPLAYS = 7
PAUSE, MAX_PAUSE = 10, 0.1
"""Back to back, large products lose 15% to the power limit. So a turn is followed by a pause of so
many times its length, and of at most so many seconds."""
PROBE_BYTES = 2**29
PATIENCE = 2
"""Seconds to wait for a quiet card."""

Inputs = tuple[torch.Tensor, ...]

turn: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
"""Holds the GPU, where several processes share it."""


def size_of(tensors: Any) -> int:
    return sum(x.numel() * x.itemsize for x in tree_leaves(tensors) if isinstance(x, torch.Tensor))


def input_sets(draw: Callable[[str], Inputs]) -> list[Inputs]:
    first = draw("cuda")
    count = min(-(-ROTATED_BYTES // max(size_of(first), 1)), MAX_SETS)
    return [first, *(draw("cuda") for _ in range(count - 1))]


class Arena:
    """Memory that several graphs share. They must replay one at a time."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()


def capture(
    function: Function, sets: Sequence[Inputs], arena: Arena | None = None
) -> Callable[[], float]:
    """Returns a function that replays the calls and gives the microseconds of one."""
    calls = max(len(sets), MIN_CALLS)
    graph, arena = torch.cuda.CUDAGraph(), arena or Arena()
    torch.cuda.synchronize()
    with torch.cuda.stream(arena.stream):
        for inputs in sets:  # A peer may prepare its weights here.
            function(*inputs)
        graph.capture_begin(arena.pool)
        outputs = [function(*sets[i % len(sets)]) for i in range(calls)]
        graph.capture_end()
    torch.cuda.synchronize()
    del outputs  # They were kept until here so that each call writes to memory of its own.

    return lambda: _timed(graph.replay) / calls


def _timed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # The timed work queues behind this, so no launch gap is timed.
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def await_quiet(copy_us: float) -> None:
    """Until a copy of `PROBE_BYTES` takes at most so long.

    For a while after gigabytes are freed, kernels get a seventh less bandwidth.
    """
    x = torch.empty(PROBE_BYTES, dtype=torch.uint8, device="cuda")
    y, deadline = x.clone(), time.monotonic() + PATIENCE
    while _timed(lambda: y.copy_(x)) > copy_us and time.monotonic() < deadline:
        time.sleep(0.01)


def race(
    replays: Mapping[str, Callable[[], float]], pauses: bool = False, turns: int | None = None
) -> dict[str, float]:
    """Each contender's median."""
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(turns or REPLAYS):
        for name, replay in replays.items():
            start = time.monotonic()
            samples[name].append(replay())
            time.sleep(pauses * min(PAUSE * (time.monotonic() - start), MAX_PAUSE))
    return {name: statistics.median(times) for name, times in samples.items()}
