"""Loads the C++ launcher. Without it, every op runs eager."""

import ctypes
import warnings

import torch

from . import build

DRIVER = "libcuda.so.1"

backend: str | None = None
"""The dispatch key that the launcher serves, or None while it is not loaded."""
absence = "this machine has no NVIDIA driver, or PyTorch was built without CUDA"
"""Why it is not loaded."""
cuda_major: int | None = None
"""The newest CUDA whose kernels the driver runs, if there is a driver."""


def start() -> None:
    """Load the launcher if this machine could run a kernel. This does not initialise CUDA."""
    global absence
    if torch.version.cuda is None:
        return
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return
    try:
        load(DRIVER, "CUDA")
    except (OSError, RuntimeError) as error:
        absence = f"the launcher, which needs a C++20 compiler, could not be built: {error}"
        warnings.warn(f"tileops runs every op in eager, because {absence}", stacklevel=2)


def load(driver: str | None, dispatch_key: str) -> None:
    """Without a driver, no call may be given a plan. That is enough for a dry run."""
    global backend, cuda_major
    try:
        torch.ops.load_library(str(build.launcher_library()))
    except OSError:  # It is intact, but was built against another C or C++ library.
        torch.ops.load_library(str(build.launcher_library(rebuild=True)))
    if driver:
        version = ctypes.c_int()
        ctypes.CDLL(driver).cuDriverGetVersion(ctypes.byref(version))
        cuda_major = version.value // 1000
        torch.ops._tileops.open_driver(driver)
    backend = dispatch_key
