"""Rewrites the tables and the plots of the docs from the committed results. It needs no GPU."""

import re
from pathlib import Path

from . import plots
from .results import Results
from .tables import TABLES

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- /\1 -->", re.DOTALL)
"""Holds the table of that name."""


def filled(page: str, results: Results) -> str:
    return BLOCK.sub(lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]](results)}\n<!-- /{m[1]} -->", page)


def redraw() -> None:
    results = Results.committed()
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))
    plots.draw(results, ROOT / "docs" / "plots")
