"""Partial results on their way together: in a warp, through shared memory, a cluster or scratch.

A *state* is a tuple of 32- or 64-bit values, and a *trait* has `identity()` and `combine(a, b)`.
In memory, each field of the states has a *plane*: an array of its own.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from .arithmetic import select
from .hardware import WARP
from .ptx import Value
from .sync import exchange, read_lane, send_to_cta

State = tuple[Value, ...]


def shared_states(smem: Any, trait: Any, count: int) -> list[Any]:
    """Room in shared memory for `count` states: one array for each field."""
    return [smem.allocate_array(type(field), count).raw_ptr() for field in trait.identity()]


def send_state(planes: Sequence[Any], slot: Value, mailbox: Any, rank: Value, state: State) -> None:
    """`store_state` in another CTA of the cluster, whose mailbox counts the bytes."""
    for plane, field in zip(planes, state, strict=True):
        send_to_cta(plane + slot, mailbox, rank, field)


def load_state(planes: Sequence[Any], slot: Value) -> State:
    return tuple((plane + slot).load() for plane in planes)


def store_state(planes: Sequence[Any], slot: Value, state: State) -> None:
    for plane, field in zip(planes, state, strict=True):
        (plane + slot).store(field)


@cute.jit
def combine_groups(trait: Constexpr, state: State, lanes: Int32) -> State:
    """Combine within each group of `lanes` neighbours, a power of two up to a warp."""
    distance = lanes >> 1
    while distance > 0:
        state = trait.combine(state, tuple([exchange(field, distance) for field in state]))
        distance >>= 1
    return state


def scan_lanes(value: Value, span: Value | int = WARP, step: Value | int = 1) -> State:
    """The sum over the earlier lanes, and over all, among those of a group that lie `step` apart.

    A group is `span` neighbours. Both are powers of two, and the whole warp must call this.
    """
    lane, zero = cute.arch.lane_idx(), type(value)(0)
    place = lane & (span - 1)
    for distance in (1, 2, 4, 8, 16):
        earlier = read_lane(value, lane - distance)
        value = select((place >= distance) & (step <= distance), earlier + value, value)
    before = select(place >= step, read_lane(value, lane - step), zero)
    return before, read_lane(value, lane | (span - step))


def scratch_planes(scratch: cute.Pointer, slots: Value, trait: Any) -> list[Any]:
    """A pointer to each field's plane, of `slots` values. The 64-bit fields come first."""
    kinds = [type(field) for field in trait.identity()]
    planes, address = {}, scratch.toint()
    for i in sorted(range(len(kinds)), key=lambda i: -kinds[i].width):
        planes[i] = cutlass.inttoptr(address, cutlass.AddressSpace.gmem, kinds[i])
        address += slots * (kinds[i].width // 8)
    return [planes[i] for i in range(len(kinds))]
