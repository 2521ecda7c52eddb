"""A planner's answer: a `Plan`, which is data that holds no tensor, or a `Decline`."""

import enum
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class KernelSpec(NamedTuple):
    """Names a kernel without importing CuTeDSL."""

    name: str
    """The op and the route. The profiler shows it after `tileops_`."""
    module: str
    """Has `program(config, arch)`, which returns a `compiler.Program`."""
    config: Hashable
    """All that the code depends on, and never a size. Its `repr` names the cache entry."""


class Binary(NamedTuple):
    """All that is kept of a compilation."""

    symbol: str
    ptx: str
    param_bytes: list[int]
    shared_bytes: int
    cubin: bytes


class Source(enum.IntEnum):
    ARGUMENT_ADDRESS = 0
    BUFFER_ADDRESS = 1
    AS_INT64 = 2
    AS_FLOAT64 = 3
    RANDOM_STATE = 4


@dataclass(slots=True)
class Reference:
    """A kernel parameter that the launcher fills in on every call."""

    source: Source
    index: int
    offset: int = 0

    def __add__(self, offset: int) -> "Reference":
        """The address `offset` bytes further on."""
        return Reference(self.source, self.index, self.offset + offset)


@dataclass(slots=True)
class TensorMap:
    """A view for TMA, innermost dimension first. It is encoded on every call."""

    base: Reference
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the innermost."""
    box: tuple[int, ...]
    swizzle: int
    """In bytes: 0, 32, 64 or 128."""


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Launch(NamedTuple):
    kernel: KernelSpec
    grid: int
    block: int
    params: tuple[Any, ...]
    """Integers, `Reference`s and `TensorMap`s, in tuples nested like the kernel's own."""
    cluster: int = 1
    shared_bytes: int = 0
    """Shared memory beyond what the kernel allocates at compile time."""


class Bound(NamedTuple):
    """A call is declined if the run-time number in `slot` is finite and outside these."""

    slot: int
    low: float
    high: float


class Plan(NamedTuple):
    route: str
    outputs: tuple[Buffer | None, ...]
    launches: tuple[Launch, ...]
    scratch: tuple[Buffer | None, ...] = ()
    bounds: tuple[Bound, ...] = ()


class Decline(NamedTuple):
    reason: str
    """A sentence that a user can act on."""


def buffer_address(index: int) -> Reference:
    """The address of one of a plan's buffers. Outputs are numbered first, then scratch."""
    return Reference(Source.BUFFER_ADDRESS, index)


def random_state(slot: int | None) -> tuple[Reference, ...]:
    """The three parameters of `primitives.random.Philox`. Each launch advances the generator.

    That is the one in `slot`, or else the device's default.
    """
    return tuple(Reference(Source.RANDOM_STATE, -1 if slot is None else slot, i) for i in range(3))


SCRATCH_LINE = 128
"""Bytes. Each part of a plan's scratch starts on a cache line of its own."""


class PlanBuilder:
    """Collects a plan's buffers: first its results, and then scratch."""

    def __init__(self, results: Sequence[Buffer | None] = ()) -> None:
        self.buffers = list(results)
        self._shared: int | None = None
        self._bytes = 0

    def add(self, buffer: Buffer | None) -> Reference:
        self.buffers.append(buffer)
        return buffer_address(len(self.buffers) - 1)

    def scratch(self, count: int) -> Reference:
        """Room for so many bytes. All share one buffer, since each allocation costs host time."""
        if self._shared is None:
            self._shared = self.add(None).index
        start = SCRATCH_LINE * ceil_div(self._bytes, SCRATCH_LINE)
        self._bytes = start + count
        self.buffers[self._shared] = Buffer((self._bytes,), (1,), torch.uint8)
        return buffer_address(self._shared) + start

    def plan(self, route: str, results: int, launches: Sequence[Launch]) -> Plan:
        return Plan(route, (*self.buffers[:results],), (*launches,), (*self.buffers[results:],))


def flatten(params: tuple[Any, ...]) -> list[Any]:
    flat = []
    for param in params:
        flat += flatten(param) if isinstance(param, tuple) else [param]
    return flat


def float32_bits(value: float) -> int:
    """A constant for a `Float32` parameter."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


def float64_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def floor_power_of_two(value: int) -> int:
    return 1 << (value or 1).bit_length() - 1


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 1 else 1
