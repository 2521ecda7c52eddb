"""Readies Inductor for graphs that hold our ops."""

from ..runtime import compat, sources
from . import lowering
from .rewriting import FUNCTIONS

config = compat.inductor("config")


def prepare() -> None:
    lowering.register_new_ops()
    # A cached graph holds our gradient formulas and lowerings, which Inductor does not hash. This
    # puts our sources into its keys, and lets it cache the graphs that the backend has rewritten.
    names = [f"{function.__module__}.{function.__name__}" for function in FUNCTIONS.values()]
    ours = dict.fromkeys(names, sources.of_package())
    marked = config.unsafe_marked_cacheable_functions
    if not ours.items() <= marked.items():
        config.unsafe_marked_cacheable_functions = marked | ours  # A change in place goes unseen.
