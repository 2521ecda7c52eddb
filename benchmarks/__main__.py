"""Times each case beside its peers, and prints it beside its target."""

import argparse
import importlib
import json
import pkgutil
import re
import statistics
from pathlib import Path
from typing import Any

import torch

import torch_tileops as tileops

from . import cases, contenders, timing
from .case import Case
from .contenders import OURS, PEERS

MATMUL_PAUSE = 0.1


def all_cases() -> list[Case]:
    names = [f"{cases.__name__}.{module.name}" for module in pkgutil.iter_modules(cases.__path__)]
    return [case for name in names for case in importlib.import_module(name).CASES]


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    sets = timing.input_sets(case.inputs)
    expected = contenders.with_backward(case.eager, case, sets[0])(*sets[0])
    replays, skipped = {}, {}
    for name in (OURS, *peers):
        try:
            function = contenders.build(name, case)
            if function is not None:
                function = contenders.with_backward(function, case, sets[0])
                contenders.check(function(*(x.clone() for x in sets[0])), expected)
                replays[name] = timing.capture(function, sets)
        except Exception as error:  # Peers refuse some shapes, each in its own way.
            if name == OURS:
                raise
            missing = isinstance(error, ImportError)
            skipped[name] = "not installed" if missing else repr(error).splitlines()[0][:80]

    times = timing.race(replays, MATMUL_PAUSE if case.flops else 0)
    ours = times.pop(OURS)
    floor = case.floor(case.bytes_moved or timing.size_of((sets[0], expected)))
    return {
        "group": case.group,
        "case": case.name,
        "ours": ours,
        "peers": times,
        "skipped": skipped,
        "floor": floor,
        "target": case.target(floor, min(times.values())),
        "recorded_target": case.recorded_target,
    }


def show(row: dict[str, Any]) -> str:
    best = min(row["peers"], key=row["peers"].get)
    verdict = "ok" if row["ours"] <= row["target"] else "MISS"
    recorded = f"{row['recorded_target']:.1f}" if row["recorded_target"] else "-"
    line = f"{row['case']:<44}{row['ours']:>8.1f}{row['target']:>8.1f} {verdict:<4}{recorded:>9}"
    line += f"{row['floor']:>8.1f}{row['peers']['eager']:>8.1f}{row['peers'][best]:>8.1f} {best}"
    return line + "".join(f"; skipped {name}: {why}" for name, why in row["skipped"].items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for groups or cases")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="eager is implied")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    chosen = [c for c in all_cases() if re.search(options.pattern, f"{c.group}: {c.name}")]
    if not chosen:
        parser.error(f"no case matches {options.pattern!r}")
    contenders.compile_ahead(chosen)
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need an NVIDIA GPU.\n")

    peers = list(dict.fromkeys(["eager", *options.peers]))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, GPU microseconds per call")
    print(f"{'case':<44}    ours  target      recorded   floor   eager    best peer")
    rows = []
    for case in chosen:
        with tileops.mode("force"):
            rows.append(measure(case, peers))
        print(show(rows[-1]), flush=True)
        if any(name.startswith("inductor") for name in peers):
            torch.compiler.reset()
        torch.cuda.empty_cache()
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
    ratio = statistics.geometric_mean(row["ours"] / row["floor"] for row in rows)
    print(f"geometric mean: {ratio:.3f} times the floor")


if __name__ == "__main__":
    main()
