"""Numbers that are passed to a traced function. Their arithmetic is done again on every call."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any


class Host:
    """The Python statements that run before a fused op."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"isfinite": math.isfinite}
        self.pinned: set[str] = set()
        """The arguments whose values the trace has looked at, so that it holds for those alone."""

    def name_of(self, number: Any) -> str:
        if type(number) is Passed:
            return number.name
        name = f"k{len(self.constants)}"
        self.constants[name] = number
        return name

    def computed(self, text: str, value: Any, operands: Iterable[Any]) -> "Passed":
        origins = [x.origins for x in operands if type(x) is Passed]
        name = f"n{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Passed(self, name, value, frozenset().union(*origins))

    def require_within(self, number: "Passed", low: float, high: float) -> None:
        """Eager raises for a number that overflows, so such a call is left to it."""
        inside = f"{self.name_of(low)} <= {number.name} <= {self.name_of(high)}"
        self.lines.append(
            f"if not {inside} and isfinite({number.name}): return plain(args, kwargs)"
        )


def value_of(number: Any) -> Any:
    return number.value if type(number) is Passed else number


def pinned(number: Any) -> Any:
    if type(number) is Passed:
        number.host.pinned |= number.origins
    return value_of(number)


def _arithmetic(sign: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The plain form and the reflected one."""

    def compute(host: Host, a: Any, b: Any) -> Any:
        if not all(type(x) in (Passed, bool, int, float) for x in (a, b)):
            return NotImplemented
        if sign == "**" and type(b) is not int:  # The type of the result depends on the values.
            return pinned(a) ** pinned(b)
        text = f"{host.name_of(a)} {sign} {host.name_of(b)}"
        return host.computed(text, function(value_of(a), value_of(b)), (a, b))

    return lambda a, b: compute(a.host, a, b), lambda b, a: compute(b.host, a, b)


def _pinning(function: Any) -> Callable[..., Any]:
    return lambda *args: function(*map(pinned, args))


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(a: "Passed", b: Any) -> Any:
        return function(pinned(a), pinned(b)) if isinstance(b, int | float) else NotImplemented

    return compare


class Passed:
    """Stands for an int or a float, also to `isinstance`.

    It is no subclass of either, since native code would then read its value unnoticed.
    """

    def __init__(self, host: Host, name: str, value: Any, origins: frozenset[str]) -> None:
        self.host, self.name, self.value, self.origins = host, name, value, origins

    __class__ = property(lambda self: type(self.value))
    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __bool__, __int__, __float__, __index__ = map(_pinning, (bool, int, float, operator.index))
    __hash__, __round__, __format__, __repr__ = map(_pinning, (hash, round, format, repr))

    def __neg__(self) -> "Passed":
        return self.host.computed(f"-{self.name}", -self.value, [self])

    def __abs__(self) -> "Passed":
        return self.host.computed(f"abs({self.name})", abs(self.value), [self])

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        """With this, PyTorch takes it where it takes a tensor, and hands the call to the tracer."""
        return NotImplemented
