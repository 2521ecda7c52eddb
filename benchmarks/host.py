"""What the host pays: per call, per new shape, for the import and for the first call."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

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


def host_us(*calls: Call) -> list[float]:
    """The median for each, measured in turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(times) for times in samples]


def calls() -> dict[str, tuple[Call, Call]]:
    """Ours and eager's."""
    ops = torch.ops.tileops
    x, long = torch.randn(8, 1024, device="cuda"), torch.randn(1, 2**22, device="cuda")
    wide = x.double()
    return {
        "sum": (lambda: ops.sum(x, [1]), lambda: torch.sum(x, [1])),
        "tileops.sum": (lambda: tileops.sum(x, 1), lambda: torch.sum(x, 1)),
        "sum, two launches": (lambda: ops.sum(long, [1]), lambda: torch.sum(long, [1])),
        "sum, declined": (lambda: ops.sum(wide, [1]), lambda: torch.sum(wide, [1])),
        "argmax": (lambda: ops.argmax(x, 1), lambda: torch.argmax(x, 1)),
        "var_mean": (lambda: ops.var_mean(x, [1]), lambda: torch.var_mean(x, [1])),
        "tileops.max": (lambda: tileops.max(x, 1), lambda: torch.max(x, 1)),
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
        ours, eager = host_us(*pair)
        print(f"{name:<28}{ours:>8.1f}{eager:>8.1f}")
    print(
        f"new shape: {new_shape_us(2**10):.0f} us, with two launches {new_shape_us(2**22):.0f} us"
    )
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            output = subprocess.check_output([sys.executable, "-c", FIRST_CALL, cache])
            imported, first = json.loads(output)
            print(f"{state} kernel cache: import {imported:.3f} s, first call {first:.3f} s")


if __name__ == "__main__":
    main()
