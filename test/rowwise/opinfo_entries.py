import torch
from rowwise import plain

from support import FLOATS
from support.opinfo import Entry

SHAPES = ((1,), (7,), (3, 64), (5, 77), (2, 3, 200), (0, 8))


class IndexTargets(Entry):
    """Probability targets are declined. test_losses.py checks that eager answers them."""

    def calls(self, device, dtype):
        return (call for call in super().calls(device, dtype) if not call[0][1].is_floating_point())


def classes(make, count, *shape):
    return make(*shape, dtype=torch.int64, low=0, high=count, requires_grad=False)


def add_rms_norm_samples(make):
    for shape in SHAPES:
        x, residual, weight = make(*shape), make(*shape), make(shape[-1])
        yield (x, residual), {"eps": 1e-5}
        yield (x, residual, weight, 1e-5), {}
        yield (x, make(*shape, noncontiguous=True), weight, 1e-5), {"weight_offset": 1.0}


def smoothed_samples(make):
    for shape in ((5,), (4, 5), (3, 77), (2, 5, 3), (2, 5, 3, 2)):
        count = shape[len(shape) > 1]
        target = classes(make, count, *shape[:1][: len(shape) - 1], *shape[2:])
        for reduction in ("none", "mean", "sum"):
            yield (make(*shape), target), {"reduction": reduction, "label_smoothing": 0.2}


def linear_cross_entropy_samples(make):
    for tokens in ((), (1,), (6,)):
        args = make(*tokens, 8, low=-1, high=1), make(11, 8, low=-1, high=1)
        args += (classes(make, 11, *tokens),)
        for reduction in ("none", "mean", "sum"):
            yield args, {"reduction": reduction}
            yield args, {"reduction": reduction, "linear_bias": make(11), "label_smoothing": 0.1}


def rope_samples(make):
    for width, rotary in ((16, 16), (64, 32), (20, 4), (7, 6)):
        q, k = make(2, 5, 3, width).transpose(1, 2), make(2, 1, 5, width)
        for batch in ((), (1,), (2,)):
            yield (q, k, *(make(*batch, 5, rotary, low=-1, high=1) for _ in range(2))), {}


def quantize_samples(make):
    for shape in SHAPES:
        yield from (((make(*shape), dtype), {}) for dtype in plain.LIMITS)


def along_rows(name):
    return Entry(
        name,
        FLOATS,
        lambda make: ((make(6, 10), 1), {}),
        name,
        skipped_variants=("with_dtype",),  # Its results are all float64.
        private_ops=(f"_{name}_backward",),
    )


ENTRIES = [
    along_rows("softmax"),
    along_rows("log_softmax"),
    Entry(
        "rms_norm",
        FLOATS,
        lambda make: ((make(6, 10), [10], make(10)), {}),
        "nn.functional.rms_norm",
        private_ops=("_rms_norm_forward", "_norm_backward"),
    ),
    Entry(
        "layer_norm",
        FLOATS,
        lambda make: ((make(6, 10), [10], make(10), make(10)), {}),
        "nn.functional.layer_norm",
        private_ops=("_layer_norm_forward",),
    ),
    Entry(
        "group_norm",
        FLOATS,
        lambda make: ((make(6, 4, 10), 2, make(4), make(4)), {}),
        "nn.functional.group_norm",
        private_ops=("_group_norm_forward", "_group_norm_backward"),
    ),
    Entry(
        "add_rms_norm",
        FLOATS,
        lambda make: ((make(6, 10), make(6, 10), make(10)), {}),
        reference=plain.add_rms_norm,
        samples=add_rms_norm_samples,
        private_ops=("_add_rms_norm_forward",),
    ),
    IndexTargets(
        "cross_entropy",
        FLOATS,
        lambda make: ((make(6, 10), classes(make, 10, 6)), {}),
        "nn.functional.cross_entropy",
        samples=smoothed_samples,
        private_ops=("_cross_entropy_forward", "_cross_entropy_backward"),
    ),
    Entry(
        "linear_cross_entropy",
        FLOATS,
        lambda make: ((make(6, 8), make(10, 8) - 1, classes(make, 10, 6)), {}),
        reference=plain.linear_cross_entropy,
        samples=linear_cross_entropy_samples,
        private_ops=(
            *("_head_forward", "_head_backward", "_linear_cross_entropy"),
            *("_add_product", "_scale", "_scale_"),
        ),
    ),
    Entry(
        "rope",
        FLOATS,
        lambda make: ((make(2, 4, 3, 8), make(2, 5, 3, 8), make(3, 8), make(3, 8)), {}),
        reference=plain.rope,
        samples=rope_samples,
        private_ops=("_rope_backward",),
    ),
    Entry(
        "quantize_rowwise",
        FLOATS,
        lambda make: ((make(6, 10), torch.int8), {}),
        reference=plain.quantize_rowwise,
        samples=quantize_samples,
        exact=True,
    ),
]
