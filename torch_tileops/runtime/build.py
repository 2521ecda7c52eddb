"""Finds or builds the C++ launcher for the installed PyTorch."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import store

PACKAGE = Path(__file__).parents[1]
FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")


def launcher_library(rebuild: bool = False) -> Path:
    """The cache's copy, or else the one from install time. Failing both, it is built and cached."""
    sources = _sources()
    made_from = (torch.__version__, torch.version.git_version, platform.machine(), *FLAGS)
    texts = [path.read_bytes() for path in sorted(sources.glob("*.[ch]*"))]
    name = f"launcher-{store.fingerprint([repr(made_from).encode(), *texts])}.so"
    for path in () if rebuild else (store.folder() / name, PACKAGE / name):
        # The loader ignores the digest at the file's end, but dies on a file that is cut short.
        if store.read(path) is not None:
            return path
    print("tileops: building the launcher for this PyTorch, once (about 25 s)", file=sys.stderr)
    return store.write(name, _compile(sources / "launcher.cpp"))


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _sources() -> Path:
    """`csrc/` is inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"


def _compile(source: Path) -> bytes:
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as work:
        library = Path(work, "launcher.so")
        command = [*compiler_command(), *FLAGS, str(source)]
        command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-ldl"]
        done = subprocess.run([*command, "-o", str(library)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
        return library.read_bytes()
