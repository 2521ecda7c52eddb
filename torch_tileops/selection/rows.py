"""A row in global memory, and a thread's passes over its share of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32

from ..primitives.arithmetic import minimum, select
from ..primitives.control import repeat, replace_if
from ..primitives.hardware import VECTOR_BYTES
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value
from ..reductions.folding import locate
from ..reductions.params import SCALARS_IN_FLIGHT, VECTORS_IN_FLIGHT, Source
from .keys import Order
from .params import Config, TopkParams
from .team import Team


class Piece(NamedTuple):
    """One load: `count` neighbouring elements, from `index` on."""

    words: Words
    count: Any
    index: Value


class Row:
    """The members of a team take its aligned vectors in turn.

    The first few members also take one each of the *single* elements before and after those.
    """

    def __init__(self, source: Source, config: Config, number: Value) -> None:
        self.order, self.vector, self.itemsize = Order(config), config.vector, config.dtype.itemsize
        offset, self.out_offset = locate(source.outer, Int64(number))
        self.start, self.length = source.x.toint() + offset * self.itemsize, Int32(source.length)
        self.step = self.itemsize * (source.step if self.vector == 1 else 1)
        to_boundary = (-Int32(self.start) & (VECTOR_BYTES - 1)) >> (self.itemsize.bit_length() - 1)
        self.head = minimum(to_boundary, self.length) if self.vector > 1 else Int32(0)
        self.vectors = Int32(Uint32(self.length - self.head) // self.vector)

    def load(self, index: Value, count: int = 1, predicate: Value | None = None) -> Words:
        address = self.start + Int64(index) * self.step
        return load_global(address, 8 * self.itemsize * count, predicate)

    def single(self, member: Value) -> tuple[Value, Value]:
        """The index of a member's element outside the vectors, and whether it has one."""
        in_vectors = self.vectors * self.vector
        index = select(member < self.head, member, member + in_vectors)
        return index, member < self.length - in_vectors

    def sweep(self, team: Team, state: Any, visit: Callable[..., Any], wanted: Value = True) -> Any:
        """Replace `state` by `visit(piece, state)` for each of this member's pieces, if wanted."""
        vector, first = self.vector, select(wanted, team.member, self.length)
        loads = VECTORS_IN_FLIGHT if vector > 1 else SCALARS_IN_FLIGHT

        def fetch(count: int, index: Value, exists: Value) -> tuple[Value, Callable[..., Any]]:
            return exists, partial(visit, Piece(self.load(index, count, exists), count, index))

        def batch(carried: tuple[Value, Any]) -> tuple[Value, Any]:
            at, state = carried
            numbers = [at + i * team.size for i in range(loads)]
            fetched = [fetch(vector, self.head + n * vector, n < self.vectors) for n in numbers]
            for exists, step in fetched:
                state = replace_if(exists, state, step)
            return at + loads * team.size, state

        if vector > 1:
            exists, step = fetch(1, *self.single(first))
        _, state = repeat(lambda carried: carried[0] < self.vectors, (first, state), batch)
        return replace_if(exists, state, step) if vector > 1 else state

    def spread(self, team: Team, member: Value, state: Any, visit: Callable[..., Any]) -> Any:
        """`sweep` over one member's elements, which the threads of this CTA take one by one."""

        def vector_of(slot: Value) -> Value:
            return member + (slot >> (self.vector.bit_length() - 1)) * team.size

        def step(carried: tuple[Value, Any]) -> tuple[Value, Any]:
            slot, state = carried  # Slot -1 is the single element.
            single, has_single = self.single(member)
            index = self.head + vector_of(slot) * self.vector + (slot & (self.vector - 1))
            index, exists = select(slot < 0, single, index), (slot >= 0) | has_single
            piece = Piece(self.load(index, 1, exists), 1, index)
            return slot + team.threads, replace_if(exists, state, partial(visit, piece))

        start = team.thread - 1, state
        return repeat(lambda carried: vector_of(carried[0]) < self.vectors, start, step)[1]

    def emit(
        self, p: TopkParams, place: Value, index: Value, element: Words, exists: Value
    ) -> None:
        """Store one of the results of `topk`. Its value is the input's, bit for bit."""
        at = self.out_offset + Int64(place) * p.out_step
        store_global(p.values + at * self.itemsize, element, 8 * self.itemsize, exists)
        store_global(p.indices + at * 8, [Uint32(index), Uint32(0)], 64, exists)
