"""Turns the trace of a function that has products into a sequence of ops.

The formula after a product becomes its epilogue if it is elementwise, and a head if it reduces the
product's rows. Any other formula reads the product from memory.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .expr import chunking, row_autodiff
from .expr.framing import ROW_STEPS, frame
from .expr.fusion import Fusion, Port
from .expr.graph import Builder, Term
from .expr.numbers import value_of
from .expr.products import Computed, Product, Viewed, chunk, reshaped, stored, twin, viewed
from .expr.recording import Recording, Symbol
from .gemm import fused as layers
from .gemm.fused import BARE, Layer
from .layers import chains, head_ops
from .layers.heads import Head
from .rowwise import fused as rowwise

MAX_ARGUMENTS = 62
"""PyTorch's dispatcher takes 64, the launcher's mask has 63 bits, and one is for the frame."""

Declare = Callable[[Sequence[Symbol]], tuple[Any, list[Any]]]
"""Gives the op for some results whose formula has no product, and its arguments."""


@dataclass(eq=False)
class Call:
    function: Any
    args: list[Any]
    results: list[Any]
    """Stand-ins, or None for those that nothing reads."""
    links: tuple[chains.Link, ...] = ()
    """If set, these layers take the place of the function."""


def sequence(
    label: str, r: Recording, results: Sequence[Symbol], declare: Declare
) -> tuple[list[Call], list[Tensor]]:
    """The calls in their order, and a stand-in for each result."""
    return _Sequence(label, r, declare).of(results)


def _are_tensors(args: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([isinstance(x, Tensor) for x in args])


def _layer_call(layer: Layer, args: list[Any], results: list[Any]) -> Call:
    return Call(None, args, results, (chains.Link(layer, tuple(range(len(args)))),))


def _arguments_of(product: Product) -> list[Tensor]:
    return [x for x in product[1:] if x is not None]


class _Sequence:
    def __init__(self, label: str, r: Recording, declare: Declare) -> None:
        self.label, self.r, self.declare = label, r, declare
        self.products = {id(s.result): s for s in r.steps if isinstance(s, Product)}
        self.makers: dict[int, Call] = {}
        """For each stand-in, the call that gives it."""

    def of(self, results: Sequence[Symbol]) -> tuple[list[Call], list[Tensor]]:
        groups, steps = self._groups(results), {id(step.result): step for step in self.r.steps}
        self.readers = collections.Counter[int]()
        unvisited = [x for group in groups for x in self._sources(group)]
        computed = []
        while unvisited:
            key = id(unvisited.pop())
            self.readers[key] += 1
            step = steps.pop(key, None)
            if isinstance(step, Computed):
                computed.append(step)
                unvisited += self._sources([step.symbol])
            elif step:
                unvisited += [step.base] if isinstance(step, Viewed) else _arguments_of(step)

        for step in computed:
            (made,) = self._stage([step.symbol])
            self._add(Call(None, [made], [step.result]))
        found: dict[int, Tensor] = {}
        for group in groups:
            found.update(zip(map(id, group), self._stage(group, list(found.values())), strict=True))
        for step in self.r.steps:
            if isinstance(step, Viewed):
                self._add(Call(step.function, [step.base], [step.result]))
            elif isinstance(step, Product):
                layer = Layer((step.bias is not None,), BARE, ())
                self._add(_layer_call(layer, _arguments_of(step), [step.result]))
        for call in self.makers.values():
            call.args = list(map(self._original, call.args))
        outputs = [self._original(found[id(y)]) for y in results]
        if self.r.has_gradients:
            self._form_chains(outputs)
        return [self._finished(call) for call in self._ordered(outputs)], outputs

    def _add(self, call: Call) -> None:
        self.makers.update({id(y): call for y in call.results})

    def _original(self, x: Any) -> Any:
        """A call with neither function nor links only gives its argument another name."""
        call = self.makers.get(id(x))
        return self._original(call.args[0]) if call and not (call.function or call.links) else x

    def _ordered(self, wanted: Sequence[Any]) -> list[Call]:
        """The calls that these need, each after those that it needs."""
        calls: dict[Call, None] = {}

        def visit(x: Any) -> None:
            if (call := self.makers.get(id(x))) and call not in calls:
                for arg in call.args:
                    visit(arg)
                calls[call] = None

        for x in wanted:
            visit(x)
        return list(calls)

    def _leaves(self, results: Sequence[Symbol]) -> list[Term]:
        return [t for t in self.r.builder.needed([y.term for y in results]) if t in self.r.leaves]

    def _sources(self, results: Sequence[Symbol]) -> list[Any]:
        sources = [self.r.leaves[term].source for term in self._leaves(results)]
        return list({id(x): x for x in sources}.values())

    def _is_moved(self, y: Symbol) -> bool:
        """Whether it is no more than a view of what one of the steps gives."""
        terms = self.r.builder.needed([y.term])
        source = self.r.leaves[terms[0]].source if terms[0] in self.r.leaves else None
        is_made = any(source is step.result for step in self.r.steps)
        return is_made and all(term.node.op in ("view", "detach") for term in terms[1:])

    def _groups(self, results: Sequence[Symbol]) -> list[list[Symbol]]:
        """Results that share a product are made together, and so are those that read none."""
        groups: list[tuple[set[int], list[Symbol]]] = []
        for y in results:
            keys = self.products.keys() & map(id, self._sources([y]))
            keys = keys or {id(y) if self._is_moved(y) else 0}
            joined = [group for group in groups if group[0] & keys]
            groups = [group for group in groups if not group[0] & keys]
            members = [x for _, own in joined for x in own]
            groups.append((keys.union(*[own for own, _ in joined]), [*members, y]))
        return [members for _, members in groups]

    def _stage(self, results: Sequence[Symbol], taken: Sequence[Tensor] = ()) -> list[Tensor]:
        """A stand-in for each result. None of them is one of those `taken`."""
        r = self.r
        if len(results) == 1 and self._is_moved(results[0]):
            made = stored(r, results[0])
            if not any(made is x for x in taken):
                return [made]
        own = [x for x in self._sources(results) if id(x) in self.products]
        products = [self.products[id(x)] for x in own if self.readers[id(x)] == 1]
        terms = r.builder.needed([y.term for y in results])
        if products and len(self._leaves(results)) + 2 * len(products) < MAX_ARGUMENTS:
            has_rows = any(term.node.op in ROW_STEPS for term in terms)
            if found := (self._head if has_rows else self._layer)(results, products):
                return found
        outputs = [twin(y.tensor, y.requires_grad) for y in results]
        self._add(Call(*self.declare(results), outputs))
        return outputs

    def _layer(self, results: Sequence[Symbol], products: list[Product]) -> list[Tensor] | None:
        r, leaves, last = self.r, self._leaves(results), products[-1]
        sums = [term for term in leaves if r.leaves[term].source is last.result]
        for other in products[:-1] if len(sums) == 1 else ():
            own = [term for term in leaves if r.leaves[term].source is other.result]
            is_alike = other.x is last.x and other.weight.stride() == last.weight.stride()
            if len(own) == len(sums) == 1 and is_alike and other.result.shape == last.result.shape:
                sums = own + sums
        *outer, columns = map(r.axes.resolved, r.leaves[sums[0]].dims)
        rows, shape = r.axes.flat(outer), tuple(map(r.axes.size, (*outer, columns)))
        shapes = {(): (1,), rows: (*shape[:-1], 1), columns: shape[-1:], rows + columns: shape}
        dims = [r.leaves[term].dims for term in sums] + [y.dims for y in results]
        parts = [r.leaves[term].part for term in sums]
        if (
            len(sums) > 2
            or any(r.axes.flat(own) != rows + columns for own in dims)
            or any(part.parts > 1 and part.dim != len(outer) for part in parts)
            or len({part.parts for part in parts}) > 1
            or not all(y.tensor.is_contiguous() for y in results)
        ):
            return None

        args, biases = [last.x], []
        for term, (_, number, count) in zip(sums, parts, strict=True):
            own_args = _arguments_of(self.products[id(r.leaves[term].source)])[1:]
            args += [chunk(r, x, 0, number, count) for x in own_args]
            biases.append(len(own_args) > 1)
        operands = sorted([term for term in leaves if term not in sums], key=lambda x: x.is_number)
        for source, own_dims, part in map(r.leaves.__getitem__, operands):
            if isinstance(source, Tensor) and source.dim():
                if r.axes.flat(own_dims) not in shapes:
                    return None
                source = reshaped(r, chunk(r, source, *part), *shapes[r.axes.flat(own_dims)])
            args.append(source)

        builder = Builder()
        values = {term: builder.input(term.is_number) for term in sums + operands}
        inputs, outputs = list(values.values()), list[Term]()
        for term in r.builder.needed([y.term for y in results]):
            if term.node.op == "view":
                if r.kinds[term.value].rank != r.kinds[term.args[0].value].rank:
                    return None  # It changes how dtypes are promoted.
                values[term] = values[term.args[0]]
            elif term not in values:
                given = [values[arg] for arg in term.args]
                values[term] = builder.apply(term.node.op, *given, detail=term.node.detail)
        for y in results:  # No two results share memory.
            term = values[y.term]
            while term in outputs or term.node.op == "detach":
                term = term.to(y.tensor.dtype)
            outputs.append(term)
        are_tensors = tuple([not term.is_number for term in operands])
        layer = Layer(tuple(biases), builder.finish(outputs, inputs), are_tensors)
        made = [_stand_in(shape, y.tensor.dtype, y.requires_grad) for y in results]
        self._add(_layer_call(layer, args, made))
        return [reshaped(r, x, *y.tensor.shape) for x, y in zip(made, results, strict=True)]

    def _head(self, results: Sequence[Symbol], products: list[Product]) -> list[Tensor] | None:
        r = self.r
        fusion, arguments, sizes = frame(r, results)
        outer, ports = sizes[: fusion.outer_axes], [x for x in fusion.inputs if isinstance(x, Port)]
        tokens, classes = math.prod(outer), math.prod(sizes[fusion.outer_axes :])
        # Logits that are no larger than the input cost less to keep than to make again.
        products = [x for x in products if x.result.shape[-1] == classes > x.x.shape[-1]]
        products = [x for x in products if x.result.numel() == tokens * classes]
        if not products or fusion.group_axes or any(map(fusion.runs_along_row, fusion.outputs)):
            return None
        order = [list(map(id, arguments)).index(id(x.result)) for x in products]
        order += [i for i in range(len(arguments)) if i not in order]
        args: list[Any] = []
        for product in products:
            args += [
                reshaped(r, product.x, tokens, product.x.shape[-1]),
                *_arguments_of(product)[1:],
            ]
        by_position = {port.position: port for port in ports}
        if any(port.part.parts > 1 for port in ports):
            return None
        for position in order[len(products) :]:
            x, port = arguments[position], by_position[position]
            own = [size if axis in port.axes else 1 for axis, size in enumerate(outer)]
            has_rows, has_columns = math.prod(own) > 1, fusion.runs_along_row(port)
            if has_rows and own != outer:
                if has_columns:
                    return None
                x = viewed(r, reshaped(r, x, *own), "expand", tuple(outer))
            if isinstance(x, Tensor):
                x = reshaped(r, x, *[tokens] * has_rows, *[classes] * has_columns)
            args.append(x)

        body, numbers, tail, tail_reads, places = chunking.split(fusion, sizes, order)
        args += numbers
        head = Head(self.label, tuple([x.bias is not None for x in products]), body)
        wanted = [i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
        flags = row_autodiff.differentiable_outputs(body, head.in_body(wanted) * r.has_gradients)
        summands = len(tail.inputs) - len(tail_reads) if tail else 0
        if sum(flags) == 1 and flags.index(True) >= len(flags) - summands:
            head = head._replace(summed=flags.index(True))
        made = list(_results_of(body, (tokens,), flags))
        self._add(Call(head_ops.declare(head, _are_tensors(args)), args, made[:]))
        if tail:
            own_args = made[-summands:] + [args[i + head.shift] for i in tail_reads]
            last = [
                y.requires_grad for y, at in zip(results, places, strict=True) if at >= len(made)
            ]
            made += _results_of(tail, (), last)
            op = rowwise.declare(self.label, tail, _are_tensors(own_args))
            self._add(Call(op.overload, [*own_args, [tokens]], made[len(flags) :]))
        return [
            reshaped(r, made[at], *y.tensor.shape) for y, at in zip(results, places, strict=True)
        ]

    def _form_chains(self, outputs: Sequence[Tensor]) -> None:
        """Joins each layer to the one that makes its input, unless another call comes between."""
        for call in self._ordered(outputs):
            before = self.makers.get(id(call.args[0])) if call.links else None
            if not before or not before.links or not call.args[0].requires_grad:
                continue
            others = [x for x in call.args if self.makers.get(id(x)) is not before]
            args = list({id(x): x for x in before.args + others}.values())
            if before in self._ordered(others) or len(args) > MAX_ARGUMENTS:
                continue
            values = list(map(id, args + before.results))
            links = [
                chains.Link(layer, tuple([values.index(id(own[i])) for i in sources]))
                for each, own in ((before, before.args + before.results), (call, call.args))
                for layer, sources in each.links
            ]
            self._add(Call(None, args, before.results + call.results, tuple(links)))

    def _finished(self, call: Call) -> Call:
        if not call.links:
            return call
        layer, args = call.links[0].layer, call.args
        if len(call.links) == 1 and layer.is_bare:
            return Call(torch.ops.tileops.linear.default, args, call.results)
        if not self.r.has_gradients or not any(getattr(x, "requires_grad", False) for x in args):
            return Call(layers.declare(self.label, layer), args, call.results)
        overload, count, places = chains.declare(self.label, call.links, list(map(value_of, args)))
        return Call(
            overload,
            args,
            list(map(dict(zip(places, call.results, strict=True)).get, range(count))),
        )


def _stand_in(shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def _results_of(fusion: Fusion, shape: Sequence[int], flags: Sequence[bool]) -> Iterator[Tensor]:
    for value, requires_grad in zip(fusion.expression.outputs, flags, strict=True):
        yield _stand_in(shape, fusion.types[value].dtype, requires_grad)
