import torch

from support import FLOATS, KERNEL_DEVICE
from support.opinfo import Entry


def topk(x, k, dim=-1, largest=True, sorted=True):
    """Eager's, with ties settled as the kernels settle them."""
    eager = torch.topk(x, k, dim, largest, sorted)
    if x.device.type != KERNEL_DEVICE or not x.dim():
        return eager
    # On a GPU, `sort` takes a NaN whose sign bit is set for the smallest value. `topk` does not.
    order = x.where(x == x, x.abs()).sort(dim=dim, descending=largest, stable=True).indices
    indices = order.narrow(dim, 0, k).contiguous()
    return type(eager)((x.gather(dim, indices), indices))


def without_ties(make):
    x = make(6, 10)
    return (x + 2 * (7 * torch.arange(x.size(-1), device=x.device) % x.size(-1)), 3), {}


def likeliest(logits, **settings):
    """For settings that leave one token. `test_sample.py` has those that leave more."""
    return logits.argmax(-1)


def rows_of_logits(make):
    for shape in ((1,), (7,), (3, 1), (5, 1000), (2, 3, 4099), (2, 50257)):
        yield (make(*shape),), {"temperature": 0}
        yield (make(*shape, noncontiguous=True),), {"top_k": 40, "top_p": 0.0}


ENTRIES = [
    Entry("topk", FLOATS, without_ties, "topk", reference=topk, exact=True),
    Entry(
        "sample",
        FLOATS,
        lambda make: ((make(6, 10),), {"temperature": 0.0}),
        reference=likeliest,
        samples=rows_of_logits,
        exact=True,
    ),
]
