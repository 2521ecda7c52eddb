"""The reductions' merge kernel, with a trait of this family."""

from ..reductions import kernel_merge
from ..reductions.contract import Config
from ..runtime.compiler import Program
from . import traits


def program(config: Config, arch: int) -> Program:
    trait = getattr(traits, config.trait)(len(config.outputs))
    return kernel_merge.program(config._replace(trait=trait), arch)
