"""Run a few ops and fused functions, check them against eager, and show their routes and speed."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from .. import functions
from ..explaining import explain
from ..fuse import fuse
from ..integrations.patching import patch
from ..runtime import launcher, modes

CALLS, REPLAYS = 10, 5
BF16 = torch.bfloat16


class Example(NamedTuple):
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    shapes: tuple[tuple[int, int], ...]
    dtype: torch.dtype
    options: dict[str, Any]

    def inputs(self, device: str, longest: int | None = None) -> list[torch.Tensor]:
        shapes = [[min(size, longest or size) for size in shape] for shape in self.shapes]
        return [torch.randn(shape, dtype=self.dtype, device=device) for shape in shapes]

    def __str__(self) -> str:
        shapes = ", ".join(f"{rows}x{columns}" for rows, columns in self.shapes)
        return f"{self.ours.__name__} {shapes} {str(self.dtype).removeprefix('torch.')}"


def entropy(logits: torch.Tensor) -> torch.Tensor:
    log_p = logits.float().log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def gelu_layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight) / 32)


EXAMPLES = (
    Example(functions.sum, torch.sum, ((1, 2**20),), torch.float32, {"dim": 1}),
    Example(functions.argmax, torch.argmax, ((1, 128256),), torch.float32, {"dim": 1}),
    Example(functions.var_mean, torch.var_mean, ((8, 2**22),), BF16, {"dim": 1}),
    Example(functions.softmax, torch.softmax, ((1, 128256),), torch.float32, {"dim": 1}),
    Example(functions.swiglu, lambda a, b: F.silu(a) * b, ((4096, 14336),) * 2, BF16, {}),
    Example(functions.linear, F.linear, ((2048, 768), (50257, 768)), BF16, {}),
    Example(fuse(entropy), entropy, ((4096, 50257),), BF16, {}),
    Example(fuse(gelu_layer), gelu_layer, ((8192, 768), (3072, 768)), BF16, {}),
)


class Model(nn.Module):
    """It knows nothing of us."""

    def __init__(self, width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)
        self.mlp = nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.mlp(self.norm(x))), target)


def run() -> int:
    torch.manual_seed(0)
    if torch.cuda.is_available() and launcher.backend:
        print(f"{torch.cuda.get_device_name()}: GPU time per call, with warm caches")
        for example in EXAMPLES:
            _show_speed(example)
        _show_patch("cuda")
        return 0
    print("There is no GPU to run kernels on, so the ops run in eager, on small inputs.")
    print("Each shows the kernels that were compiled for its full size on an H100.")
    for example in EXAMPLES:
        _show_kernels(example)
    with modes.mode("eager"):
        _show_patch("cpu")
    return 0


def _show_patch(device: str) -> None:
    with torch.device(device):
        model, inputs = Model(), (torch.randn(32, 64), torch.randint(1000, (32,)))
    expected, report = model(*inputs), patch(model)
    torch.testing.assert_close(model(*inputs), expected)
    print(f"\npatch of a small model: the loss is the same\n{report}")


def _check(example: Example, inputs: list[torch.Tensor]) -> None:
    ours = example.ours(*inputs, **example.options)
    torch.testing.assert_close(
        ours, example.eager(*inputs, **example.options), rtol=0.02, atol=0.01
    )


def _show_speed(example: Example) -> None:
    inputs = example.inputs("cuda")
    _check(example, inputs)
    route = explain(example.ours, *inputs, **example.options).route or "eager"
    ours = _microseconds(lambda: example.ours(*inputs, **example.options))
    eager = _microseconds(lambda: example.eager(*inputs, **example.options))
    times = f"{ours:>8.1f} us, eager {eager:>7.1f} us, speed-up {eager / ours:.1f}x"
    print(f"{example!s:<40} correct, route {route:<8}{times}")


def _show_kernels(example: Example) -> None:
    with modes.mode("eager"):
        _check(example, example.inputs("cpu", longest=256))
    with modes.mode("auto"):
        explanation = explain(
            example.ours, *example.inputs("meta"), arch="sm_90", **example.options
        )
    print(f"\n{example}: correct in eager\n{explanation}")
    try:
        print(f"  compiled to {len(explanation.ptx().splitlines())} lines of PTX")
    except ImportError as error:
        print(f"  not compiled: {error}")


def _microseconds(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # The timed replay queues behind this one, so no launch gap is timed.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(times)
