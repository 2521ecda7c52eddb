"""Fingerprints of the package's source files, which tell a stale cache entry from a current one."""

import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import store

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT.name
COMPILER = f"{__package__}.compiler"
IMPORT = re.compile(rb"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def of_package() -> str:
    return store.fingerprint(map(_text, sorted(ROOT.rglob("*.py"))))


@functools.cache
def of_modules(*names: str) -> str:
    """Of these, of the compiler, and of all that they import from the package."""
    return store.fingerprint(map(_text, sorted(files_behind(names))))


def files_behind(names: Iterable[str]) -> set[Path]:
    """They are read and not imported, so that a warm cache needs no CuTeDSL."""
    found, new = set[Path](), {x for name in (*names, COMPILER) for x in _files_of(name)}
    while new:
        found |= new
        new = {each for path in new for each in _imported_by(path)} - found
    return found


def modules_in(value: Any) -> set[str]:
    """Those of the package that define the objects in a kernel's configuration."""
    own = (value if isinstance(value, type) else type(value)).__module__
    parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    inner = [] if isinstance(value, type) else map(modules_in, parts)
    return {own}.union(*inner) if own.startswith(f"{PACKAGE}.") else set().union(*inner)


def kernel_modules() -> list[str]:
    paths = [path.relative_to(ROOT.parent).with_suffix("") for path in ROOT.rglob("kernel*.py")]
    return [".".join(path.parts) for path in paths]


def _files_of(module: str) -> Iterator[Path]:
    """A user's module counts with all of the package, of which it may import any part."""
    first, *inner = module.split(".")
    if first == PACKAGE:
        yield from _files([ROOT.joinpath(*inner)])
    else:
        yield from ROOT.rglob("*.py")
        own = getattr(importlib.import_module(module), "__file__", None)  # A notebook has none.
        if own:
            yield Path(own).resolve()


@functools.cache
def _text(path: Path) -> bytes:
    return path.read_bytes()


@functools.cache
def _imported_by(path: Path) -> list[Path]:
    stems = []
    for dots, module, names in IMPORT.findall(_text(path)):
        stems.append(stem := path.parents[len(dots) - 1].joinpath(*module.decode().split(".")))
        stems += [stem / name for name in re.findall(r"\w+", names.decode())] * stem.is_dir()
    return list(_files(stems))


def _files(stems: Iterable[Path]) -> Iterator[Path]:
    for stem in stems:
        yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
