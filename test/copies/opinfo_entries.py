import torch

import torch_tileops as tileops
from support import FLOATS
from support.opinfo import Entry

DTYPES = (*FLOATS, torch.float64, torch.bool, torch.int8, torch.int64)


def views(make):
    x = make(6, 20, 12)
    return x, x.permute(2, 0, 1), x[:, 1:, ::2], x[:1].expand(3, 20, 12), make(), make(0, 8)


def cast_samples(make):
    for x in views(make):
        yield from (((x, dtype), {}) for dtype in (torch.float32, torch.bfloat16, torch.bool))


def copy_samples(make):
    for src in views(make):
        dst = make(2, *src.shape)
        yield (dst, src), {}
        yield (dst, src, make(*src.shape, dtype=torch.bool, low=None, high=None)), {}


def eager_copy(dst, src, mask=None):
    return dst.copy_(src if mask is None else torch.where(mask, src, dst))


class CopyEntry(Entry):
    """Writes to a copy of `dst`, so that the checks can treat it as any other op."""

    op = staticmethod(tileops.copy_)

    def ours(self, dst, *args):
        return self.op(dst.clone(), *args)


ENTRIES = [
    Entry("clone", DTYPES, lambda make: ((make(6, 10),), {}), "clone", exact=True),
    Entry("contiguous", DTYPES, lambda make: ((make(6, 10).t(),), {}), "contiguous", exact=True),
    Entry(
        "cast",
        DTYPES,
        lambda make: ((make(6, 10), torch.float64), {}),
        reference=lambda x, dtype: x.to(dtype, copy=True),
        samples=cast_samples,
        exact=True,
    ),
    CopyEntry(
        "copy_",
        DTYPES,
        lambda make: ((make(6, 10), make(10), make(6, 10) > 1), {}),
        reference=lambda dst, *args: eager_copy(dst.clone(), *args),
        samples=copy_samples,
        exact=True,
        private_ops=("_copy_",),
    ),
]
