"""What the tests of every family share."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from torch_tileops.runtime import launcher

ROOT = Path(__file__).parents[2]
FLOATS = (torch.float16, torch.bfloat16, torch.float32)

KERNEL_DEVICE = launcher.backend.lower() if launcher.backend else None
if torch.cuda.device_count():  # Unlike `is_available`, this still allows a fork.
    assert KERNEL_DEVICE, launcher.absence
elif KERNEL_DEVICE == "cuda":
    KERNEL_DEVICE = None  # A driver, but no visible GPU.


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def meta(*shape, dtype=torch.bfloat16, offset=0):
    """A tensor for `explain`, `offset` elements past an aligned address."""
    count = torch.Size(shape).numel()
    return torch.empty(count + offset, dtype=dtype, device="meta")[offset:].view(shape)


def offset_copy(x, offset, fill=None):
    """A contiguous copy that starts `offset` elements into a buffer, with `fill` around it.

    By default that is NaN, so that a read outside the tensor spoils the result.
    """
    if fill is None:
        fill = torch.nan if x.is_floating_point() else 1
    buffer = torch.full((32 + offset + x.numel() + 32,), fill, dtype=x.dtype, device=x.device)
    return buffer[32 + offset : -32].view(x.shape).copy_(x)


def start_python(code, **env):
    path = os.pathsep.join([str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": path} | {key: str(value) for key, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return re.sub(r"tileops: compiling kernels.*\n", "", output)  # That depends on the clock.


def run_python(code, **env):
    """Run code in a new process, which must succeed, and return all that it printed."""
    return output_of(start_python(code, **env))
