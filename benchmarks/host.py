"""What the host pays: for each call, and for each new shape."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import torch_tileops as tileops

from .results import Row

CALLS, ROUNDS = 300, 15
"""Few enough calls that the launch queue never fills."""

SERVED_US, DECLINED_US, FURTHER_LAUNCH_US = 2, 5, 3
"""What a call may cost beyond eager's."""
NEW_SHAPE_US = 150
TRAINING = 1.15
"""The ratio to eager that a forward and its backward may cost."""

Call = Callable[[], object]
Setting = Callable[[], AbstractContextManager[object]]


def host_us(*contenders: tuple[Call, Setting]) -> list[float]:
    """The median for each, measured in turns."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for (call, setting), times in zip(contenders, samples, strict=True):
            with setting():
                call()
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                times.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(times) for times in samples]


@tileops.pointwise
def six_ops(a: Tensor, b: Tensor) -> Tensor:
    return torch.tanh(a * b + 1) * torch.sigmoid(a - b)


@tileops.fuse
def scaled_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * x / x.square().mean(-1, keepdim=True).add(1e-6).sqrt()


def calls() -> dict[str, tuple[Call, Call]]:
    """Ours and eager's."""
    ops = torch.ops.tileops
    x, long = torch.randn(8, 1024, device="cuda"), torch.randn(1, 2**22, device="cuda")
    wide, half, row, turned = x.double(), x.bfloat16(), x[0], x.t()
    weight, target = half.repeat(8, 1), torch.zeros(8, dtype=torch.int64, device="cuda")
    square = half.repeat(128, 1)
    return {
        "sum": (lambda: ops.sum(x, [1]), lambda: torch.sum(x, [1])),
        "tileops.sum": (lambda: tileops.sum(x, 1), lambda: torch.sum(x, 1)),
        "sum, two launches": (lambda: ops.sum(long, [1]), lambda: torch.sum(long, [1])),
        "sum, declined": (lambda: ops.sum(wide, [1]), lambda: torch.sum(wide, [1])),
        "argmax": (lambda: ops.argmax(x, 1), lambda: torch.argmax(x, 1)),
        "contiguous": (lambda: tileops.contiguous(turned), lambda: turned.contiguous()),
        "exp": (lambda: ops.exp(x), lambda: torch.exp(x)),
        "tileops.mul by a number": (lambda: tileops.mul(x, 3.0), lambda: torch.mul(x, 3.0)),
        "six fused ops, against one": (lambda: six_ops(x, x), lambda: torch.add(x, x)),
        "linear": (lambda: ops.linear(half, square), lambda: F.linear(half, square)),
        "linear, declined": (lambda: ops.linear(half, weight), lambda: F.linear(half, weight)),
        "softmax": (lambda: ops.softmax(x, 1), lambda: torch.softmax(x, 1)),
        "rms_norm": (lambda: ops.rms_norm(x, [1024], row), lambda: F.rms_norm(x, [1024], row)),
        "a fused norm, against rms_norm": (
            lambda: scaled_norm(x, row),
            lambda: F.rms_norm(x, [1024], row),
        ),
        "cross_entropy": (lambda: ops.cross_entropy(x, target), lambda: F.cross_entropy(x, target)),
    }


def training_calls() -> dict[str, tuple[Call, Call]]:
    """Forward and backward: ours, and eager's."""
    x, y = (torch.randn(8, 1024, device="cuda") for _ in range(2))
    x, y, row = (each.requires_grad_() for each in (x, y, x[0].clone()))
    target = torch.zeros(8, dtype=torch.int64, device="cuda")

    def step(function: Callable[..., Tensor], *args: Tensor) -> Call:
        seed = torch.ones_like(function(*args))
        return lambda: torch.autograd.grad(function(*args), args, seed)

    def norm(module: Any) -> Callable[..., Tensor]:
        return lambda x, row: module.rms_norm(x, [1024], row)

    def loss(module: Any) -> Callable[..., Tensor]:
        return lambda x: module.cross_entropy(x, target)

    pairs: dict[str, tuple[Any, ...]] = {
        "silu": (tileops.silu, F.silu, x),
        "mul": (tileops.mul, torch.mul, x, y),
        "six fused ops, against mul": (six_ops, torch.mul, x, y),
        "softmax": (partial(tileops.softmax, dim=1), partial(torch.softmax, dim=1), x),
        "rms_norm": (norm(tileops), norm(F), x, row),
        "a fused norm, against rms_norm": (scaled_norm, norm(F), x, row),
        "cross_entropy": (loss(tileops), loss(F), x),
    }
    return {name: (step(a, *args), step(b, *args)) for name, (a, b, *args) in pairs.items()}


def plain_calls() -> dict[str, Call]:
    """What `enable` serves, and what it passes on."""
    x = torch.randn(8, 1024, device="cuda")
    wide, half, turned = x.double(), x.bfloat16(), x.t()
    return {
        "sum": lambda: x.sum(1),
        "sum, declined": lambda: wide.sum(1),
        "contiguous": lambda: turned.contiguous(),
        "add, declined": lambda: x + x,
        "softmax": lambda: torch.softmax(x, 1),
        "linear, declined": lambda: F.linear(half, half),
    }


def new_shapes() -> dict[str, tuple[Callable[[Tensor], object], list[Tensor]]]:
    """For each family, a function and inputs that it has no plan for."""
    ops, counts = torch.ops.tileops, range(9, 9 + CALLS)
    x = torch.randn(counts.stop, 1024, dtype=torch.bfloat16, device="cuda")
    long = torch.randn(2, 2**22 + 8 * counts.stop, device="cuda")
    row, few, rows = x[0], x[:8], [x[:count] for count in counts]
    weights = torch.randn(512 + 8 * counts.stop, 1024, dtype=x.dtype, device="cuda")
    return {
        "sum": (lambda x: ops.sum(x, [1]), rows),
        "sum, two launches": (
            lambda x: ops.sum(x, [1]),
            [long[:, : 2**22 + 8 * count] for count in counts],
        ),
        "exp": (ops.exp, rows),
        "add of a row": (lambda x: ops.add(x, row), rows),
        "cast": (lambda x: tileops.cast(x, torch.float32), rows),
        "contiguous": (tileops.contiguous, [x.t() for x in rows]),
        "linear": (lambda w: ops.linear(few, w), [weights[: 512 + 8 * n] for n in counts]),
        "softmax": (lambda x: ops.softmax(x, 1), rows),
        "rms_norm": (lambda x: ops.rms_norm(x, [1024], row), rows),
    }


def new_shape_us(function: Callable[[Tensor], object], inputs: list[Tensor]) -> float:
    times = []
    for x in inputs:
        start = time.perf_counter()
        function(x)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def _row(name: str, ours: float, eager: float) -> Row:
    allowed = DECLINED_US if "declined" in name else SERVED_US
    allowed += FURTHER_LAUNCH_US * ("two launches" in name)
    return {"case": name, "ours": ours, "eager": eager, "target": eager + allowed}


def _rows() -> Iterator[Row]:
    for name, pair in calls().items():
        yield _row(name, *host_us(*[(call, nullcontext) for call in pair]))
    for name, pair in training_calls().items():
        ours, eager = host_us(*[(call, nullcontext) for call in pair])
        yield {"case": f"fwd+bwd: {name}", "ours": ours, "eager": eager, "target": TRAINING * eager}
    for name, case in new_shapes().items():
        yield {"case": f"new shape: {name}", "ours": new_shape_us(*case), "target": NEW_SHAPE_US}
    # Measured before any kernel of ATen's has been overridden.
    before = {name: host_us((call, nullcontext))[0] for name, call in plain_calls().items()}
    for name, call in plain_calls().items():
        yield _row(f"enable(): {name}", host_us((call, tileops.enable))[0], before[name])


def measure() -> list[Row]:
    return list(_rows())


def show(row: Row) -> str:
    verdict = "ok" if row["ours"] <= row["target"] else "MISS"
    return f"{row['case']:<48}{row['ours']:>8.1f} us, target {row['target']:.1f} {verdict}"
