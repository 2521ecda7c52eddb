"""Fuzzes every op, and random fused functions, against eager."""

import argparse
import multiprocessing
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from support import KERNEL_DEVICE
from support.entries import ENTRIES

from .cases import run_case, run_function, run_plain
from .guards import Guarded
from .plain import PLAIN

FUNCTIONS = [f"fuse {i}" for i in range(8)]
"""Random functions under `fuse`. Each compiles kernels of its own, so several jobs share them."""
COMPILE_COST = 20
"""A function takes about as long as so many other cases, and counts as that many."""
NAMES = [entry.name for entry in ENTRIES] + FUNCTIONS + list(PLAIN)


def run(number, seed, guarded, elements):
    if number < len(ENTRIES):
        return run_case(ENTRIES[number], seed, KERNEL_DEVICE, guarded, elements)
    if NAMES[number] in PLAIN:
        return run_plain(NAMES[number], seed, KERNEL_DEVICE, guarded, elements)
    return run_function(f"{number - len(ENTRIES)} {seed}", KERNEL_DEVICE, elements, guarded)


def fuzz(options, count, number):
    count = -(-count // COMPILE_COST) if NAMES[number] in FUNCTIONS else count
    guarded = Guarded()
    passed = declined = failed = 0
    seed = options.seed
    while passed + failed < count and failed < 3:
        try:
            served = run(number, seed, guarded, options.elements)
            passed, declined = passed + served, declined + (not served)
        except Exception as error:
            failed += 1
            print("".join(traceback.format_exception(error, limit=-2)), flush=True)
        seed += 1
    print(f"{NAMES[number]}: {passed} passed, {failed} failed, {declined} declined", flush=True)
    return passed, failed, set(map(repr, guarded.kernels))


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("ops", nargs="?", default=".*", help="a regex for whole names")
    parser.add_argument("--cases", type=int, default=50_000, help="in all, without declined ones")
    parser.add_argument("--seed", type=int, default=0, help="that of each op's first case")
    parser.add_argument("--elements", type=int, default=2**17, help="about the most in a tensor")
    parser.add_argument("--jobs", type=int, default=8)
    options = parser.parse_args()
    chosen = [i for i, name in enumerate(NAMES) if re.fullmatch(options.ops, name.split()[0])]
    if not KERNEL_DEVICE or not chosen:
        parser.error("no op matches" if KERNEL_DEVICE else "kernels need an NVIDIA GPU")
    torch.set_num_threads(1)
    task = partial(fuzz, options, -(-options.cases // len(chosen)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        # The row ops come last and take longest.
        passed, failed, kernels = zip(*pool.map(task, reversed(chosen)), strict=True)
    count = len(set().union(*kernels))
    print(f"{sum(passed)} cases passed and {sum(failed)} failed, on {count} kernels")
    sys.exit(any(failed))


if __name__ == "__main__":
    main()
