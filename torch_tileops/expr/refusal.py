"""How tracing stops."""

from typing import NoReturn


class Unfusable(BaseException):
    """Names what cannot be fused. It is no `Exception`, so that the traced code cannot catch it."""


def refuse(what: str) -> NoReturn:
    raise Unfusable(what)
