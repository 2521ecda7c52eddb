"""Spreads a map or a reduction over lists of dense tensors, a table of them to a launch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..elementwise import params as elementwise
from ..elementwise.params import Access
from ..elementwise.planner import Input, kind_of
from ..expr.functions import expression_of
from ..expr.types import Rank, formula_for
from ..primitives.hardware import MAX_THREADS, TABLE_WORDS, VECTOR_BYTES, WARP
from ..reductions import params as reductions
from ..runtime.geometry import Geometry, Target
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    PlanBuilder,
    Reference,
    buffer_address,
    ceil_div,
    ceil_power_of_two,
)
from .params import FOLDED_BYTES, THREADS, MapConfig, capacity

ROUTE = "list"
MAP, FOLD, MERGE = (f"{__package__}.kernel_{name}" for name in ("map", "fold", "merge"))
UNITS, SINGLE_UNITS = 2, 4
"""For each thread, of vectors and of single elements. Four vectors cost AdamW 10% in bfloat16."""
RESIDENT = 3
"""CTAs on a multiprocessor, which leaves a thread 80 registers."""

Lists = Mapping[str, Sequence[Geometry]]


class _Entry(NamedTuple):
    ctas: int
    length: int
    addresses: Sequence[Reference]


def plan_map(
    name: str,
    target: Target,
    function: Callable[..., Any],
    lists: Lists,
    values: Lists,
    shared: Mapping[str, Input],
    **options: bool,
) -> Plan | Decline:
    """`function` is one of `library`'s, and gets its operands by name.

    The `lists` have one dtype, and their tensors at one place are dense and alike. For each place,
    `values` have a tensor of one element. The `shared` operands are one value for all places.
    """
    listed = {**lists, **values}
    kinds = {key: kind_of(own[0])._replace(rank=Rank.DIMENSIONED) for key, own in lists.items()}
    for key, x in (*[(key, own[0]) for key, own in values.items()], *shared.items()):
        kinds[key] = kind_of(x._replace(shape=()) if isinstance(x, Geometry) else x)
    expression, results = expression_of(function, tuple(kinds.items()), tuple(options.items()))
    formula = formula_for(expression, tuple(kinds.values()), target.gpu.arch)
    if isinstance(formula, Decline):
        return formula
    written = tuple(map(list(lists).index, results))
    params = tuple([_parameter(x, kinds[key].dtype.is_floating_point) for key, x in shared.items()])
    others = [Access.ELEMENT] * len(values)
    others += [Access.ELEMENT if type(x) is Geometry else Access.SCALAR for x in shared.values()]

    # By which of the lists are aligned like the first that is written.
    classes: dict[tuple[bool, ...] | None, list[Sequence[Geometry]]] = {}
    for place in zip(*listed.values(), strict=True):
        offsets = [x.misalignment % VECTOR_BYTES for x in place[: len(lists)]]
        alike = tuple([offset == offsets[written[0]] for offset in offsets])
        classes.setdefault(alike if all(alike[i] for i in written) else None, []).append(place)

    launches = []
    for aligned, places in classes.items():
        vector = VECTOR_BYTES // formula.output_dtypes[0].itemsize if aligned else 1
        units = UNITS if aligned else SINGLE_UNITS
        own = [Access.VECTOR if flag else Access.GATHERED for flag in aligned or [1] * len(lists)]
        unit = elementwise.Config(
            formula, (*own, *others), vector, VECTOR_BYTES, 0, 0, THREADS, units, RESIDENT
        )
        spec = KernelSpec(f"{name}_map", MAP, MapConfig(unit, len(listed), written))
        entries = [_entry(x[0], THREADS * units * vector, [y.address for y in x]) for x in places]
        for grid, _, table in _tables([entry for entry in entries if entry.length]):
            launches.append(Launch(spec, grid, THREADS, (params, table)))
    return Plan(ROUTE, (), tuple(launches))


def plan_fold(name: str, config: reductions.Config, tensors: Sequence[Geometry]) -> Plan:
    """A result without dimensions for each tensor. The trait's state is one accumulator."""
    config, (dtype,) = config.in_variant("peeled"), config.outputs
    builder = PlanBuilder([Buffer((), (), dtype)] * len(tensors))
    run = FOLDED_BYTES // config.dtype.itemsize
    entries = [_entry(x, run, [x.address, buffer_address(i)]) for i, x in enumerate(tensors)]
    fold, merge = (
        KernelSpec(f"{name}_fold", FOLD, config),
        KernelSpec(f"{name}_merge", MERGE, config),
    )
    folds, merges = [], []
    for grid, own, table in _tables(entries):
        params = (builder.scratch(max(grid, 1) * config.acc.itemsize), grid), table
        threads = min(max(ceil_power_of_two(max(entry.ctas for entry in own)), WARP), MAX_THREADS)
        folds += [Launch(fold, grid, THREADS, params)] if grid else []
        merges.append(Launch(merge, len(own), threads, params))
    return builder.plan(ROUTE, len(tensors), folds + merges)


def _parameter(x: Input, is_float: bool) -> Reference:
    return x.address if isinstance(x, Geometry) else x.as_float64 if is_float else x.as_int64


def _entry(x: Geometry, per_cta: int, addresses: Sequence[Reference]) -> _Entry:
    length = math.prod(x.shape)
    return _Entry(ceil_div(length, per_cta), length, addresses)


def _tables(entries: Sequence[_Entry]) -> Iterator[tuple[int, Sequence[_Entry], tuple[Any, ...]]]:
    """For each launch: its CTAs, its entries and the words of its table."""
    room = capacity(len(entries[0].addresses)) if entries else 1
    for start in range(0, len(entries), room):
        own, grid, words = entries[start : start + room], 0, list[Any]()
        for ctas, length, addresses in own:
            words += (grid, length, *addresses)
            grid += ctas
        yield grid, own, (*words, *[grid] * (TABLE_WORDS - len(words)))
