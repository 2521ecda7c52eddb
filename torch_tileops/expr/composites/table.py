"""The composites, by PyTorch's names."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

COMPOSITES: dict[str, Function] = {}


def composite(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        COMPOSITES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register
