"""PyTorch ops written as CuTeDSL kernels. Importing this registers `torch.ops.tileops.*`."""

from . import explaining, nn
from .explaining import explain
from .functions import *
from .fuse import fuse, pointwise
from .integrations.backend import backend
from .integrations.patching import patch, unpatch
from .integrations.switch import disable, enable
from .runtime.counters import stats
from .runtime.modes import Declined, mode

__version__ = "0.1.0"

__all__ = [
    "Declined",
    "backend",
    "disable",
    "enable",
    "explain",
    "fuse",
    "mode",
    "nn",
    "patch",
    "pointwise",
    "stats",
    "unpatch",
]
__all__ += explaining.NAMES
