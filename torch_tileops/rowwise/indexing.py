"""A thread's place in a launch of the row kernel: its rows, its columns and their addresses."""

from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from ..primitives.arithmetic import divide_unsigned, maximum, minimum, select
from ..primitives.control import replace_if
from ..primitives.indexing import advanced
from ..primitives.ptx import Value
from .params import INPUT, OUTPUT, SUM, Config, Operand, Params
from .pieces import Cursor, Cursors, Piece


class Place:
    def __init__(self, p: Params, config: Config) -> None:
        self.p, self.config = p, config
        self.views = dict(zip(config.operands, p.views, strict=True))
        self.thread, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        lanes, groups, _, splits, _ = p.layout
        self.group, self.lane = replace_if(
            groups > 1, (Int32(0), self.thread), lambda _: divide_unsigned(self.thread, lanes)
        )
        self.team, self.part = replace_if(
            splits > 1, (cta, Int32(0)), lambda _: divide_unsigned(cta, splits)
        )
        self.begin, self.count, team = Int32(0), p.rows, self.team
        """The first row of the team's segment, and its number of rows."""
        if config.named(SUM):
            segment, team = divide_unsigned(self.team, p.layout.teams)
            self.begin, self.count = segment * p.segment, p.segment
        self.first_row = self.begin + team * groups + self.group
        self.first_cursors = self.cursors(self.first_row)

        self.head = self._head() if config.peeled else Int32(0)
        body = maximum(p.width - p.margins[1] - self.head, Int32(0)) if config.peeled else p.width
        self.vectors = body >> config.vector.bit_length() - 1
        self.pieces = self._pieces()

    def exists(self, row: Value) -> Value:
        return Uint32(row - self.begin) < Uint32(self.count)

    def pieces_of(self, row: Value) -> list[Piece]:
        """Threads without a row hold nothing, but stay for the shuffles and barriers."""
        return [piece._replace(present=piece.present & self.exists(row)) for piece in self.pieces]

    def cursors(self, row: Value) -> Cursors:
        """Of all operands. Those without strides do not depend on the row."""
        moving = [view for view in self.views.values() if view.strides]

        def along_every_axis(_: Any) -> list[Value]:
            rest, offsets = row, [Int64(0) for _ in moving]
            for axis, size in enumerate(self.p.minor):
                rest, index = divide_unsigned(rest, size)
                offsets = advanced(offsets, index, [view.strides[axis] for view in moving])
            return advanced(offsets, rest, [view.strides[-1] for view in moving])

        along_one = [Int64(row) * view.strides[0] for view in moving]
        offsets = iter(replace_if(self.p.minor[0] < self.p.rows, along_one, along_every_axis))
        return {
            operand: Cursor(operand, address + next(offsets) if strides else address, step)
            for operand, (address, step, strides) in self.views.items()
        }

    def columns(self) -> tuple[Value, Value]:
        """The first of the CTA's columns, and their number."""
        _, _, span, splits, _ = self.p.layout

        def boundary(part: Value) -> Value:
            return self.head + minimum(part * span, self.vectors) * self.config.vector

        begin = select(self.part == 0, Int32(0), boundary(self.part))
        return begin, select(self.part == splits - 1, self.p.width, boundary(self.part + 1)) - begin

    def _head(self) -> Value:
        """The columns before the first aligned vector of the output, or else of the input."""
        leader: Operand = (self.config.named(OUTPUT) or self.config.named(INPUT))[0]
        start = Uint32(self.first_cursors[leader].address) // leader.dtype.itemsize
        margin = self.p.margins[0]
        return minimum(margin + ((-Int32(start) - margin) & (self.config.vector - 1)), self.p.width)

    def _pieces(self) -> list[Piece]:
        lanes, _, span, splits, _ = self.p.layout
        vector, lane = self.config.vector, self.lane
        held = minimum(span, self.vectors - self.part * span)
        first = self.head + (self.part * span + lane) * vector
        pieces = [
            Piece(first + i * lanes * vector, vector, lane + i * lanes < held)
            for i in range(self.config.pieces)
        ]
        if self.config.peeled:
            # The head's columns and then the tail's are dealt in turn, so most rows need one turn.
            for edge in (lane, lane + lanes):
                in_head = edge < self.head
                column = select(in_head, edge, edge + self.vectors * vector)
                is_own = self.part == select(in_head, Int32(0), splits - 1)
                pieces.append(Piece(column, 1, is_own & (column < self.p.width)))
        return pieces
