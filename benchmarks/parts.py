"""The parts of the results file, and who measures each.

This process never starts CUDA, so it can fork those that do.
"""

import importlib.metadata
import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import backend, ceilings, contenders, crew, curves, first_call, host, kernels, random_shapes
from .case import Case, Ceilings
from .models import targets
from .results import Row

SUMMARIES = {
    "cases": "GPU time of the cases, beside every peer",
    "curves": "the points of the plots",
    "backend": "the torch.compile backend on a few rows, beside Inductor",
    "neighbours": "two other sizes or dtypes of each case, beside eager",
    "random": "reductions and products of random shapes, which check the planners' thresholds",
    "host": "host time of a call, and of a new shape",
    "first-call": "a new process's first calls",
    "models": "whole models; they take 16 cores and most of an 80 GB card",
}
KERNELS: dict[str, tuple[Callable[[], list[Case]], tuple[str, ...]]] = {
    "cases": (kernels.all_cases, contenders.PEERS),
    "neighbours": (kernels.all_neighbours, ("eager",)),
    "curves": (curves.cases, ("eager", "inductor", "quack", "liger")),
    "random": (random_shapes.cases, ("eager",)),
    "backend": (backend.cases, ("eager", "inductor")),
}
"""The cases of each, and their peers."""
LIBRARIES = ("torch", "triton", "quack-kernels", "liger-kernel", "transformers")


def measure(parts: Sequence[str], only: str, peers: Sequence[str], tiny: bool) -> Iterator[Row]:
    """The first row describes the card."""
    card = {"card": "CPU"} if tiny else _in_a_fork(_describe_card)
    yield card | {"part": "card", "case": ""}
    label = {"card": card["card"]}
    if tasks := [task for part in parts if part in KERNELS for task in _tasks(part, only, peers)]:
        contenders.compile_ahead([task.case for task in tasks if task.part != "backend"])
        yield from (row | label for row in crew.run(tasks, Ceilings(*card["ceilings"])))

    def models() -> Iterator[Row]:
        from .models import jobs  # Transformers takes seconds to import.

        return jobs.measure(only, tiny)

    others = {"host": lambda: _in_a_fork(host.measure), "first-call": first_call.measure}
    for part, rows in (others | {"models": models}).items():
        yield from (row | label | {"part": part} for row in (rows() if part in parts else ()))


def show(row: Row) -> str:
    if row["part"] == "card":
        return f"{row['card']} {row.get('versions', '')}"
    forms = {"host": host.show, "first-call": first_call.show, "models": targets.show}
    return forms.get(row["part"], kernels.show)(row)


def _tasks(part: str, only: str, peers: Sequence[str]) -> list[crew.Task]:
    """Products come first, since tuning quack for them takes longest."""
    cases, own = KERNELS[part]
    chosen = tuple(name for name in own if name in ("eager", *peers))
    matching = [case for case in cases() if re.search(only, f"{case.group}: {case.name}")]
    matching.sort(key=lambda case: not (case.flops and "quack" in case.peers))
    return [crew.Task(part, case, chosen, quick=part != "cases") for case in matching]


def _in_a_fork(function: Callable[[], Any]) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function)


def _describe_card() -> Row:
    found = [each for name in LIBRARIES for each in importlib.metadata.distributions(name=name)]
    versions = {each.name: each.version for each in found}
    name = torch.cuda.get_device_name()
    return {"card": name, "versions": versions, "ceilings": ceilings.of_this_card()}
