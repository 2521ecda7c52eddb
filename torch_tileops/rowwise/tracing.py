"""Traces a function of `library`, once for each choice of operands and dtypes."""

import functools
from collections.abc import Callable

import torch

from ..expr.framing import frame
from ..expr.fusion import Fusion, Port
from ..expr.graph import Builder
from ..expr.recording import Recording
from ..expr.trace import Tracer, apart
from .problem import CHANNELS, COLUMNS, ELEMENTS, GROUPS, IMAGES, ONE, ROWS

Kinds = tuple[tuple[str, str, torch.dtype], ...]
"""Each operand's name, what it has a value for, and its dtype."""

LAYOUTS = {ELEMENTS: ((2, 3), (4, 1)), COLUMNS: ((3,), (1,)), ROWS: ((2, 1), (1, 1)), ONE: ((), ())}
"""Two rows with a gap between them, so that they are not taken for one."""
LAYOUTS |= {
    IMAGES: ((2, 3, 4, 5), (60, 20, 5, 1)),
    CHANNELS: ((3, 4, 1), (4, 1, 1)),
    GROUPS: ((2, 3, 1, 1), (3, 1, 1, 1)),
}


@functools.cache
def fusion_of(
    function: Callable[..., dict[str, torch.Tensor]], inputs: Kinds, outputs: Kinds
) -> Fusion:
    """Its ports number the operands as `inputs` and `outputs` do."""

    def record() -> Fusion:
        torch.set_grad_enabled(False)
        recording = Recording(torch.device("meta"), None)
        given = {
            name: torch.empty_strided(*LAYOUTS[extent], dtype=dtype, device="meta")
            for name, extent, dtype in inputs
        }
        with Tracer(recording):
            results = function(**given)
        fusion, arguments, _ = frame(recording, [recording.symbol(results[o[0]]) for o in outputs])
        positions = [[id(x) for x in given.values()].index(id(x)) for x in arguments]
        ports = [
            port._replace(position=positions[port.position]) if isinstance(port, Port) else port
            for port in fusion.inputs
        ]
        return fusion._replace(inputs=tuple(ports))

    fusion, builder = apart(record), Builder()
    given = [builder.input() for _ in fusion.inputs]
    values, stored, ports = builder.replay(fusion.expression, given), [], list(fusion.outputs)
    for i, (value, (_, extent, dtype)) in enumerate(
        zip(fusion.expression.outputs, outputs, strict=True)
    ):
        term = values[value]
        if extent == COLUMNS:
            term, ports[i] = builder.apply("total", term), Port(i, ((1,),))
        elif extent == CHANNELS:
            term, ports[i] = builder.apply("sum_to", term, detail="gd"), Port(i, ((1, 2),))
        stored.append(term if term.node.op == "saturate" else term.to(dtype))
    return fusion._replace(expression=builder.finish(stored, given), outputs=tuple(ports))
