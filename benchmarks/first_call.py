"""How long a new process waits for its first softmax, and then for one of another shape."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from .results import Row

IMPORTS = {
    "tileops": "import torch_tileops; softmax = lambda x: torch_tileops.softmax(x, -1)",
    "fuse": "import torch_tileops; softmax = torch_tileops.fuse(lambda x: torch.softmax(x, -1))",
    "inductor": "softmax = torch.compile(lambda x: torch.softmax(x, -1), dynamic=False)",
    "quack": "from quack import softmax",
    "liger": "from liger_kernel.transformers.functional import liger_softmax as softmax",
}
PEERS_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "QUACK_CACHE_DIR")

PROCESS = """
import json, os, sys, time, torch

def timed(code):
    start = time.perf_counter()
    exec(code, globals())
    torch.cuda.synchronize()
    return time.perf_counter() - start

x, y = (torch.randn(4096, n, dtype=torch.bfloat16, device="cuda") for n in (4096, 6144))
imported = timed(sys.argv[1])
os.environ["TILEOPS_CACHE_DIR"] = sys.argv[2]  # The launcher is loaded, so only kernels are cold.
print(json.dumps([imported, timed("softmax(x)"), timed("softmax(y)")]))
"""


def _cold_and_warm(name: str) -> list[Row]:
    """On an empty cache, and then on what that process left there."""
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", PROCESS, IMPORTS[name], cache]
        environment = os.environ | dict.fromkeys(PEERS_CACHES, cache)
        for state in ("cold", "warm"):
            process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
            if process.returncode:  # It has said why. The others are still worth timing.
                break
            seconds = json.loads(process.stdout.splitlines()[-1])
            row = {"case": f"{name} {state}", "contender": name, "cache": state}
            rows.append(row | dict(zip(("import", "first", "second"), seconds, strict=True)))
    return rows


def measure() -> list[Row]:
    with ThreadPoolExecutor() as pool:
        return [row for found in pool.map(_cold_and_warm, IMPORTS) for row in found]


def show(row: Row) -> str:
    form = "{case:<16}import {import:.3f} s, first {first:.3f} s, second {second:.4f} s"
    return form.format(**row)
