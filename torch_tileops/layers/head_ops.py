"""The ops of a `Head`. Tracing sees its loop over chunks as one op forward and one backward."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..elementwise import fused as elementwise
from ..expr import row_autodiff
from ..expr.evaluate import as_returned
from ..rowwise.gradients import eager_gradients
from ..runtime import store
from ..runtime.compat import dispatch_modes, is_batched, keeps_graph, without_autocast
from ..runtime.geometry import Geometry, Target
from ..runtime.op import Gradient, Op
from ..runtime.plan import Decline, Plan, ceil_div
from ..runtime.registry import OPS, define, registration_lock
from . import head_tails, heads
from .heads import Call, Head

ROUTES = ("chunked",)

_heads: dict[str, Head] = {}


@functools.lru_cache(maxsize=1024)
def _key(head: Head) -> str:
    """Among an op's arguments, it also keeps cached graphs from going stale."""
    key = store.fingerprint([repr(head).encode()])[:16]
    _heads[key] = head
    return key


def head_of(overload: Any) -> Head | None:
    """The head for which `declare` gave this."""
    return _heads.get(getattr(overload, "__name__", "").removesuffix(".default")[-16:])


def _call(key: str, tensors: list[Tensor], numbers: list[Any], wanted: list[int]) -> Call:
    return Call(_heads[key], tensors + numbers, wanted)


def plan(head: Head, target: Target, *args: Any) -> Plan | Decline:
    """For `explain`: the launches that turn one chunk's logits into results."""
    x, weight = args[:2]
    pitch = heads.PITCH * ceil_div(weight.shape[0], heads.PITCH)
    token_bytes = pitch * x.dtype.itemsize * len(head.biases)
    frame = min(heads.chunk_size(x.shape[0], token_bytes, False), x.shape[0]), weight.shape[0]
    own = [Geometry(frame, (pitch, 1), args[i].dtype) for i, *_ in head.products]
    for i, each in list(enumerate(args))[head.products[-1].stop :]:
        own.append(
            each._replace(shape=(frame[0], *each.shape[1:])) if i in head.with_rows else each
        )
    are_tensors = tuple([isinstance(each, Geometry) for each in own])
    found = heads.row_op(head.label, head.body, are_tensors, "_forward", ()).planner(
        target, *own, frame
    )
    return found if isinstance(found, Decline) else found._replace(route=ROUTES[0])


def _forward_steps(*args: Any) -> list[Tensor]:
    with without_autocast():
        return head_tails.forward(_call(*args))


def _backward_steps(*args: Any, consumes: bool = False) -> list[Tensor]:
    with without_autocast():
        return head_tails.backward(_call(*args[:4]), args[4], args[5], consumes)


def _forward_fake(*args: Any) -> list[Tensor]:
    call = _call(*args)
    body, x = call.head.body, call.inputs[0]
    fusion = row_autodiff.with_saved(body, call.inner) if call.wanted and not call.joint else body
    results = [
        x.new_empty(call.tokens, dtype=fusion.types[i].dtype) for i in fusion.expression.outputs
    ]
    weights = [own[1] for own in call.head.products]
    for i in call.wanted if call.joint else ():
        if i in weights and call.is_one_chunk:
            results.append(call.logits(weights.index(i), call.tokens))
        else:
            results.append(x.new_empty(call.args[i].shape, dtype=call.gradient_dtype(i)))
    return results


def _flops(is_forward: bool, *args: Any) -> int:
    """Early gradients count where they are made."""
    call = _call(*args[:4])
    late = (
        [own[1] for own in call.head.products if call.is_one_chunk] if call.joint else call.wanted
    )
    wanted = [i for i in call.wanted if (i in late) != is_forward]
    return call.head.flops(call.args, wanted, is_forward or not call.joint)


_define = functools.partial(
    Op,
    planner=lambda *_: Decline("each of its steps has a plan of its own"),
    routes=ROUTES,
    part_of=lambda key, *_: _heads[key].label,
)
_ARGUMENTS = "str head, Tensor[] tensors, Scalar[] numbers, int[] wanted"
_forward = define(
    _define(
        f"_head_forward({_ARGUMENTS}) -> Tensor[]",
        reference=_forward_steps,
        steps=_forward_steps,
        fake=_forward_fake,
        flops=functools.partial(_flops, True),
    )
)
_backward = define(
    _define(
        f"_head_backward({_ARGUMENTS}, Tensor[] kept, Tensor?[] grads) -> Tensor[]",
        reference=_backward_steps,
        steps=_backward_steps,
        fake=lambda key, tensors, _, wanted, *rest: [
            tensors[i].new_empty(tensors[i].shape) for i in wanted
        ],
        flops=functools.partial(_flops, False),
    )
)


def _lists(args: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    tensors = [x for x in args if isinstance(x, Tensor)]
    return tensors, list(args[len(tensors) :])


def forward(head: Head, args: Sequence[Any], wanted: Sequence[int]) -> list[Tensor]:
    """`heads.forward`. Tensors come before numbers among the arguments."""
    return list(_forward(_key(head), *_lists(args), list(wanted)))


def backward(
    head: Head, args: Sequence[Any], wanted: Sequence[int], kept: Sequence[Tensor], grads: Any
) -> list[Tensor | None]:
    """A gradient, or None, for each argument."""
    is_last = may_consume(*kept, *grads)
    # Inductor scales a kept gradient in its place, but only if it sees the step.
    is_open = is_last or Call(head, args, wanted).only_scales
    function = functools.partial(_backward_steps, consumes=is_last) if is_open else _backward
    found = function(_key(head), *_lists(args), list(wanted), list(kept), list(grads))
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(args))))


def is_plain_backward(*grads: Tensor | None) -> bool:
    """If not, it must be differentiated again, or serves a batch of gradients."""
    return not torch.is_grad_enabled() and not any(is_batched(x) for x in grads if x is not None)


def may_consume(*tensors: Tensor | None) -> bool:
    """A graph that is traced, or that will run again, needs what was saved as it is."""
    are_plain = all(x is None or type(x) is Tensor for x in tensors)
    return are_plain and not keeps_graph() and not dispatch_modes()


def _wanted(args: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]


def _save(head: Head, ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
    tensors, ctx.numbers = _lists(args)
    ctx.wanted, ctx.count = _wanted(args), len(tensors)
    ctx.save_for_backward(*tensors, *results[len(head.body.outputs) :])
    flags = row_autodiff.differentiable_outputs(head.body, head.in_body(ctx.wanted))
    ctx.mark_non_differentiable(*[y for y, flag in zip(results, flags, strict=False) if not flag])
    ctx.set_materialize_grads(False)


def _gradients(head: Head, ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
    saved = ctx.saved_tensors
    tensors, kept = saved[: ctx.count], saved[ctx.count :]
    if all(grad is None for grad in grads):
        return []
    if is_plain_backward(*grads):
        found = backward(head, [*tensors, *ctx.numbers], ctx.wanted, kept, grads)
        reached = head.reached(ctx.wanted, tuple([i for i, x in enumerate(grads) if x is not None]))
        return [grad if i in reached else None for i, grad in enumerate(found)]
    with without_autocast():
        return eager_gradients(lambda *own: tuple(head.whole(*own, *ctx.numbers)), tensors, grads)


def declare(head: Head, are_tensors: Sequence[bool]) -> Any:
    """The overload of a fused function's head."""
    name, count = f"_{head.label}_{_key(head)}", len(head.body.outputs)
    with registration_lock:
        if name not in OPS:
            op = Op(
                f"{name}({elementwise.formals(are_tensors)}) -> ({', '.join(['Tensor'] * count)})",
                functools.partial(plan, head),
                ROUTES,
                reference=lambda *args: as_returned(head.whole(*args)),
                gradient=Gradient(
                    functools.partial(_save, head),
                    functools.partial(_gradients, head),
                    lambda *args: tuple(forward(head, args, _wanted(args))),
                ),
                run_time=elementwise.numbers(are_tensors),
                steps=lambda *args: as_returned(forward(head, args, ())),
                takes_cpu_scalars=True,
                part_of=head.label,
                flops=lambda *args: head.flops(args, (), True),
            )
            define(op)
    return OPS[name].overload
