"""Times whole models with each way in, beside the peers.

The libraries are imported once. Each job gets a forked process, and a wave prepares at once.
"""

import multiprocessing
import re
import tempfile
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ..results import Row
from . import curve, measuring, targets
from .contenders import ALONE, COMPILED
from .measuring import Job
from .steps import STEPS, WORKLOADS
from .turns import Turns

CURVE = "curve"
WAVE = 10
"""Jobs. While it waits, each keeps a CUDA context on the card, and one that compiles its model."""


def groups_for(only: str) -> list[tuple[str, list[str]]]:
    """A workload and its contenders for each process. Those that compile nothing come first.

    Contenders with optimizers share none, since each one's state would count as the others' memory.
    """
    offered = {name: workload.contenders for name, workload in WORKLOADS.items()}
    chosen = {
        name: [way for way in ways if re.search(only, f"{name} {way}")]
        for name, ways in (offered | {CURVE: ("eager", "patch")}).items()
    }
    groups = []
    for name, ways in chosen.items():
        shared = [way for way in ways if way not in ALONE and name not in STEPS]
        groups += [(name, own) for own in (shared, *[[x] for x in ways if x not in shared]) if own]
    return sorted(groups, key=lambda group: group[1][0] in COMPILED)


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


def measure(only: str, tiny: bool) -> Iterator[Row]:
    """In the end it prints the targets that can be judged."""
    groups, rows = groups_for(only), []
    with tempfile.TemporaryDirectory() as folder:
        for wave in (groups[start : start + WAVE] for start in range(0, len(groups), WAVE)):
            turns = Turns(len(wave), Path(folder))
            for row in run([Job(i, *group, tiny, turns) for i, group in enumerate(wave)]):
                rows.append(row | {"case": f"{row['workload']} {row['contender']}"})
                yield rows[-1]
    for verdict in targets.verdicts(rows):
        print(f"{'ok' if verdict.is_met else 'MISS':>4} {verdict}", flush=True)
