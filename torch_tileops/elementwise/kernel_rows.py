"""Inputs that are read in the order in which the outputs are written."""

from cutlass import Constexpr, Int32, Uint32, cute

from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import access
from .params import Config, Params


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    """Units are numbered along each row and then across rows, and a warp takes neighbours.

    A thread issues the loads of all its units before it uses any. In the strided route a unit is
    one element, so any strides do.
    """
    _run(p, setup.config, setup.arch)


def _run(p: Params, config: Config, arch: int) -> None:
    count, threads = config.units_per_thread, config.threads
    start = Uint32(cute.arch.block_idx()[0] * (count * threads) + cute.arch.thread_idx()[0])
    numbers = [start + Uint32(i * threads) for i in range(count)]
    (places,), offsets = access.locate(p, numbers, 1)
    units = [
        access.unit_at(p, config, offset, Int32(place) * config.vector, Int32(number) < p.count)
        for number, place, offset in zip(numbers, places, offsets, strict=True)
    ]

    follow_previous_kernel(arch)
    tensors = access.tensors_of(config)
    pending = [[access.start_load(p, config, x, unit) for x in tensors] for unit in units]
    for unit, loads in zip(units, pending, strict=True):
        loaded = {
            x.position: access.finish_load(p, config, x, unit, words)
            for x, words in zip(tensors, loads, strict=True)
        }
        access.compute_and_store(p, config, unit, loaded)


def program(config: Config, arch: int) -> Program:
    return access.program(rows_kernel, config, arch)
