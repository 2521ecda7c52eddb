"""One case: draw a call, run it forward and backward in force mode, and compare with eager."""

import contextlib
import math
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torch_tileops as tileops
from support import FLOATS, as_tuple
from support.accuracy import to_float64
from support.fused import in_float64, with_gradients
from support.opinfo import check_same_error, summary
from torch_tileops import elementwise, gemm
from torch_tileops.rowwise import ROUTES
from torch_tileops.runtime.registry import OPS

from .draws import DRAWS, MARGIN, MIN_NOISY, SPECIALS, Draw
from .functions import draw_arguments, draw_function
from .plain import PLAIN

RUNNING_MEANS = ("var_mean", "std_mean", "group_norm", "layer_norm", "rms_norm", "add_rms_norm")
"""Whether eager turns an infinity in a row into NaN depends on its place and on the row's width."""
MULTIPROCESSORS = (None, None, 1, 2, 8)
"""Planned for a small GPU, small tensors take the tiles, loops and routes of large ones."""
UNEVEN_ROWS = "an operand of the epilogue has rows that are not evenly spaced"
"""The one reason for which a drawn function may be declined when no route is named."""


def draw_case(entry, seed, device, most, margin=MARGIN):
    specials = (math.nan,) if entry.name in RUNNING_MEANS else SPECIALS
    draw = Draw(f"{entry.name} {seed}", device, most, specials, margin)
    args, kwargs = DRAWS[entry.name](draw, entry.name, draw.choice(entry.dtypes))
    routes = next((op.routes for op in OPS.values() if op.name == entry.name), ())
    route = draw.choice(routes) if routes and draw.random() < 0.5 else None
    return draw, args, kwargs, route, draw.choice(MULTIPROCESSORS)


def run_case(entry, seed, device, guarded, most=2**17):
    """False if no kernel was able to serve the call. Raises if a result is wrong."""
    draw, args, kwargs, route, guarded.sms = draw_case(entry, seed, device, most)
    try:
        with warnings.catch_warnings(action="ignore"), tileops.mode("force", route=route):
            _compare(entry, args, kwargs, guarded, draw)
    except tileops.Declined:
        return False
    except Exception as error:
        error.add_note(
            f"{entry.name} seed {seed} route {route}: {tree_map(summary, (args, kwargs))}"
        )
        raise
    return True


def draw_call(seed, device, most, margin=MARGIN):
    draw = Draw(f"function {seed}", device, most, margin=margin)
    has_products = Draw(f"products {seed}", device, most).random() < 0.3
    source, function = draw_function(draw, has_products)
    args = draw_arguments(draw, draw.choice(FLOATS[:2] if has_products else FLOATS), has_products)
    route = draw.choice((*(gemm.ROUTES if has_products else ROUTES), None, None))
    return source, function, args, route, draw.choice(MULTIPROCESSORS)


def run_function(seed, device, most=2**17, guarded=None):
    """A random function under `fuse`. False if a route that was drawn cannot serve it."""
    source, function, args, route, sms = draw_call(seed, device, most)
    if guarded:
        guarded.sms = sms

    def outcomes(args):
        """For each result and gradient: ours, eager's and the exact one."""
        mode = tileops.mode("auto" if device == "cpu" else "force", route=guarded and route)
        with mode, guarded or contextlib.nullcontext():
            if device == "cpu":
                with tileops.mode("force"):
                    assert not tileops.explain(tileops.fuse(function), *args, arch="sm_90").reason
            ours = with_gradients(tileops.fuse(function), *args)
        if guarded:
            guarded.check()
        eager, truth = (
            with_gradients(function, *args),
            with_gradients(in_float64(function), *to_float64(args)),
        )
        assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in eager]
        return [[y.detach().cpu() for y in each] for each in zip(ours, eager, truth, strict=True)]

    try:
        for number, each in enumerate(outcomes(args)):
            terms, label = _most_elements(args), f"result {number}"
            try:
                _assert_near(*each, terms, label)
            except AssertionError:
                if each[0].numel() >= MIN_NOISY:
                    raise
                # Eager may have been lucky, so the result is pooled with those on other values.
                others = [outcomes(_scaled(args, i))[number] for i in range(1, MIN_NOISY)]
                pooled = map(torch.stack, zip(each, *others, strict=True))
                _assert_near(*pooled, terms * MIN_NOISY, label)
    except tileops.Declined as reason:
        if not guarded or not (route or UNEVEN_ROWS in str(reason)):
            raise
        return False
    except Exception as error:
        error.add_note(f"function {seed} route {route}: {tree_map(summary, args)}\n{source}")
        raise
    return True


def draw_plain(name, seed, device, most, margin=MARGIN):
    draw = Draw(f"{name} {seed}", device, most, margin=margin)
    route = draw.choice(elementwise.ROUTES) if draw.random() < 0.25 else None
    return *PLAIN[name](draw, draw.choice(FLOATS)), route


def run_plain(name, seed, device, guarded, most=2**17):
    """A call under `enable`. False if it was left to ATen."""
    function, args, route = draw_plain(name, seed, device, most)
    ours, eager = (tree_map_only(torch.Tensor, lambda x: _own_copy(x, False), args) for _ in "ab")
    truth, guarded.sms, known = to_float64(args), None, guarded.kernels
    try:
        guarded.kernels = set()
        with tileops.mode("force", route=route), tileops.enable(), guarded:
            got = function(*ours)
        guarded.check()
        outcomes = [(got, ours), (function(*eager), eager), (function(*truth), truth)]
        tensors = [list(filter(torch.is_tensor, tree_leaves(each))) for each in outcomes]
        layouts = [[(y.dtype, y.shape, y.stride()) for y in each] for each in tensors[:2]]
        assert layouts[0] == layouts[1]
        for dtype in {y.dtype for y in tensors[0]}:
            rows = [row for row in zip(*tensors, strict=True) if row[0].dtype == dtype]
            flat = [torch.cat([row[i].flatten() for row in rows]).cpu() for i in range(3)]
            _assert_near(*flat, 1, f"a tensor of {dtype}")
        for a, b in zip(tree_leaves(ours), tree_leaves(eager), strict=True):
            if 0 not in a.stride():
                a.copy_(b)
        around = [[x.as_strided([_span(x)], [1], 0) for x in tree_leaves(y)] for y in (ours, eager)]
        assert _equal(*map(torch.cat, around)).all(), "memory around an argument was written"
        return bool(guarded.kernels)
    except Exception as error:
        error.add_note(f"{name} seed {seed} route {route}: {tree_map(summary, args)}"[:2000])
        raise
    finally:
        guarded.kernels |= known


def run_plain_alone(name, seed, device, guarded, most):
    """As `run_alone`, for a call under `enable`."""
    function, args, route = draw_plain(name, seed, device, most, margin=0)
    with tileops.mode("force", route=route), tileops.enable(), guarded:
        function(*args)
    return _most_elements(args)


def run_alone(entry, seed, device, guarded, most):
    """The same call, on tensors that end with their memory. Returns the largest one's size."""
    draw, args, kwargs, route, guarded.sms = draw_case(entry, seed, device, most, margin=0)
    with warnings.catch_warnings(action="ignore"), tileops.mode("force", route=route), guarded:
        _outcome(entry, draw, [], entry.ours, args, kwargs)
    return _most_elements(args)


def run_function_alone(seed, device, guarded, most):
    """As `run_alone`, for a random function."""
    _, function, args, route, guarded.sms = draw_call(seed, device, most, margin=0)
    with tileops.mode("force", route=route), guarded:
        with_gradients(tileops.fuse(function), *args)
    return _most_elements(args)


def _differentiates(entry, draw):
    """Where eager's result is not finite, its gradient is an accident of its formula.

    Older releases of PyTorch have no gradient for `aminmax`.
    """
    return not draw.specials and not entry.name.endswith("_") and entry.name != "aminmax"


def _most_elements(args):
    return max(x.numel() for x in tree_leaves(args) if torch.is_tensor(x))


def _outcome(entry, draw, weights, function, args, kwargs):
    """Results and gradients. The first call draws `weights`, which are the incoming gradients."""
    args = tree_map_only(torch.Tensor, lambda x: _own_copy(x, _differentiates(entry, draw)), args)
    results = as_tuple(function(*args, **kwargs))
    if entry.name.endswith("_"):  # What lies around the destination counts too.
        return [results[0].as_strided([_span(results[0])], [1], 0)]
    outputs = [y for y in results if y.requires_grad]
    if not outputs:
        return results
    weights[:] = weights or [draw.tensor(y.shape, y.dtype, -1, 1) for y in outputs]
    inputs = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    seeds = [weight.to(y.dtype) for weight, y in zip(weights, outputs, strict=True)]
    return [*results, *torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)]


def _compare(entry, args, kwargs, guarded, draw):
    outcome = partial(_outcome, entry, draw, [])
    try:
        entry.eager(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
    except (RuntimeError, TypeError):
        return check_same_error(entry, args, kwargs)
    eager = outcome(entry.eager, args, kwargs)
    with guarded:
        ours = outcome(entry.ours, args, kwargs)
    ours, eager = ([y.detach().to("cpu", non_blocking=True) for y in ys] for ys in (ours, eager))
    guarded.check()
    if draw.device == "cuda":
        torch.cuda.synchronize()

    assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in eager]
    if not all(_equal(a, b).all() for a, b in zip(ours, eager, strict=True)):
        assert not entry.exact or _differentiates(entry, draw), "an exact result differs"
        terms = _most_elements(args)
        widened = {key: x for key, x in kwargs.items() if key == "dtype" or torch.is_tensor(x)}
        wide = to_float64(args), kwargs | to_float64(widened)
        for number, each in enumerate(zip(ours, eager, outcome(entry.eager, *wide), strict=True)):
            _assert_near(*each, terms, f"result {number}")


def _own_copy(x, differentiate):
    """With the same strides, offset and surroundings."""
    memory = x.detach().as_strided([_span(x)], [1], 0).clone()
    view = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    return view.requires_grad_(differentiate and x.is_floating_point())


def _scaled(args, step):
    def scale(x):
        own = _own_copy(x, x.requires_grad)
        if x.is_floating_point():
            own.detach().as_strided([_span(x)], [1], 0).mul_(1 - step / (2 * MIN_NOISY))
        return own

    return tree_map_only(torch.Tensor, scale, args)


def _span(x):
    return x.untyped_storage().nbytes() // x.itemsize


def _equal(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _assert_near(ours, eager, truth, terms, label):
    """Twice eager's worst error and one rounding, beyond the noise of a float32 sum of `terms`.

    One case often has too few results for the comparison in support/accuracy.py, which an eager
    result that happens to be exact would fail.
    """
    truth = truth.detach().cpu()
    settled = _equal(ours, eager) | _equal(ours, truth.to(ours.dtype))
    if settled.all():
        return
    assert ours.is_floating_point(), f"{label} differs"
    info = torch.finfo(ours.dtype)
    ours, eager, truth = (x.double() for x in (ours, eager, truth))
    finite = truth.nan_to_num(0, 0, 0).abs()
    noise = 2**-18 * max(finite.max(), math.sqrt(terms / ours.numel()), 1)
    allowed = 2 * (eager - truth).nan_to_num(0, 0, 0).abs().max() + info.eps * finite + noise
    wrong = ~(settled | ((ours - truth).abs() <= allowed))
    shown = (x[wrong][:3].tolist() for x in (ours, eager, truth))
    assert not wrong.any(), "{} has {} for eager's {} and the exact {}".format(label, *shown)
