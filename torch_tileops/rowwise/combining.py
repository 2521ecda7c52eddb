"""From each warp's state to the row's: across a CTA, a cluster, or two launches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from ..primitives import combine
from ..primitives.arithmetic import highest_bit, minimum, select
from ..primitives.async_copy import expect_bytes
from ..primitives.control import repeat, replace_if, when
from ..primitives.hardware import MAX_CLUSTER, MAX_THREADS, WARP
from ..primitives.ptx import Value
from ..primitives.sync import open_mailboxes
from ..reductions.traits import State, bytes_of
from .folding import Round
from .params import state_bytes

WARPS = MAX_THREADS // WARP


class Combiner:
    """A round has two sets of slots in shared memory, used in turns, so it needs one barrier.

    A CTA's *mailboxes* are mbarriers that count the bytes which the cluster has sent it.
    """

    def __init__(
        self, rounds: Sequence[Round], p: Any, smem: Any, lane: Value, *, has_clusters: bool
    ) -> None:
        self.rounds, self.p, self.lane = rounds, p, lane
        self.thread = cute.arch.thread_idx()[0]
        self.by_warp = [combine.shared_states(smem, each.trait, 2 * WARPS) for each in rounds]
        self.has_clusters = has_clusters and bool(rounds)
        if self.has_clusters:
            self.by_cta = [
                combine.shared_states(smem, each.trait, 2 * MAX_CLUSTER) for each in rounds
            ]
            self.mailboxes = smem.allocate_array(Int64, 2 * len(rounds))
            self.ctas = cute.arch.block_in_cluster_dim()[0]
            when(self.ctas > 1, lambda: open_mailboxes(self.mailboxes, 2 * len(rounds)))

    def await_cluster(self) -> None:
        """Once, before the first `combine`. After it, the other CTAs' mailboxes are open."""
        if self.has_clusters:
            when(self.ctas > 1, cute.arch.cluster_wait)

    def combine(self, k: int, state: State, turn: Value) -> State:
        """Every thread of a row gets the same state of round `k`. `turn` counts earlier rows."""
        state = replace_if(self.p.layout.lanes > WARP, state, partial(self._across_warps, k, turn))
        if self.has_clusters:
            state = replace_if(self.ctas > 1, state, partial(self._across_ctas, k, turn))
        return state

    def _across_warps(self, k: int, turn: Value, state: State) -> State:
        slot, planes = (turn & 1) * WARPS + (self.thread >> 5), self.by_warp[k]
        when(self.thread & (WARP - 1) == 0, lambda: combine.store_state(planes, slot, state))
        cute.arch.sync_threads()
        return self._gather(k, planes, slot - (self.lane >> 5), self.p.layout.lanes >> 5)

    def _across_ctas(self, k: int, turn: Value, state: State) -> State:
        """A CTA leaves only once it has heard from all, so nothing is sent to one that is gone."""
        box, first = self.mailboxes + (2 * k + (turn & 1)), (turn & 1) * MAX_CLUSTER
        slot = first + cute.arch.block_idx_in_cluster()
        when(self.thread == 0, lambda: expect_bytes(box, bytes_of(state) * self.ctas))
        send = partial(combine.send_state, self.by_cta[k], slot, box, self.thread, state)
        when(self.thread < self.ctas, send)
        cute.arch.mbarrier_wait(box, (turn >> 1) & 1)
        return self._gather(k, self.by_cta[k], first, self.ctas)

    def _gather(self, k: int, planes: list[Any], first: Value, count: Value) -> State:
        """Every warp combines the same `count` states, which are at least two."""
        trait, lanes = self.rounds[k].trait, Int32(2) << highest_bit(count - 1)
        index = self.thread & (lanes - 1)
        loaded = combine.load_state(planes, first + minimum(index, count - 1))
        pairs = zip(loaded, trait.identity(), strict=True)
        state = tuple(select(index < count, field, nothing) for field, nothing in pairs)
        return combine.combine_groups(trait, state, lanes)

    def store_part(self, k: int, row: Value, part: Value, state: State) -> None:
        combine.store_state(self._scratch(k), Int64(row) * self.p.parts + part, state)

    def load_parts(self, k: int, row: Value, exists: Value, state: State) -> State:
        """In a later phase, the warp's state comes from what the round's own phase has stored."""
        p, trait, planes = self.p, self.rounds[k].trait, self._scratch(k)

        def add(carried: tuple[Value, State]) -> tuple[Value, State]:
            part, so_far = carried
            loaded = combine.load_state(planes, Int64(row) * p.parts + part)
            return part + p.layout.lanes, trait.combine(so_far, loaded)

        def gather(nothing: State) -> State:
            _, own = repeat(lambda c: (c[0] < p.parts) & exists, (self.lane, nothing), add)
            return combine.combine_groups(trait, own, minimum(p.layout.lanes, Int32(WARP)))

        return replace_if(p.phase > k, state, gather)

    def _scratch(self, k: int) -> list[Any]:
        slots = Int64(self.p.rows) * self.p.parts
        address = self.p.scratch + slots * sum(state_bytes(each.folds) for each in self.rounds[:k])
        start = cutlass.inttoptr(address, cutlass.AddressSpace.gmem, cutlass.Uint8)
        return combine.scratch_planes(start, slots, self.rounds[k].trait)
