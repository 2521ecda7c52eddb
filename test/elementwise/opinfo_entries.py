import torch
from torch.nn import functional

import torch_tileops as tileops
from support import FLOATS
from support.opinfo import Entry

REALS = (*FLOATS, torch.float64)
NUMBERS = (*FLOATS, torch.int64)
ALL = (*FLOATS, torch.bool, torch.int64)


def one(make):
    return (make(6, 10),), {}


def two(make):
    return (make(6, 10), make(10)), {}


class WhereEntry(Entry):
    """OpInfo's `where` takes its arguments in the order of the method."""

    op = staticmethod(tileops.where)

    def calls(self, device, dtype):
        """A complex number makes the result complex, which is not among the dtypes served."""
        return (call for call in super().calls(device, dtype) if complex not in map(type, call[0]))

    def ours(self, x, condition, other, **kwargs):
        return self.op(condition, x, other, **kwargs)


def fast(name, reference, low, high):
    """Where the approximations are within PyTorch's tolerances of the precise functions."""

    def samples(make):
        x = make(6, 20, 12, low=low, high=high)
        views = (x, x.permute(2, 0, 1), x[:, 1:, ::2], x[:1].expand(3, 20, 12), x[0, 0, 0], x[:0])
        yield from (((view,), {}) for view in views)

    def example(make):
        return (make(6, 10, low=low, high=high),), {}

    def keeping_the_dtype(x):
        with torch.autocast(x.device.type, enabled=False):
            return reference(x)

    return Entry(
        name, REALS, example, reference=keeping_the_dtype, samples=samples, approximate=True
    )


def gated(name, reference, *options):
    def samples(make):
        a, b = make(6, 96).chunk(2, dim=1)
        pairs = [(a, b), (a.t(), b.t()), (a, b[0]), (a[:, :1], b), (a, b.float()), (a[:0], b[:0])]
        yield from ((pair, kwargs) for pair in pairs for kwargs in options)

    return Entry(name, FLOATS, two, reference=reference, samples=samples, private_ops=PRIVATE_OPS)


def entries(names, dtypes, example, **options):
    return [Entry(name, dtypes, example, name, **options) for name in names.split()]


PRIVATE_OPS = ("_elementwise_backward",)
ENTRIES = [
    fast("fast_exp", torch.exp, -2, 2),
    fast("fast_exp10", lambda x: x.new_tensor(10) ** x, -1, 1),
    fast("fast_log", torch.log, 0.3, 4.3),
    fast("fast_log2", torch.log2, 0.3, 4.3),
    fast("fast_log10", torch.log10, 0.3, 4.3),
    fast("fast_sin", torch.sin, -3, 3),
    fast("fast_cos", torch.cos, -3, 3),
    fast("fast_tan", torch.tan, -1, 1),
    *entries("exp log sqrt rsqrt sin cos tanh sigmoid", NUMBERS, one),
    Entry("silu", FLOATS, one, "nn.functional.silu"),
    Entry("gelu", FLOATS, one, "nn.functional.gelu"),
    gated("swiglu", lambda a, b: functional.silu(a) * b, {}),
    gated(
        "geglu", lambda a, b, **form: functional.gelu(a, **form) * b, {}, {"approximate": "tanh"}
    ),
    *entries("add mul div", ALL, two),
    *entries("sub", NUMBERS, two),
    *entries("lt le gt ge eq ne logical_and logical_or", ALL, two, exact=True),
    *entries("logical_not", ALL, one, exact=True),
    WhereEntry("where", ALL, lambda make: ((make(6, 10), make(6, 10) > 1, make(10)), {}), "where"),
]
