"""What everything in a plan takes, under one scenario and one pace of the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from traceattn.budget.idle import SMALL_GAP_NS
from traceattn.kineto.events import Floats, Mask
from traceattn.replay.constants import GRAPH_GAP_SHARE
from traceattn.replay.plan import DISPATCH_PARTS, HostPart, Plan
from traceattn.replay.scenarios import Scenario
from traceattn.results.terms import WORK_PARTS


@dataclass(frozen=True)
class Pace:
    """How long the host takes without the profiler, as shares of its time in the trace."""

    dispatch: float = 1.0  # ops and launches, which the profiler slows
    data: float = 1.0
    rest: float = 1.0  # long stretches of host work, compiling, allocating, waiting for other ranks
    holdup: float = 1.0  # long gaps before work that was queued, whose cause the trace does not show


NO_HOST = Pace(0, 0, 0, holdup=1)  # the GPU as traced, with a host that takes no time
NO_WAITS = Pace(0, 0, 0, holdup=0)


@dataclass(frozen=True)
class Edit:
    """What a fix does to each piece of a plan's work."""

    device_share: Floats  # of its time that is left; at 0 it goes, and so does the gap before it
    host_share: Floats  # of the host's dispatch time that leads up to its launch
    drops_sync: Mask  # the host no longer waits for it


class Edits(NamedTuple):
    """A fix as it will most likely turn out, and at best and at worst."""

    likeliest: Edit
    best: Edit
    worst: Edit


class Costs(Struct, frozen=True):
    """Host times are on the host's own clock, which stands still while the host is blocked."""

    launch_at_ns: Floats
    block_at_ns: Floats  # by when the awaited work must end so as not to hold the host; inf where it no longer waits
    host_total_ns: float
    duration_ns: Floats
    gap_ns: Floats
    latency_ns: Floats


def price(plan: Plan, scenario: Scenario, pace: Pace, edit: Edit | None = None) -> Costs:
    weights = _host_weights(plan, scenario, pace)
    saved_ns = _dispatch_saved_ns(plan, weights, edit) if edit is not None and (edit.host_share != 1).any() else None

    def host_clock_ns(elapsed_ns: Floats) -> Floats:
        return weights @ elapsed_ns if saved_ns is None else weights @ elapsed_ns - saved_ns(elapsed_ns)

    block_at_ns = host_clock_ns(plan.blocks.host_elapsed_ns) + plan.blocks.early_ns
    return Costs(
        launch_at_ns=host_clock_ns(plan.work.host_elapsed_ns),
        block_at_ns=np.where(_still_blocks(plan, scenario, edit), block_at_ns, math.inf),
        host_total_ns=float(host_clock_ns(plan.host_total_ns)),
        duration_ns=plan.work.duration_ns * _work_left(plan, scenario, edit),
        gap_ns=_gaps_ns(plan, scenario, pace, edit),
        latency_ns=_latencies_ns(plan, scenario, pace),
    )


def busy_ms(plan: Plan, scenario: Scenario, edit: Edit | None = None) -> float:
    """The GPU's own work in one step, which no removal of waiting can shorten."""
    return float(plan.busy_ns @ _work_left(plan, scenario, edit)) / 1e6


def _host_weights(plan: Plan, scenario: Scenario, pace: Pace) -> Floats:
    """For each `HostPart`, the share of its traced time that it takes."""
    dispatch = pace.dispatch * scenario.remaining("wait_host") * scenario.kept_unless("graphs")
    weights = {
        HostPart.BLOCKED: 0.0,
        HostPart.DATA: pace.data * scenario.remaining("wait_data") * scenario.kept_unless("no-data-wait"),
        HostPart.COMMUNICATION: pace.rest * scenario.remaining("wait_communication"),
        HostPart.COMPILE: pace.rest * scenario.remaining("wait_compile") * scenario.kept_unless("graphs"),
        HostPart.ALLOCATOR: pace.rest * scenario.remaining("wait_allocator") * scenario.kept_unless("graphs"),
        HostPart.SYNC: dispatch * scenario.kept_unless("no-sync"),
        HostPart.UNFUSED: dispatch * (plan.fused_host_share if "fused" in scenario.speedups else 1),
        HostPart.PROFILER: dispatch,
        HostPart.STALL: pace.rest * scenario.remaining("wait_host") * scenario.kept_unless("no-stall"),
        HostPart.DISPATCH: dispatch,
    }
    return np.array([weights[part] for part in HostPart])


def _dispatch_saved_ns(plan: Plan, weights: Floats, edit: Edit) -> Callable[[Floats], Floats]:
    """How much dispatch time the edit has saved by a moment. It is known at the launches, and even between them."""
    dispatch = np.zeros(len(weights))
    dispatch[list(DISPATCH_PARTS)] = weights[list(DISPATCH_PARTS)]
    at_launch_ns = np.append(0, dispatch @ plan.work.host_elapsed_ns)
    saved_at_launch_ns = np.append(0, np.cumsum(np.diff(at_launch_ns) * (1 - edit.host_share)))
    return lambda elapsed_ns: np.interp(dispatch @ elapsed_ns, at_launch_ns, saved_at_launch_ns)


def _still_blocks(plan: Plan, scenario: Scenario, edit: Edit | None) -> Mask:
    blocks = plan.blocks
    gone = blocks.is_sync & ("no-sync" in scenario.switches)
    gone |= blocks.is_upload & ("no-data-wait" in scenario.switches)
    gone |= blocks.is_blocking_launch & bool({"async-launch", "graphs"} & set(scenario.switches))
    if edit is not None:
        gone |= blocks.is_sync & edit.drops_sync[blocks.target]
    return ~gone


def _work_left(plan: Plan, scenario: Scenario, edit: Edit | None) -> Floats:
    """The share of its traced time that each piece of work takes."""
    work = plan.work
    left = np.array([scenario.remaining(part) for part in WORK_PARTS])[work.category]
    left[np.flatnonzero(work.is_transfer)] *= scenario.remaining("transfer")
    if "fused" in scenario.speedups:
        left[work.is_unfused] *= scenario.remaining("fused")
        left *= work.layout_copy_share
    if scenario.drops_downloads:
        left[work.is_download] = 0
    return left if edit is None else left * edit.device_share


def _gaps_ns(plan: Plan, scenario: Scenario, pace: Pace, edit: Edit | None) -> Floats:
    """Before each piece of work. A usual gap goes when its work does, and a holdup, which has another cause, stays."""
    work = plan.work
    is_holdup = work.gap_ns > SMALL_GAP_NS
    left = np.full(len(work), GRAPH_GAP_SHARE if "graphs" in scenario.switches else 1.0)
    if "fused" in scenario.speedups:
        left[work.is_unfused & ~work.is_main] = 0
    if scenario.drops_downloads:
        left[work.is_download] = 0
    if edit is not None:
        left[edit.device_share == 0] = 0
    return work.gap_ns * np.where(is_holdup, pace.holdup, left) * scenario.remaining("kernel_gaps")


def _latencies_ns(plan: Plan, scenario: Scenario, pace: Pace) -> Floats:
    work = plan.work
    launching_ns = (work.latency_ns - work.staging_ns) * pace.dispatch * scenario.remaining("wait_host")
    staging_ns = work.staging_ns * scenario.remaining("wait_data")
    return launching_ns * scenario.kept_unless("graphs") + staging_ns * scenario.kept_unless("no-data-wait")
