"""Records what a function does with its tensors. They are the real ones, and no data is read."""

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..runtime import compat, dry_run
from ..runtime.kernels import collector_paused
from ..runtime.operands import HALVES, autocasts
from ..runtime.registry import OPS
from . import intrinsics, tracers
from .composites import COMPOSITES
from .numbers import value_of
from .operations import FAST
from .products import PRODUCTS, TRANSPOSES
from .recording import Recording
from .refusal import refuse
from .spellings import INTRINSICS, MOVES, STEPS, device_of

Result = TypeVar("Result")

ALIASES = {
    alias: name
    for name, aliases in {
        "add": "radd",
        "sub": "subtract",
        "mul": "rmul multiply",
        "div": "truediv true_divide divide",
        "rdiv": "rtruediv",
        "floor_divide": "floordiv",
        "remainder": "mod",
        "neg": "negative",
        "abs": "absolute",
        "sign": "sgn",
        "sigmoid": "expit",
        "trunc": "fix",
        "bitwise_and": "and __rand__",
        "bitwise_or": "or ror",
        "bitwise_xor": "xor rxor",
        "bitwise_not": "invert",
        "detach": "data",
        "dim": "axis",
        "keepdim": "keepdims",
    }.items()
    for alias in aliases.split()
}
SIZES = frozenset("shape size numel nelement len stride is_contiguous".split())
METADATA = SIZES | frozenset(
    "dim ndim ndimension dtype itemsize element_size is_floating_point is_complex is_signed layout "
    "is_nested is_sparse".split()
)
OF_DEVICE: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda device: device,
    **{f"is_{kind}": lambda d, kind=kind: d.type == kind for kind in ("cuda", "cpu", "meta")},
}
STATELESS = ("result_type", "promote_types", "device", *compat.QUERIES)
READS = dict.fromkeys(
    ("__bool__", "is_nonzero"), "a branch on a tensor's value: use where"
) | dict.fromkeys(
    ("item", "__float__", "__int__", "__index__", "tolist"), "a tensor's value as a Python number"
)
AUTOCAST_WIDENS = frozenset(
    "exp expm1 log log2 log10 log1p rsqrt tan pow rpow square reciprocal softplus layer_norm norm "
    "linalg_vector_norm linalg_norm cosine_similarity softmax log_softmax logsumexp sum "
    "group_norm cross_entropy nll_loss kl_div l1_loss mse_loss "
    "binary_cross_entropy_with_logits".split()
    + ["rms_norm"] * compat.autocast_covers("rms_norm")
)
UNTRIED = ("dropout", "group_norm", "layer_norm", "rms_norm", *FAST)
"""They draw random numbers, have a shape as an argument, or are not PyTorch's."""
UNTRIED_STEPS = MOVES | PRODUCTS | TRANSPOSES


class Tracer(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self._depth = 0
        """Of composites, whose own steps need not be tried."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._call(func, list(args), dict(kwargs or {}))
        finally:
            sys.setprofile(watch)

    def read_metadata(self, name: str) -> None:
        """The function has asked for this fact about a tensor."""

    def _call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        r, spelled = self.recording, func.__name__.partition(".")[0]
        spelled = func.__self__.__name__ if spelled == "__get__" else spelled
        module = getattr(func, "__module__", None) or "torch"
        if module == intrinsics.__name__:
            return INTRINSICS[spelled](r, *args)
        namespace = compat.namespace_of(func)
        if namespace == "tileops" and spelled not in FAST:
            return self._our_op(func, args, kwargs)
        if not module.startswith("torch") or namespace not in (None, "tileops", "aten"):
            refuse(spelled)
        if spelled in READS:
            refuse(READS[spelled])

        name, is_in_place = canonical(spelled)
        if args and isinstance(args[0], Tensor):
            symbol = r.symbol(args[0])
            if name in METADATA:
                if not self._depth:
                    self.read_metadata(name)
                return func(*args, **kwargs)
            if name in OF_DEVICE:
                return OF_DEVICE[name](device_of(r, args[0]))
            if spelled == "requires_grad":
                return symbol.requires_grad
        if spelled in STATELESS:
            compat.tree_map_only(Tensor, r.symbol, args)
            return func(*map(value_of, args), **kwargs)
        if not any(name in table for table in (STEPS, UNTRIED_STEPS, COMPOSITES)):
            refuse(name)
        if is_in_place and name in PRODUCTS | TRANSPOSES:
            refuse(spelled)
        if kwargs.pop("out", None) is not None:
            refuse(f"{name} with out=")
        r.spelled = r.spelled if self._depth else name
        is_in_place |= bool(kwargs.pop("inplace", False))

        names_dtype = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        if name in AUTOCAST_WIDENS and self._autocasts() and not (is_in_place or names_dtype):
            args, kwargs = compat.tree_map_only(Tensor, self._widened, (args, kwargs))
        if name in PRODUCTS and self._autocasts():
            args, kwargs = compat.tree_map_only(Tensor, self._narrowed, (args, kwargs))
        is_tried = not self._depth and name not in UNTRIED_STEPS and name not in UNTRIED
        tried = _try(func, args, kwargs) if is_tried else None
        is_tried &= not (name in COMPOSITES and self._autocasts())  # Its steps may be widened.
        if name == "where" and func is Tensor.where:
            args[:2] = (args[1], args[0]) if len(args) > 1 else (kwargs.pop("condition"), args[0])
        result = self._record(name, args, kwargs)
        result = self._overwrite(name, args[0], result) if is_in_place else result
        if is_tried and _dtypes(tried) != _dtypes(result):
            refuse(f"{name} of these dtypes")
        return result

    def _record(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kwargs.pop("_stacklevel", None)
        kwargs = {ALIASES.get(key, key): x for key, x in kwargs.items() if x is not None}
        try:
            if name in COMPOSITES:
                return self._inside(COMPOSITES[name], args, kwargs)
            return (STEPS.get(name) or UNTRIED_STEPS[name])(self.recording, *args, **kwargs)
        except TypeError:
            refuse(f"{name} with these arguments")

    def _inside(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _our_op(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """It is what its reference does."""
        op = OPS.get(func.__name__.removesuffix(".default"))
        if op is None or op.formal_schema.is_mutable:
            refuse(func.__name__.partition(".")[0])
        complete = op.complete(args, kwargs)
        with self:
            if op.autocast and self._autocasts():
                complete = tuple(op.autocast(*complete))
            with compat.without_autocast():
                return op.eager(*complete)

    def _autocasts(self) -> bool:
        return self.recording.device.type != "cpu" and torch.is_autocast_enabled("cuda")

    def _widened(self, x: Tensor) -> Tensor:
        return self.recording.apply("widen", x) if x.dtype in HALVES else x

    def _narrowed(self, x: Tensor) -> Tensor:
        return (
            MOVES["to"](self.recording, x, torch.get_autocast_dtype("cuda")) if autocasts(x) else x
        )

    def _overwrite(self, name: str, target: Tensor, result: Tensor) -> Tensor:
        r = self.recording
        symbol = r.symbol(target)
        if symbol.is_given or symbol.aliases:
            refuse(f"an in-place {name} on an argument, or on a tensor that has views")
        if symbol.requires_grad and not torch.is_grad_enabled():
            refuse(f"an in-place {name} under no_grad")
        if result.shape != target.shape:
            raise RuntimeError("an in-place operation cannot broadcast its target")
        new = r.symbol(MOVES["to"](r, result, target.dtype))
        symbol.term, symbol.requires_grad = new.term, new.requires_grad
        return target


def canonical(spelled: str) -> tuple[str, bool]:
    """A function's name in our tables, and whether it works in place."""
    name = ALIASES.get(spelled, spelled).removeprefix("special_")
    if name.startswith("__"):
        name = name.strip("_")
        is_in_place = name[0] == "i" and name not in ("invert", "iter")
        name = name[is_in_place:]
    else:
        name, is_in_place = name.removesuffix("_"), name.endswith("_")
    return ALIASES.get(name, name), is_in_place


def _try(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch's own function on tiny tensors, which raises if it does not take the arguments."""

    def tiny(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return value_of(x)
        shape = [min(size, 2) for size in x.shape]
        return torch.ones(shape, dtype=x.dtype, device="cpu")

    args, kwargs = compat.tree_map(tiny, (args, kwargs))
    return func(*args, **kwargs)


def _dtypes(results: Any) -> list[torch.dtype]:
    return [y.dtype for y in (results if isinstance(results, tuple) else [results])]


class _Apart(threading.Thread):
    """No mode, transform or profiler of the caller's reaches another thread."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="tileops-trace")
        self.work, self.result = work, None
        self.error: BaseException | None = None

    def run(self) -> None:
        tracers.add(threading.get_ident())
        try:
            self.result = self.work()
        except BaseException as error:
            self.error = error
        finally:
            tracers.remove(threading.get_ident())


def apart(work: Callable[[], Result], autocast: torch.dtype | None = None) -> Result:
    """Run `work` in a thread of its own, where CUDA autocast has this dtype."""
    has_gradients = torch.is_grad_enabled()

    def prepared() -> Result:
        torch.set_grad_enabled(has_gradients)
        torch.set_autocast_enabled("cuda", autocast is not None)
        torch.set_autocast_dtype("cuda", autocast or torch.float16)
        with dry_run.unseen():
            return work()

    thread = _Apart(prepared)
    with collector_paused():  # A finalizer would look like a part of the function.
        thread.start()
        thread.join()
    try:
        if thread.error:
            raise thread.error
    finally:
        thread.error = None
    return thread.result  # type: ignore[return-value]
