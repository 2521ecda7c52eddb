"""A formula with its operands' places in memory, and what every route asks about those."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ..expr.types import Formula
from ..runtime.dims import Dim, join
from ..runtime.plan import Reference, ceil_power_of_two
from .params import Access, Axis, Config, Params

NARROWEST_STORE_BYTES = 8
"""Makes bool results vectors even from f32, for 0.4% of the time on an H100."""
BY_STEP = {0: Access.ELEMENT, 1: Access.VECTOR}
"""How a tensor is read that has such a step along the outputs' rows."""
_ITEMSIZE = operator.attrgetter("itemsize")


class Site(NamedTuple):
    address: Reference
    itemsize: int
    misalignment: int

    def advanced(self, elements: int) -> "Site":
        offset = elements * self.itemsize
        return Site(self.address + offset, self.itemsize, (self.misalignment + offset) % 32)


class Problem:
    """The space is not empty. A column is an operand's place in a dimension's strides."""

    def __init__(
        self,
        name: str,
        formula: Formula,
        dims: list[Dim],
        outputs: Sequence[Site],
        inputs: Sequence[Site | Reference],
    ) -> None:
        """Among `inputs`, a bare `Reference` is a scalar."""
        self.name, self.formula, self.outputs, self.inputs = name, formula, outputs, inputs
        self.tensors = [x for x in inputs if isinstance(x, Site)]
        self.dims = dims or [Dim(1, (1,) * (1 + len(self.tensors)))]
        self.operands = [outputs[0], *self.tensors]
        self.length, self.steps = self.dims[0]
        self.elements, self.extents = 1, [1] * len(self.steps)
        for size, strides in dims:
            self.elements *= size
            for column, stride in enumerate(strides):
                self.extents[column] += (size - 1) * stride

    def part(self, dim: int, start: int, count: int) -> "Problem":
        strides = self.dims[dim].strides
        dims = join([*self.dims[:dim], (count, strides), *self.dims[dim + 1 :]])
        offsets = iter([start * stride for stride in strides[1:]])
        outputs = [output.advanced(start * strides[0]) for output in self.outputs]
        inputs = [x.advanced(next(offsets)) if isinstance(x, Site) else x for x in self.inputs]
        return Problem(self.name, self.formula, dims, outputs, inputs)

    def vector(self, accesses: Sequence[Access], access_bytes: int) -> int:
        """One access of the widest operand. Inputs may take two, to spare outputs narrow stores."""
        widest = stored = max(self.outputs, key=_ITEMSIZE).itemsize
        for tensor, access in zip(self.tensors, accesses, strict=True):
            if tensor.itemsize > widest and access is not Access.ELEMENT:
                widest = tensor.itemsize
        vector = access_bytes // widest
        return 2 * vector if vector * stored < NARROWEST_STORE_BYTES else vector

    def row_alignment(self, column: int, along: int = 0) -> int:
        """The bytes, up to 32, that divide the address of each row along dimension `along`."""
        _, itemsize, alignment = self.operands[column]
        for i, (_, strides) in enumerate(self.dims):
            if i != along:
                alignment = math.gcd(alignment, strides[column] * itemsize)
        return math.gcd(32, alignment)

    def is_aligned(self, vector: int, access_bytes: int) -> bool:
        """Whether rows are whole units, each of which starts at a whole access.

        Several outputs are new buffers, so they are as aligned as the first, in elements.
        """
        if self.length % vector:
            return False
        for column, operand in enumerate(self.operands):
            width = min(vector * operand.itemsize, access_bytes)
            if self.steps[column] == 1 and self.row_alignment(column) % width:
                return False
        return True

    def padded_length(self, peel: int) -> int:
        """A row's length, plus the most by which its first unit starts ahead of it."""
        if not peel:
            return self.length
        return self.length + max(peel - self.row_alignment(0) // self.outputs[0].itemsize, 0)

    def with_scalars(self, accesses: Sequence[Access]) -> tuple[Access, ...]:
        """From one for each tensor, one for each input."""
        if len(accesses) == len(self.inputs):
            return tuple(accesses)
        kinds = iter(accesses)
        return tuple([next(kinds) if type(x) is Site else Access.SCALAR for x in self.inputs])

    def params(
        self,
        config: Config,
        axes: Sequence[Dim],
        length: int,
        count: int,
        cross: tuple[int, ...] = (),
    ) -> Params:
        minor = [axis(*dim) for dim in axes[:-1]]
        minor += [_padding(len(self.steps))] * (config.minor_axes - len(minor))
        return Params(
            tuple([output.address for output in self.outputs]),
            tuple([x.address if isinstance(x, Site) else x for x in self.inputs]),
            tuple(self.extents[1:]) if config.peel else (),
            tuple(minor),
            axes[-1].strides,
            cross,
            length,
            count,
        )


def minor_axes(axes: int) -> int:
    """Few counts, so that few kernels serve every rank."""
    return 3 if axes <= 4 else ceil_power_of_two(axes) - 1


def axis(size: int, strides: tuple[int, ...]) -> Axis:
    """The multiplier is exact for numbers below 2^31. It has 32 bits, and is passed as signed."""
    shift = 31 + (size - 1).bit_length()
    return Axis(size, ((1 << shift) - 1) // size + 1 - 2**32, shift, strides)


@functools.cache
def _padding(columns: int) -> Axis:
    return axis(1, (0,) * columns)
