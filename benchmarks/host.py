"""What the host pays: per call, per new shape, for the import and for the first call."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

import torch_tileops as tileops

CALLS, ROUNDS = 300, 15
"""Few enough calls that the launch queue never fills."""

FIRST_CALL = """
import json, os, sys, time, torch
start = time.perf_counter()
import torch_tileops
imported = time.perf_counter() - start
os.environ["TILEOPS_CACHE_DIR"] = sys.argv[1]
x = torch.empty(1, 2**24, device="cuda")
start = time.perf_counter()
torch.ops.tileops.sum(x, [1])
torch.cuda.synchronize()
print(json.dumps([imported, time.perf_counter() - start]))
"""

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


def calls() -> dict[str, tuple[Call, Call]]:
    """Ours and eager's."""
    ops = torch.ops.tileops
    x, long = torch.randn(8, 1024, device="cuda"), torch.randn(1, 2**22, device="cuda")
    wide, half, row, turned = x.double(), x.bfloat16(), x[0], x.t()
    weight, target = half.repeat(8, 1), torch.zeros(8, dtype=torch.int64, device="cuda")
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
        "linear": (lambda: ops.linear(half, weight), lambda: F.linear(half, weight)),
        "softmax": (lambda: ops.softmax(x, 1), lambda: torch.softmax(x, 1)),
        "rms_norm": (lambda: ops.rms_norm(x, [1024], row), lambda: F.rms_norm(x, [1024], row)),
        "cross_entropy": (lambda: ops.cross_entropy(x, target), lambda: F.cross_entropy(x, target)),
    }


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
        "linear": lambda: F.linear(half, half),
    }


def new_shape_us(length: int) -> float:
    x = torch.randn(2, length + 8 * CALLS, device="cuda")
    times = []
    for view in [x[:, : length + 8 * i] for i in range(CALLS)]:
        start = time.perf_counter()
        torch.ops.tileops.sum(view, [1])
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def main() -> None:
    print(f"{'microseconds per call':<28}    ours   eager")
    for name, pair in calls().items():
        ours, eager = host_us(*[(call, nullcontext) for call in pair])
        print(f"{name:<28}{ours:>8.1f}{eager:>8.1f}")
    # Measured before any kernel of ATen's has been overridden.
    before = {name: host_us((call, nullcontext))[0] for name, call in plain_calls().items()}
    for name, call in plain_calls().items():
        (ours,) = host_us((call, tileops.enable))
        print(f"{f'enabled: {name}':<28}{ours:>8.1f}{before[name]:>8.1f}")
    short, long = new_shape_us(2**10), new_shape_us(2**22)
    print(f"new shape: {short:.0f} us, with two launches {long:.0f} us", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            output = subprocess.check_output([sys.executable, "-c", FIRST_CALL, cache])
            imported, first = json.loads(output)
            print(f"{state} kernel cache: import {imported:.3f} s, first call {first:.3f} s")


if __name__ == "__main__":
    main()
