"""The first call of its kind to a fused function: trace it, choose a family, and declare the op."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .elementwise import fused as elementwise
from .expr.framing import ROW_STEPS, frame
from .expr.numbers import Passed
from .expr.outside import Reader, Watch
from .expr.products import Computed, Product, differentiated
from .expr.recording import Recording, Symbol
from .expr.refusal import Unfusable, refuse
from .expr.spellings import device_of
from .expr.trace import Tracer, apart
from .rowwise import fused as rowwise
from .runtime import compat, counters, dispatch, explanation, launcher, modes
from .runtime.geometry import PLAIN
from .sequencing import MAX_ARGUMENTS, Call, sequence

MIN_SUMMED_ROW = 32
"""From this width on, the row kernels take an elementwise function for the sake of its backward,
in which they sum the gradients of broadcast arguments."""

PRODUCT = "product"

Entry = Callable[..., Any]
"""`entry(args, kwargs, *values)` answers a call, given the values that its reader has found."""


def first_call(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function, given = cache.function, [*args, *kwargs.values()]
    watch, plain = Watch([function, *given]), functools.partial(_plain, function)
    if any(isinstance(x, Tensor) and type(x) not in PLAIN for x in given):
        return plain(args, kwargs)  # A subclass knows PyTorch's ops, and not ours.
    recording = Recording(_device_of(given), watch.literals)
    numbers = [f"a{i}" for i, x in enumerate(given) if type(x) in (int, float)]
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None

    def trace(free: Sequence[str]) -> Any:
        nonlocal recording
        recording = Recording(recording.device, watch.literals)
        return apart(lambda: _record(watch, recording, list(kwargs), free), autocast)

    try:
        try:
            returned = trace(numbers)
            if numbers and watch.mentions("type"):
                refuse("a stand-in for a number")
        except (Unfusable, Exception):
            if not numbers:
                raise
            returned, numbers = trace(()), []  # Whatever failed may need the numbers themselves.
        reader = Reader(
            watch, list(kwargs), recording.symbols, set(numbers) - recording.host.pinned
        )
        entry = _entry(cache, recording, returned, reader)
    except (Unfusable, Exception) as error:
        is_refusal = isinstance(error, Unfusable)
        reason = str(error) if is_refusal else f"a step that raised {error!r}"
    else:
        cache.add(reader, args, kwargs, entry)
        return entry(args, kwargs, *[reader.objects[name] for name in reader.values])

    if not is_refusal:  # If the call is at fault, this raises eager's own error.
        result = plain(args, kwargs)
    if cache.form == "pointwise":
        raise TypeError(f"tileops.pointwise cannot fuse {reason}")
    entry = functools.partial(_unfused, cache, f"it cannot fuse {reason}")
    modes.log.info(f"tileops.fuse runs {cache.name} as plain PyTorch: it cannot fuse {reason}")
    reader = Reader(
        watch,
        list(kwargs),
        recording.symbols,
        [f"a{i}" for i, x in enumerate(given) if type(x) is float],
    )
    cache.add(reader, args, kwargs, entry)
    if not is_refusal and modes.current.name != "force" and not explanation.is_explaining():
        return result
    return entry(args, kwargs)


def steps_of(function: Callable[..., Any], *args: Any) -> tuple[list[str], torch.Size]:
    """The operations behind the one result of a call, and its shape. The call does not run."""
    watch = Watch([function, *args])
    recording = Recording(_device_of(args), watch.literals)
    results = [recording.symbol(apart(lambda: _record(watch, recording, [], ())))]
    _check_steps(recording, may_multiply=True)
    check_results(recording, results, results)
    stored = [step.symbol for step in recording.steps if isinstance(step, Computed)]
    steps = [term.node.op for term in recording.builder.needed([y.term for y in results + stored])]
    if recording.steps:
        steps.append(PRODUCT)
    elif any(step in ROW_STEPS for step in steps):
        frame(recording, results)
    return steps, results[0].tensor.shape


def _device_of(given: Sequence[Any]) -> torch.device:
    tensors = [x for x in compat.tree_leaves(list(given)) if isinstance(x, Tensor)]
    return dispatch.device_of(tensors) if tensors else torch.device("cpu")


def _record(watch: Watch, recording: Recording, keywords: list[str], free: Sequence[str]) -> Any:
    function, *given = watch.roots
    for i, x in enumerate(given):
        if f"a{i}" in free:
            given[i] = Passed(recording.host, f"a{i}", x, frozenset([f"a{i}"]))
    count = len(given) - len(keywords)
    options, has_gradients = (
        dict(zip(keywords, given[count:], strict=True)),
        torch.is_grad_enabled(),
    )
    with Tracer(recording):
        sys.setprofile(watch)
        try:
            returned = function(*given[:count], **options)
        finally:
            sys.setprofile(None)
    if not has_gradients and any(
        x.requires_grad and not x.is_given for x in recording.symbols.values()
    ):
        refuse("enable_grad inside a function that is called without gradients")
    return returned


def _plain(function: Callable[..., Any], args: Any, kwargs: Any, *_: Any) -> Any:
    return function(*args, **kwargs)


def _unfused(cache: Any, reason: str, args: Any, kwargs: Any, *_: Any) -> Any:
    if explanation.is_explaining():
        raise explanation.Unfused(reason)
    result = cache.function(*args, **kwargs)  # A bad argument raises eager's error, in any mode.
    counters.declines[f"fuse_{cache.name}"] += 1
    if modes.current.name == "force":
        raise modes.Declined(f"tileops.fuse has no kernel for {cache.name}: {reason}")
    return result


def _entry(cache: Any, r: Recording, returned: Any, reader: Reader) -> Entry:
    if reader.fault:
        refuse(reader.fault)
    leaves, structure = compat.tree_flatten(returned)
    if not all(y is None or isinstance(y, Tensor) for y in leaves):
        refuse("a result that is not a tensor")
    symbols = {id(y): r.symbol(y) for y in leaves if y is not None}
    results = [y for y in symbols.values() if not y.is_given]
    given = [x for x in r.symbols.values() if x.is_given]
    if any(id(x.tensor) not in reader.seen for x in given):
        refuse("a tensor that is neither an argument, nor an attribute, a global or in a closure")
    _check_steps(r, may_multiply=cache.form == "fuse")
    check_results(r, results, [*symbols.values()])
    if cache.form == "fuse" and any(not x.tensor.numel() for x in given):
        return functools.partial(_plain, cache.function)

    label = f"{cache.form}_{cache.name}"
    declare = functools.partial(declared, cache.form, label, r)
    if r.steps:
        calls, made = sequence(label, r, results, declare)
    else:
        made = [y.tensor for y in results]
        calls = [Call(*declare(results), made)]
    names, lines, reached = dict(reader.seen), [], differentiated(r, results)
    # Otherwise the graph would lead to them, and what made them could get gradients of zero.
    idle = [x.tensor for x in given if x.requires_grad and id(x.tensor) not in reached]
    detached = {id(x): f"{names[id(x)]}.detach()" for x in idle if r.has_gradients}

    def name_of(x: Any) -> str:
        return names[id(x)] if isinstance(x, Tensor | tuple) else r.host.name_of(x)

    for i, call in enumerate(calls):
        args = [detached.get(id(x)) or name_of(x) for x in call.args]
        text = f"{r.host.name_of(call.function)}({', '.join(args)})"
        own = [f"y{i}_{j}" for j in range(len(call.results))]
        lines.append(f"{', '.join(own)} = {text}")
        names.update(zip(map(id, call.results), own, strict=True))
    outputs = {id(y.tensor): name_of(x) for y, x in zip(results, made, strict=True)}
    listed = ["None" if y is None else outputs.get(id(y)) or name_of(y) for y in leaves]
    if isinstance(returned, Tensor):
        lines.append(f"return {listed[0]}")
    elif type(returned) is tuple and list(map(id, returned)) == list(map(id, leaves)):
        lines.append(f"return {', '.join(listed)},")
    else:
        lines.append(f"return rebuild([{', '.join(listed)}], structure)")
    if r.steps and torch.is_autocast_enabled("cuda"):  # The trace has applied it.
        lines = ["with without_autocast():", *[f" {line}" for line in lines]]
    lines = r.host.lines + lines
    plain = functools.partial(_plain, cache.function)
    namespace: dict[str, Any] = r.host.constants | {
        "plain": plain,
        "without_autocast": compat.without_autocast,
    }
    namespace |= {"rebuild": compat.tree_unflatten, "structure": structure}
    exec("\n ".join([f"def entry(args, kwargs, {', '.join(reader.values)}):", *lines]), namespace)
    entry: Entry = namespace["entry"]
    if (has_kernels(r.device) and modes.current.name != "eager") or cache.form == "pointwise":
        return entry
    reason = f"the tensors are on {r.device}, and kernels run on CUDA devices"
    reason = "the mode is 'eager'" if modes.current.name == "eager" else reason
    unfused = functools.partial(_unfused, cache, reason)
    return lambda *args: (entry if explanation.is_explaining() else unfused)(*args)


def has_kernels(device: torch.device) -> bool:
    return device.type.upper() == launcher.backend


def _check_steps(r: Recording, may_multiply: bool) -> None:
    has_product = any(isinstance(step, Product) for step in r.steps)
    if r.steps and not (has_product and may_multiply):
        refuse("a matrix product" if has_product else "a transpose")


def check_results(r: Recording, results: Sequence[Symbol], returned: Sequence[Symbol]) -> None:
    """An op's results are new tensors, on the GPU, that share no memory."""
    if not results:
        refuse("a function that computes no tensor")
    for y in results:
        others = [x for x in y.aliases if x is not y]
        if any(x.is_given or any(x is z for z in returned) for x in others):
            refuse("a result that is a view of an argument, or of another result")
        if 0 in y.tensor.stride() and y.tensor.numel():
            refuse("a result that is expanded")
        if r.kinds[y.term.value].on_host or device_of(r, y.tensor) != r.device:
            refuse("a result that is computed from numbers alone")


def declared(
    form: str, label: str, r: Recording, results: Sequence[Symbol]
) -> tuple[Any, list[Any]]:
    """The op for results that need no product, and what it is called with."""
    terms = r.builder.needed([y.term for y in results])
    if sum(term in r.leaves for term in terms) > MAX_ARGUMENTS:
        refuse(f"more than {MAX_ARGUMENTS} tensors and numbers")
    others = [term for term in terms if term.node.op in (*ROW_STEPS, "view")]
    if others and form == "pointwise":
        refuse(f"{r.spellings[others[0]]}, which is not elementwise")
    if others or (form == "fuse" and _has_column_sums(r, results)):
        try:
            fusion, arguments, sizes = frame(r, results)
            if others or (fusion.row_axes and sizes[-1] >= MIN_SUMMED_ROW):
                op = rowwise.declare(label, fusion, [isinstance(x, Tensor) for x in arguments])
                return op.overload, [*arguments, sizes]
        except Unfusable:
            if others:
                raise

    inputs = [term for term in terms if term in r.leaves]
    inputs.sort(key=lambda term: term.is_number)
    outputs, seen = [], set(inputs)
    for y in results:  # An op returns neither an argument nor one tensor twice.
        term = y.term
        while term in seen or (term.node.op == "detach" and term.args[0] in seen):
            term = term.to(y.tensor.dtype)
        seen |= {term, *term.args[: term.node.op == "detach"]}
        outputs.append(term)
    expression = r.builder.finish(outputs, inputs)
    are_tensors = tuple([not term.is_number for term in inputs])
    return elementwise.declare(label, expression, are_tensors), [
        r.leaves[term].source for term in inputs
    ]


def _has_column_sums(r: Recording, results: Sequence[Symbol]) -> bool:
    leaves = [r.leaves[t] for t in r.builder.needed([y.term for y in results]) if t in r.leaves]
    given = [leaf.source for leaf in leaves if isinstance(leaf.source, Tensor)]
    largest = max(y.tensor.numel() for y in results)
    is_along_rows = all(x.stride(-1) == 1 or x.shape[-1] == 1 for x in given if x.dim())
    is_broadcast = any(x.requires_grad and x.numel() < largest for x in given)
    return torch.is_grad_enabled() and is_along_rows and is_broadcast
