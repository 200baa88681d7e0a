"""A plan for a rank that has no device, so that it can be replayed like any other.

Its steps are cut into stretches at its collectives. In each stretch the host first spends the time between ops, then
hands the ops' time to a make-believe device, one piece of work for each category, and waits for that.
"""

import numpy as np

from traceattn.attention.finder import Attention
from traceattn.replay.plan import (
    HostPart,
    Moments,
    Plan,
    PlannedBlocks,
    PlannedWork,
    host_elapsed_ns,
    step_edges_ns,
    steps_to_replay,
)
from traceattn.replay.turns import order_turns
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import Intervals, distinct, share_out
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Ints, Nanoseconds
from traceattn.waits.host import Host

# The pieces of each stretch. Unfused attention has one of its own, ahead of the rest of attention.
_PIECES = np.array([Category.ATTENTION, *Category])


def make_cpu_plan(
    timeline: Timeline, host: Host, category: Ints, attention: Attention, waits: Intervals, marks_ns: Nanoseconds
) -> Plan:
    steps, ops = steps_to_replay(timeline), timeline.work
    edges_ns = step_edges_ns(timeline, steps)
    marks_ns = np.clip(marks_ns, edges_ns[0], edges_ns[-1])
    cuts_ns = distinct(np.append(edges_ns, marks_ns))

    is_own = host.threads.drive(ops.row)
    chosen = [attention.work_where(lambda kind: not kind.fused), *(category == one for one in Category)]
    running = [Intervals.union(ops.start_ns[is_own & one], ops.end_ns[is_own & one]) for one in chosen]
    piece_ns = share_out([waits, host.loading, *running], cuts_ns[:-1], cuts_ns[1:])[2:]
    in_ops = Intervals.union(ops.start_ns[is_own], ops.end_ns[is_own])
    claims = {
        HostPart.DATA: host.loading,
        HostPart.BLOCKED: waits | in_ops,
        HostPart.STALL: Intervals(cuts_ns[:1], cuts_ns[-1:]),
    }
    elapsed_ns = host_elapsed_ns(claims, edges_ns[0], cuts_ns)
    launched = np.arange(len(cuts_ns)) * len(_PIECES)

    def moments(at_ns: Nanoseconds) -> Moments:
        cut = np.searchsorted(cuts_ns, at_ns)
        return Moments(launched[cut], elapsed_ns[:, cut])

    work = _pieces_of_work(piece_ns, np.repeat(elapsed_ns[:, 1:], len(_PIECES), axis=1))
    no_block = np.zeros(len(cuts_ns) - 1, bool)
    blocks = PlannedBlocks(
        target=launched[1:] - 1,
        launched_before=launched[1:],
        is_sync=no_block,
        is_upload=no_block,
        is_blocking_launch=no_block,
        early_ns=np.zeros(len(no_block), np.int64),
        host_elapsed_ns=elapsed_ns[:, 1:],
    )
    return Plan(
        steps=len(steps),
        first_work=0,
        work=work,
        blocks=blocks,
        host_total_ns=elapsed_ns[:, -1],
        fused_host_share=1.0,
        order=order_turns(work.stream, work.dependency, blocks.target, blocks.launched_before),
        first_step=steps.start,
        step_edges=moments(edges_ns),
        marks=moments(marks_ns),
    )


def _pieces_of_work(piece_ns: Nanoseconds, elapsed_ns: np.ndarray) -> PlannedWork:
    """`piece_ns` has a row for each of `_PIECES` and a column for each stretch."""
    zeros = np.zeros(piece_ns.size, np.int64)
    is_unfused = np.arange(piece_ns.size) % len(_PIECES) == 0
    return PlannedWork(
        category=np.tile(_PIECES, piece_ns.shape[1]),
        stream=zeros,
        dependency=zeros - 1,
        duration_ns=piece_ns.T.ravel(),
        gap_ns=zeros,
        latency_ns=zeros,
        staging_ns=zeros,
        is_download=zeros.astype(bool),
        is_unfused=is_unfused,
        is_main=is_unfused,
        layout_copy_share=np.ones(piece_ns.size),
        host_elapsed_ns=elapsed_ns,
    )
