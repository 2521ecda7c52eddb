"""Rewrites the table of docs/performance.md from the committed results."""

import itertools
import json
import re
import statistics
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARKERS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)


def target_of(row: dict[str, Any]) -> float:
    """The stricter of this run's and the recorded one, since a run may leave peers out."""
    return float(min(row["target"], row["recorded_target"] or row["target"]))


def line_for(row: dict[str, Any]) -> str:
    ours, eager, target = row["ours"], row["peers"]["eager"], target_of(row)
    verdict = f"{target:.1f}" if ours <= target else f"**{target:.1f}, missed**"
    cells = row["case"], f"{ours:.1f}", verdict, f"{eager:.1f}", f"{eager / ours:.2f}"
    return f"| {' | '.join(cells)} | {ours / row['floor']:.2f} |"


def tables(rows: list[dict[str, Any]]) -> str:
    ratio = statistics.geometric_mean(row["ours"] / row["floor"] for row in rows)
    met = sum(row["ours"] <= target_of(row) for row in rows)
    lines = [f"{met} of {len(rows)} cases meet their target."]
    lines += [f"The geometric mean is {ratio:.3f} times the floor."]
    by_group = sorted(rows, key=lambda row: row["group"])
    for group, members in itertools.groupby(by_group, key=lambda row: row["group"]):
        lines += ["", f"| {group} | ours | target | eager | speed-up | over the floor |"]
        lines += ["|---|--:|--:|--:|--:|--:|", *map(line_for, members)]
    return "\n".join(lines) + "\n"


def main() -> None:
    text = tables(json.loads(RESULTS.read_text()))
    PAGE.write_text(MARKERS.sub(lambda _: text, PAGE.read_text()))


if __name__ == "__main__":
    main()
