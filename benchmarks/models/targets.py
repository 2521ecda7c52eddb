"""What each contender must reach, and how results are shown."""

from collections.abc import Iterator
from typing import NamedTuple

from ..results import Row

FORMATS = {
    "ms": "{:.1f} ms",
    "gib": "{:.2f} GiB",
    "breaks": "{} graph breaks",
    "distance": "{:.5f} from the f32 curve",
    "result": "result {:.6g}",
    "skipped": "skipped: {}",
    "failed": "FAILED: {:.200}",
}


class Target(NamedTuple):
    """The contender's figure is at most `factor` times the peer's."""

    workload: str
    contender: str
    figure: str
    factor: float
    peer: str


_TRAINING = ("llama", "qwen3", "gpt2")
_STEPS = {"llama-step": 0.76, "qwen3-step": 0.48, "moe-step": 0.64, "bert-step": 0.74}
_STEPS |= {"vit-step": 0.82, "sampling": 0.60}
TARGETS = [
    *(Target(name, "patch+enable", "ms", share, "eager") for name, share in _STEPS.items()),
    Target("unet-step", "enable", "ms", 0.64, "eager"),
    *(Target(name, "patch+compile", "ms", 1.02, "compile") for name in _STEPS),
    *(Target(name, "patch+compile", "ms", 1.02, "patch") for name in (*_STEPS, *_TRAINING)),
    *(Target(name, "patch", "ms", 0.87, "compile") for name in ("llama", "qwen3")),
    *(Target(name, "patch", "ms", 0.96, "liger") for name in ("llama", "qwen3")),
    *(Target(name, "patch", "gib", 1.10, "liger") for name in ("llama", "qwen3")),
    Target("gpt2", "patch", "ms", 1, "compile"),
    Target("gpt2", "patch", "ms", 0.65, "eager"),
    Target("decode", "patch", "ms", 0.85, "eager"),
    Target("curve", "patch", "distance", 1, "eager"),
    *(Target(name, "patch+compile", "ms", 1, "compile") for name in _TRAINING),
    *(Target(name, "patch+compile", "breaks", 1, "compile") for name in _TRAINING),
    *(Target(name, "patch+compile", "gib", 1, "patch") for name in _TRAINING),
    Target("gpt2", "enable", "ms", 0.70, "eager"),
    *(Target(name, "enable", "ms", 1.03, "eager") for name in ("llama", "qwen3", "decode")),
    *(Target(name, "backend", "ms", 1.03, "compile") for name in _TRAINING),
]


class Verdict(NamedTuple):
    target: Target
    ours: float
    theirs: float

    @property
    def is_met(self) -> bool:
        return self.ours <= self.target.factor * self.theirs

    def __str__(self) -> str:
        workload, contender, figure, factor, peer = self.target
        ratio = f"{self.ours / self.theirs:.3f} of" if self.theirs else f"{self.ours} against"
        theirs = FORMATS[figure].format(self.theirs)
        return f"{workload}, {contender}: {ratio} {peer}'s {theirs} (target {factor:.2f})"


def verdicts(rows: list[Row]) -> Iterator[Verdict]:
    """On the targets that can be judged."""
    known = {(row["workload"], row["contender"]): row for row in rows}
    for target in TARGETS:
        pair = [known.get((target.workload, name), {}) for name in (target.contender, target.peer)]
        if all(target.figure in row for row in pair):
            yield Verdict(target, *[row[target.figure] for row in pair])


def show(row: Row) -> str:
    figures = [form.format(row[key]) for key, form in FORMATS.items() if key in row]
    return f"{row['workload']:<14}{row['contender']:<15}{', '.join(figures)}"
