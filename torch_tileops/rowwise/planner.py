"""From a call's operands to a kernel variant, a route and its launches."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..primitives.hardware import VECTOR_BYTES
from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Target
from ..runtime.plan import Decline, KernelSpec, Launch
from . import tiling
from .call import Kind, RowCall, Site
from .contract import (
    ALIGNED,
    COLUMN,
    FINISH,
    FOLD,
    INPUT,
    NUMBER,
    OUTER_AXES,
    OUTPUT,
    SHIFTED,
    STAGED,
    STATE_BYTES,
    STRIDED,
    SUM,
    WHOLE,
    WITH_ROWS,
    WITH_VECTORS,
    Config,
    Layout,
    Operand,
    PackedParams,
    Params,
    View,
    table_bytes,
)
from .totals import column_totals

MIN_PEELED_ROW = 24
"""In a shorter row, the head and the tail cost more than scalar accesses do."""
DATA_WORDS = 32
"""Registers for a thread's operands: half of what it may have."""
SPARE_WORDS = 8
"""Two pieces of column operands may take so many more, which saves long rows up to 15%."""
LOOP_WORDS = 112
"""Those for two rows and the sums, of the 168 that a thread with more than two vectors has."""

SCATTERED = Decline("its dimensions are too far out of order; pass a contiguous tensor")
NOT_DENSE = Decline("the route 'packed' needs contiguous tensors")

Signature = tuple[str, str, tuple[Kind, ...], tuple[str, ...], tuple[tuple[str, torch.dtype], ...]]
"""A call's name, formula, operands, column sums and numbers."""
Found = tuple[str, tuple[Launch, ...]]
"""A route and its launches."""


class Roles(NamedTuple):
    """What follows from the kinds of a call's operands. Operands are given by their positions."""

    kinds: tuple[Kind, ...]
    leader: int
    """Vectors are aligned to this one: the first output, or else the first input."""
    vector: int
    """The elements of the widest input or output that fill an access."""
    with_vectors: tuple[int, ...]
    maps: bool


class Alignment(NamedTuple):
    vector: int
    peeled: bool
    accesses: tuple[str, ...]
    margins: tuple[int, int]


def launches(call: RowCall, target: Target, reduces: bool, folds_columns: bool) -> Found | Decline:
    if not call.rows or not call.width:
        zeros = (column_totals(call, 0, 0),) if call.sums and call.width else ()
        return target.route or "resident", zeros
    sizes, sites = call.outer_shape, call.sites
    if len(sizes) != 1 or call.rows == 1:
        sizes, sites = _coalesced(sizes, sites)
        if len(sizes) > OUTER_AXES:
            return SCATTERED
    roles = _roles(tuple(call.kinds))
    alignment = _align(roles, sites, call.width)
    is_ragged = alignment.peeled or alignment.vector == 1
    wants_packing = is_ragged and not target.route and call.width <= tiling.PACKED_ROW
    if wants_packing or target.route == "packed":
        is_dense = len(sizes) == 1 and _is_dense(roles, sites, call.width)
        found = _packed(call, target, roles, sites) if is_dense else NOT_DENSE
        if target.route or not isinstance(found, Decline):
            return found
    return _in_registers(call, target, roles, sites, sizes, alignment, reduces, folds_columns)


def _coalesced(shape: Sizes, sites: list[Site]) -> tuple[Sizes, list[Site]]:
    """With the fewest outer axes, but at least one, and the fastest first."""
    dims = coalesce(shape, [site[3] for site in sites if site[3]]) if shape else []
    if not dims:
        return (1,), [(*site[:3], ()) for site in sites]
    sizes, strides = zip(*dims, strict=True)
    joined = zip(*strides, strict=True)
    return sizes, [(*site[:3], next(joined)) if site[3] else site for site in sites]


@functools.cache
def _roles(kinds: tuple[Kind, ...]) -> Roles:
    def having(*roles: str) -> list[int]:
        return [i for i, kind in enumerate(kinds) if kind[1] in roles]

    rows = having(OUTPUT) + having(INPUT)
    vector = VECTOR_BYTES // max(kinds[i][2].itemsize for i in rows)
    return Roles(kinds, rows[0], vector, tuple(having(*WITH_VECTORS)), bool(having(OUTPUT)))


def _align(roles: Roles, sites: list[Site], width: int) -> Alignment:
    _, leader_start, leader_step, leader_strides = sites[roles.leader]
    vector = roles.vector
    peeled = math.gcd(width, leader_start, *leader_strides) % vector != 0
    accesses = _unshifted(sites)
    unshifted, before, after = tuple(accesses), 0, 0
    for i in roles.with_vectors:
        _, role, dtype = roles.kinds[i]
        _, start, step, strides = sites[i]
        if role == OUTPUT or step != 1:
            continue
        block = min(vector, VECTOR_BYTES // dtype.itemsize)
        lag = math.gcd(start - leader_start, *map(int.__sub__, strides, leader_strides))
        # Rarely a column operand is in step with every peeled row, which is not worth a kernel.
        if lag % block or (role == COLUMN and peeled):
            accesses[i] = SHIFTED
            # The most columns that any row has outside of its whole, aligned blocks.
            period = math.gcd(block, *strides)
            before = max(before, -start % period + block - period)
            after = max(after, (start + width) % period + block - period)
    peeled = peeled or SHIFTED in accesses
    if leader_step != 1 or (peeled and width < MIN_PEELED_ROW):
        return Alignment(1, False, unshifted, (0, 0))
    return Alignment(vector, peeled, tuple(accesses), (before, after))


def _unshifted(sites: list[Site]) -> list[str]:
    return [ALIGNED if site[2] == 1 else STRIDED for site in sites]


def _is_dense(roles: Roles, sites: list[Site], width: int) -> bool:
    return all(sites[i][2] == 1 and sites[i][3] in ((), (width,)) for i in roles.with_vectors)


def _in_registers(
    call: RowCall,
    target: Target,
    roles: Roles,
    sites: list[Site],
    sizes: Sizes,
    alignment: Alignment,
    reduces: bool,
    folds_columns: bool,
) -> Found | Decline:
    vector, peeled, accesses, margins = alignment
    rows, width, sums = call.rows, call.width, len(call.sums)
    inputs, columns = _words(roles.kinds, accesses, vector, sums)
    tiles = _tiles(inputs, columns if folds_columns else 0, vector, sums)
    if vector == 1:
        tiles = (tiling.USUAL_TILE if width <= tiling.USUAL_TILE else tiling.TILES[-1],)
    edges = 0
    if peeled:
        edges = sum(margins) + 2 * (vector - 1)
        edges -= (edges - width) % vector  # The rest of a row is whole vectors.
    work = tiling.Work(
        rows=rows,
        vectors=width // vector,
        vector=vector,
        edges=edges,
        tiles=tiles,
        reduces=reduces,
        maps=roles.maps,
        sums_columns=sums > 0,
        is_strided=sites[roles.leader][2] != 1,
    )
    chosen = tiling.choose(target.gpu, work, target.route)
    if isinstance(chosen, Decline):
        return chosen
    route, pieces, layout = chosen
    ahead = pieces if folds_columns else _ahead(pieces, inputs, columns)
    kernel = _kernel("rows", _signature(call, roles), accesses, pieces, vector, peeled, ahead)
    views, totals = _views(call, sites, layout.teams)
    minor = (*sizes, 1, 1)[: OUTER_AXES - 1]
    fixed = views, tuple(call.numbers.values()), rows, width, minor, margins

    def launch(layout: Layout, *phase: object, cluster: int = 1) -> Launch:
        grid, block = layout.teams * layout.splits, layout.lanes * layout.groups
        return Launch(kernel, grid, block, Params(*fixed, layout, *phase), cluster)

    if route != "split" or not reduces:
        return route, (
            launch(layout, WHOLE, 0, 0, cluster=layout.splits if reduces else 1),
            *totals,
        )
    states = call.allocate((rows * layout.splits * STATE_BYTES,), torch.uint8, (1,))
    parts = layout.splits, states
    last = layout if roles.maps else tiling.gathering(target.gpu, work, layout.splits)
    return route, (launch(layout, FOLD, *parts), launch(last, FINISH, *parts), *totals)


@functools.cache
def _words(
    kinds: tuple[Kind, ...], accesses: tuple[str, ...], vector: int, sums: int
) -> tuple[int, int]:
    """The registers that one piece takes of the inputs, and of the column operands."""
    words = {INPUT: 0, COLUMN: 0}
    for (_, role, dtype), access in zip(kinds, accesses, strict=True):
        if role in words:
            # Until it is cut out, a shifted vector takes the registers of two.
            is_doubled = access == SHIFTED and (role == INPUT or not sums)
            words[role] += vector * dtype.itemsize // 4 * (2 if is_doubled else 1)
    return words[INPUT], words[COLUMN]


@functools.cache
def _tiles(inputs: int, columns: int, vector: int, sums: int) -> tuple[int, ...]:
    """Those that fit the registers."""
    if sums:
        largest = LOOP_WORDS // (2 * inputs + columns + sums * vector)
        return (2, min(largest, tiling.USUAL_TILE)) if largest > 2 else (2,)
    fitting = [tile for tile in tiling.TILES if tile * (inputs + columns) <= DATA_WORDS]
    return tuple(fitting) or tiling.TILES[:1]


def _ahead(pieces: int, inputs: int, columns: int) -> int:
    """The pieces of the column operands that a thread has room for beside its inputs."""
    if not columns:
        return pieces
    fitting = min((DATA_WORDS - pieces * inputs) // columns, pieces)
    return max(fitting, 2 if 2 * columns <= SPARE_WORDS else 0)


def _packed(call: RowCall, target: Target, roles: Roles, sites: list[Site]) -> Found | Decline:
    width, sums = call.width, len(call.sums)
    chosen = tiling.pack(target.gpu, call.rows, width, VECTOR_BYTES // roles.vector, sums > 0)
    if isinstance(chosen, Decline):
        return chosen
    _, pieces, layout = chosen
    lanes, block = layout.lanes, layout.lanes * layout.groups
    accesses = _unshifted(sites)
    areas, end = [], 0
    for i in roles.with_vectors:
        _, role, dtype = roles.kinds[i]
        accesses[i] = STAGED
        # An area keeps its tensor's alignment, and the last row's lanes read past the row's end.
        size = ((0 if role == COLUMN else layout.span * width) + lanes * pieces) * dtype.itemsize
        size = (size // VECTOR_BYTES + 2) * VECTOR_BYTES
        second = size if sums and role == INPUT else 0
        areas.append((end, second))
        end += size + second
    shared_bytes = end + table_bytes(sums, block * pieces)
    if shared_bytes > target.gpu.shared_bytes - tiling.COMBINER_BYTES:
        return tiling.TOO_LONG_TO_PACK
    if sums:
        resident = tiling.packed_teams(target.gpu, block, shared_bytes)
        layout = layout._replace(teams=min(layout.teams, resident))
    kernel = _kernel("packed", _signature(call, roles), tuple(accesses), pieces)
    views, totals = _views(call, sites, layout.teams)
    numbers = tuple(call.numbers.values())
    params = PackedParams(views, numbers, call.rows, width, layout, tuple(areas), end)
    return "packed", (Launch(kernel, layout.teams, block, params, 1, shared_bytes), *totals)


def _views(
    call: RowCall, sites: Sequence[Site], teams: int
) -> tuple[tuple[View, ...], tuple[Launch, ...]]:
    """Of the operands and then of the teams' column sums, with the launch that adds those up."""
    views = []
    for (_, role, dtype), (address, _, step, strides) in zip(call.kinds, sites, strict=True):
        size = dtype.itemsize
        if role in WITH_ROWS:
            a, b, c = (*strides, 0, 0, 0)[:OUTER_AXES]
            views.append(View(address, step * size, (a * size, b * size, c * size)))
        else:
            views.append(View(address, step * size))
    if not call.sums:
        return tuple(views), ()
    plane = teams * call.width
    planes = call.allocate((len(call.sums) * plane,), torch.float32, (1,))
    views += [View(planes + 4 * i * plane, 4) for i in range(len(call.sums))]
    return tuple(views), (column_totals(call, planes, teams),)


def _signature(call: RowCall, roles: Roles) -> Signature:
    return call.name, call.formula, roles.kinds, tuple(call.sums), tuple(call.numbers)


@functools.cache
def _kernel(
    kernel: str,
    signature: Signature,
    accesses: tuple[str, ...],
    pieces: int,
    vector: int = 1,
    peeled: bool = False,
    ahead: int = 0,
) -> KernelSpec:
    name, formula, kinds, sums, numbers = signature
    operands = [Operand(*kind, access) for kind, access in zip(kinds, accesses, strict=True)]
    operands += [Operand(total, SUM, torch.float32) for total in sums]
    typed = tuple(Operand(number, NUMBER, dtype) for number, dtype in numbers)
    config = Config(formula, tuple(operands), typed, vector, pieces, peeled, ahead)
    return KernelSpec(f"{name}_{kernel}", f"{__package__}.kernel_{kernel}", config)
