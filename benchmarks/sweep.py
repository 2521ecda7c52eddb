"""Reductions of seeded random shapes in auto mode, beside eager. It checks the route thresholds."""

import argparse
import random

import torch

import torch_tileops as tileops

from . import contenders, timing
from .case import SHORT_NAMES, Case
from .cases.reductions import reduction

OPS = ("sum", "mean", "amax", "aminmax", "max", "argmax", "var_mean", "vector_norm", "logsumexp")
MAX_SIDE, MAX_ELEMENTS = 24, 28
"""As powers of two."""


def draw_cases(seed: int, count: int) -> list[Case]:
    draw = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        rows, columns = (2 ** draw.randint(0, MAX_SIDE) + draw.choice((-1, 0, 0, 1)) for _ in "mn")
        dim, op, dtype = draw.randint(0, 1), draw.choice(OPS), draw.choice(list(SHORT_NAMES))
        if 0 < rows * columns <= 2**MAX_ELEMENTS and max(rows, columns) <= 2**MAX_SIDE:
            cases.append(reduction(op, (rows, columns), dim, dtype))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=300)
    options = parser.parse_args()
    cases = draw_cases(options.seed, options.shapes)
    contenders.compile_ahead(cases)

    served = slower = 0
    for case in cases:
        sets = timing.input_sets(case.inputs)
        launches = tileops.stats().launches
        contenders.check(case.ours(*sets[0]), case.eager(*sets[0]))
        is_served = tileops.stats().launches > launches
        functions = {"ours": case.ours, "eager": case.eager}
        ours, eager = timing.race(
            {k: timing.capture(f, sets) for k, f in functions.items()}
        ).values()
        is_slower = ours > 1.03 * eager + 0.3
        served, slower = served + is_served, slower + is_slower
        notes = "" if is_served else " declined"
        print(f"{case.name:<44}{ours:>9.1f}{eager:>9.1f}{notes}{' SLOWER' * is_slower}", flush=True)
        if torch.cuda.memory_reserved() > 2**34:
            torch.cuda.empty_cache()
    print(f"{served} of {len(cases)} served; {slower} above eager by more than 3% + 0.3 us")


if __name__ == "__main__":
    main()
