"""Launches every kind of kernel, and as little else as it can. For `compute-sanitizer`.

A sanitizer is slow, so the fuzzer's cases are first planned, and only a few of each kind are run.
The kinds that no case reaches come from the samples of `precompile`.
"""

import argparse
import collections
import contextlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import torch_tileops as tileops
from support import KERNEL_DEVICE
from support.entries import ENTRIES
from torch_tileops.cli.precompile import FAMILIES, sample_plans
from torch_tileops.elementwise import params as elementwise
from torch_tileops.expr.stages import rounds_of
from torch_tileops.gemm import params as gemm
from torch_tileops.lists import params as lists
from torch_tileops.reductions import params as reductions
from torch_tileops.reductions.scans import params as scans
from torch_tileops.rowwise import params as rowwise
from torch_tileops.rowwise.groups import params as groups
from torch_tileops.runtime import geometry
from torch_tileops.selection import params as selection

from .cases import run_alone, run_function_alone, run_plain_alone
from .guards import Planning, Unguarded
from .plain import PLAIN

SEEDS, ELEMENTS = 150, 2**17
"""Of each op's candidates."""
USES_CUBLAS = "linear_cross_entropy"
"""Racecheck crashes on cuBLAS's kernels. This op's own kinds are also among the samples."""
RUNS = {entry.name: partial(run_alone, entry) for entry in ENTRIES} | {"fuse": run_function_alone}
RUNS |= {name: partial(run_plain_alone, name) for name in PLAIN}


def kinds_of(spec):
    """Its file with each element width and variant, and with what else changes its accesses."""
    file, c = spec.module.removeprefix("torch_tileops."), spec.config
    if isinstance(c, elementwise.Config):
        widths = {dtype.itemsize for dtype in c.formula.output_dtypes}
        facts = [(f"{width} bytes", c.peel > 0, c.vector > 1) for width in widths]
        facts += [(str(access), c.peel > 0) for access in c.accesses]
    elif isinstance(c, gemm.WgmmaConfig | gemm.WmmaConfig):
        is_wmma = isinstance(c, gemm.WmmaConfig)
        variant = (
            c.is_shifted if is_wmma else (c.dtypes[0].itemsize, c.widening, c.promotes, c.shifts)
        )
        facts = [("reads", read) for read in c.epilogue.reads]
        facts += [("writes", write) for write in c.epilogue.writes]
        facts += [
            (c.tile, is_wmma or c.turns),
            (c.k_major, variant, c.grouping, c.epilogue.products),
        ]
    elif isinstance(c, lists.MapConfig):
        facts = [(c.unit.vector, str(access), len(c.written)) for access in c.unit.accesses]
    elif isinstance(c, reductions.Config):
        facts = [(f"{c.dtype.itemsize} bytes", c.variant), (c.trait,)]
    elif isinstance(c, rowwise.Config):
        facts = [(c.operands[0].dtype.itemsize, c.vector, c.peeled), (spec.name, c.peeled)]
        facts += [(c.pieces, c.peeled), (min(len(rounds_of(c.formula)), 3), "rounds")]
        facts += [(o.role, o.access, o.is_shared) for o in c.operands]
    elif isinstance(c, groups.PassConfig):
        facts = [(c.across_channels, c.vector), (c.across_channels, c.folds, c.stores)]
    elif isinstance(c, scans.Config):
        facts = [(c.dtype.itemsize, c.result.itemsize, c.vector), (c.reverse, c.vector > 1)]
    elif isinstance(c, selection.Config):
        facts = [(c.dtype.itemsize, c.vector), (c.width, c.vector > 1), (any(c.settings),)]
    elif isinstance(c, gemm.Epilogue):
        facts = [(c.formula.output_dtypes[0].itemsize, bool(c.reads), c.products)]
    else:
        facts = [(spec.name,)]
    return {(file, *fact) for fact in facts}


def candidates(gpu, name):
    """Each kind that an op's cases reach, with the case's size, op and seed."""
    found = []
    for seed in range(SEEDS):
        planning = Planning(gpu)
        with contextlib.suppress(tileops.Declined):
            size = RUNS[name](seed, "meta", planning, ELEMENTS)
            kinds = set().union(*map(kinds_of, planning.kernels))
            found += [(kind, (size, name, seed)) for kind in kinds]
    return found


def choose(found, each):
    """Of each kind, cases that are evenly spread over the smaller half."""
    by_kind = collections.defaultdict(list)
    for kind, case in sorted(found, key=lambda pair: pair[1]):
        by_kind[kind].append(case[1:])
    picks = {
        cases[(i + 1) * len(cases) // (2 * each + 1)]
        for cases in by_kind.values()
        for i in range(each)
    }
    return set(by_kind), sorted(picks)


def smallest_samples(family, gpu):
    """For each kind, the op, the arguments and the plan of a call that reaches it."""
    found = {}
    for op, args, plan in sample_plans(family, gpu):
        size = sum(x.numel() for x in geometry.tensors_in(args))
        for kind in (kind for launch in plan.launches for kind in kinds_of(launch.kernel)):
            if kind not in found or size < found[kind][0]:
                found[kind] = size, op, args, plan
    return {kind: sample for kind, (_, *sample) in found.items()}


def run_case(name, seed):
    runner = Unguarded()
    try:
        RUNS[name](seed, "cuda", runner, ELEMENTS)
        torch.cuda.synchronize()
    except Exception as error:
        raise RuntimeError(f"{name} seed {seed}: {error}") from None
    return runner.kernels


def run_the_rest(family, gpu, reached):
    runner = Unguarded()
    for kind, (op, args, plan) in smallest_samples(family, gpu).items():
        if kind not in reached:
            runner.run(op, plan, tree_map_only(torch.Tensor, _ones, args), torch.device("cuda"))
            torch.cuda.synchronize()
            reached = reached.union(*map(kinds_of, runner.kernels))
    return runner.kernels


def _ones(x):
    """On the GPU. They are valid as class numbers too."""
    memory = torch.ones(x.untyped_storage().nbytes() // x.itemsize).to(x.dtype).cuda()
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.sanitize", description=__doc__)
    parser.add_argument("ops", nargs="?", help="a regex for whole names; leaves out the samples")
    parser.add_argument("--each", type=int, default=2, help="cases of each kind")
    parser.add_argument("--jobs", type=int, default=5)
    options = parser.parse_args()
    pattern = options.ops or f"(?!{USES_CUBLAS}).*"
    chosen = [name for name in RUNS if re.fullmatch(pattern, name)]
    if not KERNEL_DEVICE or not chosen:
        parser.error("no op matches" if KERNEL_DEVICE else "kernels need an NVIDIA GPU")
    torch.set_num_threads(1)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        gpu = pool.submit(geometry.installed_gpu, 0).result()
        found = [pair for pairs in pool.map(partial(candidates, gpu), chosen) for pair in pairs]
        reached, cases = choose(found, options.each)
        print(f"{len(cases)} cases reach {len(reached)} kinds", flush=True)
        families = () if options.ops else FAMILIES
        tasks = [pool.submit(run_the_rest, family, gpu, reached) for family in families]
        tasks += [pool.submit(run_case, *case) for case in cases]
        kernels = set().union(*[task.result() for task in tqdm(tasks, mininterval=5)])
    print(f"{len(kernels)} kernels of {len(set().union(*map(kinds_of, kernels)))} kinds have run")


if __name__ == "__main__":
    main()
