import torch
from gemm import plain

import torch_tileops as tileops
from support.opinfo import Entry

HALVES = (torch.float16, torch.bfloat16)


def example(*shapes, **kwargs):
    """Small values, so that the squares of second derivatives fit float16."""
    return lambda make: (tuple(make(*shape, low=0.1, high=0.5) for shape in shapes), kwargs)


def grouped(make, rows=6, k=10, n=7, ends=(0.4, 0.4, 0.9)):
    a, b = make(rows, k, low=0.1, high=0.5), make(len(ends), k, n, low=0.1, high=0.5)
    offs = torch.tensor([int(end * len(a)) for end in ends], dtype=torch.int32, device=a.device)
    return (a, b), {"offs": offs}


def grouped_samples(make):
    for sizes in ((6, 10, 7), (300, 72, 136), (1, 8, 8)):
        (a, b), options = grouped(make, *sizes)
        yield (a, b), options
        yield (a, b.mT.contiguous().mT), options | {"bias": make(len(b), sizes[2])}
        yield (a.T, make(sizes[0], sizes[2])), options


def quantized(make, *shape, n=7):
    x = make(*shape, low=0.1, high=0.5)
    values = make(n, x.shape[-1], dtype=torch.int8, low=10, high=127)
    return x, values, make(n, 1, dtype=torch.float32, low=0.001, high=0.004)


class ScaledMm(Entry):
    ours = staticmethod(plain.on_fp8(tileops.scaled_mm))


def scaled(make, rows=6, k=32, n=16):
    scales = (make(*shape, dtype=torch.float32, low=0.5, high=2) for shape in ((rows, 1), (1, n)))
    return (make(rows, k, low=0.5, high=2), make(n, k, low=0.5, high=2), *scales), {}


def experts(make, tokens=6, hidden=10, inner=12, count=4, k=2):
    shapes = (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner), (tokens, k)
    x, gate_up, down, weights = (make(*shape, low=0.05, high=0.3) for shape in shapes)
    index = torch.arange(len(x) * k, device=x.device).view(-1, k) * 5 // 3 % count
    return (x, gate_up, down, index, weights), {}


ENTRIES = [
    Entry("grouped_mm", HALVES, grouped, reference=plain.grouped_mm, samples=grouped_samples),
    Entry(
        "quantized_linear",
        HALVES,
        lambda make: (quantized(make, 6, 10), {}),
        reference=plain.quantized_linear,
        samples=lambda make: [
            ((*quantized(make, 2, 5, 200, n=130), make(130)), {}),
            (quantized(make, 64), {}),
        ],
    ),
    ScaledMm(
        "scaled_mm",
        (torch.bfloat16,),
        scaled,
        reference=plain.on_fp8(plain.scaled_mm),
        samples=lambda make: [scaled(make), scaled(make, 130, 272, 144)],
    ),
    Entry(
        "moe",
        HALVES,
        experts,
        reference=plain.moe,
        samples=lambda make: [experts(make), experts(make, 150, 72, 40, 5, 3)],
        private_ops=("_moe_forward", "_moe_backward", "_spread_rows", "_sum_rows"),
    ),
    Entry("mm", HALVES, example((6, 10), (10, 7)), "mm"),
    Entry("bmm", HALVES, example((3, 6, 10), (3, 10, 7)), "bmm"),
    Entry("addmm", HALVES, example((6, 7), (6, 10), (10, 7), beta=0.5, alpha=0.25), "addmm"),
    Entry(
        "linear",
        HALVES,
        example((2, 6, 10), (7, 10), (7,)),
        "nn.functional.linear",
        private_ops=("_linear_backward",),
    ),
]
