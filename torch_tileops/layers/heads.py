"""Declares `linear_cross_entropy`, a loop over chunks of tokens.

A chunk's logits are overwritten by their gradient, which at once becomes the chunk's part of the
gradients of the input, the weight and the bias. For a mean or a sum, that happens in the forward
pass, and the backward pass only scales the results. With `reduction="none"` it runs the loop again.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rowwise import ROUTES, cross_entropy, library, references
from ..rowwise.gradients import eager_gradients
from ..rowwise.problem import LibraryProblem
from ..runtime.compat import is_batched, without_autocast
from ..runtime.dispatch import fall_back
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.op import Gradient, Op
from ..runtime.operands import FLOATS, autocasts
from ..runtime.plan import Decline, Plan, ceil_div
from ..runtime.registry import define

MIN_CHUNK, MAX_CHUNK = 1024, 4096
"""Tokens. Every chunk reads and writes the weight's float32 gradient, which on an H100 takes as
long as that chunk's product with 1024 tokens."""
PITCH = 64
"""Rows of logits start at multiples of this many elements, whatever the vocabulary."""
TILE_ROWS = 128
"""Of the tiles that large products are cut into."""
ALIGNED_CLASSES = 8
"""With a number of classes that is no multiple of this, cuBLAS is six times slower."""
HALF_SEED = 2.0**14
"""Stands in for the loss scale, which the forward pass does not know. It lifts the logits'
gradient, which is at most 2, to the top of float16's range."""


def chunk_size(tokens: int, features: int, trains_weight: bool) -> int:
    """Equal chunks of whole tiles, which only the weight's gradient has a reason to make large.

    Then the logits may be a quarter of the whole, or take as much memory as the weight.
    """
    most = min(max(features, tokens // 4, MIN_CHUNK), MAX_CHUNK) if trains_weight else MIN_CHUNK
    chunks = max(ceil_div(tokens, most), 2 if tokens > MIN_CHUNK else 1)
    return min(TILE_ROWS * ceil_div(tokens, TILE_ROWS * chunks), tokens) or 1


def _logits_of(x: Any, linear_weight: Any) -> Geometry:
    classes = linear_weight.shape[0]
    pitch = PITCH * ceil_div(classes, PITCH)
    return Geometry((math.prod(x.shape[:-1]), classes), (pitch, 1), x.dtype)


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
    logits = _logits_of(x, linear_weight)
    targets = Geometry(logits.shape[:1], (1,), target.dtype)
    return cross_entropy.forward_objection(logits, targets, weight, *options)


def _plan(target: Target, *args: Any) -> Plan | Decline:
    """For `explain`: the launches that turn one chunk's logits into losses."""
    x, linear_weight, classes, _, weight, _, _, smoothing, softcap, _ = args[:10]
    if decline := _objection(*args[:10]):
        return decline
    tokens, features = math.prod(classes.shape), x.shape[-1]
    size = min(chunk_size(tokens, features, False), tokens)
    x, classes = x._replace(shape=(size, features)), classes._replace(shape=(size,), strides=(1,))
    options = None, Scalar(int, 0), None, "none", smoothing, softcap, torch.float32
    logits = _logits_of(x, linear_weight)
    plan = cross_entropy.plan_forward(3, target, logits, classes, weight, *options)
    return plan if isinstance(plan, Decline) else plan._replace(route="chunked")


def _chunked(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    smoothing: float,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    wanted: Sequence[bool],
    token_grads: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The loss, a divisor, and the `wanted` gradients times that divisor.

    Dividing only at the end keeps the logits' gradient within the range of float16. Sums over the
    tokens stay in float32 until then, and so does the gradient of a float16 input.
    """
    shape, x, targets = x.shape, x.reshape(target.numel(), x.shape[-1]), target.reshape(-1)
    tokens, size = len(x), chunk_size(len(x), x.shape[1], wanted[1])
    ignored = -100 if ignore_index is None else ignore_index
    geometry = _logits_of(x[:size], linear_weight)
    buffer = x.new_empty_strided(geometry.shape, geometry.strides)
    seed = x.new_ones(()) if weight is None else _seed(weight, targets, ignored, smoothing)
    seed = seed * HALF_SEED if x.dtype == torch.float16 else seed
    grads = seed.expand(tokens) if token_grads is None else token_grads.reshape(-1)
    dx = x.new_empty(x.shape, dtype=_unscaled_dtype(x)) if wanted[0] else None
    dweight = x.new_empty(linear_weight.shape, dtype=torch.float32) if wanted[1] else None
    dbias = None

    per_token = []
    for start in range(0, max(tokens, 1), size):
        rows = slice(start, start + size)
        logits = buffer[: len(x[rows])]
        _project(logits, x[rows], linear_weight, linear_bias)
        options = None, ignored, None, "none", smoothing, softcap, torch.float32
        _, statistics, _ = cross_entropy.of_chunk(logits, targets[rows], weight, *options)
        per_token.append(statistics[:2])
        if any(wanted):
            cross_entropy.backward_in_place(
                logits,
                grads[rows],
                targets[rows],
                weight,
                statistics,
                None,
                ignored,
                smoothing,
                softcap,
            )
        if dx is not None:
            _project_back(dx[rows], logits, linear_weight)
        if dweight is not None:
            _add_product(dweight, logits.T, x[rows], beta=min(start, 1))
        if wanted[2]:
            part = logits.sum(0, dtype=torch.float32)
            dbias = part if dbias is None else dbias.add_(part)

    losses, shares = torch.cat(per_token, 1)
    divisor = shares.sum() if reduction == "mean" else shares.new_ones(())
    loss = losses.reshape(target.shape) if reduction == "none" else losses.sum() / divisor
    # If every target is ignored, a mean is NaN but its gradients are zero.
    divisor = torch.where((targets != ignored).any(), divisor * seed, 1)
    return (
        loss.to(out_dtype or x.dtype, copy=True),
        divisor,
        None if dx is None else dx.view(shape),
        dweight,
        dbias,
    )


def _unscaled_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def _seed(weight: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    """One over the largest weight that any token's loss has."""
    sizes = weight.float().abs()
    counted = sizes[targets.clamp(0, len(sizes) - 1)] * (targets != ignored)
    largest = torch.cat([counted, smoothing * sizes.mean(0, keepdim=True)]).amax()
    return torch.where(largest > 0, 1 / largest, 1)


def _class_ranges(classes: int) -> list[slice]:
    """The few classes past the last aligned number, and the others."""
    aligned = classes - classes % ALIGNED_CLASSES
    return [slice(*ends) for ends in ((aligned, classes), (0, aligned)) if ends[0] < ends[1]]


def _project(logits: Tensor, x: Tensor, linear_weight: Tensor, bias: Tensor | None) -> None:
    for part in _class_ranges(len(linear_weight)):
        if bias is None:
            torch.mm(x, linear_weight[part].T, out=logits[:, part])
        else:
            torch.addmm(bias[part], x, linear_weight[part].T, out=logits[:, part])


def _project_back(dx: Tensor, dlogits: Tensor, linear_weight: Tensor) -> None:
    for i, part in enumerate(_class_ranges(len(linear_weight))):
        _add_product(dx, dlogits[:, part], linear_weight[part], beta=min(i, 1))


def _add_product(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`beta * total + a @ b` in place, with no rounding to the operands' dtype on the way."""
    if a.dtype == total.dtype or not a.is_cuda:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)


def _flops(x: Tensor, linear_weight: Tensor, *args: Any) -> int:
    """The logits, and a product of that size for the gradient of the input and of the weight."""
    wanted = args[8] if len(args) > 8 else ()
    return 2 * x.numel() * math.prod(linear_weight.shape[:-1]) * (1 + sum(wanted[:2]))


def _chunked_steps(*args: Any) -> tuple[Tensor | None, ...]:
    with without_autocast():
        return _chunked(*args)


def _chunked_fake(x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any) -> tuple[Any, ...]:
    _, _, reduction, _, _, _, out_dtype, wanted, _ = args
    return (
        x.new_empty(target.shape if reduction == "none" else (), dtype=out_dtype or x.dtype),
        x.new_empty((), dtype=torch.float32),
        x.new_empty(x.shape, dtype=_unscaled_dtype(x)) if wanted[0] else None,
        x.new_empty(linear_weight.shape, dtype=torch.float32) if wanted[1] else None,
        x.new_empty(linear_weight.shape[0], dtype=torch.float32) if wanted[2] else None,
    )


def _plan_rescale(
    target: Target, x: Geometry, factor: Geometry, dtype: torch.dtype
) -> Plan | Decline:
    if factor.shape or factor.dtype != torch.float32:
        return Decline("the factor is not one float32")
    if dtype not in FLOATS:
        return Decline(f"the result is {dtype}, not float16, bfloat16 or float32")
    problem = LibraryProblem("rescale", x.shape, max(len(x.shape) - 1, 0), len(x.shape))
    problem.read("x", x)
    problem.read_scalars("factor", factor.dtype, factor.address, ())
    problem.write("y", dtype)
    return problem.plan(target, library.rescale, 1)


_ARGUMENTS = (
    "Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, "
    "Tensor? weight=None, str reduction='mean', int? ignore_index=None, float label_smoothing=0., "
    "float? softcap=None, ScalarType? out_dtype=None"
)
_chunks = define(
    Op(
        f"_linear_cross_entropy({_ARGUMENTS}, bool[3] output_mask=[False, False, False], "
        "Tensor? grad_output=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        _plan,
        ("chunked",),
        reference=_chunked,
        fake=_chunked_fake,
        steps=_chunked_steps,
        flops=_flops,
    )
)
_rescale = define(
    Op(
        "_rescale(Tensor input, Tensor factor, ScalarType dtype) -> Tensor",
        _plan_rescale,
        ROUTES,
        reference=lambda x, factor, dtype: (x.float() * factor).to(dtype).contiguous(),
        part_of="linear_cross_entropy",
    )
)


def _forward(x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any) -> tuple[Any, ...]:
    linear_bias, _, reduction, *_ = args
    tensors = x, linear_weight, linear_bias
    wanted = [reduction != "none" and t is not None and t.requires_grad for t in tensors]
    return tuple(_chunks(x, linear_weight, target, *args, wanted))


def _save(ctx: Any, results: tuple[Any, ...], *args: Any) -> None:
    ctx.options = args[5:]
    ctx.save_for_backward(*args[:5], *results[1:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, linear_weight, target, linear_bias, weight, divisor, *grads = ctx.saved_tensors
    if torch.is_grad_enabled() or is_batched(grad):

        def again(x: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> Tensor:
            return _public.eager(x, linear_weight, target, linear_bias, weight, *ctx.options)

        grads = eager_gradients(again, (x, linear_weight, linear_bias), (grad,))
    elif ctx.options[0] == "none":
        wanted = [ctx.needs_input_grad[i] for i in (0, 1, 3)]
        tensors = x, linear_weight, target, linear_bias, weight
        grads = _chunks(*tensors, *ctx.options, wanted, grad)[2:]
    else:
        factor = grad.float() / divisor
        ctx.maybe_clear_saved_tensors()  # Each unscaled gradient is freed as it is replaced.
        for i, unscaled in enumerate(grads):
            grads[i] = None if unscaled is None else _rescale(unscaled, factor, x.dtype)
    return grads[0], grads[1], None, grads[2]


def _applies(*args: Any) -> bool:
    weight = args[4]
    return (weight is None or not weight.requires_grad) and _objection(*args) is None


def _steps(*args: Any) -> Tensor:
    if _objection(*args):
        return fall_back(_public, args)
    return _chunks(*args)[0]


def _under_autocast(
    x: Tensor, linear_weight: Tensor, target: Tensor, *args: Any
) -> tuple[Any, ...]:
    def narrowed(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not autocasts(tensor):
            return tensor
        return tensor.to(torch.get_autocast_dtype("cuda"))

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
    f"linear_cross_entropy({_ARGUMENTS}) -> Tensor",
    _plan,
    ("chunked",),
    reference=_eager,
    gradient=Gradient(_save, _backward, _forward, _applies),
    autocast=_under_autocast,
    steps=_steps,
    flops=_flops,
)
define(_public)
