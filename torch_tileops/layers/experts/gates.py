"""Traces a gate as `fuse` would: what it reads from outside is checked on every call."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...expr.framing import ROW_STEPS
from ...expr.outside import Reader, Watch
from ...expr.recording import Recording
from ...expr.refusal import Unfusable, refuse
from ...expr.trace import SIZES, Tracer, apart

MAX_READERS = 32

Gate = Callable[[Tensor, Tensor], Tensor]

_readers: dict[Any, tuple[Callable[..., Any], dict[Any, str]]] = {}
"""Each checks a gate and gives its key, and has the expression of each key that it has seen."""
_lock = threading.Lock()


class _Sizeless(Tracer):
    """A gate is traced once for all shapes."""

    def read_metadata(self, name: str) -> None:
        if name in SIZES:
            refuse("a gate that reads a size")


def _applied(gate: Gate, dtype: torch.dtype, *halves: Tensor) -> Tensor:
    return gate(*halves).to(dtype)


def text_of(gate: Gate, dtype: torch.dtype) -> str | None:
    """Its expression, with every number as a constant, if it has one of the two halves alone."""
    for read, texts in list(_readers.values()):
        if (found := read((gate, dtype), {})) and found[0] in texts:
            return texts[found[0]] or None
    watch, r = Watch([_applied, gate, dtype]), Recording(torch.device("meta"), None)
    try:
        text = apart(lambda: _record(watch, r))
    except (Unfusable, Exception):  # The plain function will raise its own error.
        text = ""
    reader = Reader(watch, [], {}, ())
    with _lock:
        if len(_readers) >= MAX_READERS:
            del _readers[next(iter(_readers))]
        read, texts = _readers.setdefault(reader.identity, (reader.compiled(), {}))
        if found := read((gate, dtype), {}):
            texts[found[0]] = "" if reader.fault else text
    return None if reader.fault else text or None


def _record(watch: Watch, r: Recording) -> str:
    _, gate, dtype = watch.roots
    halves = [torch.empty(2, 3, dtype=dtype, device="meta", requires_grad=True) for _ in range(2)]
    inputs = [r.term(x) for x in halves]
    torch.set_grad_enabled(True)
    with _Sizeless(r):
        sys.setprofile(watch)
        try:
            y = _applied(gate, dtype, *halves)
        finally:
            sys.setprofile(None)
    terms = r.builder.needed([r.term(y)])
    is_elementwise = not any(term.node.op in (*ROW_STEPS, "view") for term in terms)
    if r.steps or not is_elementwise or {t for t in terms if t in r.leaves} != set(inputs):
        refuse("a gate that is not an elementwise function of its two arguments")
    kinds = [r.kinds[term.value] for term in terms]
    if any(kind.dtype == torch.float64 and not kind.on_host for kind in kinds):
        refuse("a gate that computes in float64")
    return r.builder.finish([r.term(y)], inputs).text
