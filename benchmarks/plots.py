"""The plots of the docs, from the rows of a results file."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .contenders import OURS, PEERS
from .curves import ELEMENTS, ROW_OPS, K, M
from .results import Results, Row
from .tables import WAYS, WORKLOAD_NAMES, peer_name

COLOURS = dict(zip((OURS, *PEERS), ("C3", "C7", "C9", "C0", "C5", "C2", "C1"), strict=True))
WAY_COLOURS = dict(zip(WAYS, ("C7", "C1", "C6", "C3", "C2", "C0", "C4", "C5"), strict=True))
MAX_LEVEL_LABELS = 6
MAX_LEGEND_COLUMNS = 6
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": OURS,  # The same results then give the same files.
}


def _curves(axes: Any, rows: Mapping[int, Row], amount: str, ceiling: float) -> None:
    """`rows` are by size. A peer has no point where it refuses one."""
    for name in reversed(COLOURS):
        times = {size: (row["peers"] | {OURS: row["ours"]}).get(name) for size, row in rows.items()}
        rates = {size: rows[size][amount] / time / 1e6 for size, time in times.items() if time}
        if rates:
            style = {"color": COLOURS[name], "linewidth": 2 if name == OURS else 1}
            axes.plot(
                *zip(*sorted(rates.items()), strict=True), ".-", label=peer_name(name), **style
            )
    axes.axhline(ceiling / 1e6, color="black", linestyle=":", label="ceiling")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_ylim(0, 1.08 * ceiling / 1e6)


def _by_size(rows: Sequence[Row], pattern: str, is_odd: bool) -> dict[int, Row]:
    found = {int(m[1]): row for row in rows if (m := re.match(pattern, row["case"]))}
    return {size: row for size, row in found.items() if size % 2 == is_odd}


def _legend(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = len(labels) if len(labels) <= MAX_LEGEND_COLUMNS else -(-len(labels) // 2)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def bandwidth(figure: Figure, results: Results) -> None:
    figure.set_size_inches(9, 5.5)
    figure.suptitle(f"Bandwidth against row length, on {ELEMENTS:,} bf16 elements")
    grid = figure.subplots(len(ROW_OPS), 2, sharex=True, sharey=True)
    for op, pair in zip(ROW_OPS, grid, strict=True):
        for axes, is_odd in zip(pair, (False, True), strict=True):
            rows = _by_size(results.of("curves"), rf"{op} \d+x(\d+)", is_odd)
            _curves(axes, rows, "bytes", results.ceilings().bytes_per_us)
            axes.set_title(f"{op}, {'one less than ' * is_odd}a power of two")
        pair[0].set_ylabel("TB/s")
    _legend(figure)


def matmul(figure: Figure, results: Results) -> None:
    figure.suptitle(f"Matrix rate against N, at M = {M} and K = {K} in bf16")
    for axes, is_odd in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        rows = _by_size(results.of("curves"), r"linear m\d+ n(\d+)", is_odd)
        _curves(axes, rows, "flops", results.ceilings().flops_per_us)
        axes.set_title("N odd" if is_odd else "N a multiple of 128")
    figure.axes[0].set_ylabel("TFLOP/s")
    _legend(figure)


def _bars(axes: Any, groups: Sequence[str], series: Mapping[tuple[str, str], list[float]]) -> None:
    """`series` are by name and colour, and have a value for each group."""
    width = 0.8 / len(series)
    for i, ((name, colour), values) in enumerate(series.items()):
        places = [group - 0.4 + (i + 0.5) * width for group in range(len(groups))]
        axes.bar(places, values, width, color=colour, label=name)
    slanted = {"rotation": 35, "ha": "right"} if len(groups) > MAX_LEVEL_LABELS else {}
    axes.set_xticks(range(len(groups)), groups, **slanted)


def models(figure: Figure, results: Results) -> None:
    figure.suptitle("A step of a whole model")
    times = {(row["workload"], row["contender"]): row.get("ms", 0) for row in results.of("models")}
    shown = {key: name for key, name in WORKLOAD_NAMES.items() if (key, "eager") in times}
    series = {
        (name.replace("`", ""), WAY_COLOURS[way]): [
            times.get((workload, way), 0) / times[workload, "eager"] for workload in shown
        ]
        for way, name in WAYS.items()
        if any((workload, way) in times for workload in shown)
    }
    _bars(figure.subplots(), list(shown.values()), series)
    figure.axes[0].set_ylabel("time, over eager's")
    _legend(figure)


PLOTS: tuple[Callable[[Figure, Results], None], ...] = bandwidth, matmul, models


def draw(results: Results, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for plot in PLOTS:
            figure = Figure((9, 3.6), layout="constrained")
            plot(figure, results)
            figure.savefig(
                folder / f"{plot.__name__}.svg", metadata={"Date": None, "Creator": None}
            )
