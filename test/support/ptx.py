"""Reading compiled kernels."""

import re

import torch_tileops as tileops


def ptx_of(op, *args, arch="sm_90", route=None, **kwargs):
    with tileops.mode("force", route=route):
        return tileops.explain(op, *args, arch=arch, **kwargs).ptx()


def instructions(ptx, *prefixes):
    """The distinct instructions that start with one of `prefixes`, with "@p" if predicated."""
    pattern = rf"(?:^|[;{{])\s*(@!?%?\w+\s+)?((?:{'|'.join(map(re.escape, prefixes))})[\w.:]*)"
    found = re.findall(pattern, ptx, flags=re.MULTILINE)
    return "\n".join(sorted({("@p " if guard else "") + name for guard, name in found}))
