"""The bandwidth and the matrix rate that floors are computed from."""

import functools

import torch

from . import timing
from .case import H100, LAUNCH_US, Ceilings
from .results import H100_NAME

MAPPED_ELEMENTS = 2**26
MAP_OVER_FLOOR = 1.05
"""What eager's `exp` of so many float32 takes on the H100, whose ceilings are recorded."""
PRODUCT_SIDE = 8192


@functools.cache
def of_this_card() -> Ceilings:
    """The recorded targets rest on the H100's recorded ceilings, so that card keeps them."""
    return H100 if torch.cuda.get_device_name() == H100_NAME else measured()


def measured() -> Ceilings:
    """From eager's `exp` and its large product. A large copy in a graph can be a third slower."""
    x = torch.randn(MAPPED_ELEMENTS, device="cuda")
    a, b = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, dtype=torch.bfloat16, device="cuda")
    mapping = timing.capture(torch.exp, [(x,)])
    product = timing.capture(torch.nn.functional.linear, [(a, b)])
    map_us, product_us = timing.race({"map": mapping, "product": product}, pauses=True).values()
    return Ceilings(
        2 * x.nbytes / (map_us / MAP_OVER_FLOOR - LAUNCH_US), 2 * PRODUCT_SIDE**3 / product_us
    )
