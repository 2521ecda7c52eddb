"""Copies between global and shared memory that run beside the thread that starts them.

Shared addresses are `Int32` and global ones `Int64`. Copies of vectors need sm_80, and those
of boxes, which are TMA's, sm_90.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int16, Int32

from .convert import join_elements
from .hardware import VECTOR_BYTES
from .memory import load_global, store_shared
from .ptx import Value, inline


def _emit(text: str, *operands: Any) -> None:
    inline(text, [], operands, pure=False)


def copy_vector(shared: Value, source: Value, count: Value, predicate: Value | None = None) -> None:
    """Fill 16 aligned bytes with the first `count` bytes of `source`, and zeros after them.

    Unless `count` is 0, memcheck wants all 16 to be allocated. `copy_elements` does not.
    """
    text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
    if predicate is None:
        _emit(text, shared, source, count)
    else:
        _emit(f"@$3 {text}", shared, source, count, Boolean(predicate))


def copy_elements(shared: Value, source: Value, skip: Value, count: Value, itemsize: int) -> None:
    """`copy_vector` at an end of a tensor. It waits, and the first `skip` bytes are zeros too."""
    places = range(0, VECTOR_BYTES, itemsize)
    loads = [load_global(source + at, 8 * itemsize, (at >= skip) & (at < count)) for at in places]
    store_shared(shared, join_elements(loads, itemsize), 8 * VECTOR_BYTES)


def commit_vectors() -> None:
    _emit("cp.async.commit_group;")


def wait_for_vectors(pending: int) -> None:
    """Wait until at most `pending` of this thread's committed groups are unfinished."""
    _emit(f"cp.async.wait_group {pending};")


def publish_shared() -> None:
    """Lets TMA and WGMMA see what this thread has stored in shared memory, after a barrier."""
    _emit("fence.proxy.async.shared::cta;")


def prefetch_map(tensor_map: Any) -> None:
    _emit("prefetch.tensormap [$0];", tensor_map)


def expect_bytes(barrier: Value, count: Value) -> None:
    """Arrive at an mbarrier, whose phase then also waits for `count` bytes from `load_box`."""
    _emit("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", barrier, Int32(count))


def load_box(shared: Value, tensor_map: Any, corner: Sequence[Value], barrier: Value) -> None:
    """Load a box of a 3-d view. What lies outside the view arrives as zeros."""
    name = "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    _emit(f"{name} [$0], [$1, {{$2, $3, $4}}], [$5];", shared, tensor_map, *corner, barrier)


def load_box_for_pair(
    shared: Value, tensor_map: Any, corner: Sequence[Value], barrier: Value
) -> None:
    """`load_box` into both CTAs of a cluster of two. Each one's barrier counts the bytes."""
    name = "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    text = f"{name}.multicast::cluster [$0], [$1, {{$2, $3, $4}}], [$5], $6;"
    _emit(text, shared, tensor_map, *corner, barrier, Int16(0b11))
