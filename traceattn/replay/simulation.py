"""Running a plan's launches and syncs again, with other durations.

The threads that drive the step take turns, so they form one host. Each stream runs its work in order, and a piece of
work starts as soon as its launch and all that it waits for allow. So a faster part never predicts a slower step.
"""

import math

import numpy as np

from traceattn.replay.costs import Costs, Pace, price
from traceattn.replay.edits import Edit
from traceattn.replay.plan import Plan
from traceattn.replay.turns import Order, Run
from traceattn.trace.events import Floats

STEADY_STEPS = 96  # the plan is repeated to about this many, so that filling and draining the queue hardly count
MAX_TURNS_PER_REPLAY = 6_000
SAME_NS = 1e-3  # only rounding is left below this


def simulate(plan: Plan, edit: Edit, pace: Pace) -> float:
    """The time of one step, in milliseconds."""
    order, costs = plan.order, price(plan, edit, pace)
    run_ns, issued_end_ns = (times_ns.tolist() for times_ns in run_times_ns(order, costs))
    block_at_ns = costs.block_at_ns.tolist()
    repeats = repeats_of(plan)

    stream_end_ns = [0.0] * order.streams
    run_end_ns = [0.0] * (len(run_ns) + 1)  # the extra entry is that of NO_RUN
    held_ns = 0.0  # how far the host is behind its own clock
    skipped_ns = 0.0
    for done in range(1, repeats + 1):
        before_ns = [held_ns, *stream_end_ns]
        for turn in order.turns:
            if isinstance(turn, Run):
                run, stream, awaited_run = turn
                queued_end_ns = max(stream_end_ns[stream], run_end_ns[awaited_run]) + run_ns[run]
                run_end_ns[run] = stream_end_ns[stream] = max(queued_end_ns, held_ns + issued_end_ns[run])
            else:
                held_ns = max(held_ns, run_end_ns[turn.awaited_run] - block_at_ns[turn.block])
        held_ns += costs.host_total_ns
        if (period_ns := _common_advance_ns(before_ns, [held_ns, *stream_end_ns])) is not None:
            skipped_ns = (repeats - done) * period_ns
            break
    return float(max(held_ns, *stream_end_ns) + skipped_ns) / (repeats * plan.steps) / 1e6


def _common_advance_ns(before_ns: list[float], after_ns: list[float]) -> float | None:
    """Once a repeat moves the host and every stream in use by the same time, so does each later one."""
    advances_ns = [after - before for before, after in zip(before_ns, after_ns, strict=True) if after]
    return max(advances_ns) if advances_ns and after_ns[0] and max(advances_ns) - min(advances_ns) < SAME_NS else None


def repeats_of(plan: Plan) -> int:
    return max(1, min(math.ceil(STEADY_STEPS / plan.steps), MAX_TURNS_PER_REPLAY // len(plan.order.turns)))


def run_times_ns(order: Order, costs: Costs) -> tuple[Floats, Floats]:
    """How long each run takes if it is all queued, and when it would end if only the host held it up."""
    done_ns = np.cumsum(costs.gap_ns + costs.duration_ns)
    run_done_ns = done_ns[order.run_last]
    # A run cannot end before any of its pieces has been launched and run, and those after that piece too.
    lateness_ns = costs.launch_at_ns + costs.latency_ns + costs.duration_ns - done_ns
    issued_end_ns = np.maximum.reduceat(lateness_ns, order.run_first) + run_done_ns
    run_ns = run_done_ns.copy()
    run_ns[1:] -= run_done_ns[:-1]
    return run_ns, issued_end_ns
