"""Imports point one way."""

import ast
import graphlib
import re

from support import ROOT

PACKAGE = ROOT / "torch_tileops"
LAYERS = [
    {"primitives"},
    {"runtime"},
    {"expr"},
    {"reductions", "elementwise"},
    {"copies", "lists", "selection"},
    {"gemm"},
    {"rowwise"},
    {"layers"},
    {"sequencing"},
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


def test_the_runtime_has_no_cycle_of_imports():
    graph = {}
    for path in (PACKAGE / "runtime").glob("*.py"):
        imports = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        graph[path.stem] = {n.module or a.name for n in imports if n.level == 1 for a in n.names}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_only_compat_uses_private_modules_of_pytorch():
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text().replace("torch.ops._tileops", "").replace("torch.ops.tileops._", "")
        found = re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]\w*", text)
        assert not found or path.name == "compat.py", f"{path} uses {found}"


def test_no_kernel_reads_the_block_size_that_a_compiler_gets_wrong():
    sources = PACKAGE.rglob("*.py")
    assert [path.name for path in sources if "arch.block_dim" in path.read_text()] == []
