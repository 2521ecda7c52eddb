"""Declares `linear_cross_entropy`: a head whose function of rows is `_losses`."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..expr import chunking
from ..expr.framing import frame
from ..expr.recording import Recording
from ..expr.trace import Tracer, apart
from ..rowwise import cross_entropy, references
from ..rowwise.gradients import eager_gradients
from ..runtime.dispatch import fall_back
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.op import Gradient, Op
from ..runtime.operands import autocasts, narrowed
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import head_ops
from .heads import Head

HALF_LIFT = 2.0**14
"""Stands in for the loss scale, which the forward pass does not know. It lifts the logits'
gradient, which is at most 2, to the top of float16's range."""


def _losses(
    logits: Tensor,
    target: Tensor,
    ignore_index: Any,
    weight: Tensor | None = None,
    lift: Tensor | None = None,
    smoothing: Any = None,
    softcap: Any = None,
) -> list[Tensor]:
    """For each token: its loss, its share of a mean's divisor, and perhaps its lifted loss."""
    x = logits.float() if softcap is None else (logits.float() * (1 / softcap)).tanh() * softcap
    log_p, counts = x.log_softmax(-1), target != ignore_index
    weight = None if weight is None else weight.float()
    options = {"ignore_index": ignore_index, "reduction": "none"}
    losses = F.nll_loss(log_p, target, weight, **options)
    shares = counts.float()
    if weight is not None:
        shares = -F.nll_loss(torch.ones_like(log_p), target, weight, **options)
    if smoothing is not None:
        spread = (log_p if weight is None else log_p * weight).mean(-1)
        losses = (1 - smoothing) * losses - smoothing * torch.where(counts, spread, 0)
    return [losses, shares] if lift is None else [losses, shares, losses * lift]


@functools.cache
def _head(has_bias: bool, is_summed: bool, *operands: tuple[str, torch.dtype]) -> Head:
    """`operands` are the arguments of `_losses` that a call has. Numbers are traced as tensors."""
    shapes = {"logits": (2, 3), "target": (2,), "weight": (3,)}

    def record() -> Head:
        recording = Recording(torch.device("meta"), None)
        given: dict[str, Any] = {
            name: torch.empty(shapes.get(name, ()), dtype=dtype, device="meta")
            for name, dtype in operands
        }
        given["logits"].requires_grad_()
        with torch.enable_grad(), Tracer(recording):
            results = _losses(**given)
        fusion, arguments, sizes = frame(recording, list(map(recording.symbol, results)))
        order = [list(map(id, arguments)).index(id(x)) for x in given.values()]
        summed = (2 if "lift" in given else 0) if is_summed else None
        body = chunking.split(fusion, sizes, order).body
        return Head("linear_cross_entropy", (has_bias,), body, summed, "lift" in given)

    return apart(record)


def _as_head(
    x: Any, linear_weight: Any, target: Any, bias: Any, weight: Any, lift: Any, *options: Any
) -> tuple[Head, list[Any]]:
    """With its arguments, from tensors or geometries that have one dimension of tokens."""
    reduction, ignore_index, smoothing, softcap, _ = options
    tensors = {"target": target, "weight": weight, "lift": lift}
    numbers = {"ignore_index": -100 if ignore_index is None else ignore_index}
    numbers |= {"smoothing": smoothing or None, "softcap": softcap}
    kinds = [(name, t.dtype) for name, t in {"logits": x, **tensors}.items() if t is not None]
    kinds += [("ignore_index", torch.int64)]
    kinds += [(name, torch.float32) for name in list(numbers)[1:] if numbers[name] is not None]
    args = x, linear_weight, bias, *tensors.values(), *numbers.values()
    return _head(bias is not None, reduction != "none", *kinds), [y for y in args if y is not None]


def _objection(
    x: Any,
    linear_weight: Any,
    target: Any,
    linear_bias: Any,
    weight: Any,
    reduction: str,
    ignore_index: Any,
    smoothing: float,
    softcap: float | None,
    out_dtype: torch.dtype | None,
) -> Decline | None:
    """Why these tensors, or geometries, are not worked on in chunks."""
    shape = linear_weight.shape
    if not x.shape or len(shape) != 2 or shape[1] != x.shape[-1]:
        return Decline("the input is not (..., features), or the weight not (classes, features)")
    if target.shape != x.shape[:-1]:
        return Decline("there is not one class index for each token")
    if linear_bias is not None and (linear_bias.shape != shape[:1] or linear_bias.dtype != x.dtype):
        return Decline("linear_bias is not one value for each class, in the input's dtype")
    if linear_weight.dtype != x.dtype:
        return Decline("the input and linear_weight differ in dtype")
    options = None, ignore_index, None, reduction, smoothing, softcap, out_dtype
    logits = Geometry((math.prod(x.shape[:-1]), shape[0]), (shape[0], 1), x.dtype)
    targets = Geometry(logits.shape[:1], (1,), target.dtype)
    return cross_entropy.forward_objection(logits, targets, weight, *options)


def _plan(target: Target, *args: Any) -> Plan | Decline:
    if decline := _objection(*args):
        return decline
    x, linear_weight, classes, bias, weight = args[:5]
    tokens = math.prod(classes.shape)
    x, classes = (
        x._replace(shape=(tokens, x.shape[-1])),
        classes._replace(shape=(tokens,), strides=(1,)),
    )
    head, own = _as_head(x, linear_weight, classes, bias, weight, None, *args[5:])
    return head_ops.plan(
        head, target, *[y if isinstance(y, Geometry) else Scalar(type(y), 0) for y in own]
    )


def _lift(target: Tensor, weight: Tensor | None, ignored: int, smoothing: float) -> Tensor:
    """`HALF_LIFT` over the largest weight that any token's loss has."""
    if weight is None:
        return target.new_full((), HALF_LIFT, dtype=torch.float32)
    sizes = weight.float().abs()
    counted = sizes[target.clamp(0, sizes.shape[0] - 1)] * (target != ignored)
    largest = torch.cat([counted.flatten(), smoothing * sizes.mean(0, keepdim=True)]).amax()
    return HALF_LIFT / torch.where(largest > 0, largest, 1)


def _flat(
    waits: bool, x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any
) -> tuple[Head, list[Any]]:
    tokens = target.numel()
    x, target = x.reshape(tokens, x.shape[-1]), target.reshape(tokens)
    head, own = _as_head(x, linear_weight, target, *args)
    if waits:
        first_number = sum(isinstance(y, Tensor) for y in own)
        head = head._replace(ignoring=(head.products[0].stop, first_number))
    return head, own


def _wanted(needs: Any, has_bias: bool) -> list[int]:
    """The head's arguments, from the op's."""
    return [i for i, at in enumerate((0, 1, 3)[: 2 + has_bias]) if needs[at]]


def _run(waits: bool, needs: Any, *args: Any) -> tuple[Any, ...]:
    """The loss, a mean's divisor, the lift, and what the head keeps for its backward."""
    x, _, target, bias, weight, reduction, ignore_index, smoothing, _, out_dtype = args
    wanted, ignored = (
        _wanted(needs, bias is not None),
        -100 if ignore_index is None else ignore_index,
    )
    is_lifted = x.dtype == torch.float16 and reduction != "none" and wanted
    lift = _lift(target, weight, ignored, smoothing) if is_lifted else None
    head, own = _flat(waits, *args[:5], lift, *args[5:])
    losses, shares, *rest = head_ops.forward(head, own, wanted)
    loss, divisor = losses.view(target.shape) if reduction == "none" else losses.sum(), None
    if reduction == "mean":
        divisor = shares.sum()
        loss = loss / divisor
    return loss.to(out_dtype or x.dtype), divisor, lift, *rest[lift is not None :]


def _save(ctx: Any, results: tuple[Any, ...], *args: Any) -> None:
    ctx.options = args[5:]
    ctx.save_for_backward(*args[:5], *results[1:])


def _backward(waits: bool, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, linear_weight, target, bias, weight, divisor, lift, *kept = ctx.saved_tensors
    if not head_ops.is_plain_backward(grad):

        def again(x: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Tensor:
            return _public.eager(x, linear_weight, target, bias, weight, *ctx.options)

        dx, dweight, dbias = eager_gradients(again, (x, linear_weight, bias), (grad,))
        return dx, dweight, None, dbias
    grad = grad.float()
    if divisor is not None and weight is not None:  # Targets that count but weigh nothing give NaN.
        counts = (target != (-100 if ctx.options[1] is None else ctx.options[1])).any()
        divisor = torch.where(counts & (divisor == 0), torch.nan, divisor)
    for factor in (divisor, lift):
        grad = grad if factor is None else grad / factor
    head, own = _flat(waits, x, linear_weight, target, bias, weight, lift, *ctx.options)
    grads: list[Tensor | None] = [None] * len(head.body.outputs)
    grads[head.summed or 0] = grad.expand(target.shape).reshape(target.numel())
    wanted = _wanted(ctx.needs_input_grad, bias is not None)
    dx, dweight, dbias, *_ = head_ops.backward(head, own, wanted, kept, grads)
    return None if dx is None else dx.view(x.shape), dweight, None, dbias


def _applies(*args: Any) -> bool:
    weight = args[4]
    return (weight is None or not weight.requires_grad) and _objection(*args) is None


def _steps(waits: bool, *args: Any) -> Tensor:
    if _objection(*args):
        return fall_back(_public, args)
    return _run(waits, [False] * 4, *args)[0]


def _gradient(waits: bool) -> Gradient:
    def forward(*args: Any) -> tuple[Any, ...]:
        return _run(waits, [t is not None and t.requires_grad for t in args[:4]], *args)

    return Gradient(_save, functools.partial(_backward, waits), forward, _applies)


def _under_autocast(
    x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any
) -> tuple[Any, ...]:
    linear_bias, *options, out_dtype = args
    out_dtype = torch.float32 if out_dtype is None and autocasts(x) else out_dtype
    return narrowed(x), narrowed(linear_weight), target, narrowed(linear_bias), *options, out_dtype


def _eager(x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any) -> Tensor:
    """With the full logits. Further dimensions of `linear_weight` make a K-dimensional loss."""
    linear_bias, weight, reduction, ignore_index, *options = args
    classes = linear_weight.shape[:-1]
    if not x.dim() or not classes or (len(classes) > 1 and x.dim() != 2):
        raise RuntimeError(
            "the input must be (..., features) and linear_weight (classes, "
            f"features), but they are {list(x.shape)} and {list(linear_weight.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != classes:
        raise RuntimeError(f"linear_bias must be {list(classes)}, but is {list(linear_bias.shape)}")
    if target.is_floating_point() and ignore_index is not None:
        raise RuntimeError("ignore_index has no meaning for targets that are probabilities")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = torch.nn.functional.linear(x, linear_weight.flatten(0, -2), bias).unflatten(
        -1, classes
    )
    logits = logits.movedim(-1, 1) if x.dim() > 2 else logits
    target = target.movedim(-1, 1) if target.dim() == x.dim() > 2 else target
    ignored = -100 if ignore_index is None else ignore_index
    return references.cross_entropy(
        logits, target, weight, None, ignored, None, reduction, *options
    )


_public = Op(
    "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, "
    "Tensor? linear_bias=None, Tensor? weight=None, str reduction='mean', int? ignore_index=None, "
    "float label_smoothing=0., float? softcap=None, ScalarType? out_dtype=None) -> Tensor",
    _plan,
    head_ops.ROUTES,
    reference=_eager,
    gradient=_gradient(False),
    autocast=_under_autocast,
    steps=functools.partial(_steps, False),
    flops=lambda x, linear_weight, *_: 2 * x.numel() * math.prod(linear_weight.shape[:-1]),
)
define(_public)

waiting_for_targets = define(
    dataclasses.replace(
        _public,
        schema=f"_{_public.schema}",
        gradient=_gradient(True),
        steps=functools.partial(_steps, True),
        part_of=_public.name,
    )
)
"""The same, but the host reads the targets, to leave out the ignored ones at their end."""
