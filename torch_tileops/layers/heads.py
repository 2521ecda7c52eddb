"""Heads: wide products that only feed functions of their rows, worked on in chunks of tokens.

A chunk's logits are overwritten by their gradient, which at once becomes the chunk's share of the
gradients of the input, the weight and the bias. If the only result with a gradient is summed over
the tokens, that happens *early*, in the forward pass, and the backward pass only scales what it
finds. Otherwise the backward pass makes the logits again.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..expr import chunking, row_autodiff
from ..expr.evaluate import evaluate_fusion
from ..expr.fusion import Fusion, Port
from ..gemm import accumulating
from ..gemm.params import VECTOR
from ..rowwise import fused as rowwise
from ..runtime.plan import ceil_div

LOGIT_BYTES = 19 * 2**26
"""Of a chunk. With the values for each token, a head then stays under 1.25 GiB."""
PART_BYTES = 2**30
"""Of one chunk among several, since the sums of the gradients are held beside it."""
FEW_CHUNKS = 3
"""So many add to a 16-bit sum directly. Together, their roundings cost as much as one more."""
MIN_CHUNK, MAX_CHUNK = 1024, 4096
"""Tokens. Only a weight's gradient gains from large chunks, each of which reads and writes it."""
PITCH = 64
"""Rows of logits start at multiples of this many elements, whatever the vocabulary."""
PADDED_ELEMENTS = 2**24
"""Of a weight with odd rows, at a time."""
TILE_ROWS = 128
"""Of the tiles that large products are cut into."""


class Head(NamedTuple):
    """Its arguments are each product's input, weight and perhaps bias, and then the operands."""

    label: str
    biases: tuple[bool, ...]
    """For each product, whether it has one."""
    body: Fusion
    """Of each product's logits, and then of the operands. A result has a value for each token."""
    summed: int | None = None
    """If set, the only result that has a gradient, which is the same for every token."""
    is_lifted: bool = False
    """That result is scaled so that its gradient for the logits suits the range of float16."""
    ignoring: tuple[int, int] | None = None
    """The positions of the targets and of `ignore_index`, if `head_tails` may leave tokens out."""

    @property
    def products(self) -> list[range]:
        """The positions of each one's arguments."""
        starts = [2 * i + sum(self.biases[:i]) for i in range(len(self.biases) + 1)]
        return list(map(range, starts, starts[1:]))

    @property
    def shift(self) -> int:
        """From an operand's position in the body to that in the head."""
        return len(self.biases) + sum(self.biases)

    @property
    def with_rows(self) -> set[int]:
        """The positions of the operands that differ from token to token."""
        ports = [x for x in self.body.inputs if isinstance(x, Port) and 0 in x.axes]
        return {port.position + self.shift for port in ports if port.position >= len(self.biases)}

    def in_body(self, wanted: Sequence[int]) -> tuple[int, ...]:
        """The body's arguments whose gradients those of the head's need."""
        logits = [i for i, own in enumerate(self.products) if set(own) & set(wanted)]
        return (*logits, *[i - self.shift for i in wanted if i >= self.products[-1].stop])

    def reached(self, wanted: Sequence[int], seeds: tuple[int, ...]) -> list[int]:
        """Those of the arguments `wanted` that get a gradient from the results `seeds`."""
        derived = row_autodiff.backward_of(self.body, self.in_body(wanted), seeds)
        targets = {share.position for share in derived.shares}
        return [i for i in wanted if targets.intersection(self.in_body([i]))]

    def whole(self, *args: Any) -> list[Tensor]:
        """In PyTorch's ops, with all of the logits."""
        logits = [torch.nn.functional.linear(*[args[i] for i in own]) for own in self.products]
        return evaluate_fusion(
            self.body, [*logits, *args[self.products[-1].stop :]], logits[0].shape
        )

    def flops(self, args: Sequence[Any], wanted: Sequence[int], makes_logits: bool) -> int:
        """With the gradients `wanted`."""
        return sum(
            2 * args[x].shape[0] * args[w].numel() * (makes_logits + (x in wanted) + (w in wanted))
            for x, w, *_ in self.products
        )


def chunk_size(tokens: int, token_bytes: int, trains_weight: bool) -> int:
    """Equal chunks of whole tiles."""
    is_whole = tokens * token_bytes <= LOGIT_BYTES
    fitting = max((LOGIT_BYTES if is_whole else PART_BYTES) // token_bytes, 1)
    tile = TILE_ROWS if fitting >= TILE_ROWS else 1
    most = min(fitting // tile * tile, MAX_CHUNK if trains_weight else MIN_CHUNK)
    return min(tile * ceil_div(tokens, tile * max(ceil_div(tokens, most), 1)), tokens) or 1


class Call:
    """A head's arguments, and the positions of those that want a gradient."""

    def __init__(self, head: Head, args: Sequence[Any], wanted: Sequence[int]) -> None:
        self.head, self.args, self.wanted, self.inner = head, args, wanted, head.in_body(wanted)
        self.inputs, self.weights = ([args[own[i]] for own in head.products] for i in range(2))
        self.tokens, self.classes = self.inputs[0].shape[0], self.weights[0].shape[0]
        # On the CPU, PyTorch's products let a NaN between the rows into their results.
        is_cpu = self.inputs[0].is_cpu
        self.pitch = self.classes if is_cpu else PITCH * ceil_div(self.classes, PITCH)
        self.trains = [own[1] in wanted for own in head.products]
        self.is_half = any(x.dtype == torch.float16 for x in self.inputs)

    @property
    def size(self) -> int:
        token_bytes = self.pitch * sum(x.dtype.itemsize for x in self.inputs)
        return chunk_size(self.tokens, token_bytes, any(self.trains))

    @property
    def is_one_chunk(self) -> bool:
        """Then even an early call leaves the weight's gradient, with its scale, to the backward."""
        return self.size >= self.tokens

    @functools.cached_property
    def joint(self) -> chunking.Joint | None:
        """The forward of a call whose gradients are made early."""
        head, count = self.head, len(self.head.biases)
        if head.summed is None or not self.wanted or (self.is_half and not head.is_lifted):
            return None
        # Until it is scaled, a float16 weight's gradient takes twice the weight's memory.
        trained = itertools.compress(self.weights, self.trains) if self.is_half else ()
        if any(2 * w.numel() > LOGIT_BYTES for w in trained) and not self.is_one_chunk:
            return None
        arguments, logits = len(self.args) - head.shift, tuple(range(count))
        return chunking.joint(head.body, arguments, self.inner, head.summed, logits)

    @property
    def only_scales(self) -> bool:
        """Whether that is all that is left for the backward."""
        return bool(self.joint) and not (any(self.trains) and self.is_one_chunk)

    def gradient_dtype(self, position: int) -> torch.dtype:
        """While it is summed, and if it is made early, until it is scaled."""
        dtype: torch.dtype = self.args[position].dtype
        is_matrix = any(position in own[:2] for own in self.head.products)
        has_rows = is_matrix or position in self.head.with_rows
        return dtype if has_rows and not (self.joint and self.is_half) else torch.float32

    def logits(self, product: int, tokens: int) -> Tensor:
        x: Tensor = self.inputs[product]
        return x.new_empty_strided((tokens, self.classes), (self.pitch, 1))

    def chunks(self) -> Iterator[tuple[slice, list[Any]]]:
        """The tokens of each, and the body's arguments for them."""
        head, size = self.head, self.size
        buffers = [self.logits(i, min(size, self.tokens)) for i in range(len(head.biases))]
        with_rows = head.with_rows
        for start in range(0, max(self.tokens, 1), size):
            rows = slice(start, min(start + size, self.tokens))
            logits = [buffer[: rows.stop - start] for buffer in buffers]
            for out, (x, *others) in zip(logits, head.products, strict=True):
                _project(out, self.args[x][rows], *[self.args[i] for i in others])
            operands = list(enumerate(self.args))[head.products[-1].stop :]
            yield rows, [*logits, *[x[rows] if i in with_rows else x for i, x in operands]]

    def run(
        self, fusion: Fusion, kernel: str, rows: slice, args: list[Any], overwrites: Any = ()
    ) -> list[Tensor]:
        """On a chunk. A result that `overwrites` an argument is that argument."""
        are_tensors = tuple([isinstance(x, Tensor) for x in args])
        op = row_op(self.head.label, fusion, are_tensors, kernel, overwrites)
        found = op.overload(*args, [rows.stop - rows.start, self.classes])
        results = [] if found is None else list(found) if isinstance(found, tuple) else [found]
        for result, argument in overwrites:
            results.insert(result, args[argument])
        return results


row_op = functools.lru_cache(maxsize=1024)(rowwise.declare)


def forward(call: Call) -> list[Tensor]:
    """The results, and then what `backward` needs: values for each token, or early gradients."""
    head, joint, count = call.head, call.joint, len(call.head.body.outputs)
    fusion = row_autodiff.with_saved(head.body, call.inner) if call.wanted else head.body
    gradients, parts = _Gradients(call), []
    for rows, args in call.chunks():
        if not joint:
            parts.append(call.run(fusion, "_forward", rows, args))
            continue
        picked = call.run(joint.picks, "_picks", rows, args) if joint.picks else []
        overwrites = [
            (count + i, at) for i, at in enumerate(joint.targets) if at < len(head.biases)
        ]
        results = call.run(joint.fusion, "_joint", rows, args + picked, tuple(overwrites))
        parts.append(results[:count])
        gradients.add(rows, dict(zip(joint.targets, results[count:], strict=True)))
    results = [torch.cat(own) if len(own) > 1 else own[0] for own in zip(*parts, strict=True)]
    return results + gradients.finish() if joint else results


def backward(
    call: Call, kept: Sequence[Tensor], grads: Sequence[Tensor | None], consumes: bool
) -> list[Tensor]:
    """The gradients that are wanted, from what `forward` gave after its results.

    If it `consumes` those, it may overwrite and return them.
    """
    head = call.head
    if call.joint:
        factor = sum(grad[:1].float().sum() for grad in grads if grad is not None)
        return _scaled(call, kept, factor, consumes)
    seeds = tuple([i for i, grad in enumerate(grads) if grad is not None])
    derived = row_autodiff.backward_of(head.body, call.inner, seeds)
    targets, reads = [share.position for share in derived.shares], list(derived.reads)
    logits = [(i, ("argument", at)) for i, at in enumerate(targets) if at < len(head.biases)]
    reads += [read for _, read in logits if read not in reads]
    overwrites = tuple([(i, reads.index(read)) for i, read in logits])
    gradients = _Gradients(call)
    for rows, args in call.chunks() if targets else ():
        known: dict[str, Any] = {"saved": kept, "grad": grads}
        operands = [args[i] if key == "argument" else known[key][i][rows] for key, i in reads]
        results = call.run(derived.fusion, "_backward", rows, operands, overwrites)
        gradients.add(rows, dict(zip(targets, results, strict=True)))
    return [y.to(call.args[i].dtype) for i, y in zip(call.wanted, gradients.finish(), strict=True)]


def _scaled(call: Call, unscaled: Sequence[Tensor], factor: Any, consumes: bool) -> list[Tensor]:
    inputs, found = {own[1]: call.args[own[0]] for own in call.head.products}, []
    for i, grad in zip(call.wanted, unscaled, strict=True):
        if i in inputs and call.is_one_chunk:
            found.append(grad.new_empty(call.args[i].shape))
            accumulating.add_product(call.head.label, found[-1:], grad.T, inputs[i], factor=factor)
        else:
            dtype = call.args[i].dtype
            found.append(accumulating.scale(call.head.label, grad, factor, dtype, consumes))
    return found


class _Gradients:
    """Those of a head's arguments, summed chunk by chunk."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.totals: dict[int, list[Tensor]] = {}

    def add(self, rows: slice, of_body: dict[int, Tensor]) -> None:
        call, head = self.call, self.call.head
        for position, grad in of_body.items():
            if position >= len(head.biases):
                at = position + head.shift
                self._add(at, rows if at in head.with_rows else None, grad)
                continue
            x, weight, *bias = head.products[position]
            if x in call.wanted:
                _project_back(self._parts(x)[0][rows], grad, call.args[weight])
            if weight in call.wanted and call.joint and call.is_one_chunk:
                self.totals[weight] = [grad]
            elif weight in call.wanted:
                parts = self._parts(weight, has_rest=call.tokens > FEW_CHUNKS * call.size)
                ends = rows.start == 0, rows.stop == call.tokens
                accumulating.add_product(head.label, parts, grad.T, call.args[x][rows], *ends)
            if bias and bias[0] in call.wanted:
                self._add(bias[0], None, grad.sum(0, dtype=torch.float32))

    def _parts(self, position: int, has_rest: bool = False) -> list[Tensor]:
        if position not in self.totals:
            x, dtype = self.call.args[position], self.call.gradient_dtype(position)
            count = 2 if has_rest and dtype != torch.float32 else 1
            self.totals[position] = [x.new_empty(x.shape, dtype=dtype) for _ in range(count)]
        return self.totals[position]

    def _add(self, position: int, rows: slice | None, grad: Tensor) -> None:
        if rows is None and position in self.totals:
            self.totals[position][0] += grad
        else:
            self._parts(position)[0][rows or ...] = grad

    def finish(self) -> list[Tensor]:
        """An argument that no gradient has reached gets zeros."""
        call = self.call
        for position in set(call.wanted).difference(self.totals):
            products = [i for i, own in enumerate(call.head.products) if own[1] == position]
            if products and call.joint and call.is_one_chunk:
                self.totals[position] = [call.logits(products[0], call.tokens)]
            self._parts(position)[0].zero_()
        return [self.totals[position][0] for position in call.wanted]


def _has_odd_rows(weight: Tensor) -> bool:
    """Then cuBLAS is several times slower, and gets padded copies of some classes at a time."""
    return not weight.is_cpu and weight.itemsize < 4 and weight.shape[1] % VECTOR != 0


def _padded(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % VECTOR)) if _has_odd_rows(x) else x


def _class_ranges(weight: Tensor) -> list[slice]:
    """With a number that is no multiple of `VECTOR`, cuBLAS is six times slower."""
    classes, features = weight.shape
    aligned = classes if weight.is_cpu else classes - classes % VECTOR
    step = PITCH * ceil_div(PADDED_ELEMENTS, PITCH * features) if _has_odd_rows(weight) else classes
    whole = [slice(start, min(start + step, aligned)) for start in range(0, aligned, step or 1)]
    return [slice(aligned, classes), *whole] if aligned < classes else whole


def _project(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    x = _padded(x)
    for part in _class_ranges(weight):
        if bias is None:
            torch.mm(x, _padded(weight[part]).T, out=logits[:, part])
        else:
            torch.addmm(bias[part], x, _padded(weight[part]).T, out=logits[:, part])


def _project_back(dx: Tensor, dlogits: Tensor, weight: Tensor) -> None:
    total, (tokens, features) = dx, dx.shape
    if _has_odd_rows(weight):
        total = dx.new_empty(tokens, features + -features % VECTOR, dtype=torch.float32)
    for i, part in enumerate(_class_ranges(weight)):
        a, b, beta = dlogits[:, part], _padded(weight[part]), min(i, 1)
        if a.dtype == total.dtype or a.is_cpu:
            total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)
        elif not a.is_meta:  # There is nothing to write, and PyTorch 2.11 would raise.
            torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    if total is not dx:
        dx.copy_(total[:, :features])
