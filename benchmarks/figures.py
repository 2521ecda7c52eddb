"""Measures the parts of the results file on this card, and then draws the docs from that file.

Each row is merged into the file as it comes, so a run that is cut short loses nothing.
"""

import argparse
import importlib.metadata
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

# Asking the CUDA runtime for a GPU, as imports do, would make it unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

from . import backend, ceilings, contenders, crew, curves, kernels, results, weak_spots
from .case import Case, Ceilings
from .contenders import PEERS
from .results import Row

CASES: dict[str, Callable[[], list[Case]]] = {
    "cases": kernels.all_cases,
    "row-curve": curves.over_row_lengths,
    "neighbours": lambda: [case for case in kernels.all_cases(True) if case.neighbour_of],
    "matmul-curve": curves.over_n,
    "weak-spots": lambda: [case for case, _ in weak_spots.CAUSES],
    "backend": backend.cases,
}
PROGRAMS = {
    "host": "benchmarks.host",
    "first-call": "benchmarks.first_call",
    "models": "benchmarks.models",
}
"""These need the machine to themselves."""
PARTS = [*CASES, *PROGRAMS]
FEWER_PEERS = {"neighbours": ["eager"], "weak-spots": ["eager"], "backend": ["eager", "inductor"]}
FEWER_PEERS["matmul-curve"] = ["eager", "inductor", "quack"]
FEWER_PEERS["row-curve"] = ["eager", "inductor", "quack", "liger"]
QUICK = ("neighbours", "row-curve", "matmul-curve")
LIBRARIES = ("torch", "triton", "quack-kernels", "liger-kernel", "transformers")


def tasks_for(parts: Sequence[str], peers: Sequence[str], pattern: str) -> list[crew.Task]:
    tasks = []
    for part in parts:
        chosen = tuple(p for p in FEWER_PEERS.get(part, PEERS) if p in ("eager", *peers))
        cases = [case for case in CASES[part]() if re.search(pattern, case.name)]
        # Products hold the GPU for long and compile little, so they run while the others compile.
        cases.sort(key=lambda case: bool(case.flops))
        tasks += [crew.Task(part, case, chosen, quick=part in QUICK) for case in cases]
    return tasks


def describe_card() -> Row:
    versions = {
        name: found.version
        for name in LIBRARIES
        for found in importlib.metadata.distributions(name=name)
    }
    row = {"card": torch.cuda.get_device_name(), "part": "card", "case": "", "versions": versions}
    return row | {"ceilings": ceilings.of_this_card()}


def rows_of_program(part: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        status = subprocess.call([sys.executable, "-m", PROGRAMS[part], "--json", path])
        rows = results.read(path) + [{"case": "", "failed": f"exit code {status}"}] * bool(status)
    return [row | {"part": part} for row in rows]


def measure(options: argparse.Namespace) -> bool:
    """Whether everything was measured."""
    start, rows, fresh = time.monotonic(), results.read(options.json), list[Row]()
    parts = list(dict.fromkeys(options.parts or PARTS))
    tasks = tasks_for([part for part in parts if part in CASES], options.peers, options.only)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        card = pool.apply(describe_card)

    def record(row: Row) -> None:
        fresh.append(row | {"card": card["card"]})
        results.write(options.json, results.merged(rows, fresh))

    def finish(part: str) -> None:
        """Drops the rows of cases that no longer exist."""
        rows[:] = [row for row in rows if (row["card"], row["part"]) != (card["card"], part)]
        results.write(options.json, results.merged(rows, fresh))
        print(f"{part} done after {time.monotonic() - start:.0f} s", flush=True)

    record(card)
    left = [task.part for task in tasks]
    contenders.compile_ahead([task.case for task in tasks if task.part != "backend"])
    for row in crew.run(tasks, Ceilings(*card["ceilings"])):
        record(row)
        print(f"{time.monotonic() - start:>4.0f} s  {kernels.show(row)}", flush=True)
        left.remove(row["part"])
        if row["part"] not in left and not options.only:
            finish(row["part"])
    for part in (part for part in parts if part in PROGRAMS):
        for row in rows_of_program(part):
            record(row)
        finish(part)
    return not any("failed" in row for row in fresh)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="eager is implied")
    parser.add_argument("--only", default="", metavar="REGEX", help="of kernels, only these cases")
    parser.add_argument(
        "--json",
        type=Path,
        default=results.COMMITTED,
        help="merge into this file, and draw nothing",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(
            1, "Measuring needs an NVIDIA GPU. To draw alone: python -m benchmarks.report\n"
        )
    complete = measure(options)
    if options.json == results.COMMITTED:
        subprocess.run([sys.executable, "-m", "benchmarks.report"], check=True)
    parser.exit(not complete)


if __name__ == "__main__":
    main()
