"""Values that the CTAs of a cluster send each other, without a cluster-wide barrier or fence.

A mailbox is an mbarrier in the receiver's shared memory that counts the bytes which have arrived.
"""

from typing import Any

from cutlass import Boolean, Int32

from .control import repeat
from .convert import to_words
from .ptx import Value, inline, instruction


def open_mailbox(mailbox: Any) -> None:
    """For one thread. A cluster barrier must pass before anything is sent to the mailbox."""
    inline("mbarrier.init.shared::cta.b64 [$0], 1;", [], [mailbox], pure=False)
    inline("fence.mbarrier_init.release.cluster;", [], [], pure=False)


def expect(mailbox: Any, count: Value) -> None:
    """For one thread: this round is complete once `count` bytes have arrived."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    inline(text, [], [mailbox, Int32(count)], pure=False)


def send(pointer: Any, mailbox: Any, rank: Value, value: Value) -> None:
    """Store a 32-bit value at `pointer`'s place in the shared memory of the CTA `rank`."""
    remote = [instruction("mapa.shared::cluster.u32", Int32, p, rank) for p in (pointer, mailbox)]
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $2, [$1];"
    inline(text, [], [*remote, *to_words(value)], pure=False)


def receive(mailbox: Any, parity: Value) -> None:
    """Wait for a round to complete. Rounds are told apart by the `parity` of their number."""
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"

    def poll(_: Value = None) -> Value:
        return inline(text, [Boolean], [mailbox, Int32(parity)], pure=False)[0]

    repeat(lambda complete: ~complete, poll(), poll)
