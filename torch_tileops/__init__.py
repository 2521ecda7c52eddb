"""PyTorch ops written as CuTeDSL kernels. Importing this registers `torch.ops.tileops.*`."""

from . import explaining
from .explaining import explain
from .functions import *
from .runtime.counters import stats
from .runtime.modes import Declined, mode

__version__ = "0.1.0"

__all__ = ["Declined", "explain", "mode", "stats"]
__all__ += explaining.NAMES
