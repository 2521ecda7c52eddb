"""The cases, and the GPU time of one beside its peers."""

import importlib
import math
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

import torch_tileops as tileops

from . import cases, contenders, timing
from .case import H100, Case, Ceilings, Function
from .contenders import OURS
from .neighbours import neighbours_of
from .results import Row

QUIET = 1.08
"""A large copy takes at most 1.06 times its floor, unless something else uses the memory."""
QUICK_TURNS = 3


def all_cases() -> list[Case]:
    names = [f"{cases.__name__}.{module.name}" for module in pkgutil.iter_modules(cases.__path__)]
    return [case for name in names for case in importlib.import_module(name).CASES]


def all_neighbours() -> list[Case]:
    return [near for case in all_cases() for near in neighbours_of(case)]


def heading(case: Case) -> Row:
    return {
        "group": case.group,
        "case": case.name,
        "neighbour_of": case.neighbour_of and case.neighbour_of.name,
        "extra": (case.neighbour_of or case).recorded_target is None,
    }


def measure(case: Case, peers: Sequence[str], quick: bool, card: Ceilings) -> Row:
    """Call it in force mode."""
    sets, arena = timing.input_sets(case.inputs), timing.Arena()
    expected = contenders.with_backward(case.eager, case, sets[0])(*map(torch.clone, sets[0]))
    functions, skipped = {}, {}
    comparable = case.comparable or (lambda result, *inputs: result)
    for name in (OURS, *peers):
        try:
            function = contenders.build(name, case)
            if function is None:
                continue
            function = contenders.with_backward(function, case, sets[0])
            if name != "eager":  # Some write to their inputs, so they get copies.
                result = function(*(x.clone() for x in sets[0]))
                contenders.check(comparable(result, *sets[0]), comparable(expected, *sets[0]))
            if name in contenders.LIBRARIES:
                contenders.check_capturable(function, [x.clone() for x in sets[0]])
            functions[name] = function
        except Exception as error:  # Peers refuse some shapes, each in its own way.
            if name == OURS or isinstance(error, torch.OutOfMemoryError):
                raise
            skipped[name] = contenders.reason(error)

    # A library that overwrites its inputs leaves extreme values, on which a division is slow.
    own = {name: timing.input_sets(case.inputs) for name in functions.keys() & contenders.LIBRARIES}
    replays = {name: timing.capture(f, own.get(name, sets), arena) for name, f in functions.items()}
    timing.await_quiet(QUIET * 2 * timing.PROBE_BYTES / card.bytes_per_us)
    times = timing.race(replays, bool(case.flops), QUICK_TURNS if quick else None)
    bytes_moved = case.bytes_moved or timing.size_of((sets[0], expected))
    ours, floor = times.pop(OURS), case.floor(bytes_moved, card)
    with tileops.mode("auto"):
        launches = tileops.stats().launches
        functions[OURS](*sets[0])
        row = heading(case) | {"served": tileops.stats().launches > launches}
    if not quick:
        best = min(times, key=times.__getitem__)
        pairs = [(functions[name], own.get(name, sets)) for name in (OURS, best)]
        row |= _as_in_a_model(case, pairs[0], pairs[1], arena)
    return row | {
        "ours": ours,
        "peers": times,
        "skipped": skipped,
        "bytes": bytes_moved,
        "flops": case.flops,
        "floor": floor,
        "target": case.target(floor, min(times.values(), default=math.inf)),
        "recorded_target": case.recorded_target if card == H100 else None,
    }


def _as_in_a_model(case: Case, ours: Any, peer: Any, arena: timing.Arena) -> Row:
    """Our time in auto mode, and ours and the best peer's *apart*: behind an unrelated kernel.

    Back to back, a launch of ours overlaps the end of the one before. Apart, it cannot. The time of
    the unrelated kernel alone is taken off.
    """
    counter = torch.zeros((), device="cuda")

    def apart(function: Function, sets: Sequence[timing.Inputs]) -> Any:
        return timing.capture(lambda *args: (counter.add_(1), function(*args)), sets, arena)

    replays = {"ours": apart(*ours), "peer": apart(*peer)}
    replays["alone"] = apart(lambda: None, [()] * timing.MAX_SETS)
    with tileops.mode("auto"):
        replays["auto"] = timing.capture(ours[0], ours[1], arena)
    times = timing.race(replays, bool(case.flops), QUICK_TURNS)
    return {"auto": times["auto"], "apart": [times[x] - times["alone"] for x in ("ours", "peer")]}


def best_peer(row: Row) -> str:
    return str(min(row["peers"], key=row["peers"].get))


def target_of(row: Row) -> float:
    """With only eager timed, the stricter of that run's and the one recorded with the case."""
    recorded = row["recorded_target"] if len(row["peers"]) == 1 else None
    return float(min(row["target"], recorded or row["target"]))


def show(row: Row) -> str:
    if "failed" in row:
        return f"{row['case']} FAILED: {row['failed']}"
    ours, best, target = row["ours"], best_peer(row), target_of(row)
    notes = [f"{row['case']:<48}{ours:>8.1f} us", f"{ours / row['floor']:.2f} of the floor"]
    notes += [f"target {target:.1f} {'ok' if ours <= target else 'MISS'}"]
    notes += [f"{name} {row['peers'][name]:.1f}" for name in dict.fromkeys(["eager", best])]
    notes += ["apart {:.1f} and {:.1f}".format(*row["apart"])] if "apart" in row else []
    notes += [] if row["served"] else ["declined in auto mode"]
    return ", ".join(notes + [f"skipped {name}: {why}" for name, why in row["skipped"].items()])
