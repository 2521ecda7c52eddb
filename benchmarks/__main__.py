"""Measures parts of the project's figures, and prints each result beside its target."""

import argparse
import os
from pathlib import Path

# Asking the CUDA runtime for a GPU, as imports do, would make it unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("TORCHINDUCTOR_WORKER_START", "fork")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")

import torch

from . import parts, refit, report, results
from .contenders import PEERS

COMMANDS = {
    "all": "every part",
    "report": "print the recorded figures, and redraw the docs from them; it needs no GPU",
    "refit": "fit the cost model of products again",
}


def parser_of_options() -> argparse.ArgumentParser:
    choices = parts.SUMMARIES | COMMANDS
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<12}{text}" for name, text in choices.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", choices=choices, default="cases", metavar="PART", help="or: cases")
    add("--only", default="", metavar="REGEX", help="the cases, or 'MODEL CONTENDER', that match")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="of kernels; eager is implied")
    add("--tiny", action="store_true", help="a dry run of the models, small and on the CPU")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--json", type=Path, help="merge the results into this file")
    where("--record", action="store_true", help="merge them into the project's, and redraw")
    return parser


def main() -> None:
    parser = parser_of_options()
    options = parser.parse_args()
    names = [options.parts] if isinstance(options.parts, str) else options.parts
    if names == ["report"]:
        report.redraw()
        return print(*map(parts.show, results.read(results.COMMITTED)), sep="\n")
    if {"report", "refit"} & set(names) and len(names) > 1:
        parser.error("report and refit each run alone")
    if options.tiny and (names != ["models"] or options.record):
        parser.error("--tiny goes with the part models alone, and is not recorded")
    if not options.tiny and not torch.cuda.is_available():
        parser.exit(1, "Measuring needs an NVIDIA GPU. Without one: report, or models --tiny.\n")
    if names == ["refit"]:
        return refit.run(options.json or Path("refit.json"))

    path = results.COMMITTED if options.record else options.json
    old, new = results.read(path) if path else [], []
    chosen = [name for name in parts.SUMMARIES if {name, "all"} & set(names)]
    for row in parts.measure(chosen, options.only, options.peers, options.tiny):
        print(parts.show(row), flush=True)
        new.append(row)
        if path:  # So a run that is cut short loses nothing.
            results.write(path, results.merged(old, new))
    if len(new) == 1:
        parser.error(f"nothing matches {options.only!r}")
    if path and not options.only:  # Rows of cases that no longer exist go.
        renewed = {(row["card"], row["part"]) for row in new}
        kept = [row for row in old if (row["card"], row["part"]) not in renewed]
        results.write(path, results.merged(kept, new))
    if options.record:
        report.redraw()
    parser.exit(any("failed" in row for row in new))


if __name__ == "__main__":
    main()
