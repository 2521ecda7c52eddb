"""What a planner sees of a call and of the GPU. `csrc/key.h` keys plans by the same facts."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..primitives.hardware import CLUSTER_ARCH, MAX_CLUSTER
from . import compat
from .plan import Bound, Reference, Source

PLAIN = (torch.Tensor, torch.nn.Parameter)


class Geometry(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0
    """The address of the first element, modulo 32."""
    slot: int = 0
    """The position among the call's tensors, generators and run-time scalars."""

    @property
    def address(self) -> Reference:
        return Reference(Source.ARGUMENT_ADDRESS, self.slot)

    @property
    def start(self) -> int:
        """`misalignment` in elements."""
        return self.misalignment // self.dtype.itemsize


class Scalar(NamedTuple):
    """A number that is read on every call: a run-time argument, or a 0-d CPU tensor."""

    kind: type | torch.dtype
    """`bool`, `int` or `float`, or the tensor's dtype."""
    slot: int

    @property
    def as_int64(self) -> Reference:
        return Reference(Source.AS_INT64, self.slot)

    @property
    def as_float64(self) -> Reference:
        return Reference(Source.AS_FLOAT64, self.slot)

    def within(self, low: float, high: float) -> tuple[Bound, ...]:
        """Eager checks the range of a Python number, and not that of a tensor."""
        return (Bound(self.slot, low, high),) if self.kind in (int, float) else ()


class Generator(NamedTuple):
    """A `torch.Generator` without its state."""

    slot: int
    is_on_device: bool
    """It is for the kind of device that the call runs on."""


class Gpu(NamedTuple):
    arch: int
    """The compute capability as one number: 90 for Hopper."""
    sms: int
    threads_per_sm: int
    shared_bytes: int
    """The most shared memory that one CTA can have."""
    max_cluster: int = 1
    """The architecture's. A call is planned again if the driver allows its kernel less."""

    @property
    def threads(self) -> int:
        return self.sms * self.threads_per_sm


class Target(NamedTuple):
    """Where a plan will run, and what the mode asks of it."""

    gpu: Gpu
    force: bool = False
    """Serve whatever a kernel is able to, even where eager is faster."""
    route: str | None = None
    """One of the op's own routes, or None to let the planner choose."""


def _gpu(arch: int, sms: int, threads_per_sm: int, shared_bytes: int) -> Gpu:
    max_cluster = 1 if arch < CLUSTER_ARCH else MAX_CLUSTER if arch < 110 else 8
    return Gpu(arch, sms, threads_per_sm, shared_bytes, max_cluster)


KIB = 2**10
TYPICAL_GPUS = {
    80: _gpu(80, 108, 2048, 163 * KIB),  # A100
    86: _gpu(86, 84, 1536, 99 * KIB),  # A40
    87: _gpu(87, 16, 1536, 163 * KIB),  # Jetson AGX Orin
    89: _gpu(89, 142, 1536, 99 * KIB),  # L40S
    90: _gpu(90, 132, 2048, 227 * KIB),  # H100
    100: _gpu(100, 148, 2048, 227 * KIB),  # B200
    103: _gpu(103, 148, 2048, 227 * KIB),  # B300
    110: _gpu(110, 20, 1536, 227 * KIB),  # Jetson AGX Thor
    120: _gpu(120, 170, 1536, 99 * KIB),  # RTX 5090
    121: _gpu(121, 48, 1536, 99 * KIB),  # DGX Spark
}


def typical_gpu(arch: str) -> Gpu:
    """The usual card of an architecture such as "sm_90"."""
    match = re.fullmatch(r"sm_(\d+)a?", arch)
    if match is None or int(match[1]) not in TYPICAL_GPUS:
        known = ", ".join(f"sm_{number}" for number in TYPICAL_GPUS)
        raise ValueError(f"arch must be one of {known}, but got {arch!r}")
    return TYPICAL_GPUS[int(match[1])]


@functools.cache
def installed_gpu(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    return _gpu(
        10 * card.major + card.minor,
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        card.shared_memory_per_block_optin,
    )


def installed_gpus() -> list[Gpu]:
    return [installed_gpu(index) for index in range(torch.cuda.device_count())]


def tensors_in(args: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            found.append(arg)
        elif isinstance(arg, list):
            found += tensors_in(arg)
    return found


def plain(value: Any) -> Any:
    """For a subclass that holds its own data: a `Tensor` over that data, with the same gradient.

    The subclass may have replaced `shape` or any method, and kernels see the memory.
    """
    kind = type(value)
    if kind is list:
        return [plain(item) for item in value]
    if kind in PLAIN or not isinstance(value, torch.Tensor):
        return value
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return value
    with compat.without_subclasses():
        return torch.Tensor.as_subclass(value, torch.Tensor)


def geometry_of(tensor: torch.Tensor, slot: int = 0) -> Geometry:
    # A meta tensor's address is its offset from zero.
    return Geometry(
        tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 32, slot
    )


def describe(args: Sequence[Any], run_time: Sequence[bool], device: torch.device) -> list[Any]:
    """The arguments as a planner gets them, for a call that runs on `device`."""
    return _describe(args, run_time, device, itertools.count())


def _describe(
    values: Sequence[Any], run_time: Sequence[bool], device: torch.device, slots: Iterator[int]
) -> list[Any]:
    described = []
    for value, is_run_time in zip(values, run_time, strict=True):
        if isinstance(value, torch.Tensor):
            slot, is_there = next(slots), value.device == device
            value = geometry_of(value, slot) if is_there else Scalar(value.dtype, slot)
        elif isinstance(value, list):
            value = _describe(value, [is_run_time] * len(value), device, slots)
        elif isinstance(value, torch.Generator):
            value = Generator(next(slots), value.device.type == device.type)
        elif is_run_time and value is not None:
            value = Scalar(type(value), next(slots))
        described.append(value)
    return described
