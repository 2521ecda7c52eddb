"""Results files: lists of rows, each of which names its card, its part and its case."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .case import Ceilings

COMMITTED = Path(__file__).with_name("results.json")
H100_NAME = "NVIDIA H100 80GB HBM3"

Row = dict[str, Any]


class Results(NamedTuple):
    rows: list[Row]
    """Of one card."""

    @classmethod
    def committed(cls) -> "Results":
        return cls([row for row in read(COMMITTED) if row["card"] == H100_NAME])

    def of(self, part: str) -> list[Row]:
        return [row for row in self.rows if row["part"] == part and "failed" not in row]

    def ceilings(self) -> Ceilings:
        return Ceilings(*self.of("card")[0]["ceilings"])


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
