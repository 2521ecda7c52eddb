"""Rotates the heads of q and k in one launch."""

from functools import partial
from typing import Any

from cutlass import Constexpr, Int32, Int64, cute

from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.control import when
from ..primitives.convert import ELEMENT_TYPES, pack, unpack
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..rowwise.params import ALIGNED, INPUT, STRIDED, Operand
from ..rowwise.pieces import Cursor, Piece, load, store
from ..runtime.compiler import Program
from .rope import BLOCK, HEADS_PER_THREAD, Config, Heads, Params, Strided


@cute.kernel
def rope_kernel(p: Params, setup: Constexpr) -> None:
    """A thread has one *slot* of a few heads of one token, so it reads the tables once for them.

    A slot is a vector from each half of the rotary width, or two vectors past it, which are
    copied. Slots vary fastest, then the groups of heads (those of q, then of k), then tokens.
    """
    _rotate(p, *setup)


def _rotate(p: Params, config: Config, arch: int) -> None:
    vector = config.vector
    number = cute.arch.block_idx()[0] * BLOCK + cute.arch.thread_idx()[0]
    number, slot = divide_unsigned(number, p.slots)
    number, group = divide_unsigned(number, p.groups)
    sample, token = divide_unsigned(number, p.tokens)
    exists, is_q = sample < p.samples, group < p.q_groups
    side = _either(is_q, p.q, p.k)
    first_head = select(is_q, group, group - p.q_groups) * HEADS_PER_THREAD

    rotates = slot * vector < p.half
    low = select(rotates, slot * vector, 2 * slot * vector)
    high = low + select(rotates, p.half, Int32(vector))

    def cursor(view: Strided, dtype: Any, head: Value) -> Cursor:
        offset = Int64(sample) * view.sample + Int64(token) * view.token + Int64(head) * view.head
        operand = Operand(0, INPUT, dtype, access=ALIGNED if vector > 1 else STRIDED)
        return Cursor(operand, view.address + offset, view.step)

    def pieces(present: Value) -> list[Piece]:
        return [Piece(low, vector, present), Piece(high, vector, present & (high < p.width))]

    own = [first_head + i for i in range(HEADS_PER_THREAD)]
    follow_previous_kernel(arch)
    inputs = [
        [
            load(cursor(side.x, config.dtype, head), at)
            for at in pieces(exists & (head < side.heads))
        ]
        for head in own
    ]
    tables = [
        load(cursor(table, config.table_dtype, 0), at)
        for table in (p.cos, p.sin)
        for at in pieces(exists & rotates)
    ]

    def emit(head: Value, words: list[Any]) -> None:
        table_type, element = ELEMENT_TYPES[config.table_dtype], ELEMENT_TYPES[config.dtype]
        cos_low, cos_high, sin_low, sin_high = (unpack(w, table_type, vector) for w in tables)
        a, b = (unpack(w, element, vector) for w in words)
        if config.transposed:
            sin_low, sin_high = [-s for s in sin_high], [-s for s in sin_low]
        lows = [select(rotates, a[i] * cos_low[i] - b[i] * sin_low[i], a[i]) for i in range(vector)]
        highs = [
            select(rotates, b[i] * cos_high[i] + a[i] * sin_high[i], b[i]) for i in range(vector)
        ]
        output, (first, second) = cursor(side.y, config.dtype, head), pieces(exists)
        store(output, first, pack(lows, element))
        when(second.present, lambda: store(output, second, pack(highs, element)))

    for head, words in zip(own, inputs, strict=True):
        when(exists & (head < side.heads), partial(emit, head, words))


def _either(condition: Value, a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        return type(a)(*[_either(condition, x, y) for x, y in zip(a, b, strict=True)])
    return select(condition, a, b)


def program(config: Config, arch: int) -> Program:
    def view() -> Strided:
        return Strided(*[Int64(0) for _ in Strided._fields])

    q, k = (Heads(view(), view(), Int32(0)) for _ in range(2))
    params = Params(q, k, view(), view(), *[Int32(0) for _ in Params._fields[4:]])
    return Program(rope_kernel, params, (config, arch), BLOCK)
