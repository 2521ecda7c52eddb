"""The reductions' merge kernel, for a loss that is divided by the sum of its rows' weights."""

from ..reductions import kernel_merge
from ..reductions.contract import Config
from ..runtime.compiler import Program
from .traits import WeightedMeanOps


def program(config: Config, arch: int) -> Program:
    return kernel_merge.program(config._replace(trait=WeightedMeanOps()), arch)
