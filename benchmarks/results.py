"""Results files: lists of rows, each of which names its card, its part and its case."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

COMMITTED = Path(__file__).with_name("results.json")
H100_NAME = "NVIDIA H100 80GB HBM3"

Row = dict[str, Any]


class Results(NamedTuple):
    rows: list[Row]
    card: str = H100_NAME
    """The one whose figures the docs prefer."""

    @classmethod
    def committed(cls) -> "Results":
        return cls(read(COMMITTED))

    def cards(self) -> list[str]:
        return list(dict.fromkeys([self.card, *[row["card"] for row in self.rows]]))

    def of(self, part: str, card: str | None = None) -> list[Row]:
        return [row for row in self.rows if (row["part"], row["card"]) == (part, card or self.card)]

    def each(self, part: str) -> list[Row]:
        """For each case, the row of the first card that has one."""
        rows = [row for card in self.cards()[::-1] for row in self.of(part, card)]
        return sorted({row["case"]: row for row in rows}.values(), key=lambda row: row["case"])


def read(path: Path) -> list[Row]:
    return json.loads(path.read_text()) if path.exists() else []


def write(path: Path, rows: Iterable[Row]) -> None:
    """A row to a line, and atomically, so that a run may be read or ended at any moment."""
    rounded = json.loads(
        json.dumps(list(rows)), parse_float=lambda text: float(f"{float(text):.6g}")
    )
    staged = path.with_name(f".{path.name}.partial")
    staged.write_text("[\n" + ",\n".join(map(json.dumps, rounded)) + "\n]\n")
    staged.replace(path)


def key_of(row: Row) -> tuple[str, str, str, str]:
    return row["card"], row["part"], row["case"], row.get("neighbour_of") or ""


def merged(old: Iterable[Row], new: Iterable[Row]) -> list[Row]:
    """A new row replaces an old one of the same case on the same card."""
    return sorted({key_of(row): row for row in (*old, *new)}.values(), key=key_of)
