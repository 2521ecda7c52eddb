"""What a benchmark case is, and the floor and the target that it is judged by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

LAUNCH_US = 1.5
BYTES_PER_US = 3.15e6
FLOPS_PER_US = 800e6
"""The three were measured on an H100 80GB."""

SHORT_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}

Function = Callable[..., Any]
Shape = tuple[int, ...]


class Ceilings(NamedTuple):
    bytes_per_us: float
    flops_per_us: float


H100 = Ceilings(BYTES_PER_US, FLOPS_PER_US)


class Margins(NamedTuple):
    """A target is the lesser of `peer` x the best peer + 0.2 us, and `floor` x the floor + `us`."""

    peer: float
    floor: float
    us: float


class Recipe(NamedTuple):
    """How to make a case again, in another shape or in another of `dtypes`."""

    make: Callable[[Any, torch.dtype], "Case"]
    shape: Shape
    dtype: torch.dtype
    dtypes: tuple[torch.dtype, ...] = tuple(SHORT_NAMES)


def label(shape: Shape, dtype: torch.dtype) -> str:
    is_power = len(shape) == 1 and shape[0].bit_count() == 1
    sizes = f"2^{shape[0].bit_length() - 1}" if is_power else "x".join(map(str, shape))
    return f"{sizes} {SHORT_NAMES[dtype]}"


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    inputs: Callable[[str], tuple[torch.Tensor, ...]]
    """Draws the arguments on a device. Those that require a gradient get one in the timing."""
    ours: Function
    eager: Function
    recorded_target: float | None = None
    """The target with every peer timed, on an H100 80GB under torch 2.11."""
    bytes_moved: int | None = None
    """By default, every input and every output once."""
    flops: int = 0
    peers: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    """Libraries by name. Each entry imports its library and returns the function to time."""
    few_rows: bool = False
    """Lets tuned Inductor use cooperative reductions."""
    is_compilable: bool = True
    """If not, Inductor would only call eager's kernels, after a long trace."""
    recipe: Recipe | None = None
    neighbour_of: "Case | None" = None
    margins: Margins | None = None
    """By default, those of a plain product or of a memory-bound op."""
    comparable: Function | None = None
    """Where right results may differ: `comparable(result, *inputs)` is checked in their place."""
    layout: torch.memory_format = torch.preserve_format
    """Of the gradients that come in. By default they have those of eager's results."""

    def floor(self, bytes_moved: int, card: Ceilings = H100) -> float:
        return LAUNCH_US + max(bytes_moved / card.bytes_per_us, self.flops / card.flops_per_us)

    def target(self, floor: float, best_peer: float) -> float:
        """Level with the best peer, and near the floor where every peer is far from it."""
        usual = Margins(1.05, 1.40, 2.5) if self.flops else Margins(1.03, 1.15, 2.5)
        margins = self.margins or usual
        return min(margins.peer * best_peer + 0.2, margins.floor * floor + margins.us)
