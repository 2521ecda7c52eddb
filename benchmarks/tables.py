"""The tables of the docs, as Markdown, from the rows of a results file."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from .kernels import best_peer, by_kind, over_floor, peers_over_floor
from .models import targets
from .results import Results, Row
from .weak_spots import CAUSES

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
HEADLINES = (
    "argmax 1x128256 dim1 f32",
    "softmax 4096x50257 bf16",
    "cross_entropy fwd+bwd 8192x50257 bf16",
    "mlp fwd+bwd m8192 n3072 k1024 bf16",
    "head_loss fwd+bwd m4096 n151936 k1024 bf16",
    "moe fwd+bwd t8192 e128 top8 h2048 i768",
)


def table(head: Sequence[str], lines: Iterable[Sequence[object]], words: int = 0) -> str:
    """The first column and the last `words` hold text, and the others figures."""
    rule = ["---", *["--:"] * (len(head) - 1 - words), *["---"] * words]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (head, rule, *lines))


def peer_name(name: str) -> str:
    return PEER_NAMES.get(name, name)


def card_name(card: str) -> str:
    return card.split()[1]


def target_of(row: Row) -> float:
    """With only eager timed, the stricter of that run's and the one recorded with the case."""
    recorded = row["recorded_target"] if len(row["peers"]) == 1 else None
    return min(row["target"], recorded or row["target"])


def _judged(ours: float, target: float) -> list[str]:
    return [f"{ours:.1f}", f"{target:.1f}" if ours <= target else f"**{target:.1f}, missed**"]


def _best_peer(row: Row) -> list[str]:
    name = best_peer(row)
    return [f"{row['peers'][name]:.1f}", peer_name(name)]


def _kernels(title: str, rows: Iterable[Row]) -> str:
    lines = [
        [
            row["case"],
            *_judged(row["ours"], target_of(row)),
            f"{row['ours'] / row['floor']:.2f}",
            f"{row['peers']['eager']:.1f}",
            *_best_peer(row),
        ]
        for row in rows
    ]
    return table([title, "ours", "target", "over the floor", "eager", "best peer", ""], lines, 1)


def summary(results: Results) -> str:
    lines = []
    for card in results.cards():
        rows = results.of("cases", card) + results.of("neighbours", card)
        for kind, members in by_kind(rows).items():
            met = sum(row["ours"] <= target_of(row) for row in members)
            kinds = {"all" if len(row["peers"]) > 1 else "eager" for row in members}
            timed = " or ".join(sorted(kinds))
            means = f"{over_floor(members):.3f}", f"{peers_over_floor(members):.3f}"
            lines.append([f"{card_name(card)}, {kind}", f"{met} of {len(members)}", *means, timed])
    return table(["", "targets met", "ours", "the best peer", "peers timed"], lines, 1)


def cases(results: Results) -> str:
    def title(row: Row) -> str:
        return f"{row['group']}, {card_name(row['card'])}"

    groups = itertools.groupby(sorted(results.each("cases"), key=title), key=title)
    return "\n\n".join(itertools.starmap(_kernels, groups))


def misses(results: Results) -> str:
    """Those that the table of cases does not show."""
    parts = "neighbours", "row-curve", "matmul-curve"
    rows = [row for part in parts for row in results.each(part) if row["ours"] > target_of(row)]
    groups = itertools.groupby(rows, key=lambda row: card_name(row["card"]))
    return "\n\n".join(itertools.starmap(_kernels, groups)) or "None."


def weak_spots(results: Results) -> str:
    causes = {case.name: cause for case, cause in CAUSES}
    lines = [
        [
            row["case"],
            *[f"{time:.1f}" for time in (row["ours"], row["floor"], row["peers"]["eager"])],
            causes[row["case"]],
        ]
        for row in results.of("weak-spots")
    ]
    return table(["case", "ours", "floor", "eager", "cause"], lines, 1)


def backend(results: Results) -> str:
    lines = [
        [row["case"], f"{row['ours']:.1f}", f"{row['peers']['inductor']:.1f}"]
        for row in results.of("backend")
    ]
    return table(["case", "the backend", "`torch.compile`"], lines)


def host(results: Results) -> str:
    lines = [
        [r["case"], *_judged(r["ours"], r["target"]), f"{r['eager']:.1f}" if "eager" in r else ""]
        for r in results.each("host")
    ]
    return table(["call", "ours", "target", "eager"], lines)


def first_call(results: Results) -> str:
    lines = [
        [
            f"{peer_name(row['contender'])}, {row['cache']} cache",
            *[f"{1e3 * row[step]:.1f}" for step in ("import", "first", "second")],
        ]
        for row in results.of("first-call")
    ]
    return table(["ms", "import", "first call", "another shape"], lines)


def models(results: Results) -> str:
    rows = results.each("models")
    timed = {(row["workload"], row["contender"]): row for row in rows if "ms" in row}

    def cell(workload: str, way: str) -> str:
        memory = "" if workload.startswith(("decode", "sampling")) else ", {gib:.1f} GiB"
        row = timed.get((workload, way))
        return ("{ms:.3g} ms" + memory).format(**row) if row else ""

    ways = {way: name for way, name in WAYS.items() if any(way == key[1] for key in timed)}
    lines = [
        [name, *[cell(workload, way) for way in ways]]
        for workload, name in WORKLOAD_NAMES.items()
        if (workload, "eager") in timed
    ]
    verdicts = list(targets.verdicts(rows))
    missed = [f"- {verdict}" for verdict in verdicts if not verdict.is_met]
    count = f"{len(verdicts) - len(missed)} of {len(verdicts)} targets are met."
    listing = "\n\n".join([count + " Missed:", "\n".join(missed)]) if missed else count
    return table(["", *ways.values()], lines) + "\n\n" + listing


def training(results: Results) -> str:
    lines = [
        [WAYS[row["contender"]], f"{row['result']:.2f}", f"{row['distance']:.5f}"]
        for row in results.of("models")
        if "distance" in row
    ]
    return table(["in bf16", "last loss", "mean distance from the f32 curve"], lines)


def headlines(results: Results) -> str:
    rows = {row["case"]: row for row in results.each("cases")}
    lines = [
        [
            row["case"],
            f"{row['ours']:.1f}",
            f"{row['peers']['eager']:.1f}",
            *_best_peer(row),
            card_name(row["card"]),
        ]
        for row in map(rows.__getitem__, HEADLINES)
    ]
    return table(["GPU µs", "ours", "eager", "best peer timed", "", "card"], lines, 2)


TABLES: dict[str, Callable[[Results], str]] = {
    function.__name__: function
    for function in (
        *(summary, cases, misses, weak_spots, backend),
        *(host, first_call, models, training, headlines),
    )
}
