"""What everything in a plan takes, under one edit and one pace of the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from traceattn.replay.edits import Edit, Pieces
from traceattn.replay.plan import DISPATCH_PARTS, FIXED_PARTS, HostPart, Plan
from traceattn.trace.events import Floats, Mask
from traceattn.waits.idle import SMALL_GAP_NS
from traceattn.waits.parts import WORK_PARTS


@dataclass(frozen=True)
class Pace:
    """How long the host takes without the profiler, as shares of its time in the trace."""

    dispatch: float = 1.0  # ops and launches, which the profiler slows
    data: float = 1.0
    rest: float = 1.0  # long stretches of host work, compiling, allocating, waiting for other ranks
    holdup: float = 1.0  # long gaps before work that was queued, whose cause the trace does not show


NO_HOST = Pace(0, 0, 0, holdup=1)  # the GPU as traced, with a host that takes no time
NO_WAITS = Pace(0, 0, 0, holdup=0)


class Costs(Struct, frozen=True):
    """Host times are on the host's own clock, which stands still while the host is blocked."""

    launch_at_ns: Floats
    block_at_ns: Floats  # by when the awaited work must end so as not to hold the host; inf where it no longer waits
    host_total_ns: float
    duration_ns: Floats
    gap_ns: Floats
    latency_ns: Floats


def price(plan: Plan, edit: Edit, pace: Pace) -> Costs:
    weights = _host_weights(plan, edit, pace)
    savings = _host_savings(plan, weights, edit.pieces) if edit.pieces else []

    def host_clock_ns(elapsed_ns: Floats) -> Floats:
        return weights @ elapsed_ns - sum(saved_ns(elapsed_ns) for saved_ns in savings)

    block_at_ns = host_clock_ns(plan.blocks.host_elapsed_ns) + plan.blocks.early_ns
    return Costs(
        launch_at_ns=host_clock_ns(plan.work.host_elapsed_ns),
        block_at_ns=np.where(_still_blocks(plan, edit), block_at_ns, math.inf),
        host_total_ns=float(host_clock_ns(plan.host_total_ns)),
        duration_ns=plan.work.duration_ns * _work_left(plan, edit),
        gap_ns=_gaps_ns(plan, edit, pace),
        latency_ns=_latencies_ns(plan, edit, pace),
    )


def busy_ms(plan: Plan, edit: Edit) -> float:
    """The GPU's own work in one step, which no removal of waiting can shorten."""
    return float(plan.busy_ns @ _work_left(plan, edit)) / 1e6


def _host_weights(plan: Plan, edit: Edit, pace: Pace) -> Floats:
    """For each `HostPart`, the share of its traced time that it takes."""
    dispatch = pace.dispatch * edit.remaining("wait_host")
    weights = {
        HostPart.BLOCKED: 0.0,
        HostPart.DATA: pace.data * edit.remaining("wait_data"),
        HostPart.COMMUNICATION: pace.rest * edit.remaining("wait_communication"),
        HostPart.COMPILE: pace.rest * edit.remaining("wait_compile"),
        HostPart.ALLOCATOR: pace.rest * edit.remaining("wait_allocator"),
        HostPart.SYNC: dispatch,
        HostPart.UNFUSED: dispatch * (plan.fused_host_share if "fused" in edit.parts else 1),
        HostPart.PROFILER: dispatch,
        HostPart.STALL: pace.rest * edit.remaining("wait_host"),
        HostPart.DISPATCH: dispatch,
    }
    return np.array([weights[part] * edit.remaining_host(part) for part in HostPart])


def _host_savings(plan: Plan, weights: Floats, pieces: Pieces) -> list[Callable[[Floats], Floats]]:
    savings = []
    if (pieces.host_share != 1).any():
        savings.append(_saved_ns(plan, weights, DISPATCH_PARTS, pieces.host_share, 1.0))
    if (pieces.pause_share != 1).any():
        # Steps repeat, so a pause after the last launch leads up to the first.
        savings.append(_saved_ns(plan, weights, FIXED_PARTS, pieces.pause_share, pieces.pause_share[0]))
    return savings


def _saved_ns(
    plan: Plan, weights: Floats, parts: Sequence[HostPart], share: Floats, share_at_end: float
) -> Callable[[Floats], Floats]:
    """How much of these parts an edit has saved by a moment. It is known at the launches, and even between them."""
    own_weights = np.zeros(len(weights))
    own_weights[list(parts)] = weights[list(parts)]
    known_at_ns = np.concatenate([[0], own_weights @ plan.work.host_elapsed_ns, [own_weights @ plan.host_total_ns]])
    saved_by_then_ns = np.append(0, np.cumsum(np.diff(known_at_ns) * (1 - np.append(share, share_at_end))))
    return lambda elapsed_ns: np.interp(own_weights @ elapsed_ns, known_at_ns, saved_by_then_ns)


def _still_blocks(plan: Plan, edit: Edit) -> Mask:
    blocks = plan.blocks
    gone = blocks.is_sync & ("sync" in edit.unblocks)
    gone |= blocks.is_upload & ("upload" in edit.unblocks)
    gone |= blocks.is_blocking_launch & ("launch" in edit.unblocks)
    if edit.pieces:
        gone |= blocks.is_sync & edit.pieces.drops_sync[blocks.target]
    return ~gone


def _work_left(plan: Plan, edit: Edit) -> Floats:
    """The share of its traced time that each piece of work takes."""
    work = plan.work
    left = np.array([edit.remaining(part) for part in WORK_PARTS])[work.category]
    left[np.flatnonzero(work.is_transfer)] *= edit.remaining("transfer")
    if "fused" in edit.parts:
        left[work.is_unfused] *= edit.remaining("fused")
        left *= work.layout_copy_share
    if edit.drops_downloads:
        left[work.is_download] = 0
    return left * edit.pieces.device_share if edit.pieces else left


def _gaps_ns(plan: Plan, edit: Edit, pace: Pace) -> Floats:
    """Before each piece of work. A usual gap goes when its work does, and a holdup, which has another cause, stays."""
    work = plan.work
    is_holdup = work.gap_ns > SMALL_GAP_NS
    left = np.full(len(work), edit.gap_share)
    if "fused" in edit.parts:
        left[work.is_unfused & ~work.is_main] = 0
    if edit.drops_downloads:
        left[work.is_download] = 0
    if edit.pieces:
        left[edit.pieces.device_share == 0] = 0
    return work.gap_ns * np.where(is_holdup, pace.holdup, left) * edit.remaining("kernel_gaps")


def _latencies_ns(plan: Plan, edit: Edit, pace: Pace) -> Floats:
    work = plan.work
    launching_share = pace.dispatch * edit.remaining("wait_host") * edit.remaining_host(HostPart.DISPATCH)
    staging_share = edit.remaining("wait_data") * edit.remaining_host(HostPart.DATA)
    return (work.latency_ns - work.staging_ns) * launching_share + work.staging_ns * staging_share
