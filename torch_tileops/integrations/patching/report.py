"""What `patch` returns."""

import collections
import re
from dataclasses import dataclass, field

NAMES_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Report:
    """Modules by their names in `named_modules()`, where the model itself is ""."""

    replaced: dict[str, str] = field(default_factory=dict)
    """The op that each now uses."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each was left alone."""

    def __repr__(self) -> str:
        return "\n".join([*_section("replaced", self.replaced), *_section("left", self.left)])


def _section(title: str, notes: dict[str, str]) -> list[str]:
    """A line for each note, on which the same module of every layer is named once."""
    names = collections.defaultdict(list)
    for name, note in notes.items():
        names[note].append(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) or "the model")
    lines = [f"{title}: {len(notes)}"]
    for note, group in names.items():
        distinct = list(dict.fromkeys(group))
        shown = distinct[:NAMES_SHOWN] + ["..."] * (len(distinct) > NAMES_SHOWN)
        lines.append(f"  {len(group):>4}  {note}: {', '.join(shown)}")
    return lines
