import torch

from support.opinfo import Entry

HALVES = (torch.float16, torch.bfloat16)


def example(*shapes, **kwargs):
    """Small values, so that the squares of second derivatives fit float16."""
    return lambda make: (tuple(make(*shape, low=0.1, high=0.5) for shape in shapes), kwargs)


ENTRIES = [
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
