"""The arguments of the op `moe`, as tensors or as geometries, and what is wrong with them."""

from typing import Any, NamedTuple

import torch

SWIGLU = "2; silu(0); mul(2,1); 3"
SCHEMA = (
    "Tensor input, Tensor gate_up, Tensor down, Tensor index, Tensor weights, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, bool transposed=False, "
    f"bool interleaved=False, str gate='{SWIGLU}'"
)


class Arguments(NamedTuple):
    input: Any
    gate_up: Any
    down: Any
    index: Any
    weights: Any
    gate_up_bias: Any
    down_bias: Any
    transposed: bool
    interleaved: bool
    gate: str
    """An expression of the gate's and the other half's values."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of experts, and their inner width."""
        return self.down.shape[0], self.down.shape[1 if self.transposed else 2]

    def fault(self) -> str | None:
        x, index = self.input, self.index
        if len(x.shape) != 2 or len(index.shape) != 2 or len(self.down.shape) != 3:
            shapes = f"{list(x.shape)}, {list(index.shape)} and {list(self.down.shape)}"
            return f"input and index must be matrices and down one for each expert, not {shapes}"
        (tokens, hidden), (experts, inner), step = x.shape, self.sizes, -1 if self.transposed else 1
        wanted = {
            "gate_up": [experts, *[2 * inner, hidden][::step]],
            "down": [experts, *[hidden, inner][::step]],
            "gate_up_bias": [experts, 2 * inner],
            "down_bias": [experts, hidden],
            "index": [tokens, index.shape[1]],
            "weights": [tokens, index.shape[1]],
        }
        for name, shape in wanted.items():
            if (given := getattr(self, name)) is None:
                continue
            if list(given.shape) != shape:
                return f"{name} must have the shape {shape}, but has {list(given.shape)}"
            if name not in ("index", "weights") and given.dtype != x.dtype:
                return f"{name} must be {x.dtype} as the input is, but is {given.dtype}"
        if index.dtype not in (torch.int32, torch.int64):
            return f"index must be int32 or int64, but is {index.dtype}"
        if not (x.dtype.is_floating_point and self.weights.dtype.is_floating_point):
            return f"input and weights must be floats, but are {x.dtype} and {self.weights.dtype}"
        return None if experts else "there must be at least one expert"
