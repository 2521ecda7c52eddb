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
    kinds: dict[str, str] = field(default_factory=dict)
    """For each that was replaced, the kind of its replacement."""
    sampling: dict[str, str] = field(default_factory=dict)
    """For each that has a `generate`, the op "sample", or why that was left alone."""

    def __repr__(self) -> str:
        """A line for each kind and note, on which the same module of every layer is named once."""
        groups = collections.defaultdict(list)
        rows = [(self.kinds[name], name, op) for name, op in self.replaced.items()]
        rows += [("left", name, reason) for name, reason in self.left.items()]
        for name, note in self.sampling.items():
            rows.append(
                (note if note == "sample" else "left", f"{name}.generate".lstrip("."), note)
            )
        for kind, name, note in rows:
            shown = re.sub(r"(?<=\.)\d+(?=\.)", "*", name) or "the model"
            groups[kind, note].append(shown)
        lines = []
        for kind, note in sorted(groups, key=lambda group: (group[0] == "left", group[0])):
            distinct = list(dict.fromkeys(groups[kind, note]))
            names = ", ".join(distinct[:NAMES_SHOWN] + ["..."] * (len(distinct) > NAMES_SHOWN))
            lines.append(f"{kind:<10}{len(groups[kind, note]):>5}  {note}: {names}")
        return "\n".join(lines) or "no module of a kind that patch replaces"
