"""Top-k of short rows, which stay in the registers of a few lanes."""

import functools

from cutlass import Constexpr, Float32, Int32, Int64, Uint32, Uint64, cute

from ..primitives.arithmetic import minimum, select
from ..primitives.control import repeat, when
from ..primitives.convert import ELEMENT_TYPES, from_words, pack
from ..primitives.ptx import Value, ValueType, instruction
from ..primitives.sync import any_in_warp, exchange, follow_previous_kernel
from ..runtime.compiler import Program
from .kernel_topk import param_types
from .params import WARP_ROUTE_THREADS, Config, TopkParams
from .rows import Row

CTAS_PER_SM = 6
"""Leaves a thread 80 registers."""


@cute.kernel
def warp_kernel(p: TopkParams, setup: Constexpr) -> None:
    """`config.lanes` neighbours share a row, a vector each in turn, and find a result per round.

    The planner guarantees that a row fits `config.width`, and consists of whole, aligned vectors.
    """
    _select(p, *setup)


def _select(p: TopkParams, config: Config, arch: int) -> None:
    thread, rows = cute.arch.thread_idx()[0], p.source.outer.count
    number = Int64(cute.arch.block_idx()[0]) * (WARP_ROUTE_THREADS // config.lanes)
    number += thread >> (config.lanes.bit_length() - 1)
    row = Row(p.source, config, minimum(number, rows - 1))
    follow_previous_kernel(arch, row.start)

    rounds = functools.partial(_rounds, p, config, row, thread & (config.lanes - 1), number < rows)
    is_unsure = rounds(Uint32)
    if row.order.spare_bits == 0:
        when(any_in_warp(is_unsure), lambda: rounds(Uint64))


def _rounds(
    p: TopkParams, config: Config, row: Row, lane: Value, exists: Value, kind: ValueType
) -> Value:
    """Writes the results, by ranks of type `kind`.

    In 32 bits, the index takes the place of the last bits of a float32's key. Returns whether
    those might have mattered, which they do not if the best k + 1 differ in the others.
    """
    order, lanes, vector, mask = row.order, config.lanes, config.vector, config.width - 1
    is_cut = kind is Uint32 and order.spare_bits == 0
    (padding,) = pack([Float32(order.last)], ELEMENT_TYPES[config.dtype])
    starts, own = range(0, config.width, lanes * vector), lane * vector
    loaded = [row.load(own + at, vector, own + at < row.length) for at in starts]
    ranks = []  # They lack the lane's part of the index.
    for at, words in zip(starts, loaded, strict=True):
        words = [select(own + at < row.length, word, padding) for word in words]
        for i, key in enumerate(map(order.key, order.values(words, vector))):
            inverted = Uint32(mask - at - i)
            if kind is Uint32:
                ranks.append((key & Uint32(2**32 - 1 - mask)) | inverted)
            else:
                ranks.append(from_words([inverted, key], Uint64))

    def next_below(last: Value) -> Value:
        """Subtracting `last` wraps the lower ranks round to the top, in their order."""
        shift = kind(0) - last - kind(own)
        better = functools.partial(instruction, f"max.u{kind.width}", kind)
        halves = [functools.reduce(better, [r + shift for r in ranks[i::2]]) for i in (0, 1)]
        best = better(*halves)
        for step in range(lanes.bit_length() - 1):
            best = better(best, exchange(best, 1 << step))
        return last + best

    def step(carried: tuple[Value, ...]) -> tuple[Value, ...]:
        done, last, kept, gap = carried
        rank = next_below(last)
        turn = done & (lanes - 1)
        kept = select(turn == lane, Int32(Uint32(rank) & mask) ^ mask, kept)

        def emit() -> None:
            place = done - turn + lane
            is_due = exists & (lane <= turn) & (place < p.k)
            row.emit(p, place, kept, row.load(kept, 1, is_due), is_due)

        when((turn == lanes - 1) | (done == p.k - 1), emit)
        return done + 1, rank, kept, minimum(gap, Uint32(rank ^ last))

    start = Int32(0), kind(0), Int32(0), Uint32(2**32 - 1)
    return repeat(lambda carried: carried[0] < p.k + int(is_cut), start, step)[3] <= mask


def program(config: Config, arch: int) -> Program:
    setup = config, arch
    return Program(warp_kernel, param_types(config), setup, WARP_ROUTE_THREADS, CTAS_PER_SM)
