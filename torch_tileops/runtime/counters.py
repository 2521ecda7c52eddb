"""How many launches, declines and compiles each op has had."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

launches: collections.Counter[str] = collections.Counter()
declines: collections.Counter[str] = collections.Counter()
compiles: collections.Counter[str] = collections.Counter()
_native: list[str] = []
"""The ops that the launcher counts for."""


@functools.cache
def in_launcher(op: str) -> int:
    """The address of the launcher's counters for an op."""
    _native.append(op)
    return int(torch.ops._tileops.counters(op))


@dataclass(frozen=True)
class Counts:
    launches: int = 0
    declines: int = 0
    compiles: int = 0


@dataclass(frozen=True, kw_only=True)
class Stats(Counts):
    """The totals. `stats["sum"]` has one op's share, and `ops` that of every op that was used."""

    ops: Mapping[str, Counts]

    def __getitem__(self, op: str) -> Counts:
        return self.ops.get(op, Counts())


def stats() -> Stats:
    """Count the kernels launched, the calls left to eager and the kernels compiled so far.

    A CUDA graph's launches are counted when it is captured, not when it is replayed.
    """
    launched, declined = launches.copy(), declines.copy()
    for op in set(_native):
        native_launches, native_declines = torch.ops._tileops.counts(op)
        launched[op] += native_launches
        declined[op] += native_declines
    used = sorted(launched + declined + compiles)
    ops = {op: Counts(launched[op], declined[op], compiles[op]) for op in used}
    return Stats(launched.total(), declined.total(), compiles.total(), ops=ops)
