"""Hopper's asynchronous matrix multiplication, by a warpgroup, of tiles in shared memory.

Tiles have the layout that TMA writes with its 128-byte swizzle: lines of 128 bytes, from an
address that is aligned to 1024. In a K-major tile a line is steps of K of one row. An MN-major
tile, which must have 16-bit elements, is a series of 64 x 64 boxes, in which a line is 64 rows at
one step of K.

Warp w of the group accumulates rows 16w to 16w + 15 of the 64. Value `4 * i + 2 * h + j` of a
lane is at row `8 * h + lane // 4` of those, and column `8 * i + 2 * (lane % 4) + j`.
"""

from collections.abc import Sequence

from cutlass import BFloat16, Float8E4M3FN, Float8E5M2, Float16, Float32, Int64, Uint32, Uint64

from .convert import from_words
from .ptx import Value, ValueType, inline
from .registers import register_list, update_in_place

ROWS, DEPTH_BYTES = 64, 32
"""M and K of one instruction."""
LINE_BYTES = 128
STEPS = LINE_BYTES // DEPTH_BYTES
"""Instructions for a tile."""
BOX_BYTES = 64 * LINE_BYTES
_SWIZZLE_128 = 1 << 30
_NAMES = {Float16: "f16", BFloat16: "bf16", Float8E4M3FN: "e4m3", Float8E5M2: "e5m2"}


def descriptor(tile: Value, step: int, k_major: bool) -> Value:
    """Names the `step`-th slice along K of the tile at a shared address."""
    offset = step * (DEPTH_BYTES if k_major else BOX_BYTES // STEPS)
    low = (Uint32(tile) >> 4 & 0x3FFF) + ((offset >> 4) + (BOX_BYTES >> 4 << 16))
    high = Uint32(8 * LINE_BYTES >> 4 | _SWIZZLE_128)
    return Int64(from_words([low, high], Uint64))


def fence(sums: Sequence[Value], fragments: Sequence[Value] = ()) -> list[Value]:
    """Must come before each batch of `multiply_add`, and after its `fragments` of A are made."""
    return update_in_place("wgmma.fence.sync.aligned;", sums, fragments)


def unset(count: int) -> list[Value]:
    """Sums for a `multiply_add` that does not add."""
    return inline("", [Float32] * count, [], pure=False)


def multiply_add(
    sums: Sequence[Value],
    a: Value | Sequence[Value],
    b: Value,
    elements: Sequence[ValueType],
    k_major: tuple[bool, bool],
    adds: bool = True,
) -> list[Value]:
    """Start adding a product of two descriptors. `sums` may be read only after a `wait`.

    `a` may be four words instead, laid out as the sums of 16 columns are.
    """
    count, width, is_held = len(sums), elements[0].width, isinstance(a, Sequence)
    left = list(a) if isinstance(a, Sequence) else [a]
    shape = f"m{ROWS}n{2 * count}k{8 * DEPTH_BYTES // width}"
    operands = [register_list(0, count), register_list(count, 4) if is_held else f"${count}"]
    operands += [f"${count + len(left)}", "add", "1", "1"]
    operands += [str(int(not major)) for major in k_major[is_held:] if width == 16]
    name = f"wgmma.mma_async.sync.aligned.{shape}.f32.{'.'.join(_NAMES[x] for x in elements)}"
    text = f"{{ .reg .pred add; setp.eq.b32 add, 1, {int(adds)}; {name} {', '.join(operands)}; }}"
    return update_in_place(text, sums, [*left, b])


def commit() -> None:
    inline("wgmma.commit_group.sync.aligned;", [], [], pure=False)


def wait(sums: Sequence[Value], pending: int) -> list[Value]:
    """Wait until at most `pending` committed batches are unfinished."""
    return update_in_place(f"wgmma.wait_group.sync.aligned {pending};", sums, [])


def store_matrices(address: Value, words: Sequence[Value], transposed: bool = False) -> None:
    """Store four 8 x 8 matrices of 16-bit values. Lane `8 * i + r` gives row r of matrix i, or its
    column r if they are `transposed`."""
    name = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    text = f"{name} [$0], {register_list(1, 4)};"
    inline(text, [], [address, *words], pure=False)


def load_matrices(address: Value) -> list[Value]:
    """The inverse of `store_matrices`."""
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {register_list(0, 4)}, [$4];"
    return inline(text, [Uint32] * 4, [address], pure=False)
