"""Finds the products in a Dynamo graph that `fuse` joins with the steps after them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from .. import fusing
from ..expr.composites import COMPOSITES
from ..expr.framing import ROW_STEPS
from ..expr.products import PRODUCTS, Method
from ..expr.recording import Recording, Symbol
from ..expr.refusal import Unfusable, refuse
from ..expr.spellings import MOVES, STEPS
from ..expr.trace import Tracer, apart, canonical
from ..layers import head_ops
from ..runtime import dispatch
from ..runtime.explanation import every_op
from ..runtime.geometry import Gpu
from ..runtime.operands import HALVES
from ..runtime.plan import Plan
from ..sequencing import Call, sequence
from . import graphs

LABEL, HAS_GRADIENT = "fuse_compiled", "tileops_has_gradient"
MIN_MULTIPLIES = 2**30
"""A smaller product saves less time on the GPU than the call of an op costs the host."""
MIN_CLASSES = 8192
"""From here on Inductor reads a row of logits twice for a loss, and once more for its gradient."""


def rewrite(module: GraphModule, gpu_of: Any) -> list[str]:
    """Changes the graph in place, and describes each change."""
    lines, taken = [], set[Node]()
    for node in list(module.graph.nodes):
        value = graphs.value_of(node)
        if node in taken or not _is_product(node) or value is None or value.dtype not in HALVES:
            continue
        gpu = gpu_of(value.device)
        for has_rows in (True, False) if gpu else ():
            region = _Region(node, has_rows)
            if route := region.route(gpu):
                lines.append(f"{region.nodes[-1].name} = tileops.fuse({region}): route {route}")
                taken.update(region.nodes)
                region.replace()
                break
    return lines


def is_differentiated(module: GraphModule) -> bool:
    """Whether a region that `rewrite` took from this graph has a gradient."""
    return any(node.meta.get(HAS_GRADIENT) for node in module.graph.nodes)


def _name(node: Node) -> str:
    """In the tracer's tables, if the step changes none of its operands."""
    name, is_in_place = canonical(graphs.name_of(node) or "none")
    is_torch = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(
        ("torch", "_operator")
    )
    changes = is_in_place or "out" in node.kwargs or graphs.may_write(node)
    return name if is_torch and not changes else ""


def _is_product(node: Node) -> bool:
    return _name(node) in PRODUCTS


def _call(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


class _Region:
    """A product and the nodes that follow from it, up to the first that something else reads.

    With `has_rows` they are a head, and otherwise layers.
    """

    def __init__(self, first: Node, has_rows: bool) -> None:
        self.has_rows, self.nodes = has_rows, [first]
        node, siblings = first.next, list[Node]()
        while node.op != "output":
            reads = set(node.all_input_nodes)
            if reads.intersection(self.nodes):
                if not self._takes(node):
                    break
                self.nodes += [x for x in siblings if x in reads and x not in self.nodes] + [node]
            elif _is_product(node) and node.args[0] is first.args[0]:
                siblings.append(node)
            elif not graphs.is_pure(node):
                break
            node = node.next
        # A sibling that something ahead of the region's end reads cannot move there.
        self.nodes.sort()
        while any(
            user < self.nodes[-1] for x in self.nodes for user in x.users if user not in self.nodes
        ):
            self.nodes.pop()
        while len(self.nodes) > 1 and _name(self.nodes[-1]) in MOVES:
            self.nodes.pop()
        inputs = [x for node in self.nodes for x in node.all_input_nodes if x not in self.nodes]
        self.inputs = list(dict.fromkeys(inputs))
        self.outputs = [x for x in self.nodes if not set(x.users) <= set(self.nodes)]

    def __str__(self) -> str:
        return ", ".join(map(_name, self.nodes))

    def _takes(self, node: Node) -> bool:
        name = _name(node)
        if name in PRODUCTS:
            return not self.has_rows and node.args[0] in self.nodes
        if not any(name in table for table in (STEPS, MOVES, COMPOSITES)):
            return False
        if self.has_rows:
            return True
        try:
            recording = Recording(torch.device("meta"), None)
            values = {x: graphs.example_of(x) for x in node.all_input_nodes}
            apart(lambda: _traced(recording, [node], values))
        except (Unfusable, Exception):
            return False
        return not any(term.node.op in ROW_STEPS for term in recording.builder.terms)

    def route(self, gpu: Gpu) -> str | None:
        """That of its first product, if our kernels beat Inductor's on the region."""
        values = [graphs.value_of(node) for node in self.outputs]
        if len(self.nodes) == 1 or not values or any(x is None for x in values):
            return None
        product = self.nodes[0].meta["example_value"]
        for autocast in (None, product.dtype):
            try:
                with torch.set_grad_enabled(any(x is not None and x.requires_grad for x in values)):
                    self._trace(autocast)
                return self._route(gpu) if self._is_general() else None
            except (Unfusable, Exception):
                continue
        return None

    def _trace(self, autocast: torch.dtype | None) -> None:
        self.given = {x: graphs.example_of(x) for x in self.inputs}
        r = Recording(torch.device("meta"), None)
        values = apart(lambda: _traced(r, self.nodes, dict(self.given)), autocast)
        for node in self.nodes:  # The graph does not say whether autocast and grad mode are on.
            ours, theirs = values[node], graphs.value_of(node)
            facts = theirs is not None and (theirs.dtype, theirs.requires_grad)
            if facts and facts != (ours.dtype, r.symbol(ours).requires_grad):
                refuse("a step under another mode")
        results = [r.symbol(values[node]) for node in self.outputs]
        fusing.check_results(r, results, results)
        self.calls, self.results = sequence(LABEL, r, results, functools.partial(_cast, r))

    def _is_general(self) -> bool:
        """Whether the calls hold for every size that the graph does."""
        examples = [node.meta["example_value"] for node in self.inputs]
        sizes = [n for x in examples for n in (x.shape if isinstance(x, Tensor) else [x])]
        is_static = not any(isinstance(n, torch.SymInt | torch.SymFloat) for n in sizes)
        methods = [call.function.name for call in self.calls if isinstance(call.function, Method)]
        has_sizes = self.has_rows or "reshape" in methods
        return is_static or not (has_sizes or not all(isinstance(x, Tensor) for x in examples))

    def _route(self, gpu: Gpu) -> str | None:
        if self.has_rows:
            found = [(head_ops.head_of(call.function), call.args) for call in self.calls]
            wins = [
                head.summed is not None
                and args[0].dtype != torch.float16
                and len(args[1]) >= MIN_CLASSES
                for head, args in found
                if head
            ]
            return head_ops.ROUTES[0] if wins and all(wins) else None
        # Inductor would never store a widened value, or one in between, that it can fuse.
        if sum(y.itemsize for y in self.results) > 2 * sum(map(_is_product, self.nodes)):
            return None
        given = {id(x): x for x in self.given.values()}
        reached = every_op(
            lambda: _run(self.calls, given, lambda f, args: f(*args), operator.getitem), True
        )
        layers = [(op, args) for op, args in reached if op.flops and op.name != "linear"]
        plans = [dispatch.plan_call(op, args, gpu) for op, args in layers]
        is_large = all(op.flops and op.flops(*args) >= 2 * MIN_MULTIPLIES for op, args in layers)
        routes = [plan.route for plan in plans if isinstance(plan, Plan)]
        return routes[0] if is_large and routes and len(routes) == len(plans) else None

    def replace(self) -> None:
        graph = self.nodes[0].graph

        def call(function: Any, args: list[Any]) -> Node:
            if not isinstance(function, Method):
                return graph.call_function(function, tuple(args))
            if function.name == "__getitem__":
                return item(args[0], *function.args)
            return graph.call_method(function.name, (*args, *function.args))

        def item(results: Node, index: int) -> Node:
            return graph.call_function(operator.getitem, (results, index))

        with graph.inserting_before(self.nodes[-1]):
            nodes = _run(self.calls, {id(x): node for node, x in self.given.items()}, call, item)
        for old, result in zip(self.outputs, self.results, strict=True):
            nodes[id(result)].meta.update(old.meta | {HAS_GRADIENT: result.requires_grad})
            old.replace_all_uses_with(nodes[id(result)])
        for node in reversed(self.nodes):
            graph.erase_node(node)


def _traced(r: Recording, nodes: Sequence[Node], values: dict[Node, Any]) -> dict[Node, Any]:
    with Tracer(r):
        for node in nodes:
            values[node] = _call(node, values)
    return values


def _cast(r: Recording, results: Sequence[Symbol]) -> tuple[Any, list[Any]]:
    """The only formula that a region runs as an op of its own is autocast's."""
    steps = [term.node.op for term in r.builder.needed([y.term for y in results])]
    if [step for step in steps if step != "detach"] != ["input", "cast"]:
        refuse("a formula that joins no product")
    return fusing.declared("fuse", LABEL, r, results)


def _run(calls: Sequence[Call], values: dict[int, Any], call: Any, item: Any) -> dict[int, Any]:
    """`values` has one for each stand-in, by its `id`, and gets one for each result."""
    for function, args, results in [(each.function, each.args, each.results) for each in calls]:
        made = call(function, [values[id(x)] if isinstance(x, Tensor | tuple) else x for x in args])
        for i, result in enumerate(results):
            values[id(result)] = made if len(results) == 1 else item(made, i)
    return values
