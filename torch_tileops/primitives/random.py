"""Random numbers that follow one of PyTorch's generators."""

from collections.abc import Sequence

from cutlass import Float32, Int64, Uint32, Uint64

from .arithmetic import minimum, precise, select
from .convert import from_words, to_words
from .memory import load_global
from .ptx import Value

# Philox4x32-10, of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


class Philox:
    """The numbers of one launch. It reads global memory, so it follows `follow_previous_kernel`."""

    def __init__(self, state: Sequence[Value]) -> None:
        """`state` is three `Int64` parameters, which `runtime.plan.random_state` fills in."""
        seed, offset, added = state
        in_graph = added >= 0
        stored = [from_words(load_global(at, 64, in_graph), Int64) for at in (seed, offset)]
        self.key = to_words(select(in_graph, stored[0], seed))
        self.counter = to_words(select(in_graph, stored[1] + added, offset) >> 2)

    def word(self, a: Value, b: Value, turn: Value) -> Value:
        """A `Uint32`, which is independent of that for any other arguments or launch.

        `a` and `b` have 32 bits. `turn` has 16, at the top of the offset, which never gets there.
        """
        x, key = [self.counter[0], self.counter[1] ^ (Uint32(turn) << 16), a, b], self.key
        for _ in range(ROUNDS):
            low0, high0 = to_words(Uint64(Uint32(x[0])) * Uint64(MULTIPLIERS[0]))
            low1, high1 = to_words(Uint64(Uint32(x[2])) * Uint64(MULTIPLIERS[1]))
            x = [high1 ^ Uint32(x[1]) ^ key[0], low1, high0 ^ Uint32(x[3]) ^ key[1], low0]
            key = [part + Uint32(step) for part, step in zip(key, KEY_STEPS, strict=True)]
        return x[0]


def exponential(word: Value) -> Value:
    """From a random word, an exponential variate between 2^-33 and 17. Small ones are finest."""
    uniform = minimum(Float32(word) * 2.0**-32 + 2.0**-33, Float32(1 - 2.0**-24))
    return -precise("log1p", -uniform)
