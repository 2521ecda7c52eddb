"""Imports point one way."""

import ast

from support import ROOT

PACKAGE = ROOT / "torch_tileops"
LAYERS = [
    {"primitives"},
    {"runtime"},
    {"expr"},
    {"reductions", "elementwise"},
    {"copies"},
    {"gemm"},
    {"rowwise"},
    {"layers"},
    {"fuse", "fusing"},
    {"functions"},
    {"nn"},
    {"integrations"},
    {"explaining"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def parts_imported_by(path):
    """The top-level parts of the package that a module names."""
    folder = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*folder[: len(folder) + 1 - node.level], *(node.module or "").split(".")]
            for alias in node.names:
                part = next(filter(None, [*base, alias.name]))
                yield part if part in LEVELS else "__init__"


def test_a_part_imports_only_those_below_it():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in parts_imported_by(path):
            assert other == own or LEVELS[other] < LEVELS[own], f"{path} imports {other}"
