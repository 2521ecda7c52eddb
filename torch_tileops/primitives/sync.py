"""Steps that threads take together: in a warp, in a cluster, and between launches."""

import functools
import operator
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32, cute

from .control import when
from .convert import from_words, to_words
from .hardware import CLUSTER_ARCH, MAX_THREADS, WARP
from .ptx import Value, inline, instruction


def follow_previous_kernel(arch: int, *ready: Value) -> None:
    """Must come before a kernel's first access to global memory.

    From sm_90 on, the launcher lets a kernel that calls this start while the one ahead of it in
    the stream is still running, which hides most of the gap between launches.

    The assembler moves the wait ahead of the arithmetic before it, and of the first reads of the
    parameters. `ready` are integers, addresses among them, that are worked out before it anyway.
    """
    if arch < CLUSTER_ARCH:
        return
    if ready:  # Waiting twice does no harm, so the outcome of this test does not matter.
        mixed = functools.reduce(operator.xor, [Int64(value) for value in ready])
        inline("@$0 griddepcontrol.wait;", [], [mixed == -1], pure=False)
    inline("griddepcontrol.wait;", [], [], pure=False)
    inline("griddepcontrol.launch_dependents;", [], [], pure=False)


def reduce_warp(name: str, value: Value) -> Value:
    """The "max", "min" or "add" of an `Int32` or a `Uint32`. The whole warp must call this."""
    text = f"redux.sync.{name}.{'s' if value.signed else 'u'}32 $0, $1, -1;"
    return inline(text, [type(value)], [value], pure=False)[0]


def any_in_warp(condition: Value) -> Value:
    """The whole warp must call this."""
    return reduce_warp("max", Int32(condition)) != 0


def voters(condition: Value) -> tuple[Value, Value]:
    """For how many earlier lanes it holds, and for how many in all. The whole warp must call."""
    text = (
        "{ .reg .b32 votes, mask; vote.sync.ballot.b32 votes, $2, -1; mov.u32 mask, %lanemask_lt; "
        "and.b32 mask, mask, votes; popc.b32 $0, mask; popc.b32 $1, votes; }"
    )
    earlier, total = inline(text, [Int32, Int32], [Boolean(condition)], pure=False)
    return earlier, total


def exchange(value: Value, lane_mask: Value | int) -> Value:
    """The value of lane `lane ^ lane_mask`. The whole warp must call this."""
    text = f"shfl.sync.bfly.b32 $0, $1, $2, {WARP - 1}, -1;"
    operands = [[word, Int32(lane_mask)] for word in to_words(value)]
    return from_words([inline(text, [Uint32], x, pure=False)[0] for x in operands], type(value))


def read_lane(value: Value, lane: Value) -> Value:
    """The value of another lane, modulo the size of a warp. The whole warp must call this."""
    text = f"shfl.sync.idx.b32 $0, $1, $2, {WARP - 1}, -1;"
    words = [inline(text, [Uint32], [word, lane], pure=False)[0] for word in to_words(value)]
    return from_words(words, type(value))


def count_in_cta(condition: Value) -> Value:
    """A barrier, which gives the number of threads for which the condition holds."""
    return inline("bar.red.popc.u32 $0, 0, $1;", [Int32], [Boolean(condition)], pure=False)[0]


def wait_at(barrier: Value, threads: int, predicate: Value) -> None:
    """At one of the CTA's numbered barriers, until so many threads have come or `arrive_at` it."""
    inline(f"@$1 bar.sync $0, {threads};", [], [barrier, Boolean(predicate)], pure=False)


def arrive_at(barrier: Value, threads: int, predicate: Value) -> None:
    inline(f"@$1 bar.arrive $0, {threads};", [], [barrier, Boolean(predicate)], pure=False)


def increment_shared(address: Value) -> Value:
    """Atomically add 1 to an `Int32` in shared memory, and give what it was."""
    return inline("atom.shared.add.u32 $0, [$1], 1;", [Int32], [address], pure=False)[0]


def tally_shared(address: Value) -> None:
    """`increment_shared` with no result, which takes no longer when lanes share an address."""
    inline("red.shared.add.u32 [$0], 1;", [], [address], pure=False)


def open_mailboxes(first: Any, count: int) -> None:
    """Mbarriers for `send_to_cta`. The other CTAs' are open after `cute.arch.cluster_wait()`."""

    def initialise() -> None:
        # An instruction for each: compute-sanitizer sizes its table by how many there are.
        for i in range(count):
            cute.arch.mbarrier_init(first + i, 1)

    when(cute.arch.thread_idx()[0] == 0, initialise)
    cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()


def load_from_cta(pointer: Any, rank: Value | int, predicate: Value) -> Value:
    """The `Int32` at `pointer`'s place in another CTA of the cluster, or 0 if not `predicate`."""
    text = "mov.b32 $0, 0; @$2 ld.shared::cluster.b32 $0, [$1];"
    return inline(text, [Int32], [_in_cta(pointer, rank), Boolean(predicate)], pure=False)[0]


def store_to_cta(pointer: Any, rank: Value | int, value: Value) -> None:
    """Store at `pointer`'s place in the shared memory of another CTA of the cluster."""
    remote = _in_cta(pointer, rank)
    inline(f"st.shared::cluster.b{type(value).width} [$0], $1;", [], [remote, value], pure=False)


def send_to_cta(pointer: Any, barrier: Any, rank: Value, value: Value) -> None:
    """`store_to_cta` for 32 or 64 bits, which that CTA's mbarrier counts. It needs no fence."""
    remote = [_in_cta(place, rank) for place in (pointer, barrier)]
    name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{type(value).width}"
    inline(f"{name} [$0], $2, [$1];", [], [*remote, value], pure=False)


def _in_cta(pointer: Any, rank: Value | int) -> Value:
    return instruction("mapa.shared::cluster.u32", Int32, pointer, Int32(rank))


def threads_in_cta() -> Value:
    """Not `block_dim()`: CuTeDSL 4.8 takes that to be below 1,024, and drops its highest bit."""
    return inline("mov.u32 $0, %ntid.x;", [Int32], [])[0] & (2 * MAX_THREADS - 1)
