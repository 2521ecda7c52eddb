"""Run a few ops, check them against eager, and show their routes and speed."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from .. import functions
from ..explaining import explain
from ..runtime import launcher, modes

CALLS, REPLAYS = 10, 5


class Example(NamedTuple):
    op: str
    eager: Callable[..., Any]
    shapes: tuple[tuple[int, int], ...]
    dtype: torch.dtype
    options: dict[str, Any]

    def inputs(self, device: str, longest: int | None = None) -> list[torch.Tensor]:
        shapes = [[min(size, longest or size) for size in shape] for shape in self.shapes]
        return [torch.randn(shape, dtype=self.dtype, device=device) for shape in shapes]

    def __str__(self) -> str:
        shapes = ", ".join(f"{rows}x{columns}" for rows, columns in self.shapes)
        return f"{self.op} {shapes} {str(self.dtype).removeprefix('torch.')}"


EXAMPLES = (
    Example("sum", torch.sum, ((1, 2**20),), torch.float32, {"dim": 1}),
    Example("argmax", torch.argmax, ((1, 128256),), torch.float32, {"dim": 1}),
    Example("var_mean", torch.var_mean, ((8, 2**22),), torch.bfloat16, {"dim": 1}),
    Example("softmax", torch.softmax, ((1, 128256),), torch.float32, {"dim": 1}),
    Example("swiglu", lambda a, b: F.silu(a) * b, ((4096, 14336),) * 2, torch.bfloat16, {}),
    Example("linear", F.linear, ((2048, 768), (50257, 768)), torch.bfloat16, {}),
)


def run() -> int:
    torch.manual_seed(0)
    if torch.cuda.is_available() and launcher.backend:
        print(f"{torch.cuda.get_device_name()}: GPU time per call, with warm caches")
        for example in EXAMPLES:
            _show_speed(example)
        return 0
    print("There is no GPU to run kernels on, so the ops run in eager, on small inputs.")
    print("Each shows the kernels that were compiled for its full size on an H100.")
    for example in EXAMPLES:
        _show_kernels(example)
    return 0


def _check(example: Example, inputs: list[torch.Tensor]) -> None:
    ours = getattr(functions, example.op)(*inputs, **example.options)
    torch.testing.assert_close(
        ours, example.eager(*inputs, **example.options), rtol=0.02, atol=0.01
    )


def _show_speed(example: Example) -> None:
    inputs = example.inputs("cuda")
    _check(example, inputs)
    route = explain(example.op, *inputs, **example.options).route or "eager"
    ours = _microseconds(lambda: getattr(functions, example.op)(*inputs, **example.options))
    eager = _microseconds(lambda: example.eager(*inputs, **example.options))
    times = f"{ours:>8.1f} us, eager {eager:>7.1f} us, speed-up {eager / ours:.1f}x"
    print(f"{example!s:<40} correct, route {route:<8}{times}")


def _show_kernels(example: Example) -> None:
    with modes.mode("eager"):
        _check(example, example.inputs("cpu", longest=256))
    with modes.mode("auto"):
        explanation = explain(example.op, *example.inputs("meta"), arch="sm_90", **example.options)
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
