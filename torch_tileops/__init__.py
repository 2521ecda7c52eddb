"""PyTorch ops written as CuTeDSL kernels. Importing this registers `torch.ops.tileops.*`."""

from .explaining import explain
from .reductions.functions import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
    max,
    mean,
    min,
    nansum,
    prod,
    std,
    std_mean,
    sum,
    var,
    var_mean,
    vector_norm,
)
from .runtime.counters import stats
from .runtime.modes import Declined, mode

__version__ = "0.1.0"

__all__ = [
    "Declined",
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "explain",
    "logsumexp",
    "max",
    "mean",
    "min",
    "mode",
    "nansum",
    "prod",
    "stats",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
    "vector_norm",
]
