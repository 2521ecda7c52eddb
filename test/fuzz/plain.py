"""Random calls of what only `enable` serves: lists, in-place and `out=` forms, and `cat`.

Each draw gives a plain PyTorch function and its arguments, which it may write to.
"""

import math

import torch

from support import FLOATS

aten = torch.ops.aten


def _dense(d, shape, order, dtype, low=-4, high=4, offset=None):
    """With its dimensions in this order, between other elements."""
    start = d.margin + (d.choice((0, 0, 1, d.randrange(32))) if offset is None else offset)
    values = d.values([start + math.prod(shape) + d.margin + 1], dtype, low, high)
    memory = values[: len(values) - (not d.margin and len(values) > 1)].to(d.device)
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return memory.as_strided(shape, strides, start)


def _layouts(d):
    """A few tensors of any size, or more small ones than a launch takes."""
    count = d.choice((1, 2, 5, 5, 180))
    d.most = 64 if count > 5 else d.most
    shapes = [d.choice(([], [0, 3], *[d.shape()] * 6)) for _ in range(count)]
    return [(shape, d.sample(range(len(shape)), len(shape))) for shape in shapes]


def adam(d, dtype):
    d.specials, layouts, offset = (), _layouts(d), d.choice((None, None, 0, 3))
    amsgrad = d.random() < 0.3
    lists = [
        [_dense(d, *layout, dtype, low, 4, None if is_grad else offset) for layout in layouts]
        for low, is_grad in ((-4, False), (-4, True), (-4, False), (0, False), (0, False))
    ]

    def value(number):
        return torch.tensor(float(number)).to(d.device)

    steps = [value(d.choice((1, 2, 50, 10**6))) for _ in layouts]
    options = {"amsgrad": amsgrad, "maximize": d.random() < 0.3, "eps": d.choice((1e-8, 0.25))}
    options |= {"beta1": d.choice((0.9, 0.0)), "beta2": d.choice((0.999, 0.5))}
    options |= {"lr": d.choice((0.125, value(0.125))), "weight_decay": d.choice((0.0, 0.1))}
    if d.random() < 0.4:
        options["found_inf"] = value(d.random() < 0.3)
        options["grad_scale"] = d.maybe(lambda: value(d.choice((3, 1024))))
    op = d.choice((aten._fused_adam_, aten._fused_adamw_))
    op = op.tensor_lr if torch.is_tensor(options["lr"]) else op.default
    return lambda *lists: op(*lists, steps, **options), (*lists[:4], lists[4] * amsgrad)


def foreach_mul(d, dtype):
    tensors = [_dense(d, *layout, dtype) for layout in _layouts(d)]
    return torch._foreach_mul_, (tensors, d.tensor([], dtype))


def foreach_norm(d, dtype):
    order, tensors = d.choice((1, 2, math.inf)), [_dense(d, *x, dtype, -1, 1) for x in _layouts(d)]
    tensors = [x for x in tensors if x.numel() or order < 3] or [d.tensor([], dtype)]
    return lambda tensors: torch._foreach_norm(tensors, order), (tensors,)


def _in_some_form(d, name, operands, shape, dtype, **options):
    """A new result, one in place of the first operand, or one in a tensor that is given."""
    op, keyword = getattr(aten, name), "grad_input" if name.endswith("backward") else "out"
    form = d.choice(("new", "given", "in place" if keyword == "out" else "given"))
    if form == "new" or (form, name) == ("given", "relu"):
        return lambda *args: op(*args, **options), operands
    out = d.tensor(shape, dtype, writable=True)
    if form == "given":
        return lambda out, *args: op(*args, **options, **{keyword: out}), (out, *operands)
    return lambda *args: getattr(aten, f"{name}_")(*args, **options), (out, *operands[1:])


def arithmetic(d, dtype):
    name, shape = d.choice(("add", "sub", "mul", "div")), d.shape()
    dtypes = [d.choice((dtype, dtype, dtype, torch.float32)) for _ in range(2)]
    operands = d.tensor(shape, dtype), d.tensor(d.broadcast(shape), dtypes[0])
    options = {"alpha": d.choice((1, -2, 0.5))} if name in ("add", "sub") else {}
    return _in_some_form(d, name, operands, shape, dtypes[1], **options)


def activation(d, dtype):
    name, shape = d.choice(("silu", "gelu", "sigmoid", "tanh", "relu", "leaky_relu")), d.shape()
    options = {"approximate": d.choice(("none", "tanh"))} if name == "gelu" else {}
    options |= {"negative_slope": 0.25} if name == "leaky_relu" else {}
    operands = [d.tensor(shape, dtype)]
    if d.random() < 0.6:
        operands.append(d.tensor(shape, dtype, -1, 1))
        options |= {"relu": {"threshold": 0}, "leaky_relu": {"self_is_result": False}}.get(name, {})
        name = "threshold_backward" if name == "relu" else f"{name}_backward"
    return _in_some_form(d, name, operands, shape, dtype, **options)


def cat(d, dtype):
    d.most //= 4
    shape, tensors = d.shape(), []
    dim = d.randrange(len(shape))
    for _ in range(d.randint(1, 4)):
        own = [*shape[:dim], d.size(shape[dim]), *shape[dim + 1 :]]
        tensors.append(d.tensor(own, d.choice((dtype,) * 6 + FLOATS)))
    if d.random() < 0.7:
        return lambda *tensors: torch.cat(tensors, dim), tensors
    result = torch.cat([x.to("meta") for x in tensors], dim)
    out = d.tensor(result.shape, result.dtype, writable=True)
    return lambda out, *tensors: torch.cat(tensors, dim, out=out), (out, *tensors)


PLAIN = {f.__name__: f for f in (adam, foreach_mul, foreach_norm, arithmetic, activation, cat)}
