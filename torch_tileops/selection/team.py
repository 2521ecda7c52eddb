"""The threads that share a long row, and how they exchange a few words."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from ..primitives.arithmetic import divide_unsigned
from ..primitives.async_copy import expect_bytes
from ..primitives.control import repeat, replace_if, when
from ..primitives.hardware import CLUSTER_ARCH, MAX_CLUSTER, WARP
from ..primitives.memory import Words, load_shared, store_shared
from ..primitives.ptx import Value, address_of
from ..primitives.sync import open_mailboxes, reduce_warp, send_to_cta, threads_in_cta

MAX_WORDS = 3
"""Of one exchange."""

Fold = Callable[[Words], Words]
"""Combines the words of a warp's lanes, and gives each lane the result. Zeros change nothing."""


def largest(words: Words) -> Words:
    return [reduce_warp("max", word) for word in words]


def shared_words(smem: Any, count: int) -> Value:
    """The address of so many words of shared memory."""
    return address_of(smem.allocate_array(Uint32, count, byte_alignment=16).raw_ptr())


class Team:
    """A CTA, or a cluster of `ctas`. All of its threads must call its methods together.

    Its `size` *members* are numbered so that the CTAs take turns, a warp at a time. A row whose
    large elements lie together then still gives each CTA some.
    """

    def __init__(self, smem: Any, ctas: Value, arch: int) -> None:
        self.thread, self.threads = cute.arch.thread_idx()[0], threads_in_cta()
        self.lane, self.warp = self.thread & (WARP - 1), self.thread >> 5
        self.ctas, self.size = ctas, ctas * self.threads
        self.number, self.cta = divide_unsigned(cute.arch.block_idx()[0], ctas)
        self.member = (self.warp * ctas + self.cta) * WARP + self.lane
        self._has_clusters = arch >= CLUSTER_ARCH

        self._by_warp = shared_words(smem, MAX_WORDS * WARP)
        self._by_cta = shared_words(smem, 2 * MAX_WORDS * MAX_CLUSTER)
        self._mailboxes = smem.allocate_array(Int64, 3)
        self.spare_mailbox = self._mailboxes + 2
        """For one delivery of the kernel's own. Exchanges take turns at the other two."""
        self._exchanges = cute.make_rmem_tensor(1, Int32)
        self._exchanges[0] = Int32(0)
        self.in_cluster(lambda: open_mailboxes(self._mailboxes, 3))
        self.in_cluster(cute.arch.cluster_wait)

    def for_each(self, count: Value | int, action: Callable[[Value], None]) -> None:
        """The threads of this CTA share `action(0)` to `action(count - 1)`."""

        def step(number: Value) -> Value:
            action(number)
            return number + self.threads

        repeat(lambda number: number < count, self.thread, step)

    def in_cluster(self, action: Callable[[], object]) -> None:
        """Run `action()` if there are several CTAs."""
        if self._has_clusters:
            when(self.ctas > 1, action)

    def replace_in_cluster(self, values: Any, replacement: Callable[[Any], Any]) -> Any:
        return replace_if(self.ctas > 1, values, replacement) if self._has_clusters else values

    def synchronise(self) -> None:
        """After this, every CTA sees what the others have written to their shared memory."""
        cute.arch.sync_threads()
        self.in_cluster(lambda: (cute.arch.cluster_arrive(), cute.arch.cluster_wait()))

    def fold(self, words: Words, fold: Fold) -> Words:
        """Every member gets the same bits."""
        words = self.fold_in_cta(words, fold)
        return self.replace_in_cluster(words, lambda own: fold(self.by_cta(own)))

    def fold_in_cta(self, words: Words, fold: Fold) -> Words:
        planes = [self._by_warp + 4 * WARP * i for i in range(len(words))]
        words = fold(words)
        cute.arch.sync_threads()  # The last fold has been read.
        for plane, word in zip(planes, words, strict=True):
            store_shared(plane + 4 * self.warp, [word], 32, self.lane == 0)
        cute.arch.sync_threads()
        exists = self.lane * WARP < self.threads
        return fold([load_shared(plane + 4 * self.lane, 32, exists)[0] for plane in planes])

    def by_cta(self, words: Words) -> Words:
        """Each CTA of a cluster gives some words. Lane i gets those of CTA i, or zeros.

        A barrier of the CTA must lie between two exchanges. A CTA is then at most one ahead of
        another, and since it waits to hear from all, nothing is sent to one that is gone.
        """
        count = self._exchanges[0]
        self._exchanges[0] = count + 1
        mailbox, first = self._mailboxes + (count & 1), (count & 1) * MAX_WORDS
        planes = [self._by_cta + 4 * MAX_CLUSTER * (first + i) for i in range(len(words))]

        def send() -> None:
            for plane, word in zip(planes, words, strict=True):
                send_to_cta(plane + 4 * self.cta, mailbox, self.thread, word)

        when(self.thread == 0, lambda: expect_bytes(mailbox, 4 * len(words) * self.ctas))
        when(self.thread < self.ctas, send)
        cute.arch.mbarrier_wait(mailbox, (count >> 1) & 1)
        return [load_shared(at + 4 * self.lane, 32, self.lane < self.ctas)[0] for at in planes]
