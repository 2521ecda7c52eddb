"""Layers that feed one another, as one op with a gradient.

In the backward, a layer's input gradient is a product, and the derivative of the layer before it
becomes that product's epilogue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..elementwise import fused as elementwise
from ..elementwise.gradients import operand_kind
from ..expr.autodiff import Backward, backward_of, differentiable_values
from ..expr.evaluate import as_returned, evaluate
from ..expr.graph import Expression, parse, restricted, single
from ..expr.types import Kind, Rank, types_of
from ..gemm import ROUTES
from ..gemm import fused as layers
from ..gemm.fused import Layer
from ..runtime import store
from ..runtime.compat import without_autocast
from ..runtime.geometry import Target
from ..runtime.op import Gradient, Op
from ..runtime.plan import Decline
from ..runtime.registry import OPS, define, registration_lock

_ops = torch.ops.tileops

RELU = parse("1; constant()0; le(0,1); where(2,1,0); 3")
"""Its result tells its derivative as well as its input does."""
ADD = Layer((False,), single("add", 2), (True,))


class Link(NamedTuple):
    layer: Layer
    sources: tuple[int, ...]
    """Its arguments, among the chain's values: the chain's arguments, then each layer's results."""


class PendingProduct(NamedTuple):
    """A share of a gradient that has not been computed yet: `grad @ weight`."""

    grad: Tensor
    weight: Tensor


class _Step:
    """A link, once it is known which of its arguments want a gradient."""

    def __init__(self, link: Link, first: int, kinds: list[Kind], active: set[int]) -> None:
        """Adds its results to `kinds` and `active`. They are numbered from `first` on."""
        layer, default = link.layer, torch.get_default_dtype()
        self.x, self.weights, self.operands = layer.split(link.sources)
        self.sources, count = link.sources, len(self.weights)
        inputs = [kinds[self.x]._replace(rank=Rank.DIMENSIONED)] * count
        inputs += [kinds[i] for i in self.operands]
        wanted = [i for i, pair in enumerate(self.weights) if active & {self.x, *pair}]
        wanted += [i for i, source in enumerate(self.operands, count) if source in active]
        self.problem = tuple(inputs), default, tuple(wanted)

        # The sums that the backward reads are further results, so that it can be differentiated.
        epilogue = layer.epilogue
        seeds = tuple(range(len(epilogue.outputs)))
        reads = backward_of(epilogue, *self.problem, seeds).reads
        saved = [i for i in reads if i < count and i not in epilogue.outputs and epilogue != RELU]
        self.layer = layer._replace(epilogue=epilogue._replace(outputs=(*epilogue.outputs, *saved)))
        outputs = self.layer.epilogue.outputs
        self.results = range(first, first + len(outputs))
        self.values = dict(enumerate(self.operands, count))
        """For each position that a `Backward` reads, but for gradients, the chain's value."""
        self.values |= {0: first} if epilogue == RELU else {}
        self.values |= {i: at for i, at in zip(outputs, self.results, strict=True) if i < count}
        self.values |= dict(enumerate(self.results, epilogue.inputs))

        types = types_of(epilogue, *self.problem[:2])
        kinds += [Kind(types[i].dtype, Rank.DIMENSIONED) for i in outputs]
        reached = differentiable_values(epilogue, *self.problem)
        active |= {at for i, at in zip(outputs, self.results, strict=True) if i in reached}
        reads = self.backward(tuple(range(len(outputs))), ()).reads
        self.kept = {self.values[i] for i in reads if i in self.values}
        self.kept |= {weight for weight, _ in self.weights if self.x in active}
        self.kept |= {self.x for weight, _ in self.weights if weight in active}

    def backward(self, seeds: tuple[int, ...], reduced: tuple[int, ...]) -> Backward:
        return backward_of(self.layer.epilogue, *self.problem, seeds, reduced)


class _Chain:
    def __init__(self, label: str, links: Sequence[Link], args: Sequence[Any]) -> None:
        self.label, self.count = label, len(args)
        kinds = list(map(operand_kind, args))
        self.active = {i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        self.places = list(range(len(args)))
        """For each value that the links number, its number once the saved sums are among them."""
        self.steps: list[_Step] = []
        for layer, sources in links:
            link = Link(layer, tuple([self.places[i] for i in sources]))
            self.steps.append(_Step(link, len(kinds), kinds, self.active))
            self.places += self.steps[-1].results[: len(layer.epilogue.outputs)]
        kept = sorted(set().union(*[step.kept for step in self.steps]))
        self.tensors = [i for i in kept if kinds[i].rank is not Rank.NUMBER]
        self.numbers = [i for i in kept if kinds[i].rank is Rank.NUMBER]
        self.results = len(kinds) - len(args)

    def forward(self, run: Callable[..., Any], *args: Any) -> Any:
        values = list(args)
        with without_autocast():
            for step in self.steps:
                results = run(self.label, step.layer, *[values[i] for i in step.sources])
                values += results if isinstance(results, tuple) else (results,)
        return as_returned(values[self.count :])

    def flops(self, *args: Any) -> int:
        rows = args[self.steps[0].x].shape[:-1].numel()
        return 2 * rows * sum(args[w].numel() for step in self.steps for w, _ in step.weights)

    def save(self, ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
        values = (*args, *results)
        ctx.numbers = {i: values[i] for i in self.numbers}
        ctx.layouts = {i: (values[i].shape, values[i].stride()) for i in self.active}
        ctx.save_for_backward(*[values[i] for i in self.tensors])
        ctx.mark_non_differentiable(
            *[y for i, y in enumerate(results, self.count) if i not in self.active]
        )
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
        known = dict(zip(self.tensors, ctx.saved_tensors, strict=True)) | ctx.numbers
        shares: dict[int, list[Any]] = {i: [] for i in self.active}
        for i, grad in enumerate(grads, self.count):
            if grad is not None and i in shares:
                shares[i].append(grad)
        with without_autocast():
            for step in reversed(self.steps):
                self._through(step, known, shares, ctx.layouts)
            return [self._total(shares.get(i, [])) for i in range(self.count)]

    def _through(
        self, step: _Step, known: dict[int, Any], shares: dict[int, list[Any]], layouts: Any
    ) -> None:
        """From the shares of a layer's results to those of its arguments."""
        given = {i: own for i, at in enumerate(step.results) if (own := shares.pop(at, None))}
        if not given:
            return
        shape, count = layouts[step.results[min(given)]][0], len(step.weights)
        operands = [pair for pair in enumerate(step.operands, count) if pair[1] in self.active]
        reduced = tuple([i for i, at in operands if not _is_same(layouts[at][0], shape)])
        backward = step.backward(tuple(given), reduced)
        first_seed = step.layer.epilogue.inputs + len(step.results)
        inputs = [
            known[step.values[i]] if i < first_seed else given[i - first_seed]
            for i in backward.reads
        ]
        found = self._derivative(backward.expression, inputs)
        for target, grad in zip(backward.targets, found, strict=True):
            if target >= count:
                at = step.operands[target - count]
                shares[at].append(_summed(grad, layouts[at][0]) if target in reduced else grad)
                continue
            weight, bias = step.weights[target]
            if step.x in self.active:
                shares[step.x].append(PendingProduct(grad, known[weight]))
            if weight in self.active:
                shares[weight].append(_of_weight(grad, known[step.x], layouts[weight][1]))
            if bias in self.active:
                shares[bias].append(_summed(grad, layouts[bias][0]))

    def _derivative(self, expression: Expression, inputs: list[Any]) -> Sequence[Tensor]:
        """Among the `inputs`, a list holds the shares of a gradient."""
        lone = [i for i, x in enumerate(inputs) if isinstance(x, list) and len(x) == 1]
        pending = [i for i in lone if isinstance(inputs[i][0], PendingProduct)]
        fused = pending[0] if pending and expression.nodes and not torch.is_grad_enabled() else None
        values: dict[int, Any] = {
            i: self._total(x) if isinstance(x, list) else x
            for i, x in enumerate(inputs)
            if i != fused
        }
        if torch.is_grad_enabled():
            return evaluate(expression, list(values.values()))
        if fused is None:
            return elementwise.run(f"{self.label}_backward", expression, list(values.values()))
        are_tensors = tuple([isinstance(x, Tensor) for x in values.values()])
        layer, outputs = _as_epilogue(expression, fused, are_tensors)
        grad, weight = inputs[fused][0]
        results = layers.run(self.label, layer, grad, weight.mT, *values.values())
        values.update(zip(outputs, results, strict=True))
        return [values[output] for output in expression.outputs]

    def _total(self, shares: Sequence[Any]) -> Tensor | None:
        total = None
        for share in sorted(shares, key=lambda share: isinstance(share, PendingProduct)):
            if not isinstance(share, PendingProduct):
                total = share if total is None else total + share
            elif total is None or torch.is_grad_enabled() or not total.is_contiguous():
                product = _ops.linear.default(share.grad, share.weight.mT)
                total = product if total is None else total + product
            else:
                (total,) = layers.run(self.label, ADD, share.grad, share.weight.mT, total)
        return total


@functools.lru_cache(maxsize=1024)
def _as_epilogue(
    expression: Expression, product: int, are_tensors: tuple[bool, ...]
) -> tuple[Layer, tuple[int, ...]]:
    """With the outputs that it computes, each once."""
    others = [i for i in range(expression.inputs) if i != product]
    outputs = tuple(dict.fromkeys([i for i in expression.outputs if i not in others]))
    return Layer(
        (False,), restricted(expression, outputs, [product, *others]), are_tensors
    ), outputs


def _is_same(a: torch.Size, b: torch.Size) -> bool:
    return len(a) == len(b) and a == b


def _summed(grad: Tensor, shape: torch.Size) -> Tensor:
    leading = grad.dim() - len(shape)
    dims = [i for i in range(grad.dim()) if i < leading or shape[i - leading] == 1]
    return (_ops.sum.default(grad, dims) if dims else grad).reshape(shape)


def _of_weight(grad: Tensor, x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """In the weight's layout, which spares the optimizer a transposing copy."""
    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    is_transposed = strides[0] == 1 and strides[1] != 1
    return _ops.mm.default(x.mT, grad).mT if is_transposed else _ops.mm.default(grad.mT, x)


def _plan(target: Target, *args: Any) -> Decline:
    return Decline("each of its layers has a plan of its own")


def declare(label: str, links: Sequence[Link], args: Sequence[Any]) -> tuple[Any, int, list[int]]:
    """For arguments like these: the overload, how many results it has, and which of them the
    layers' own results are."""
    chain = _Chain(label, links, args)
    identity = links, list(map(operand_kind, args)), sorted(chain.active), torch.get_default_dtype()
    name = f"_{label}_{store.fingerprint([repr(identity).encode()])[:16]}"
    are_tensors = [isinstance(x, Tensor) for x in args]
    results = ", ".join(["Tensor"] * chain.results)
    with registration_lock:
        if name not in OPS:
            op = Op(
                f"{name}({elementwise.formals(are_tensors)}) -> ({results})",
                _plan,
                ROUTES,
                reference=functools.partial(chain.forward, layers.separately),
                gradient=Gradient(
                    chain.save,
                    chain.backward,
                    functools.partial(chain.forward, layers.run),
                    is_pure=True,
                ),
                steps=functools.partial(chain.forward, layers.run),
                part_of=label,
                flops=chain.flops,
            )
            define(op)
    return OPS[name].overload, chain.results, [i - len(args) for i in chain.places[len(args) :]]
