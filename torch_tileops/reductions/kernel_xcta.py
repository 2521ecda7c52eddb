"""Few long rows, each split across CTAs, and the calls that run this kernel with any trait."""

from collections.abc import Sequence
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute

from ..primitives import combine
from ..primitives.async_copy import expect_bytes
from ..primitives.hardware import CLUSTER_ARCH, MAX_CLUSTER, MAX_THREADS, WARP
from ..primitives.sync import open_mailboxes
from ..runtime.compiler import Program
from . import folding, user_traits
from .params import Config, Params
from .traits import State, Trait, bytes_of

__all__ = ["reduce_row_xcta", "reduce_row_xcta_2out"]

_PLAN: user_traits.Kernels = {}
"""The compiled kernels behind the two calls below, by label, trait and dtypes."""


@cute.kernel
def xcta_kernel(p: Params, setup: Constexpr) -> None:
    """The `p.splits` CTAs of a row take turns at its tiles.

    They form one cluster, whose first CTA emits the row, or else each emits a part for a merge.
    """
    source, trait = p.source, setup.trait.bound(p.sink.count, p.sink.scalar)
    smem = cutlass.memory.SmemAllocator()
    by_warp, by_cta = (
        folding.warp_states(smem, trait),
        combine.shared_states(smem, trait, MAX_CLUSTER),
    )
    mailbox = smem.allocate_array(Int64, 1)
    thread, lanes = cute.arch.thread_idx()[0], Int32(1) << p.shift
    cta = Uint32(cute.arch.block_idx()[0])
    row, split = Int64(cta // Uint32(p.splits)), Int32(cta % Uint32(p.splits))
    offset, slot = folding.locate(source.outer, row)
    slot += split * p.sink.results
    clustered = (
        cute.arch.block_in_cluster_dim()[0] > 1 if const_expr(setup.arch >= CLUSTER_ARCH) else False
    )
    if const_expr(setup.arch >= CLUSTER_ARCH):
        if clustered:
            open_mailboxes(mailbox, 1)

    start, tile = source.x.raw_ptr() + offset, Int64(lanes * setup.config.row_loads)
    first, jump, ready = split * tile + thread, p.splits * tile, folding.destination(p.sink, slot)
    state = folding.fold_row(
        trait, setup, start, source.length, source.step, first, lanes, jump, ready
    )
    state = folding.combine_lanes(trait, state, lanes, by_warp)
    parts = p.splits
    if const_expr(setup.arch >= CLUSTER_ARCH):
        if clustered:
            state = _combine_cluster(trait, state, split, p.splits, by_cta, mailbox)
            parts = Int32(1)
    if (thread == 0) & (split < parts):
        folding.emit_part(trait, state, p, slot, parts)


@cute.jit
def _combine_cluster(
    trait: Constexpr, state: State, rank: Int32, ctas: Int32, by_cta: list[Any], mailbox: Any
) -> State:
    """States are sent to the first CTA, which alone has to stay until they have all arrived."""
    thread = cute.arch.thread_idx()[0]
    cute.arch.cluster_wait()  # The first CTA has opened its mailbox.
    if thread == 0:
        combine.send_state(by_cta, rank, mailbox, 0, state)
    if (rank == 0) & (thread < WARP):
        if thread == 0:
            expect_bytes(mailbox, ctas * bytes_of(state))
        cute.arch.mbarrier_wait(mailbox, 0)
        state = folding.combine_warp(trait, combine.load_state(by_cta, thread & (ctas - 1)), ctas)
    return state


def program(config: Config, arch: int) -> Program:
    setup = folding.setup_for(config, arch)
    return Program(xcta_kernel, folding.param_types(config), setup, MAX_THREADS)


def reduce_row_xcta(
    trait: Trait, label: str, x: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor | None:
    """Reduce an (M, N) CUDA tensor to (M,). `label` names the kernel in the profiler.

    Returns None unless the rows are long enough to split and consist of aligned 16-byte vectors.
    """
    results = user_traits.run(_PLAN, trait, label, x, (out_dtype,))
    return None if results is None else results[0]


def reduce_row_xcta_2out(
    trait: Trait, label: str, x: torch.Tensor, out_dtypes: Sequence[torch.dtype]
) -> tuple[torch.Tensor, ...] | None:
    """`reduce_row_xcta` for a trait that has two results and carries no index."""
    if trait.has_index:
        raise ValueError(
            f"{type(trait).__name__} carries an index, which reduce_row_xcta_2out does not take"
        )
    if len(out_dtypes) != 2:
        raise ValueError(f"out_dtypes must have two entries, but has {len(out_dtypes)}")
    return user_traits.run(_PLAN, trait, label, x, tuple(out_dtypes))
