"""Try tileops, check an installation, and manage the kernel cache."""

import argparse
import functools
from collections.abc import Sequence

from ..runtime.geometry import TYPICAL_GPUS
from . import cache, demo, doctor, precompile


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_tileops", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str | None, run: object) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    command("demo", demo.__doc__, demo.run)
    archs = [f"sm_{arch}" for arch in TYPICAL_GPUS]
    examine = command("doctor", doctor.__doc__, doctor.run)
    examine.add_argument("--check", action="store_true", help="exit with 1 if there is a problem")
    examine.add_argument("--arch", choices=archs, help="need no GPU, as in a container's build")

    build = command("precompile", precompile.__doc__, precompile.run)
    several = functools.partial(build.add_argument, nargs="+", action="extend")
    several("--arch", dest="archs", choices=archs, help="by default, this machine's")
    several("--family", dest="families", choices=precompile.FAMILIES, help="by default, all")
    several("--dtype", dest="dtypes", metavar="DTYPE", help="such as bfloat16; by default, all")
    build.add_argument("--jobs", type=int, help="processes; by default, one for each core")
    build.add_argument(
        "--script",
        dest="command",
        nargs=argparse.REMAINDER,
        help="a Python file and its arguments: run it once, and build only the kernels it needs",
    )

    command("cache", cache.__doc__, cache.run).add_argument(
        "--clear", action="store_true", help="delete every kernel and launcher in it"
    )

    options = vars(parser.parse_args(arguments))
    try:
        return int(options.pop("run")(**options))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
