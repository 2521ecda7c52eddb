"""GPU time of the `tileops` backend beside plain `torch.compile`, on a few rows of logits."""

import argparse
import itertools

import torch

import torch_tileops as tileops

from . import contenders, timing

OPS = ("softmax", "argmax", "logsumexp")
VOCABULARY = 128256
TARGET = 1.5


def measure(op: str, rows: int) -> str:
    def function(x: torch.Tensor) -> torch.Tensor:
        return getattr(torch, op)(x, -1)

    torch.compiler.reset()
    sets = timing.input_sets(lambda device: (torch.randn(rows, VOCABULARY, device=device),))
    replays = {}
    for name, backend in (("ours", tileops.backend), ("Inductor", "inductor")):
        compiled = torch.compile(function, backend=backend, dynamic=False)
        contenders.check(compiled(*sets[0]), function(*sets[0]))
        replays[name] = timing.capture(compiled, sets)
    ours, plain = timing.race(replays).values()
    verdict = "ok" if plain >= TARGET * ours else "MISS"
    times = f"{ours:>7.1f} us, Inductor {plain:>6.1f} us: {plain / ours:.2f} times, {verdict}"
    return f"{f'{op} {rows}x{VOCABULARY} f32':<26}{times}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16])
    for op, rows in itertools.product(OPS, parser.parse_args().rows):
        print(measure(op, rows), flush=True)


if __name__ == "__main__":
    main()
