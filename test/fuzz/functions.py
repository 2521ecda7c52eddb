"""Random functions of rows, and arguments for them."""

import torch
from torch.nn import functional as F

ARGUMENTS = "x, y, w, s, r, t, c, p, q"
"""Two of a value for each element; one for each column, for each sample's columns and for each
row; a class for each row; a number; and with products, two square weights."""

ELEMENTWISE = (
    "{a} + {b}",
    "{a} - c * {b}",
    "{a} * {b}.tanh()",
    "{a} / (1 + {b}.square())",
    "{a}.sigmoid() * {b}",
    "F.silu({a})",
    "F.gelu({a})",
    "F.softplus({a})",
    "torch.erf({a})",
    "{a}.tanh().exp()",
    "({a}.square() + 0.5).log()",
    "({a}.square() + c).rsqrt()",
    "torch.logaddexp({a}, {b})",
    "torch.where(x > 0, {a}, {b})",
    "{a} + y.clamp(-1.1, 2.1)",
    "{a} * {b}.detach().cos()",
    "{a}.float()",
)
REDUCTIONS = (
    "{e}.mean(-1, keepdim=True)",
    "{e}.sum(-1).unsqueeze(-1) / x.shape[-1]",
    "{e}.logsumexp(-1)[..., None]",
    "{e}.float().var(-1, keepdim=True, correction=0)",
    "{e}.float().norm(dim=-1, keepdim=True).tanh()",
    "({e}.softmax(-1) * y.log_softmax(-1)).sum(-1, keepdim=True)",
    "x.amax(-1, keepdim=True)",
    "y.min(-1, keepdim=True).values",
    "{e}.gather(-1, t[..., None])",
    "{e}.gather(-1, x.argmax(-1, keepdim=True))",
    "(x > 0).sum(-1, keepdim=True).float().log1p()",
    "(y > 3).any(-1, keepdim=True) * {e}.mean(-1, keepdim=True)",
)
ROWS = (
    "{e}.softmax(-1)",
    "{e}.log_softmax(-1)",
    "F.layer_norm({e}, x.shape[-1:], eps=0.1)",
    "F.rms_norm({e}, x.shape[-1:], eps=0.1)",
    "F.normalize({e}, dim=-1, eps=0.3)",
)


PRODUCTS = (
    "F.linear({e}.to(p.dtype), p)",
    "F.linear({e}.to(p.dtype), q, w)",
    "{e}.to(p.dtype) @ p",
    "F.silu(F.linear(x, p)) * F.linear(x, q)",
)


def draw_function(d, has_products=False):
    """Its source, and the function."""
    elements, others, lines = ["x", "y"], ["w", "s", "r"], []
    weights = (8, 1, 1, 3) if has_products else (5, 3, 2, 0)
    for step in range(d.randint(2, 7)):
        template = d.choice(d.choices((ELEMENTWISE, REDUCTIONS, ROWS, PRODUCTS), weights)[0])
        template = d.choice(PRODUCTS) if has_products and not step else template
        latest = f"v{step - 1}" if step else "x"
        a, b = d.sample([latest, d.choice(elements + others)], 2)
        e = latest if latest in elements else d.choice(elements)
        lines.append(f"v{step} = {template.format(a=a, b=b, e=e)}")
        if template in ROWS + PRODUCTS or (
            template in ELEMENTWISE and "{a}" in template and a in elements
        ):
            elements.append(f"v{step}")
        else:
            others.append(f"v{step}")
    last, e = f"v{len(lines) - 1}", elements[-1]
    results = (f"{e} * {last}", f"({e} + {last}).mean(-1)", f"({e} * {last}).float().mean()")
    lines.append(f"return {', '.join(d.sample(results, d.choice((1, 1, 2))))}")
    source, namespace = (
        "\n    ".join([f"def drawn({ARGUMENTS}):", *lines]),
        {"torch": torch, "F": F},
    )
    exec(source, namespace)
    return source, namespace["drawn"]


def draw_arguments(d, dtype, has_products=False):
    shape = d.shape(3)
    shape[-1] = max(min(shape[-1], 600) if has_products else shape[-1], 2)
    batch, tokens, width = shape
    d.specials = ()
    shapes = shape, shape, [width], [batch, 1, width], [batch, tokens, 1]
    tensors = [d.tensor(own, dtype).requires_grad_(d.random() < 0.7) for own in shapes]
    target = d.view_of(torch.randint(width, (batch, tokens), generator=d.generator))
    squares = [None, None]
    if has_products:
        squares = [d.view_of(d.values([width] * 2, dtype, -1, 1) / 16) for _ in squares]
        squares = [x.requires_grad_(d.random() < 0.7) for x in squares]
    return *tensors, target, d.choice((0.75, 1.25)), *squares
