"""Accuracy is judged against float64, with eager's own error as the yardstick."""

import torch
from torch.utils._pytree import tree_map

from . import as_tuple


class Inaccurate(AssertionError):
    pass


def to_float64(args):
    def widen(x):
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return x

    return tree_map(widen, args)


def assert_same(ours, eager):
    """Equal values, NaN for NaN, and the same dtypes and shapes."""
    torch.testing.assert_close(as_tuple(ours), as_tuple(eager), rtol=0, atol=0, equal_nan=True)


def assert_accurate(ours, eager, truth):
    """Our error is at most twice eager's plus one rounding, overall and at the worst element."""
    for got, peer, exact in zip(as_tuple(ours), as_tuple(eager), as_tuple(truth), strict=True):
        assert (got.dtype, got.shape) == (peer.dtype, peer.shape)
        if not got.is_floating_point():
            assert_same(got, peer)
            continue
        info = torch.finfo(got.dtype)
        rounded = exact.detach().to(got.dtype).double()
        got, peer, exact = (x.detach().double() for x in (got, peer, exact))

        special = ~(got.isfinite() & rounded.isfinite())
        matches = _equal(got, rounded) | _equal(got, peer)
        assert matches[special].all(), f"{got[special & ~matches]} for {exact[special & ~matches]}"
        if special.all():
            continue
        got, peer, exact = got[~special], peer[~special], exact[~special]
        error, peer_error = (got - exact).abs(), (peer - exact).abs().nan_to_num(0, 0, 0)
        rounding = info.eps * exact.abs().clamp(min=info.smallest_normal)
        for measure in (torch.linalg.vector_norm, torch.max):
            allowed = 2 * measure(peer_error) + measure(rounding)
            if not measure(error) <= allowed:
                raise Inaccurate(f"error {measure(error):.3e}, allowed {allowed:.3e}")


def check_accuracy(ours, eager, *args, **kwargs):
    wide_args, wide_kwargs = to_float64((args, kwargs))
    truth = eager(*wide_args, **wide_kwargs)
    assert_accurate(ours(*args, **kwargs), eager(*args, **kwargs), truth)


def _equal(a, b):
    return (a == b) | (a.isnan() & b.isnan())
