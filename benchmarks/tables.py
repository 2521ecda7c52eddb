"""The tables of the docs, as Markdown, from the rows of a results file."""

import itertools
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence

from .kernels import best_peer, target_of
from .models import targets
from .results import Results, Row

PEER_NAMES = {
    "inductor": "Inductor",
    "inductor-tuned": "tuned Inductor",
    "liger": "Liger",
    "cublaslt": "cuBLASLt",
}
WAYS = {
    "eager": "eager",
    "liger": "Liger",
    "enable": "`enable()`",
    "patch": "`patch`",
    "patch+enable": "`patch` and `enable()`",
    "compile": "`torch.compile`",
    "backend": "the `tileops` backend",
    "patch+compile": "`patch` and `torch.compile`",
}
WORKLOAD_NAMES = {
    "llama": "Llama",
    "qwen3": "Qwen3",
    "gpt2": "GPT-2",
    "lora": "LoRA",
    "decode": "decoding",
    "decode-graph": "decoding from a graph",
    "llama-step": "Llama step",
    "qwen3-step": "Qwen3 step",
    "moe-step": "MoE step",
    "bert-step": "BERT step",
    "vit-step": "ViT step",
    "unet-step": "UNet step",
    "sampling": "sampling",
}
BASIC_GROUPS = {"copies", "elementwise", "few-row reductions", "other reductions", "matmul"}
BASIC_GROUPS |= {"row-wise, forward", "row-wise, forward and backward"}
HOST_KINDS = {"new shape": "a new shape", "fwd+bwd": "forward and backward"}
HOST_KINDS |= {"declined": "declined", "": "served"}
"""By the first of these words that a call's name has."""
HEADLINES = (
    "argmax 1x128256 dim1 f32",
    "softmax 4096x50257 bf16",
    "cross_entropy fwd+bwd 8192x50257 bf16",
    "modulate fwd+bwd 32768x1152 bf16",
    "mlp fwd+bwd m8192 n3072 k1024 bf16",
    "head_loss fwd+bwd m4096 n151936 k1024 bf16",
    "moe fwd+bwd t8192 e128 top8 h2048 i768",
    "sample 16x128256 f32 top_k 0 top_p 0.9",
)


def table(head: Sequence[str], lines: Iterable[Sequence[object]], words: int = 0) -> str:
    """The first column and the last `words` hold text, and the others figures."""
    rule = ["---", *["--:"] * (len(head) - 1 - words), *["---"] * words]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (head, rule, *lines))


def peer_name(name: str) -> str:
    return PEER_NAMES.get(name, name)


def _best(row: Row) -> float:
    return float(row["peers"][best_peer(row)])


def _best_peer(row: Row) -> list[str]:
    return [f"{_best(row):.1f}", peer_name(best_peer(row))]


def _met(rows: Sequence[Row], target: Callable[[Row], float] = target_of) -> str:
    return f"{sum(row['ours'] <= target(row) for row in rows)} of {len(rows)}"


def _over_floor(rows: Sequence[Row], time: Callable[[Row], float]) -> str:
    return f"{statistics.geometric_mean(time(row) / row['floor'] for row in rows):.2f}"


def _by_group(rows: Iterable[Row]) -> dict[str, list[Row]]:
    group = operator.itemgetter("group")
    return {name: list(own) for name, own in itertools.groupby(sorted(rows, key=group), group)}


def cases(results: Results) -> str:
    rows = results.of("cases")
    listed = [row for row in rows if not row["extra"]]
    groups: dict[str, list[Row]] = {}
    for title, is_basic in (("basic ops", True), ("fused functions and layers", False)):
        members = [row for row in listed if (row["group"] in BASIC_GROUPS) == is_basic]
        groups |= {f"**{title}**": members} | _by_group(members)
    groups["**extra cases**"] = [row for row in rows if row["extra"]]
    times: dict[str, Callable[[Row], float]] = {
        "ours": lambda row: row["ours"],
        "best peer": _best,
        "eager": lambda row: row["peers"]["eager"],
        "ours, apart": lambda row: row["apart"][0],
        "best peer, apart": lambda row: row["apart"][1],
    }
    lines = [
        [title, _met(own), sum(not row["served"] for row in own)]
        + [_over_floor(own, time) for time in times.values()]
        for title, own in groups.items()
    ]
    return table(["", "targets met", "declined", *times], lines)


def misses(results: Results) -> str:
    lines = [
        [row["case"], *[f"{x:.1f}" for x in (row["ours"], target_of(row))], *_best_peer(row)]
        for row in results.of("cases")
        if row["ours"] > target_of(row)
    ]
    return table(["µs", "ours", "target", "best peer", ""], lines, 1)


def other_shapes(results: Results) -> str:
    groups = {"neighbours": results.of("neighbours"), "points of the plots": results.of("curves")}
    lines = []
    for title, rows in (groups | _by_group(results.of("random") + results.of("backend"))).items():
        served = [row for row in rows if row["served"]]
        slower = [row for row in served if row["ours"] > 1.03 * _best(row) + 0.3]
        mean = statistics.geometric_mean(row["ours"] / _best(row) for row in rows)
        worst = max(served, key=lambda row: row["ours"] / _best(row))
        named = f"{worst['case']}: {worst['ours']:.1f} µs for {_best(worst):.1f}"
        lines.append([title, f"{mean:.2f}", f"{len(served)} of {len(rows)}", len(slower), named])
    head = ["", "over the best peer", "served", "slower", "the worst of those served"]
    return table(head, lines, 1)


def host(results: Results) -> str:
    def kind(row: Row) -> str:
        return next(name for word, name in HOST_KINDS.items() if word in row["case"])

    def span(rows: Sequence[Row], key: str) -> str:
        figures = [row[key] for row in rows if key in row]
        return f"{min(figures):.1f} to {max(figures):.1f}" if figures else ""

    lines = []
    for name in reversed(HOST_KINDS.values()):
        rows = [row for row in results.of("host") if kind(row) == name]
        missed = [
            f"{row['case'].rpartition(': ')[2]}: {row['ours']:.1f} for {row['target']:.1f}"
            for row in rows
            if row["ours"] > row["target"]
        ]
        met = _met(rows, operator.itemgetter("target"))
        lines.append([name, span(rows, "ours"), span(rows, "eager"), met, "; ".join(missed)])
    return table(["µs", "ours", "eager", "targets met", "missed"], lines, 1)


def first_call(results: Results) -> str:
    rows = {(row["contender"], row["cache"]): row for row in results.of("first-call")}
    columns = [("warm", "import"), *itertools.product(("cold", "warm"), ("first", "second"))]
    lines = [
        [peer_name(name), *[f"{1e3 * rows[name, cache][step]:.1f}" for cache, step in columns]]
        for name, state in rows
        if state == "warm"
    ]
    head = [f"{step}, {cache}" for cache in ("cold", "warm") for step in ("first", "another shape")]
    return table(["ms", "import", *head], lines)


def models(results: Results) -> str:
    rows = results.of("models")
    timed = {(row["workload"], row["contender"]): row for row in rows if "ms" in row}

    def cell(workload: str, way: str) -> str:
        memory = "" if workload.startswith(("decode", "sampling")) else ", {gib:.1f} GiB"
        row = timed.get((workload, way))
        return ("{ms:.3g} ms" + memory).format(**row) if row else ""

    ways = {way: name for way, name in WAYS.items() if any(way == key[1] for key in timed)}
    lines = [
        [name, *[cell(workload, way) for way in ways]]
        for workload, name in WORKLOAD_NAMES.items()
        if any((workload, way) in timed for way in ways)
    ]
    verdicts = list(targets.verdicts(rows))
    missed = [f"- {verdict}" for verdict in verdicts if not verdict.is_met]
    count = f"{len(verdicts) - len(missed)} of {len(verdicts)} targets are met."
    listing = "\n\n".join([count + " Missed:", "\n".join(missed)]) if missed else count
    return table(["", *ways.values()], lines) + "\n\n" + listing


def training(results: Results) -> str:
    rows = {row["contender"]: row for row in results.of("models") if "distance" in row}
    return "Its mean distance from the f32 loss is {:.5f} with `patch`, and {:.5f} without.".format(
        *[rows[way]["distance"] for way in ("patch", "eager")]
    )


def headlines(results: Results) -> str:
    rows = {row["case"]: row for row in results.of("cases") if row["served"]}
    lines = [
        [row["case"], f"{row['auto']:.1f}", f"{row['peers']['eager']:.1f}", *_best_peer(row)]
        for row in map(rows.__getitem__, HEADLINES)
    ]
    return table(["GPU µs", "ours", "eager", "best peer", ""], lines, 1)


def steps(results: Results) -> str:
    times = {(row["workload"], row["contender"]): row.get("ms") for row in results.of("models")}
    ways = "patch+enable", "compile", "eager"
    lines = [
        [name.removesuffix(" step"), *[f"{times[workload, way]:.1f}" for way in ways]]
        for workload, name in WORKLOAD_NAMES.items()
        if workload.endswith("step") and all(times.get((workload, way)) for way in ways)
    ]
    return table(["ms for a training step", *[WAYS[way] for way in ways]], lines)


TABLES: dict[str, Callable[[Results], str]] = {
    function.__name__: function
    for function in (
        *(cases, misses, other_shapes, host, first_call),
        *(models, training, headlines, steps),
    )
}
