"""Finds the kernels that a user's script needs, by running it once without them."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from ..runtime import dry_run, launcher, registry
from ..runtime.geometry import Gpu
from ..runtime.plan import KernelSpec

ON_THE_CPU = (
    "There is no GPU, so the script's CPU tensors stand for a GPU's. "
    "Kernels that it needs only on CUDA, or under autocast, will be missed."
)


def kernels_for(command: Sequence[str], gpus: Sequence[Gpu]) -> list[tuple[KernelSpec, int]]:
    """With their architectures. `command` is the script's path, and then its arguments."""
    if not command or not Path(command[0]).is_file():
        given = repr(command[0]) if command else "nothing"
        raise ValueError(f"--script takes a Python file and its arguments, but got {given}")
    dry_run.current = noted = dry_run.DryRun(gpus)
    if not torch.cuda.device_count():  # Unlike `is_available`, this lets the script choose GPUs.
        print(ON_THE_CPU, file=sys.stderr)
        launcher.load(None, "CPU")
        registry.bind_all()
    elif not launcher.backend:
        raise ValueError(launcher.absence)
    if not _succeeds(command):
        raise ValueError(f"{command[0]} failed, so nothing was built")
    if not noted.kernels:
        raise ValueError(
            f"{command[0]} needs no kernel. With TILEOPS_LOG=1, each declined call says why. "
            "Calls in processes that the script starts are not seen"
        )
    return list(noted.kernels)


def _succeeds(command: Sequence[str]) -> bool:
    """Runs it as `python` would."""
    sys.argv = list(command)
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        with contextlib.chdir(Path.cwd()):  # The cache folder may be a relative path.
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        return stop.code in (None, 0)
    except Exception:
        traceback.print_exc()
        return False
    return True
