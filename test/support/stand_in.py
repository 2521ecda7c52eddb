"""Drives the real launcher with CPU tensors, against a driver that only records.

Binding cannot be undone, so `connect` belongs in a process of its own.
"""

import ctypes
import json
import subprocess
from pathlib import Path

from torch_tileops.runtime import build, geometry, launcher, registry


def build_driver(folder):
    library = Path(folder, "stand_in.so")
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(
        [*build.compiler_command(), "-shared", "-fPIC", source, "-o", library], check=True
    )
    return library


class Driver:
    def __init__(self, library):
        self._library = ctypes.CDLL(library)
        self._library.take_record.restype = ctypes.c_char_p

    def launches(self):
        """Those since the last call."""
        return [json.loads(line) for line in self._library.take_record().splitlines()]

    def fail(self, step, status=1):
        ctypes.c_int.in_dll(self._library, f"{step}_status").value = status

    def limit_clusters(self, size):
        ctypes.c_int.in_dll(self._library, "largest_cluster").value = size

    def has_context(self):
        """Whether one is current in this thread."""
        self._library.has_context.restype = ctypes.c_bool
        return self._library.has_context()


def connect(library, arch=90):
    gpu = geometry.TYPICAL_GPUS[max(arch, 80)]._replace(arch=arch)
    geometry.installed_gpu = lambda index: gpu
    launcher.load(library, "CPU")
    registry.bind_all()
    return Driver(library)
