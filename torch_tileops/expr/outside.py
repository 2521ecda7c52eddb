"""What a traced function reads from outside, and the check on every call that it is unchanged.

A `Watch` sees which Python code runs. Whatever that code can reach, from its arguments, globals and
closures and by the attribute names that it mentions, goes into a generated `Reader`.
"""

import collections
import dis
import enum
import functools
import threading
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime import compat, modes
from ..runtime.geometry import PLAIN
from .refusal import refuse

MAX_VALUES = 1000
"""A function that can reach more would spend longer on its checks than it gains."""
TRUSTED = (
    *compat.PLUMBING,
    *"torch torch.functional torch.nn.functional torch.overrides torch.compiler torch.jit".split(),
    *"torch.autograd.grad_mode torch.amp.autocast_mode torch.cuda torch.cuda.amp.common".split(),
    *"abc enum typing contextlib collections.abc".split(),
)
"""Modules whose code neither reads nor changes anything that matters, but through the tracer."""
CUSTOM_FUNCTION = "a custom autograd.Function"
UNWATCHED = ("__getattr__", "__init__")
"""Of `nn.Module`. The reader follows attributes itself, and a module that is made has no past."""
PURE_MODULES = ("torch", "math", "_operator", "_functools", *compat.NAMESPACES)
PURE_BUILTINS = frozenset(
    "abs all any callable divmod format getattr hasattr isinstance issubclass iter len max min "
    "next pow repr round sorted sum __new__".split()
    + list(compat.QUERIES)
)
PURE_METHODS = ("get", "items", "keys", "values", "index", "count", "copy", "__getitem__")
CHANGES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT_NAME")
VALUES = (bool, str, bytes, range, frozenset, enum.Enum, torch.dtype, torch.device, torch.Size)
"""They are compared, where other objects are looked into."""


class Code(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    optional: frozenset[str]
    """The attributes that it may ask for by `getattr` or `hasattr`."""
    literals: frozenset[str]
    change: str | None
    """Its first instruction with an effect outside."""


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> Code:
    steps = list(dis.get_instructions(code))
    names = frozenset(s.argval for s in steps if s.opname == "LOAD_GLOBAL")
    attributes = {s.argval for s in steps if s.opname.endswith(("LOAD_ATTR", "LOAD_METHOD"))}
    changes = [
        f"the {s.opname.lower().replace('_', ' of ')} on line {s.positions and s.positions.lineno}"
        for s in steps
        if s.opname.replace("DELETE", "STORE") in CHANGES
        or (s.opname == "STORE_DEREF" and s.argval in code.co_freevars)
    ]
    constants = [s.argval for s in steps if s.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    words = {c for c in constants if isinstance(c, str) and c.isidentifier()}
    optional = frozenset(words if names & {"getattr", "hasattr"} else ())
    literals = frozenset(repr(c) for c in constants if isinstance(c, int | float))
    return Code(
        names, frozenset(attributes) | optional, optional, literals, next(iter(changes), None)
    )


def _is_trusted(module: str) -> bool:
    return module in TRUSTED or module.partition(".")[0] == "torch_tileops"


class Watch:
    """A profile function. It stops the traced code before that has any effect."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = roots
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        """Those that have run, with their globals."""
        self.literals: set[str] = set()

    def __call__(self, frame: types.FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if event == "c_call" and code in self.codes:
            self._check(callee)
        elif event == "call":
            module = frame.f_globals.get("__name__", "")
            if module == nn.Module.__module__ and code.co_name in UNWATCHED:
                return
            # From PyTorch 2.14 on, `apply` is native, and another native function can hide it.
            if module == torch.autograd.Function.__module__ or compat.is_in_custom_function():
                refuse(CUSTOM_FUNCTION)
            if not _is_trusted(module):
                change = _read(code).change
                if change and module != nn.Module.__module__:  # It only keeps track of hooks.
                    refuse(f"{change} of {code.co_name}, whose effect would be lost")
                self.codes[code] = frame.f_globals
                self.literals |= _read(code).literals

    def _check(self, callee: Any) -> None:
        owner, name = getattr(callee, "__self__", None), callee.__name__
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            refuse(CUSTOM_FUNCTION)
        if isinstance(owner, list | dict | set):
            if name in PURE_METHODS or id(owner) not in Reader(self, (), (), ()).seen:
                return
        elif (
            isinstance(owner, Tensor | tuple | str | int | float)
            or callee.__module__ in PURE_MODULES
            or name in PURE_BUILTINS
        ):
            return
        refuse(f"a call of {name}")

    def mentions(self, name: str) -> bool:
        return any(name in _read(code).globals for code in self.codes)


class Reader:
    """Source code that checks a call, and gives its key and the values that its op needs."""

    def __init__(
        self, watch: Watch, keywords: Sequence[str], used: Collection[int], free: Collection[str]
    ) -> None:
        """`used` has the ids of the tensors that the trace looked at. The arguments named in
        `free` may have any value."""
        self.watch, self.used, self.free = watch, used, free
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.key: list[str] = []
        self.seen: dict[int, str] = {}
        self.fault: str | None = None
        """If set, the checks are incomplete, and the function must not be fused."""
        self.objects: dict[str, Any] = {}
        """The value of each variable. They are kept, so that no id is used twice."""
        codes = [_read(code) for code in watch.codes]
        self.attributes = sorted(set().union(*[code.attributes for code in codes]))
        self.optional = sorted(set().union(*[code.optional for code in codes]))
        self.looks_up = watch.mentions("getattr")

        function, *given = watch.roots
        self.values = [f"a{i}" for i in range(len(given))]
        count = len(given) - len(keywords)
        self.lines.append(f"[{', '.join(self.values[:count])}] = args")
        self._require(f"tuple(kwargs) == {tuple(keywords)!r}" if keywords else "not kwargs")
        self.lines += [f"a{i} = kwargs[{name!r}]" for i, name in enumerate(keywords, count)]
        for name, value in zip(list(self.values), given, strict=True):
            self._visit(value, name)
        self._follow(function, self._constant(function))
        for (code, namespace), read in zip(watch.codes.items(), codes, strict=True):
            for name in sorted(read.globals & namespace.keys()):
                self._follow(namespace[name], f"{self._constant(namespace)}[{name!r}]")
            if read.globals & {"globals", "vars", "eval"} or "__dict__" in read.attributes:
                self.fault = f"{code.co_name}, which looks into a whole namespace"

    @property
    def identity(self) -> tuple[Any, ...]:
        return *self.lines, *self.key, *self.values, *map(id, self.constants.values())

    def compiled(self) -> Any:
        """`read(args, kwargs)` gives the key and the values, or None for another kind of call."""
        state = "grad(), autocast('cuda') and autocast_dtype('cuda'), default(), modes.current.name"
        body = [
            *self.lines,
            f"return ({', '.join([state, *self.key])}), [{', '.join(self.values)}]",
        ]
        namespace = self.constants | {
            "grad": torch.is_grad_enabled,
            "autocast": torch.is_autocast_enabled,
            "autocast_dtype": torch.get_autocast_dtype,
            "default": torch.get_default_dtype,
            "modes": modes,
        }
        lines = ["def read(args, kwargs):", " try:", *[f"  {line}" for line in body]]
        exec("\n".join([*lines, " except Exception: return None"]), namespace)
        return namespace["read"]

    def _constant(self, value: Any) -> str:
        known = [name for name, other in self.constants.items() if other is value]
        name = known[0] if known else f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def _follow(self, value: Any, path: str) -> None:
        if len(self.objects) > MAX_VALUES:
            self.fault = f"a function that can reach over {MAX_VALUES} values"
            return
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {path}")
        self._visit(value, name)

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        self.objects[name] = value
        if value is None or value is ...:
            return self._require(f"{name} is {value}")
        is_number = isinstance(value, int | float | complex) or (
            kind.__module__ == "numpy" and getattr(value, "shape", None) == () and kind.__hash__
        )
        if is_number or isinstance(value, VALUES):
            self._require(f"type({name}) is {self._constant(kind)}")
            if name not in self.free:  # 0.0 and -0.0 are equal.
                self.key.append(f"{name} or repr({name})" if isinstance(value, float) else name)
            return None
        if id(value) in self.seen and kind is not tuple:
            return self._require(f"{name} is {self.seen[id(value)]}")
        self.seen[id(value)] = name
        if isinstance(value, types.FunctionType):
            return self._function(value, name)
        if isinstance(value, types.ModuleType | type) or _is_known_native(value):
            self._require(f"{name} is {self._constant(value)}")
            if isinstance(value, types.ModuleType | type):
                self._attributes(value, name)
            return None
        self._require(f"type({name}) is {self._constant(kind)}")
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        return self._object(value, name)

    def _tensor(self, x: Tensor, name: str) -> None:
        if id(x) in self.used and type(x) in PLAIN:
            self.key += [
                f"{name}.{fact}" for fact in "dtype shape stride() device requires_grad".split()
            ]
            self.values += [] if name in self.values else [name]
        for attribute in sorted(vars(x).keys() & set(self.attributes)):
            self._follow(vars(x)[attribute], f"{name}.{attribute}")

    def _function(self, function: types.FunctionType, name: str) -> None:
        self._require(f"{name}.__code__ is {self._constant(function.__code__)}")
        if function.__code__ not in self.watch.codes:
            if hasattr(function, "__wrapped__"):
                self._follow(function.__wrapped__, f"{name}.__wrapped__")
            return
        for i, cell in enumerate(function.__closure__ or ()):
            if cell != types.CellType():
                self._follow(cell.cell_contents, f"{name}.__closure__[{i}].cell_contents")
        self._fields(
            function, name, [f for f in ("__defaults__", "__kwdefaults__") if getattr(function, f)]
        )

    def _fields(self, value: Any, name: str, fields: Iterable[str]) -> None:
        for field in fields:
            self._follow(getattr(value, field), f"{name}.{field}")

    def _object(self, value: Any, name: str) -> None:
        kind = type(value)
        if isinstance(value, types.MethodType):
            self._fields(value, name, ("__func__", "__self__"))
        elif isinstance(value, functools.partial):
            self._fields(value, name, ("func", "args", "keywords"))
        elif isinstance(value, slice):
            self._fields(value, name, ("start", "stop", "step"))
        elif isinstance(value, set):
            self.key.append(f"frozenset({name})")
        elif isinstance(value, dict):
            self._require(
                f"list({name}) == {self._constant(list(value))}" if value else f"not {name}"
            )
            for key, item in value.items():
                self._follow(
                    item, f"{name}[{repr(key) if type(key) in (str, int) else self._constant(key)}]"
                )
        elif isinstance(value, tuple | list | collections.deque):
            self._require(f"len({name}) == {len(value)}")
            for i, item in enumerate(value):
                self._follow(item, f"{name}[{i}]")
        elif isinstance(value, threading.local) or not _is_transparent(value):
            self.fault = f"a function that reads a {kind.__name__}"
            return
        if kind.__module__ not in ("builtins", "functools") and kind is not collections.OrderedDict:
            self._attributes(value, name)

    def _attributes(self, owner: Any, name: str) -> None:
        own = getattr(owner, "__dict__", {})
        is_namespace = isinstance(owner, types.ModuleType | type)
        if isinstance(owner, type) and owner.__module__.partition(".")[0] in ("builtins", "torch"):
            return
        members = {}
        if isinstance(owner, nn.Module):
            members = {key: f"{name}.{d}[{key!r}]" for d in compat.MEMBERS for key in own[d]}
        dynamic = [*own, *members] if self.looks_up and not is_namespace else []
        for attribute in dict.fromkeys([*self.attributes, *dynamic]):
            if attribute in members:
                self._follow(getattr(owner, attribute), members[attribute])
            elif attribute in own or _inherits(owner, attribute):
                self._follow(
                    getattr(owner, attribute),
                    f"getattr({name}, {attribute!r})"
                    if not attribute.isidentifier()
                    else f"{name}.{attribute}",
                )
            elif attribute in self.optional and not hasattr(type(owner), attribute):
                self.key.append(f"hasattr({name}, {attribute!r})")


def _inherits(owner: Any, attribute: str) -> bool:
    """A property's own code is watched, and the methods of these base classes only pass through."""
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if attribute in vars(cls):
            found = vars(cls)[attribute]
            if cls.__module__ == "builtins" or (cls is nn.Module and callable(found)):
                return False
            is_computed = isinstance(found, property | functools.cached_property)
            return not is_computed and hasattr(owner, attribute)
    return False


def _is_known_native(value: Any) -> bool:
    """Calls of these are seen by the watch or by the tracer, or else they are pure."""
    kind = type(value)
    is_pure = kind.__name__ in ("ufunc", "_lru_cache_wrapper", "finfo", "iinfo", "object")
    natives = types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
    is_torch = kind.__module__.partition(".")[0] in ("torch", "typing")
    return (
        is_pure
        or isinstance(value, natives)
        or (is_torch and not isinstance(value, Tensor | nn.Module | tuple))
    )


def _is_transparent(value: Any) -> bool:
    """Whether its state is in its attributes, and its code is Python's."""
    call = getattr(type(value), "__call__", None) if callable(value) else None  # noqa: B004
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_attributes and (call is None or isinstance(call, types.FunctionType))
