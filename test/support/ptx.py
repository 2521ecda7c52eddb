"""Reading compiled kernels."""

import re

import torch_tileops as tileops
from torch_tileops.runtime import kernels


def ptx_of(op, *args, arch="sm_90", route=None, **kwargs):
    with tileops.mode("force", route=route):
        return tileops.explain(op, *args, arch=arch, **kwargs).ptx()


def instructions(ptx, *prefixes):
    """The distinct instructions that start with one of `prefixes`, with "@p" if predicated."""
    pattern = rf"(?:^|[;{{])\s*(@!?%?\w+\s+)?((?:{'|'.join(map(re.escape, prefixes))})[\w.:]*)"
    found = re.findall(pattern, ptx, flags=re.MULTILINE)
    return "\n".join(sorted({("@p " if guard else "") + name for guard, name in found}))


def stack_bytes(spec, arch=90):
    """Spills live in the stack frame, whose size the cubin notes in its attribute 0x11."""
    cubin = kernels.binary(spec, arch, spec.name).cubin
    sizes = re.findall(rb"\x04\x11\x08\x00.\x00\x00\x00(....)", cubin, flags=re.DOTALL)
    return max(int.from_bytes(size, "little") for size in sizes)
