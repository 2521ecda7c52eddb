"""Times whole models with each way in beside the peers, and prints each result beside its target.

The libraries are imported once. Then a process is forked for each job, and they all prepare at
once, which takes about 16 cores and 80 GB of GPU memory: choose fewer jobs on a smaller machine.
"""

import argparse
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

# Asking the CUDA runtime for a GPU, as imports do, would make it unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("TORCHINDUCTOR_WORKER_START", "fork")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")

import torch

from .. import results
from ..results import Row
from . import curve, measuring, targets
from .contenders import ALONE, CONTENDERS
from .measuring import Job
from .steps import HOST_BOUND, WORKLOADS
from .turns import Turns

CURVE = "curve"


def groups_for(models: list[str], contenders: list[str]) -> list[tuple[str, list[str]]]:
    """A workload and its contenders for each process, the most important first."""
    offered = {name: WORKLOADS[name].contenders for name in WORKLOADS if name in models}
    groups = [
        (name, [c for c in listed if c in contenders and c not in ALONE])
        for name, listed in offered.items()
    ]
    for contender in contenders:
        if contender in ALONE:
            groups += [(name, [contender]) for name in offered if contender in offered[name]]
    if CURVE in models and "patch" in contenders:
        groups.append((CURVE, ["eager", "patch"]))
    return [group for group in groups if group[1]]


def work(job: Job, pipe: Connection) -> None:
    try:
        for row in curve.measure(job.tiny) if job.workload == CURVE else measuring.measure(job):
            pipe.send(row)
    except Exception as error:  # The other jobs' results are still worth having.
        traceback.print_exc()
        pipe.send({"contender": ", ".join(job.contenders), "failed": repr(error)})
    job.turns.leave(job.number)


def run(jobs: list[Job]) -> Iterator[Row]:
    running: dict[Any, tuple[Job, Any]] = {}
    receiver: Any
    for job in jobs:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=work, args=(job, sender))
        process.start()
        sender.close()
        running[receiver] = job, process
    while running:
        for receiver in wait(list(running)):
            job, process = running[receiver]
            try:
                yield {"workload": job.workload} | receiver.recv()
            except EOFError:
                del running[receiver]
                job.turns.leave(job.number)
                process.join()
                if process.exitcode:
                    names, why = ", ".join(job.contenders), f"exit code {process.exitcode}"
                    yield {"workload": job.workload, "contender": names, "failed": why}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    models = [*WORKLOADS, CURVE]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--tiny", action="store_true", help="a dry run: small models on the CPU")
    options = parser.parse_args()
    groups = groups_for(options.models, list(dict.fromkeys(options.contenders)))
    if not groups:
        parser.error("none of these contenders runs on these models")
    if not options.tiny and not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need an NVIDIA GPU. For a dry run, use --tiny.\n")

    print(f"torch {torch.__version__}; step time, peak memory, and the loss or the first token")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        turns = Turns([name in HOST_BOUND for name, _ in groups], Path(folder))
        for row in run([Job(i, *group, options.tiny, turns) for i, group in enumerate(groups)]):
            rows.append(row | {"case": f"{row['workload']} {row['contender']}"})
            print(targets.show(rows), flush=True)
            if options.json:
                results.write(options.json, rows)
    if any("failed" in row for row in rows):
        parser.exit(1)


if __name__ == "__main__":
    main()
