"""One pass over the elements: it evaluates a formula, stores results and folds others by plane."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Float64, Int32, Int64, Uint32, cute

from ...expr.emit import Elements, apply
from ...primitives.arithmetic import divide_unsigned, fast_divide, maximum, minimum, select
from ...primitives.combine import combine_groups, load_state, shared_states, store_state
from ...primitives.control import repeat, replace_if, when
from ...primitives.convert import join_elements, split_elements
from ...primitives.hardware import WARP
from ...primitives.indexing import divide_by_multiplier
from ...primitives.memory import load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import exchange, follow_previous_kernel
from ...reductions.traits import State, SumOps, VarMeanOps, pairwise, total
from ...runtime.compiler import Program
from .params import MAX_WIDTH, THREADS, Access, PassConfig, PassParams, Strided

TRAITS = {"sum": SumOps, "moments": VarMeanOps}
WARPS = THREADS // WARP
PIVOTED = 8
"""A power of two, as the elements of a batch are, so that equal elements are their own mean."""

States = list[list[State]]
"""For each fold, a state for each of a thread's channels."""


class Setup(NamedTuple):
    config: PassConfig
    arch: int


@cute.kernel
def pass_kernel(p: PassParams, setup: Constexpr) -> None:
    """A CTA takes one split of the pixels in some channels of one sample.

    A thread keeps its channels, so what varies only with the plane is computed once, ahead of its
    loop over the pixels. Vectors are whole and aligned, in all tensors in the same direction.
    """
    _run(Thread(p, setup.config), setup.arch)


def _run(thread: "Thread", arch: int) -> None:
    follow_previous_kernel(arch, thread.start, thread.channel, thread.sample)
    thread.run()


class Thread:
    """Its place in a pass, and the pass's steps."""

    def __init__(self, p: PassParams, config: PassConfig) -> None:
        self.p, self.config, self.formula = p, config, config.formula
        self.traits = [TRAITS[kind]() for kind in config.folds]
        self.index, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        cta = select(p.backwards != 0, cute.arch.grid_dim()[0] - 1 - cta, cta)
        if config.across_channels:  # Neighbouring CTAs read neighbouring bytes.
            rest, block = divide_unsigned(cta, p.blocks)
            self.sample, self.split = divide_unsigned(rest, p.splits)
        else:
            rest, self.split = divide_unsigned(cta, p.splits)
            self.sample, block = divide_unsigned(rest, p.blocks)

        self.lanes, rows = Int32(1) << p.shift, Int32(THREADS) >> p.shift
        lane, row = self.index & self.lanes - 1, self.index >> p.shift
        along = lane * config.vector, self.lanes * config.vector
        (channel, channels), (pixel, self.step) = [along, (row, rows)][
            :: 1 if config.across_channels else -1
        ]
        self.first_channel = block * channels
        channel, width = (
            self.first_channel + channel,
            config.vector if config.across_channels else 1,
        )
        # A thread past the last channel reads that one's values, and has no pixels.
        is_live, self.channel = channel < p.channels, minimum(channel, p.channels - width)
        self.is_first = is_live & (pixel == 0)
        pixel += self.split * p.turns * config.loads * self.step
        self.start = select(is_live, pixel, p.pixels)
        self.places = [
            divide_by_multiplier(Uint32(self.channel + i), *p.depth) for i in range(width)
        ]

    def run(self) -> None:
        p, known = self.p, self._plane_values()
        self._store_planes(known)

        def turn(carried: tuple[Value, States]) -> tuple[Value, States]:
            done, states = carried
            number = select(p.backwards != 0, p.turns - 1 - done, done)
            first = self.start + number * self.config.loads * self.step
            return done + 1, replace_if(
                first < p.pixels, states, partial(self._batch, known, first)
            )

        empty = [[trait.identity() for _ in self.places] for trait in self.traits]
        _, states = repeat(lambda carried: carried[0] < p.turns, (Int32(0), empty), turn)
        if states:
            (self._emit_across_warps if self.config.across_channels else self._emit)(states)

    def _size(self, value: int) -> int:
        return self.formula.types[value].dtype.itemsize

    def _plane_address(self, x: Strided, value: int, group: Value, place: Value) -> Value:
        digits = self.sample, Int32(group), Int32(place)
        offset = total([digit * stride for digit, stride in zip(digits, x.strides, strict=True)])
        return x.address + Int64(offset) * self._size(value)

    def _element_address(self, x: Strided, value: int, pixel: Value) -> Value:
        digits = [Int64(self.channel), Int64(pixel)]
        along, across = digits if self.config.across_channels else digits[::-1]
        offset = Int64(self.sample) * x.strides[0] + across * x.strides[1] + along
        return x.address + offset * self._size(value)

    def _evaluated(self, known: dict[int, Elements]) -> dict[int, Elements]:
        """With every value that follows from these."""
        for value, node in self.formula.expression.numbered():
            if value not in known and all(arg in known for arg in node.args):
                known[value] = apply(
                    self.formula, value, [known[arg] for arg in node.args], is_brief=True
                )
        return known

    def _plane_values(self) -> dict[int, Elements]:
        known = {}
        for i, (x, access) in enumerate(zip(self.p.inputs, self.config.inputs, strict=True)):
            if access == Access.NUMBER:
                known[i] = Elements.of(self.formula, i, [x])
            elif access == Access.PLANE:
                size = self._size(i)
                loads = [
                    load_global(self._plane_address(x, i, *at), 8 * size) for at in self.places
                ]
                known[i] = Elements.loaded(self.formula, i, join_elements(loads, size), len(loads))
        return self._evaluated(known)

    def _stores(self, wanted: Access) -> list[tuple[Strided, int]]:
        each = zip(self.p.stores, self.formula.expression.outputs, self.config.stores, strict=False)
        return [(y, value) for y, value, access in each if access == wanted]

    def _store_planes(self, known: dict[int, Elements]) -> None:
        """These are values of a group, which its first channel stores."""
        count, is_first = len(self.places), self.is_first & (self.split == 0)
        for y, value in self._stores(Access.PLANE):
            size = self._size(value)
            elements = split_elements(known[value].words(count), size, count)
            for at, words in zip(self.places, elements, strict=True):
                store_global(
                    self._plane_address(y, value, *at), words, 8 * size, is_first & (at[1] == 0)
                )

    def _batch(self, known: dict[int, Elements], first: Value, states: States) -> States:
        """Of vectors, the first of which exists. All their loads are issued before any is used."""
        p, config, vector = self.p, self.config, self.config.vector
        pixels = [first + i * self.step for i in range(config.loads)]
        lives = [None, *[pixel < p.pixels for pixel in pixels[1:]]]

        def place(x: Strided, value: int, pixel: Value) -> tuple[Value, int]:
            return self._element_address(x, value, pixel), 8 * vector * self._size(value)

        tensors = [i for i, access in enumerate(config.inputs) if access == Access.ELEMENT]
        pending = [
            {
                i: load_global(*place(p.inputs[i], i, pixel), live, streams=config.streams)
                for i in tensors
            }
            for pixel, live in zip(pixels, lives, strict=True)
        ]
        folded: list[list[list[Value]]] = []
        for pixel, live, words in zip(pixels, lives, pending, strict=True):
            loaded = {i: Elements.loaded(self.formula, i, words[i], vector) for i in tensors}
            values = self._evaluated(known | loaded)
            for y, value in self._stores(Access.ELEMENT):
                address, bits = place(y, value, pixel)
                store_global(
                    address, values[value].words(vector), bits, live, streams=config.streams
                )
            operands = self.formula.expression.outputs[len(config.stores) :]
            folded.append([values[value].repeated(vector) for value in operands])

        def fold(k: int, i: int, state: State) -> State:
            trait, units = self.traits[k], [unit[k][i :: len(self.places)] for unit in folded]
            if config.folds[k] == "sum":
                return _summed(state, units, lives)
            if (
                config.across_channels
            ):  # A batch has few of a plane's elements, so all make one run.
                return _measured(state, units, lives)
            return trait.combine(state, _moments(_measured(trait.identity(), units, lives)))

        return [[fold(k, i, state) for i, state in enumerate(own)] for k, own in enumerate(states)]

    def _store_partial(self, k: int, state: State, channel: Value, is_wanted: Value) -> None:
        p = self.p
        slot = (self.sample * p.splits + self.split) * p.channels + channel
        for i, field in enumerate(state):
            address = p.partials[k] + (Int64(p.slots) * i + Int64(slot)) * 4
            store_global(address, [field.bitcast(Uint32)], 32, is_wanted)

    def _emit(self, states: States) -> None:
        """The threads of a plane are neighbours in a warp."""
        for k, (trait, (state,)) in enumerate(zip(self.traits, states, strict=True)):
            state = combine_groups(trait, state, self.lanes)
            self._store_partial(k, state, self.channel, self.is_first)

    def _emit_across_warps(self, states: States) -> None:
        """The threads of a plane lie `lanes` apart, in every warp."""

        def butterfly(carried: tuple[Value, States]) -> tuple[Value, States]:
            distance, states = carried
            return distance * 2, [
                [trait.combine(x, tuple([exchange(field, distance) for field in x])) for x in own]
                for trait, own in zip(self.traits, states, strict=True)
            ]

        pairs = zip(self.config.folds, states, strict=True)
        states = [own if kind == "sum" else list(map(_moments, own)) for kind, own in pairs]
        _, states = repeat(lambda carried: carried[0] < WARP, (self.lanes, states), butterfly)
        smem, vector, lane = (
            cutlass.memory.SmemAllocator(),
            self.config.vector,
            self.index & WARP - 1,
        )
        arrays = [shared_states(smem, trait, WARPS * MAX_WIDTH) for trait in self.traits]

        def share() -> None:
            for planes, own in zip(arrays, states, strict=True):
                for i, state in enumerate(own):
                    store_state(planes, (self.index >> 5) * MAX_WIDTH + lane * vector + i, state)

        def collect() -> None:
            for k, (trait, planes) in enumerate(zip(self.traits, arrays, strict=True)):
                parts = [load_state(planes, warp * MAX_WIDTH + self.index) for warp in range(WARPS)]
                self._store_partial(k, pairwise(trait.combine, parts), channel, None)

        when(lane < self.lanes, share)
        cute.arch.sync_threads()
        channel = self.first_channel + self.index
        when((self.index < self.lanes * vector) & (channel < self.p.channels), collect)


def _summed(state: State, units: Sequence[list[Value]], lives: Sequence[Any]) -> State:
    """Add one plane's elements, of those units that exist."""
    return (state[0] + _live_total([total(unit) for unit in units], lives),)


def _measured(run: State, units: Sequence[list[Value]], lives: Sequence[Any]) -> State:
    """A *run* is a count, a pivot, and the sums of the distances from it and of their squares.

    The pivot is the mean of the first few elements, so that no outlier makes those sums cancel.
    """
    count, pivot, offset, squares = run
    pairs = [(x, live) for unit, live in zip(units, lives, strict=True) for x in unit]
    first = [x if live is None else select(live, x, units[0][0]) for x, live in pairs[:PIVOTED]]
    pivot = select(count == 0, total(first) * (1 / len(first)), pivot)
    offsets = [[x - pivot for x in unit] for unit in units]
    count += _live_total([Float32(len(unit)) for unit in units], lives)
    offset += _live_total([total(unit) for unit in offsets], lives)
    squares += _live_total([total([x * x for x in unit]) for unit in offsets], lives)
    return count, pivot, offset, squares


def _moments(run: State) -> State:
    """As `VarMeanOps` has them."""
    count, pivot, offset, squares = run
    shift = fast_divide(offset, maximum(count, Float32(1)))
    return count, pivot, shift, maximum(squares - shift * offset, Float32(0))


def _live_total(terms: Sequence[Value], lives: Sequence[Any]) -> Value:
    pairs = zip(terms, lives, strict=True)
    return total([x if live is None else select(live, x, Float32(0)) for x, live in pairs])


def param_types(config: PassConfig) -> PassParams:
    def tensor(access: Access) -> Strided:
        if access == Access.PLANE:
            return Strided(Int64(0), (Int32(0), Int32(0), Int32(0)))
        return Strided(Int64(0), (Int64(0), Int64(0)))

    def number(dtype: torch.dtype) -> Value:
        return Float64(0) if dtype.is_floating_point else Int64(0)

    pairs = zip(config.inputs, config.formula.types, strict=False)
    return PassParams(
        tuple([number(kind.dtype) if x == Access.NUMBER else tensor(x) for x, kind in pairs]),
        tuple(map(tensor, config.stores)),
        tuple([Int64(0) for _ in config.folds]),
        (Uint32(0), Uint32(0), Uint32(0)),
        *[Int32(0) for _ in range(8)],
    )


def program(config: PassConfig, arch: int) -> Program:
    return Program(pass_kernel, param_types(config), Setup(config, arch), THREADS, config.resident)
