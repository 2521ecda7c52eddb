"""The cases, and the GPU time of one beside its peers."""

import importlib
import math
import pkgutil
import statistics
from collections.abc import Sequence

import torch

from . import cases, ceilings, contenders, timing
from .case import H100, Case, Ceilings
from .contenders import OURS
from .neighbours import neighbours_of
from .results import Row

QUIET = 1.08
"""A large copy takes at most 1.06 times its floor, unless something else uses the memory."""
QUICK_TURNS = 3
HOT_FLOPS = 2**33
"""Smaller products never reach the power limit, so a quick run does not pause for them."""


def all_cases(neighbours: bool = False) -> list[Case]:
    names = [f"{cases.__name__}.{module.name}" for module in pkgutil.iter_modules(cases.__path__)]
    listed = [case for name in names for case in importlib.import_module(name).CASES]
    return listed + [near for case in listed if neighbours for near in neighbours_of(case)]


def heading(case: Case) -> Row:
    return {
        "part": "neighbours" if case.neighbour_of else "cases",
        "group": case.group,
        "case": case.name,
        "neighbour_of": case.neighbour_of and case.neighbour_of.name,
        "extra": (case.neighbour_of or case).recorded_target is None,
    }


def measure(
    case: Case, peers: Sequence[str], quick: bool = False, card: Ceilings | None = None
) -> Row:
    card = card or ceilings.of_this_card()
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
    pause = timing.PAUSE if case.flops > quick * HOT_FLOPS else 0
    timing.await_quiet(QUIET * 2 * timing.PROBE_BYTES / card.bytes_per_us)
    times = timing.race(replays, pause, QUICK_TURNS if quick else None)
    bytes_moved = case.bytes_moved or timing.size_of((sets[0], expected))
    ours, floor = times.pop(OURS), case.floor(bytes_moved, card)
    return heading(case) | {
        "card": torch.cuda.get_device_name(),
        "ours": ours,
        "peers": times,
        "skipped": skipped,
        "bytes": bytes_moved,
        "flops": case.flops,
        "floor": floor,
        "target": case.target(floor, min(times.values(), default=math.inf)),
        "recorded_target": case.recorded_target if card == H100 else None,
    }


def best_peer(row: Row) -> str:
    return str(min(row["peers"], key=row["peers"].get))


def show(row: Row) -> str:
    if "failed" in row:
        return f"{row['case']} FAILED: {row['failed']}"
    name, peers = "~" * bool(row["neighbour_of"]) + row["case"], row["peers"]
    verdict = "ok" if row["ours"] <= row["target"] else "MISS"
    recorded = f"{row['recorded_target']:.1f}" if row["recorded_target"] else "-"
    line = f"{name:<48}{row['ours']:>8.1f}{row['target']:>8.1f} {verdict:<4}{recorded:>9}"
    line += f"{row['floor']:>8.1f}{row['ours'] / row['floor']:>7.2f}"
    if peers:
        best = best_peer(row)
        line += f"{peers['eager']:>8.1f}{peers[best]:>8.1f} {best}"
    return line + "".join(f"; skipped {name}: {why}" for name, why in row["skipped"].items())


def by_kind(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Extra cases have no recorded target. They stay out of the others' means."""
    kinds = {
        "listed cases": [r for r in rows if not r["extra"] and not r["neighbour_of"]],
        "their neighbours": [r for r in rows if not r["extra"] and r["neighbour_of"]],
        "extra cases and their neighbours": [r for r in rows if r["extra"]],
    }
    return {kind: members for kind, members in kinds.items() if members}


def over_floor(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row["ours"] / row["floor"] for row in rows)


def peers_over_floor(rows: Sequence[Row]) -> float:
    """With the best peer of each row."""
    return statistics.geometric_mean(row["peers"][best_peer(row)] / row["floor"] for row in rows)
