"""What the planner and the kernels agree on.

A launch's `Table` has an *entry* for each of its tensors: the number of the tensor's first CTA, its
length, and its address in each list. Words past the last entry hold the size of the grid.
"""

from typing import NamedTuple

from ..elementwise import params as elementwise
from ..primitives.hardware import TABLE_WORDS

THREADS = 256
FIRST, LENGTH, ADDRESSES = range(3)
"""The words of an entry."""
FOLDED_BYTES = 2**15
"""What a CTA reduces: two batches of vectors for each thread."""
FOLD_ADDRESSES = 2
"""In an entry of a reduction: the tensor's, and its result's."""


def capacity(addresses: int) -> int:
    """The entries in a table."""
    return TABLE_WORDS // (ADDRESSES + addresses)


class MapConfig(NamedTuple):
    unit: elementwise.Config
    """An input that is `GATHERED` is not aligned like the outputs. Its elements are read singly."""
    listed: int
    """So many of the first inputs have their addresses in the table."""
    written: tuple[int, ...]
    """For each output, the input that it overwrites."""
