"""All passes in one launch, for groups so small that a later pass finds them in the cache."""

from functools import partial
from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, Uint32, cute

from ...primitives.arithmetic import minimum
from ...primitives.combine import combine_groups
from ...primitives.control import repeat, when
from ...primitives.hardware import CLUSTER_ARCH, WARP
from ...primitives.indexing import divide_by_multiplier
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from . import kernel_merge, kernel_pass
from .kernel_pass import WARPS, Thread
from .params import THREADS, ClusterConfig, Merge, MergeParams


class Setup(NamedTuple):
    config: ClusterConfig
    arch: int


@cute.kernel
def cluster_kernel(p: tuple[Any, ...], setup: Constexpr) -> None:
    """The CTAs of a cluster are all the splits of some whole groups of one sample.

    They leave their partial states in scratch. After the cluster's barrier, each merges those of
    the groups that its own channels are in, a fold to a warp. Neighbours may both store a group's
    result, with the same bits.
    """
    _run(*p, *setup)


def _run(passes: Any, merges: Any, shift: Value, config: ClusterConfig, arch: int) -> None:
    for i, (p, own) in enumerate(zip(passes, config.passes, strict=True)):
        thread = Thread(p, own, in_cluster=True)
        if i == 0:
            follow_previous_kernel(arch, thread.start, thread.channel, thread.sample)
        thread.run()
        if not config.merges[i]:
            continue
        if arch >= CLUSTER_ARCH:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        for k, (merge, q) in enumerate(zip(config.merges[i], merges[i], strict=True)):
            when(thread.index >> 5 == k % WARPS, partial(_merge, thread, merge, q, shift))
        cute.arch.sync_threads()


def _merge(thread: Thread, merge: Merge, q: MergeParams, shift: Value) -> None:
    p, lane = thread.p, thread.index & WARP - 1
    ends = thread.first_channel, minimum(thread.end_channel, p.channels) - 1
    first, last = [Int32(divide_by_multiplier(Uint32(end), *p.depth)[0]) for end in ends]

    def step(group: Value) -> Value:
        own = group + (lane >> shift)
        number, lanes = thread.sample * q.across + own, Int32(1) << shift
        kernel_merge.merge_box(
            merge, q, p.slots, p.channels, number, own <= last, lanes, combine_groups
        )
        return group + (WARP >> shift)

    repeat(lambda group: group <= last, first, step)


def program(config: ClusterConfig, arch: int) -> Program:
    passes = tuple(map(kernel_pass.param_types, config.passes))
    merges = tuple([tuple(map(kernel_merge.param_types, own)) for own in config.merges])
    resident = min(each.resident for each in config.passes)
    return Program(
        cluster_kernel, (passes, merges, Int32(0)), Setup(config, arch), THREADS, resident
    )
