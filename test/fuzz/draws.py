"""Random arguments for every op: shapes, strides, offsets and special values."""

import math
import random

import torch

from support import FLOATS

SPECIALS = (math.nan, math.inf, -math.inf, -0.0)
SURROUNDING = 3
"""Lies around and between a view's elements."""
MARGIN = 64
"""Elements before and after a view, a whole number of vectors."""
MIN_NOISY = 16
"""So many results hardly ever all come out exact by luck."""


class Draw(random.Random):
    def __init__(self, seed, device, most, specials=SPECIALS, margin=MARGIN):
        super().__init__(seed)
        self.device, self.most, self.margin = device, most, margin
        self.generator = torch.Generator().manual_seed(self.getrandbits(62))
        self.specials = specials if self.random() < 0.2 else ()

    def size(self, most):
        """Log-uniform, with multiples of a vector and their neighbours preferred."""
        size = int(max(most, 1) ** self.random() + 0.5)
        if self.random() < 0.5:
            size = size // 16 * 16 + self.choice((0, 0, 0, 1, -1))
        return max(size, 1)

    def shape(self, rank=None):
        shape = []
        for _ in range(rank or self.randint(1, 4)):
            shape.append(self.size(self.most // math.prod(shape)))
        self.shuffle(shape)
        return shape

    def broadcast(self, shape):
        if self.random() < 0.6:
            return shape
        return [self.choice((1, size)) for size in shape[self.randint(0, len(shape)) :]]

    def values(self, shape, dtype, low=-4, high=4):
        """Quarters, whose sums and products are exact in float32."""
        x = torch.randint(int(4 * low), int(4 * high) + 1, shape, generator=self.generator) / 4
        if self.specials and dtype.is_floating_point:
            for _ in range(self.randint(0, 3)):
                place = self.choice((0, -1, self.randrange(x.numel())))
                x.view(-1)[place] = self.choice(self.specials)
        return x > 0 if dtype == torch.bool else x.to(dtype)

    def tensor(self, shape, dtype, low=-4, high=4, writable=False):
        return self.view_of(self.values(shape, dtype, low, high), writable)

    def view_of(self, values, writable=False):
        """Dense or permuted, padded, stepped or expanded, at any offset."""
        shape, strides, span = values.shape, [0] * values.dim(), 1
        order = list(reversed(range(values.dim())))
        if self.random() < 0.25:
            self.shuffle(order)
        for dim in order:
            if self.random() < 0.03 and not writable:
                values = values.narrow(dim, 0, 1)
                continue
            strides[dim] = span + (self.choice((1, 3, 8, span)) if self.random() < 0.1 else 0)
            span = strides[dim] * shape[dim]
        start = self.margin + self.choice((0, 0, 0, 1, self.randrange(32)))
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.full((start + last + 1 + self.margin,), SURROUNDING).to(values.dtype)
        memory.as_strided(values.shape, strides, start).copy_(values)
        if self.device == "cuda":  # A wait is slow while other processes share the GPU.
            memory = memory.pin_memory()
        return memory.to(self.device, non_blocking=True).as_strided(shape, strides, start)

    def maybe(self, make):
        return make() if self.random() < 0.7 else None


def reduction(d, name, dtype):
    shape = d.shape()
    dims = d.sample(range(len(shape)), d.randint(1, len(shape)))
    takes_several = name not in ("prod", "aminmax", "max", "min", "argmax", "argmin")
    options = {"dim": dims if takes_several else dims[0]}
    if name != "count_nonzero":
        options["keepdim"] = d.random() < 0.3
    if name == "vector_norm":
        options["ord"] = d.choice((0, 1, 2, 3, math.inf, -math.inf))
    if name == "prod":  # Any other factor would overflow in some orders and not in others.
        return (d.view_of(d.values(shape, torch.bool).mul(2).sub(1).to(dtype)),), options
    return (d.tensor(shape, dtype),), options


def scan(d, name, dtype):
    shape = d.shape()
    result = d.choice((None, None, dtype if dtype != torch.bool else None, torch.float32))
    return (d.tensor(shape, dtype), d.randrange(len(shape))), {"dtype": result}


def topk(d, name, dtype):
    shape, spread = d.shape(), d.choice((1, 4, 1000))
    dim = d.choice((-1, shape.index(max(shape)), d.randrange(len(shape))))
    k = min(d.size(2048), d.size(2 * shape[dim]), shape[dim])
    return (d.tensor(shape, dtype, -spread, spread), k, dim), {"largest": d.random() < 0.7}


def sample(d, name, dtype):
    """Each has a setting that leaves only the likeliest token."""
    shape = d.shape(d.randint(1, 3))
    logits = d.values(shape, dtype, -2, 2).nan_to_num(-math.inf, -math.inf, -math.inf)
    settings = {"temperature": d.choice((0.5, 30.0)), "top_k": d.size(2 * shape[-1]) - 1}
    settings |= {"top_p": d.choice((0.5, 1.0)), "min_p": d.choice((0.0, 0.5))}
    key, value = d.choice((("temperature", 0.0), ("top_p", 0.0), ("top_k", 1), ("min_p", 1.0)))
    place = torch.randint(shape[-1], (*shape[:-1], 1), generator=d.generator)
    logits.scatter_(-1, place, 3 if value else 2)
    settings[key] = value
    for key in d.sample(sorted(settings), d.choice((0, 0, 4))):
        settings[key] = torch.full(shape[:-1], settings[key]).to(d.device)
    return (d.view_of(logits, writable=True),), settings


def unary(d, name, dtype):
    ranges = {"fast_tan": (-1, 1), "fast_exp10": (-2, 2), "fast_log": (0.5, 4)}
    return (d.tensor(d.shape(), dtype, *ranges.get(name.removesuffix("2"), (-3, 3))),), {}


def binary(d, name, dtype):
    shape = d.shape()
    a = d.tensor(d.broadcast(shape), dtype)
    if "glu" not in name and "logical" not in name and d.random() < 0.2:
        return (a, d.choice((3, -2, 0.1, 1.5))), {}
    other = dtype if d.random() < 0.85 else torch.float32
    return (a, d.tensor(d.broadcast(shape), other)), {}


def where(d, name, dtype):
    shape = d.shape()
    return tuple(d.tensor(d.broadcast(shape), t) for t in (dtype, torch.bool, dtype)), {}


def cast(d, name, dtype):
    return (d.tensor(d.shape(), dtype), d.choice((*FLOATS, torch.bool))), {}


def copy_(d, name, dtype):
    shape = d.shape()
    mask = d.maybe(lambda: d.tensor(d.broadcast(shape), torch.bool))
    return (d.tensor(shape, dtype, writable=True), d.tensor(d.broadcast(shape), dtype), mask), {}


def product(d, name, dtype):
    side = int(4 * d.most**0.5)
    m, n, k = d.size(side), d.size(side), d.size(side)
    batch = [d.size(5)] if name == "bmm" else []
    a, b = (d.tensor([*batch, *shape], dtype, -1, 1) for shape in ((m, k), (k, n)))
    if name == "linear":
        return (a, b.t(), d.maybe(lambda: d.tensor([n], dtype))), {}
    if name == "addmm":
        factors = {"beta": d.choice((0, 1, 0.5)), "alpha": d.choice((1, -2))}
        return (d.tensor(d.broadcast([m, n]), dtype), a, b), factors
    return (a, b), {}


def grouped(d, name, dtype):
    side, count = int(2 * d.most**0.5), d.size(12)
    m, n, k = d.size(side), d.size(side // 2), d.size(side // 2)
    ends = sorted(d.choice((0, m, d.randint(0, m), d.randint(0, m))) for _ in range(count))
    options = {"offs": torch.tensor(ends, dtype=torch.int32).to(d.device)}
    if d.random() < 0.4:
        return (d.tensor([m, k], dtype, -1, 1).T, d.tensor([m, n], dtype, -1, 1)), options
    options["bias"] = d.maybe(lambda: d.tensor([count, n], dtype))
    return (d.tensor([m, k], dtype, -1, 1), d.tensor([count, k, n], dtype, -1, 1)), options


def quantized(d, name, dtype):
    d.specials, side = (), int(4 * d.most**0.5)
    m, n, k = d.size(side), d.size(side), d.size(side)
    if name == "scaled_mm":
        n, k, is_single = 16 * d.size(side // 16), 16 * d.size(side // 16), d.random() < 0.3
        shapes = [(), ()] if is_single else [(m, 1), (1, n)]
        scales = [d.values(shape, torch.float32, 0.25, 1).to(d.device) for shape in shapes]
        return (d.tensor([m, k], dtype, -1, 1), d.tensor([n, k], dtype, -1, 1), *scales), {}
    values = d.view_of(d.values([n, k], torch.float32, -128, 127).to(torch.int8))
    scales = d.view_of(d.values([n, 1], torch.float32, 0.25, 1) / 128)
    return (d.tensor([m, k], dtype, -1, 1), values, scales, d.tensor([n], dtype)), {}


def experts(d, name, dtype):
    d.specials, side = (), int(d.most**0.5)
    tokens, hidden, inner, count, k = (
        d.size(2 * side),
        d.size(side // 2),
        d.size(side // 2),
        d.size(9),
        d.size(4),
    )
    inner = max(inner, -(-MIN_NOISY // hidden))
    options = {"transposed": d.random() < 0.3, "interleaved": d.random() < 0.3}
    step = -1 if options["transposed"] else 1
    shapes = [count, *[2 * inner, hidden][::step]], [count, *[hidden, inner][::step]]
    # With an expanded operand, all results would share one rounding, and eager's may be lucky.
    gate_up, down = (d.view_of(d.values(x, dtype, -1, 1) / 8, writable=True) for x in shapes)
    index = torch.randint(d.randint(1, count), (tokens, k), generator=d.generator)
    index = d.view_of(index.to(d.choice((torch.int32, torch.int64))))
    if d.random() < 0.3:
        options |= {
            "gate_up_bias": d.tensor([count, 2 * inner], dtype, -1, 1),
            "down_bias": d.tensor([count, hidden], dtype, -1, 1),
        }
    # A float32 gradient has the noise of 16-bit steps, and few elements do not show eager's.
    kind = d.choice((dtype, torch.float32 if tokens >= MIN_NOISY else dtype))
    weights = d.tensor([tokens, k], kind, 0, 1)
    x = d.tensor([tokens, hidden], dtype, -1, 1, writable=True)
    return (x, gate_up, down, index, weights), options


def row_op(d, name, dtype):
    shape = d.shape(d.randint(1, 3))
    x = d.tensor(shape, dtype)
    weight, bias = (d.maybe(lambda: d.tensor(shape[-1:], dtype)) for _ in range(2))
    if weight is None:  # With very many rows, PyTorch 2.11 gives a lone bias a zero gradient.
        bias = None
    return {
        "rms_norm": lambda: (x, shape[-1:], weight, 0.01),
        "layer_norm": lambda: (x, shape[-1:], weight, bias, 0.01),
        "add_rms_norm": lambda: (x, d.tensor(shape, dtype), weight, 0.01),
        "quantize_rowwise": lambda: (x.nan_to_num(0, 0, 0), torch.int8),
    }.get(name, lambda: (x, -1))(), {}


def group_norm(d, name, dtype):
    samples, groups, depth = d.size(4), d.size(32), d.size(24)
    d.most = max(d.most // (samples * groups * depth), 4)
    shape = [samples, groups * depth, *d.shape(d.choice((1, 2, 2, 2, 3)))]
    shape[2] += 3 * (math.prod(shape[2:]) * depth < 4)  # With fewer, a gradient is all rounding.
    if d.random() < 0.5:
        x = d.tensor(shape, dtype)
    else:
        x = d.tensor([samples, *shape[2:], shape[1]], dtype).movedim(-1, 1)
    weight = d.maybe(lambda: d.tensor(shape[1:2], dtype))
    bias = None if weight is None else d.maybe(lambda: d.tensor(shape[1:2], dtype))
    return (x, groups, weight, bias, 0.01), {}


def loss(d, name, dtype):
    tokens, classes = d.shape(2)
    target = torch.randint(classes, (tokens,), generator=d.generator)
    target[1:][torch.rand(tokens - 1, generator=d.generator) < 0.2] = -100
    options = {
        "reduction": d.choice(("none", "mean", "sum")),
        "label_smoothing": d.choice((0, 0.25)),
    }
    if options["label_smoothing"] or options["reduction"] != "none":
        tokens = min(tokens, 500)  # Eager's sum would overflow float16.
    target = d.view_of(target[:tokens])
    if name == "cross_entropy":
        return (d.tensor([tokens, classes], dtype), target), options
    width = d.size(32)
    return (*(d.tensor([n, width], dtype, -1, 1) for n in (tokens, classes)), target), options


def rope(d, name, dtype):
    batch, heads, tokens, half = d.size(3), d.size(8), d.size(d.most // 512), d.size(64)
    q, k = (d.tensor([batch, tokens, n, 2 * half], dtype) for n in (heads, d.size(heads)))
    table = [d.choice((1, batch)), tokens, 2 * d.choice((half, min(d.size(half), half)))]
    return (
        q.transpose(1, 2),
        k.transpose(1, 2),
        *(d.tensor(table, dtype, -1, 1) for _ in "cs"),
    ), {}


DRAWS = {
    name: draw
    for draw, names in {
        reduction: "sum nansum mean prod amax amin aminmax max min argmax argmin var std var_mean "
        "std_mean vector_norm logsumexp all any count_nonzero",
        unary: "fast_exp fast_exp10 fast_log fast_log2 fast_log10 fast_sin fast_cos fast_tan exp "
        "log sqrt rsqrt sin cos tanh sigmoid silu gelu logical_not clone contiguous",
        binary: "add sub mul div swiglu geglu lt le gt ge eq ne logical_and logical_or",
        scan: "cumsum",
        topk: "topk",
        sample: "sample",
        where: "where",
        cast: "cast",
        copy_: "copy_",
        product: "mm bmm addmm linear",
        row_op: "softmax log_softmax rms_norm layer_norm add_rms_norm quantize_rowwise",
        loss: "cross_entropy linear_cross_entropy",
        group_norm: "group_norm",
        rope: "rope",
        grouped: "grouped_mm",
        quantized: "quantized_linear scaled_mm",
        experts: "moe",
    }.items()
    for name in names.split()
}
