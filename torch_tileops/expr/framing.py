"""Finds the rows of a traced function, and writes it as a `Fusion`, in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.dims import coalesce
from ..runtime.operands import HALVES
from .axes import Axes, Dim
from .fusion import Dims, Fusion, Port, Size, after_totals, per_element
from .graph import Builder, Expression, Term
from .operations import DISCONTINUOUS, OPERATIONS, REDUCERS, Rule
from .recording import Recording, Reduction, Symbol
from .refusal import refuse
from .types import Rank

ROW_STEPS = (*REDUCERS, "gather", "column")
AMPLE_ROW = 4096
"""Where no reduction decides what a row is, it takes in further axes until it is this long."""


class Framed(NamedTuple):
    fusion: Fusion
    arguments: list[Any]
    """The tensors, then the numbers."""
    frame: list[int]


def frame(r: Recording, results: Sequence[Symbol]) -> Framed:
    terms = r.builder.needed([y.term for y in results])
    leaves = [term for term in terms if term in r.leaves]
    steps = {
        t: r.reductions[int(t.node.detail.split()[0])] for t in terms if t.node.op in ROW_STEPS
    }
    shapes = [r.leaves[term].dims for term in leaves if isinstance(r.leaves[term].source, Tensor)]
    shapes += [y.dims for y in results] + [step.dims for step in steps.values()]
    axes = _common_axes(r.axes, shapes)
    if not axes:  # Every size is 1.
        axes = r.axes.new(2)
        r.axes.sizes[-1] = 1
    row = _row_of(r, axes, terms, steps, results)
    group_axes = _group_axes(r, axes, terms, steps, results)
    row = axes[group_axes[1] :] if group_axes else row
    outer = axes[: len(axes) - len(row)]

    def numbered(dims: Dims) -> Dims:
        if not group_axes and 0 < len(set(row) & set(r.axes.flat(dims))) < len(row):
            refuse("a tensor that varies along only a part of the reduced dimensions")
        return tuple([tuple(map(axes.index, r.axes.resolved(dim))) for dim in dims])

    sources = [r.leaves[term].source for term in leaves]
    arguments = list({id(x): x for x in sources if isinstance(x, Tensor)}.values())
    arguments += [x for x in sources if not isinstance(x, Tensor) and type(x) is not str]
    positions = {id(x): position for position, x in enumerate(arguments)}
    ports: list[Port | Size] = []
    for source, dims, part in [r.leaves[term] for term in leaves]:
        if type(source) is str:
            own = set(r.axes.flat(dims))
            ports.append(Size(bool(own & set(outer)), bool(own & set(row)), source))
        else:
            ports.append(Port(positions[id(source)], numbered(dims), part))

    lowering = _Lowering(r, row, outer, steps)
    inputs = [lowering.take(term) for term in leaves]
    for term in terms:
        lowering.lower(term)
    outputs = [Port(i, numbered(y.dims)) for i, y in enumerate(results)]
    expression = lowering.builder.finish([lowering.stored(y.term) for y in results], inputs)
    orders = [_order_of(y.tensor, row[-1:] and row[-1] in r.axes.flat(y.dims)) for y in results]
    dtypes = tuple([r.kinds[term.value].dtype for term in leaves])
    fusion = Fusion(
        expression, dtypes, tuple(ports), tuple(outputs), tuple(orders), len(axes), len(row)
    )
    fusion = fusion._replace(group_axes=group_axes)
    fusion = fusion._replace(expression=_with_spreads(fusion))
    _check_totals(fusion, [isinstance(x, Tensor) and x.requires_grad for x in sources])
    return Framed(fusion, arguments, [r.axes.sizes[axis] for axis in axes])


def _order_of(y: Tensor, has_columns: Any) -> tuple[int, ...]:
    dims = range(y.dim())[::-1]
    return tuple(sorted(dims, key=y.stride().__getitem__) if has_columns else dims)


def _common_axes(known: Axes, shapes: list[Dims]) -> Dim:
    longest = max(map(known.flat, shapes), key=len)
    for dims in shapes:  # Rows that never meet, as in `a.sum(-1) + b.sum(-1)`, go side by side.
        axes = known.flat(dims)
        for own, common in zip(axes[::-1], longest[::-1], strict=False):
            if (
                own not in longest
                and common not in axes
                and known.sizes[own] == known.sizes[common]
            ):
                known.unify((common,), (own,))
    for axes in map(known.flat, shapes):
        if len(set(axes)) < len(axes) or axes != tuple([a for a in longest if a in axes]):
            refuse("tensors whose dimensions do not line up as rows and columns")
    return longest


def _row_of(
    r: Recording,
    axes: Dim,
    terms: list[Term],
    steps: dict[Term, Reduction],
    results: Sequence[Symbol],
) -> Dim:
    reduced = {r.axes.resolved(step.axes) for step in steps.values()}
    endings = [own for own in reduced if own == axes[-len(own) :]]
    row = min(endings, key=len, default=axes[len(max(reduced, key=len, default=axes)) :])
    are_sums = all(term.node.op == "sum" for term in steps)
    if row and not (row == axes and are_sums and _are_final(r, terms, steps, results)):
        return row
    leaves = [
        r.leaves[t] for t in terms if t in r.leaves and isinstance(r.leaves[t].source, Tensor)
    ]
    row = axes[-1:]
    while row != axes and r.axes.size(row) < AMPLE_ROW:
        longer = axes[-len(row) - 1 :]
        if not all(_is_one_run(r, x, dims, longer) for x, dims, _ in leaves):
            break
        if not all(_is_one_run(r, y.tensor, y.dims, longer) for y in results):
            break
        row = longer
    return row


def _group_axes(
    r: Recording,
    axes: Dim,
    terms: list[Term],
    steps: dict[Term, Reduction],
    results: Sequence[Symbol],
) -> tuple[int, int, int] | None:
    """`Fusion.group_axes`, if the function has a group norm."""
    marks = [r.reductions[int(t.node.detail)].dims for t in terms if t.node.op == "in_groups"]
    if not marks:
        return None
    parts = {tuple([r.axes.flat(dims[:end]) for end in (1, 2, 3, None)]) for dims in marks}
    samples, outer, planes, whole = parts.pop()
    is_served = not parts and whole == axes
    for term, step in steps.items():
        is_served &= term.node.op in ("sum", "centre", "squares")
        is_served &= r.kinds[term.value].dtype == torch.float32
        is_served &= outer + r.axes.resolved(step.axes) == axes
    if not is_served:
        refuse("group_norm beside another kind of reduction, or broadcast to more dimensions")
    if any(r.axes.flat(y.dims) != axes for y in results if y.requires_grad) or any(
        r.axes.flat(y.dims) not in (axes, outer) for y in results
    ):
        refuse("group_norm beside a result of another shape")
    return len(samples), len(outer), len(planes)


def _are_final(
    r: Recording, terms: list[Term], steps: dict[Term, Reduction], results: Sequence[Symbol]
) -> bool:
    """Whether nothing that has dimensions is computed from these sums."""
    later: set[Term] = set()
    for term in terms:
        if later.intersection(term.args) and term in steps:
            return False
        if term in steps or later.intersection(term.args):
            later.add(term)
    return not any(r.axes.flat(y.dims) for y in results if y.term in later)


def _is_one_run(r: Recording, x: Tensor, dims: Dims, row: Dim) -> bool:
    """Whether the tensor has all of these axes as one run in memory, or none of them."""
    strides = {}
    for dim, stride in zip(dims, x.stride(), strict=True):
        for axis in reversed(r.axes.resolved(dim)):
            strides[axis], stride = stride, stride * r.axes.sizes[axis]
    steps = tuple([strides.get(axis, 0) for axis in row])
    has = {axis in strides for axis in row}
    return len(has) == 1 and len(coalesce(tuple([r.axes.sizes[a] for a in row]), [steps])) == 1


class _Lowering:
    """The precision rule for rows: all arithmetic is float32, and casts say where it is rounded."""

    def __init__(self, r: Recording, row: Dim, outer: Dim, steps: dict[Term, Reduction]) -> None:
        self.r, self.row, self.outer, self.steps = r, row, outer, steps
        self.builder = Builder()
        self.values: dict[Term, Term] = {}
        self.unrounded: set[Term] = set()

    def take(self, term: Term) -> Term:
        given = self.builder.input()
        self.values[term] = given.to(torch.float32) if self.dtype(term) in HALVES else given
        return given

    def dtype(self, term: Term) -> torch.dtype:
        return self.r.kinds[term.value].dtype

    def stored(self, term: Term) -> Term:
        value = self.values[term]
        return value.to(self.dtype(term)) if self.dtype(term) in HALVES else value

    def operand(self, term: Term, dtype: torch.dtype, exact: bool = False) -> Term:
        own, kind = self.dtype(term), self.r.kinds[term.value]
        value = self.values[term]
        if term in self.unrounded and (exact or dtype != own):
            value = value.to(own).to(torch.float32)
        if dtype in HALVES and dtype != own and (exact or not kind.on_host):
            value = value.to(dtype).to(torch.float32)
        elif dtype != own and value.node.op != "constant":
            held = torch.float32 if dtype in HALVES else dtype
            value = value if own in HALVES and held == torch.float32 else value.to(held)
        return value

    def lower(self, term: Term) -> None:
        if term in self.values:
            return
        f, (op, _, detail), args, dtype = self.builder.apply, term.node, term.args, self.dtype(term)
        if dtype == torch.float64 and self.r.kinds[term.value].rank is not Rank.NUMBER:
            refuse("rows of float64")
        rule = Rule.KEEP if op == "constant" else OPERATIONS[op].rule
        stays_wide = dtype in HALVES
        if op in ("view", "in_groups", "fill", "widen", "narrow"):
            value = self.values[args[0]]
            stays_wide &= op == "narrow" or args[0] in self.unrounded
        elif term in self.steps:
            value = self._row_step(term)
        elif rule is Rule.KEEP:
            value = f(op, *[self.values[arg] for arg in args], detail=detail)
        elif rule is Rule.CONVERT:
            value, stays_wide = self.operand(args[0], dtype, exact=True), False
            is_typed = value.node.op != "constant" and op != "saturate"
            if not is_typed:
                value = f(op, self.values[args[0]], detail=dtype)
                value = value.to(torch.float32) if dtype in HALVES else value
        else:
            value = self._arithmetic(term, rule)
        self.values[term] = value
        if stays_wide:
            self.unrounded.add(term)

    def _arithmetic(self, term: Term, rule: Rule) -> Term:
        op, args, f = term.node.op, term.args, self.builder.apply
        dtypes = [self.r.operand_dtypes[term.value]] * len(args)
        dtypes[0] = torch.bool if rule is Rule.WHERE else dtypes[0]
        is_by_number = self.r.kinds[args[-1].value].on_host
        exact = rule is Rule.COMPARE or (op in DISCONTINUOUS and not is_by_number)
        operands = [self.operand(*pair, exact) for pair in zip(args, dtypes, strict=True)]
        if all(x.node.op == "constant" for x in operands[rule is Rule.WHERE :]):
            operands[-1] = operands[-1].to(torch.float32 if dtypes[-1] in HALVES else dtypes[-1])
        if op == "div" and is_by_number and operands[1].node.op != "constant":
            return operands[0] * (1 / operands[1])  # As eager does.
        return f(op, *operands)

    def _row_step(self, term: Term) -> Term:
        f, (op, _, detail) = self.builder.apply, term.node
        dims, axes = self.steps[term]
        axes, args = self.r.axes.resolved(axes), [self.values[arg] for arg in term.args]
        if axes == self.row:
            return f(op, *args, detail=detail.partition(" ")[2])
        if op != "sum" or axes not in (self.outer, self.outer + self.row):
            refuse(f"{op} over dimensions other than the last, or over different ones in turn")
        if self.r.axes.flat(dims) != axes:
            refuse("a sum over dimensions other than the last, unless it is over all")
        return f("total", args[0] if axes == self.outer else f("sum", *args))


def _with_spreads(fusion: Fusion) -> Expression:
    """Where a value is repeated along the row, its gradient must be summed."""
    expression, builder = fusion.expression, Builder()
    varies = per_element(expression, tuple(map(fusion.runs_along_row, fusion.inputs)))
    values = [builder.input() for _ in range(expression.inputs)]

    def spread(value: int) -> Term:
        return values[value] if varies[value] else builder.apply("spread", values[value])

    for op, args, detail in expression.nodes:
        operands = [values[arg] for arg in args]
        if op in (*REDUCERS, "gather"):
            operands[0] = spread(args[0])
        elif op == "derived":
            operands[:2] = [
                spread(args[0]) if detail not in ("centre", "logsumexp") else operands[0],
                spread(args[1]),
            ]
        values.append(builder.apply(op, *operands, detail=detail))
    pairs = zip(expression.outputs, fusion.outputs, strict=True)
    outputs = [spread(v) if fusion.runs_along_row(port) else values[v] for v, port in pairs]
    return builder.finish(outputs, values[: expression.inputs])


def _check_totals(fusion: Fusion, require_grad: Sequence[bool]) -> None:
    """What follows a sum over the rows runs once, after them, and can use none of their values."""
    expression, later = fusion.expression, after_totals(fusion.expression)
    is_fixed = [
        not (isinstance(port, Port) and port.axes) and not (flag and torch.is_grad_enabled())
        for port, flag in zip(fusion.inputs, require_grad, strict=True)
    ]
    for value, node in expression.numbered():
        is_fixed.append(node.op not in ROW_STEPS and all(is_fixed[arg] for arg in node.args))
        is_early = [arg not in later for arg in node.args]
        if node.op == "total":
            is_fine = all(is_early)
        else:
            is_fine = value not in later or (
                node.op not in (*ROW_STEPS, "spread")
                and all(arg in later or is_fixed[arg] for arg in node.args)
            )
        if not is_fine:
            refuse("a sum over all rows that is then used with values of the rows")
    for value, port in zip(expression.outputs, fusion.outputs, strict=True):
        outer = [axis for axis in port.axes if axis < fusion.outer_axes]
        if port.axes if value in later else len(outer) < fusion.outer_axes:
            refuse("a result that is not one for each row, each element or the whole call")
