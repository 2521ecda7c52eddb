"""Compiles a CuTeDSL kernel to a cubin. It needs no GPU, and it is the only place that traces."""

import re
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.runtime import make_ptr
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.experimental.cuda import create_tensor_map_tiled

from ..primitives.table import Table
from .plan import Binary, flatten

KEEP_PARAMETERS = (
    ""
    if cutlass.__version__.startswith("4.8.")
    else "cute{use-auto-fdd-pass=false use-grid-invariant-code-motion-pass=false}"
)
"""From 4.9 on, these passes drop parameters and move work to `_host`, which never runs."""
_compile = cute.compile[cute.DisableCuteExtCompile]  # The other compiler changes parameters too.


class Program(NamedTuple):
    """How to trace `kernel(*tensor_maps, params, config)`."""

    kernel: Any
    params: tuple[Any, ...]
    """A value of the right type for each run-time parameter, in tuples that may be nested."""
    config: Any
    """The kernel's one `Constexpr` argument."""
    max_threads: int
    """The block size is chosen at run time, up to this."""
    min_ctas_per_sm: int = 1
    """Caps the registers so that this many CTAs of `max_threads` fit a multiprocessor."""
    tensor_maps: int = 0
    has_table: bool = False
    """A `Table` follows `params`. In a launch, its words are the last parameters."""


def pointer_to(element: type[cutlass.Numeric]) -> Any:
    """Stands for an address in global memory among a `Program`'s parameters."""
    return make_ptr(element, 0, cutlass.AddressSpace.gmem)


@cute.jit
def _host(launch: Any, params: Any, program: Constexpr) -> None:
    """Never runs. Everything is an argument, or the compiler would specialise the kernel on it."""
    grid, block, bases = launch[0], launch[1], launch[2 : 2 + program.tensor_maps]
    maps = [
        create_tensor_map_tiled(base, cutlass.Float16, [64, 64], [8], [64, 64]) for base in bases
    ]
    tables = [Table.placeholder(base) for base in launch[2 + program.tensor_maps :]]
    program.kernel(*maps, params, *tables, program.config).launch(
        grid=grid,
        block=block,
        max_number_threads=[program.max_threads, 1, 1],
        min_blocks_per_mp=program.min_ctas_per_sm,
        preferred_smem_carveout=0,  # Left out, it is worked out by asking a driver.
    )


def compile_program(name: str, program: Program, arch: int) -> Binary:
    program.kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    blocks = program.tensor_maps + program.has_table
    launch = (Int32(0), Int32(0), *[Int64(0) for _ in range(blocks)])
    target = f"sm_{arch}a" if arch >= 90 else f"sm_{arch}"
    # `diagnostic` parses the program's command line, and exits on an option such as `-d`.
    with tempfile.TemporaryDirectory() as work, mock.patch.object(CuTeDSL, "diagnostic"):
        options = f"--gpu-arch {target} --keep-ptx --keep-cubin --dump-dir {work} {KEEP_PARAMETERS}"
        compiled = _compile(_host, launch, program.params, program, options=options)
        (symbol,) = compiled.kernel_info
        ptx, cubin = compiled.__ptx__, compiled.__cubin__

    param_bytes = _param_bytes(ptx, symbol)
    if len(param_bytes) != blocks + len(flatten(program.params)):
        raise RuntimeError(f"the compiler merged or dropped parameters of {name}")
    return Binary(symbol, ptx, param_bytes, _shared_bytes(str(compiled.ir_module)), cubin)


def _param_bytes(ptx: str, symbol: str) -> list[int]:
    found = re.findall(rf"\.param .*?\.[bfsu](\d+) .*{symbol}_param_\d+(?:\[(\d+)\])?", ptx)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _shared_bytes(host_ir: str) -> int:
    """The total of the kernel's `SmemAllocator` allocations.

    The cubin does not record it. It survives only as the constant that the generated host
    function stores in `cudaLaunchConfig_t.dynamicSmemBytes`, field 2 of that struct.
    """
    store = re.search(
        r"(%\d+) = llvm\.getelementptr %\d+\[0, 2\] .*"
        r"struct<\(array<3 x i32>, array<3 x i32>, i64, ptr, ptr, i32\)>\s*"
        r"llvm\.store (%\d+), \1 : i64",
        host_ir,
    )
    if store is None:
        raise RuntimeError("the host function has no launch configuration")
    function = host_ir[host_ir.rindex("llvm.func", 0, store.start()) : store.start()]
    constant = re.search(rf"{store[2]} = llvm\.mlir\.constant\((\d+) : i64\)", function)
    if constant is None:
        raise RuntimeError("the shared-memory size is not a compile-time constant")
    return int(constant[1])
