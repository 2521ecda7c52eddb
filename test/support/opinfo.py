"""Runs an op on PyTorch's OpInfo samples, or on samples of our own, and compares with eager."""

import collections
import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_tileops as tileops

from . import as_tuple
from .accuracy import Inaccurate, assert_accurate, assert_same, to_float64

FEW = 64


@dataclass
class Entry:
    """How `tileops.NAME` is checked. Each family lists its entries in `opinfo_entries.py`."""

    name: str
    dtypes: tuple
    """Those that the kernels serve."""
    example: Callable
    """`example(make)` gives the arguments of a typical call; `make(*shape)` gives a tensor."""
    namesake: str | None = None
    """Its name in `op_db`, all of whose variants are used."""
    reference: Callable | None = None
    """By default the namesake. An op without a namesake needs this and `samples`."""
    samples: Callable | None = None
    """`samples(make)` yields `(args, kwargs)`."""
    exact: bool = False
    approximate: bool = False
    """A fast op, which has its own bounds and not the accuracy rule."""
    skipped_variants: tuple = ()
    private_ops: tuple = field(default=())
    """Further registered ops that this entry reaches."""

    around_backward = contextlib.nullcontext

    @property
    def ours(self):
        return getattr(tileops, self.name)

    @property
    def eager(self):
        return self.reference or self.infos[0].op

    @functools.cached_property
    def infos(self):
        if self.namesake is None:
            return []
        # Importing this is slow, and freezes the `torch.backends` flags.
        from torch.testing._internal.common_methods_invocations import op_db

        found = [info for info in op_db if info.name == self.namesake]
        assert found, f"op_db has no {self.namesake}"
        return [info for info in found if info.variant_test_name not in self.skipped_variants]

    def calls(self, device, dtype):
        for info in self.infos:
            if info.supports_dtype(dtype, torch.device(device).type):
                samples = list(info.sample_inputs(device, dtype))
                if info.reference_inputs_func is not None:
                    samples += info.reference_inputs(device, dtype)
                samples += [sample.noncontiguous() for sample in samples[:40]]
                yield from (((s.input, *s.args), s.kwargs) for s in samples)
        if self.samples:
            yield from self.samples(maker(device, dtype))

    def bad_calls(self, device):
        for info in self.infos:
            if info.error_inputs_func is not None:
                for error in info.error_inputs(device):
                    sample = error.sample_input
                    yield (sample.input, *sample.args), sample.kwargs
        for args, kwargs in _spoiled(*self.example(maker(device, self.dtypes[0], low=0.5, high=2))):
            try:
                self.eager(*args, **kwargs)
            except (RuntimeError, TypeError, LookupError, ValueError, AttributeError):
                yield args, kwargs


def _spoiled(args, kwargs):
    """A call with one argument of another shape, dtype, value or type."""
    for i, arg in enumerate(args):
        others = ["text"] if isinstance(arg, torch.dtype) else [2.5, 7, [7]]
        if isinstance(arg, torch.Tensor):
            others = ["text", arg.new_ones(3, 2, 11), arg.to(torch.int32)][: 3 if i == 0 else 2]
        yield from (((*args[:i], other, *args[i + 1 :]), kwargs) for other in others)
    yield from ((args, kwargs | {name: 7}) for name in kwargs)


def maker(device, dtype, **defaults):
    def make(*shape, **options):
        options = {"device": device, "dtype": dtype} | defaults | options
        return torch.testing.make_tensor(shape, **options)

    return make


def check_samples(entry, device, dtype):
    """Returns how many non-empty samples reached a kernel, and how many there were."""
    served = total = 0
    inaccurate, pool = [], collections.defaultdict(list)
    for args, kwargs in entry.calls(device, dtype):
        try:
            with warnings.catch_warnings(action="ignore"):
                reached = _check_call(entry, args, kwargs, pool)
        except Exception as error:
            error.add_note(f"in {entry.name} of {tree_map(summary, (args, kwargs))}")
            if not isinstance(error, Inaccurate):
                raise
            inaccurate.append(f"{error} {error.__notes__[0]}")
            continue
        tensors = _tensors((args, kwargs))
        # A few of PyTorch's samples are on the CPU whatever device is asked for.
        is_on_device = any(x.device.type == device for x in tensors)
        if reached is not None and is_on_device and all(x.numel() for x in tensors):
            served, total = served + reached, total + 1
    assert not inaccurate, "\n".join([f"{len(inaccurate)} samples", *inaccurate[:8]])
    for results in pool.values():
        if sum(len(got) for got, _, _ in results) >= FEW:
            assert_accurate(*map(torch.cat, zip(*results, strict=True)))
    return served, total


def check_same_error(entry, args, kwargs):
    with pytest.raises(Exception) as raised:
        entry.eager(*args, **kwargs)
    # A call that fits no signature is rejected by a different parser, in other words.
    words = "invalid combination|argument '|positional argument|unsupported operand"
    unparsed = re.search(words, str(raised.value))
    unparsed = unparsed or raised.type is AttributeError
    unparsed = unparsed or not entry.namesake  # Nor are the words of a plain formula ours.
    with pytest.raises(
        (TypeError, RuntimeError, ValueError, raised.type) if unparsed else raised.type
    ) as ours:
        entry.ours(*args, **kwargs)
    assert not isinstance(ours.value, tileops.Declined)
    assert unparsed or str(ours.value).splitlines()[0] == str(raised.value).splitlines()[0]


def _check_call(entry, args, kwargs, pool):
    """Whether a kernel served it, or None if eager rejects it too."""
    args, kwargs = tree_map(_leaf, (args, kwargs))
    try:
        eager = entry.eager(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError, ValueError):
        check_same_error(entry, args, kwargs)
        return None
    try:
        reached = _compare(entry, args, kwargs, eager, pool)
    except tileops.Declined:
        with tileops.mode("auto"):
            _compare(entry, args, kwargs, entry.eager(*args, **kwargs), pool)
        return False
    return reached


def _compare(entry, args, kwargs, eager, pool):
    launches = tileops.stats().launches
    ours = entry.ours(*args, **kwargs)
    is_input = any(ours is x for x in _tensors(args)) and any(eager is x for x in _tensors(args))
    reached = is_input or tileops.stats().launches > launches
    assert type(ours) is type(eager)
    for got, wanted in zip(as_tuple(ours), as_tuple(eager), strict=True):
        assert _layout(got) == _layout(wanted)

    wide = to_float64((args, kwargs))
    truth = functools.cache(lambda: entry.eager(*wide[0], **wide[1]))
    if entry.exact:
        assert_same(ours, eager)
    else:
        _assert_agree(entry, ours, eager, truth, pool)

    weights = [torch.randn_like(y) if y.requires_grad else None for y in as_tuple(eager)]
    try:
        wanted = _gradients(eager, weights, (args, kwargs))
    except RuntimeError as error:
        assert "not implemented" in str(error)  # PyTorch has no such gradient.
        return reached
    with entry.around_backward():
        got = _gradients(ours, weights, (args, kwargs))
    _assert_agree(entry, got, wanted, lambda: _gradients(truth(), to_float64(weights), wide), pool)
    return reached


def _assert_agree(entry, ours, eager, truth, pool):
    """The accuracy rule. Eager may be exact by chance on a few elements, so those are pooled."""
    pairs = list(zip(as_tuple(ours), as_tuple(eager), strict=True))
    if all(_is_close(*pair, rtol=0, atol=0) for pair in pairs):
        return
    for (got, peer), exact in zip(pairs, as_tuple(truth()), strict=True):
        is_few = got.is_floating_point() and got.numel() < FEW and bool(exact.isfinite().all())
        if not (is_few or entry.approximate) or not _is_close(got, peer):
            assert_accurate(got, peer, exact)
        elif got.numel() and not entry.approximate:
            scale = 2.0 ** -min(max(math.frexp(exact.abs().max())[1], -10), 10)
            pool[got.dtype].append([x.detach().flatten().cpu() * scale for x in (got, peer, exact)])


def _is_close(got, wanted, **tolerances):
    try:
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
    except AssertionError:
        return False
    return True


def _gradients(results, weights, args):
    pairs = [(y, w) for y, w in zip(as_tuple(results), weights, strict=True) if w is not None]
    if not pairs:
        return ()
    inputs = [x for x in _tensors(args) if x.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)


def _layout(x):
    """Strides mean nothing for a dimension of size 1, or in an empty tensor."""
    strides = [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]
    return x.dtype, x.shape, x.device, strides


def _tensors(args):
    return [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]


def _leaf(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize > 1:
        return x.detach().requires_grad_()
    return x


def summary(x):
    return f"{x.dtype}{list(x.shape)}{x.stride()}" if isinstance(x, torch.Tensor) else x
