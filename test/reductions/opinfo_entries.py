import torch

from support import FLOATS
from support.opinfo import Entry

NUMBERS = (*FLOATS, torch.int32, torch.int64)
ALL = (*NUMBERS, torch.bool)


def along_rows(make):
    return (make(6, 10),), {"dim": 1}


def entries(names, dtypes, **options):
    return [Entry(name, dtypes, along_rows, name, **options) for name in names.split()]


ENTRIES = [
    *entries("sum nansum prod logsumexp", ALL),
    *entries("mean var std var_mean std_mean", FLOATS),
    *entries("amax amin aminmax all any count_nonzero", ALL, exact=True),
    # The binary variants are `maximum` and `minimum`, which reduce nothing.
    *entries("max min", ALL, exact=True, skipped_variants=("binary",)),
    *entries("argmax argmin", NUMBERS, exact=True),
    Entry("vector_norm", FLOATS, along_rows, "linalg.vector_norm"),
    Entry(
        "cumsum",
        (*FLOATS, torch.float64, torch.int8, torch.uint8, torch.int16, *ALL[3:]),
        lambda make: ((make(6, 10), 1), {}),
        "cumsum",
        private_ops=("_cumsum_from_end",),
    ),
]
