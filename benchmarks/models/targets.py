"""What each contender must reach, and how results are shown."""

from typing import Any, NamedTuple

Row = dict[str, Any]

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
TARGETS = [
    *(Target(name, "patch", "ms", 0.96, "liger") for name in ("llama", "qwen3")),
    *(Target(name, "patch", "gib", 1.25, "liger") for name in ("llama", "qwen3")),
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


def show(rows: list[Row]) -> str:
    """The last row, and the targets that can be judged now that it has come."""
    row = rows[-1]
    figures = [form.format(row[key]) for key, form in FORMATS.items() if key in row]
    lines = [f"{row['workload']:<14}{row['contender']:<15}{', '.join(figures)}"]
    known = {other["contender"]: other for other in rows if other["workload"] == row["workload"]}
    for workload, contender, figure, factor, peer in TARGETS:
        if workload == row["workload"] and row["contender"] in (contender, peer):
            ours, theirs = (known.get(name, {}).get(figure) for name in (contender, peer))
            if ours is not None and theirs is not None:
                verdict = "ok" if ours <= factor * theirs else "MISS"
                ratio = f"{ours / theirs:.3f} of" if theirs else f"{ours} against"
                lines.append(
                    f"{verdict:>18} {contender}: {ratio} {peer}'s "
                    f"{FORMATS[figure].format(theirs)} (target {factor:.2f})"
                )
    return "\n".join(lines)
