"""A CTA's way to its tensor."""

from typing import NamedTuple

from cutlass import Int32, cute

from ..primitives.arithmetic import minimum, select
from ..primitives.ptx import Value
from ..primitives.table import Table
from .params import ADDRESSES, FIRST, LENGTH, capacity


class Entry(NamedTuple):
    first: Value
    length: Value
    addresses: list[Value]


def entry_at(table: Table, addresses: int, number: Value) -> Entry:
    start = number * (ADDRESSES + addresses)
    found = [table[start + ADDRESSES + i] for i in range(addresses)]
    return Entry(Int32(table[start + FIRST]), table[start + LENGTH], found)


def own_entry(table: Table, addresses: int) -> Entry:
    """By bisection: the last one whose first CTA is not past this CTA."""
    cta, last, number = cute.arch.block_idx()[0], capacity(addresses) - 1, Int32(0)
    for bit in reversed(range(last.bit_length())):
        further = minimum(number + (1 << bit), Int32(last))
        number = select(entry_at(table, addresses, further).first <= cta, further, number)
    return entry_at(table, addresses, number)
