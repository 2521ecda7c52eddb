"""A ring of stages in shared memory, which a producer fills and consumers empty. It needs sm_90."""

from typing import NamedTuple

from cutlass import Boolean, Int32

from .arithmetic import divide_unsigned, select
from .ptx import Value, inline, instruction

BARRIER_BYTES = 8


def _wait(barrier: Value, phase: Value) -> None:
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    text = f"{{ .reg .pred done; again: {attempt} @!done bra again; }}"
    inline(text, [], [barrier, phase], pure=False)


class Pipeline(NamedTuple):
    """One role's place in the ring, with the barriers. Moving on gives a new one.

    CTAs of a cluster that write to each other's stages move together: each stage is free only
    when the consumers of all have released it.
    """

    full: Value
    empty: Value
    """The addresses of an mbarrier for each stage."""
    stages: Value
    stage: Value
    phase: Value

    def initialise(self, count: int, producers: Value | int, consumers: Value | int) -> None:
        """By one thread. `producers` and `consumers` are the arrivals at each stage."""
        # An instruction for each: compute-sanitizer sizes its table by how many there are.
        for offset in range(0, count * BARRIER_BYTES, BARRIER_BYTES):
            for first, arrivals in ((self.full, producers), (self.empty, consumers)):
                operands = first + offset, Int32(arrivals)
                inline("mbarrier.init.shared.b64 [$0], $1;", [], operands, pure=False)

    def for_producer(self) -> "Pipeline":
        """A new barrier counts as having finished phase 1, so every stage starts out free."""
        return self._replace(phase=Int32(1))

    def wait_until_empty(self) -> None:
        _wait(self.empty + self.stage * BARRIER_BYTES, self.phase)

    def wait_until_full(self) -> None:
        _wait(self.barrier(), self.phase)

    def barrier(self) -> Value:
        """The address of the one that copies into this stage complete."""
        return self.full + self.stage * BARRIER_BYTES

    def release(self, stage: Value, rank: Value, predicate: Value) -> None:
        """A consumer's arrival, at the CTA of the cluster that has this rank."""
        remote = instruction("mapa.shared::cluster.u32", Int32, self.empty, rank)
        text = "@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];"
        inline(text, [], [remote + stage * BARRIER_BYTES, Boolean(predicate)], pure=False)

    def advanced(self) -> "Pipeline":
        wraps = self.stage + 1 == self.stages
        stage = select(wraps, Int32(0), self.stage + 1)
        return self._replace(stage=stage, phase=select(wraps, self.phase ^ 1, self.phase))

    def skipped(self, count: Value) -> "Pipeline":
        """Past stages that other consumers take. Wait only once those have seen them full."""
        laps, stage = divide_unsigned(self.stage + count, self.stages)
        return self._replace(stage=stage, phase=self.phase ^ (laps & 1))
