"""Setting up the joint replay of a job whose collectives are matched."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from traceattn.job.cycles import Cycle
from traceattn.job.matching import MismatchError
from traceattn.quantities import share_of
from traceattn.replay.edits import UNCHANGED
from traceattn.replay.joint.edits import sign_work
from traceattn.replay.joint.network import DeadlockError
from traceattn.replay.joint.rank_steps import plan_rank_steps
from traceattn.replay.joint.replaying import FocusedReplay, JointReplay, ShortfallPredictor
from traceattn.replay.pacing import prior_pace
from traceattn.replay.prediction import Predictor
from traceattn.replay.study import Study

MOST_MISFIT = 0.15  # chosen, not measured: real jobs whose ranks had a GPU each were replayed to within 10%


class Joined(NamedTuple):
    replay: JointReplay
    misfit: float | None  # the replay of the trace itself over the trace, less one; None if it fits
    shortfall_ms: float  # how much shorter it is, where it does not fit


def join_ranks(cycles: Sequence[Cycle]) -> Joined | None:
    """From the last cycle that can be replayed, which is the least likely to be warming up."""
    return next(filter(None, map(_join_cycle, reversed(cycles))), None)


def _join_cycle(cycle: Cycle) -> Joined | None:
    """None if no ranks meet, or if their plans have no step in common."""
    ranks = list(cycle.ranks.values())
    plans = [rank.member.plan for rank in ranks if rank.member.plan]
    if len(plans) < len(ranks) or not any(len(rank.matched.attending_call) for rank in ranks):
        return None
    # Ranks with more launches per step have planned fewer steps.
    is_planned = np.all(
        [
            (rank.steps >= own.plan.first_step) & (rank.steps < own.plan.first_step + own.plan.steps)
            for rank, own in zip(ranks, plans, strict=True)
        ],
        axis=0,
    )
    if not is_planned.any():
        return None
    members = []
    for rank, own in zip(ranks, plans, strict=True):
        steps = rank.steps[is_planned]
        members.append(plan_rank_steps(own, rank.matched, range(steps[0], steps[-1] + 1)))
    if len({member.plan.steps for member in members}) > 1 or not all(len(member.plan.work) for member in members):
        return None
    try:
        replay = JointReplay(plans, members)
    except DeadlockError:
        raise MismatchError("they come in an order in which the ranks would wait for one another for ever") from None
    traced_ms = [rank.member.steps.budget_ms[:, rank.steps[is_planned]].sum(axis=0).mean() for rank in ranks]
    replayed_ms = replay.as_traced_ms(UNCHANGED)
    misfit = _misfit(replayed_ms, traced_ms)
    return Joined(replay, misfit, max(min(traced_ms) - replayed_ms, 0.0) if misfit else 0.0)


def _misfit(replayed_ms: float, traced_ms: Sequence[float]) -> float | None:
    """The ranks' traced steps differ, since they do not start recording at once. Any of them may be the job's."""
    nearest_ms = float(np.clip(replayed_ms, min(traced_ms), max(traced_ms)))
    misfit = share_of(replayed_ms - nearest_ms, nearest_ms)
    return misfit if abs(misfit) > MOST_MISFIT else None


def focused_predictor(joined: Joined, study: Study, *, has_all_ranks: bool) -> Predictor | None:
    """The predictor of the rank in focus, replaying the whole job."""
    if study.plan is None:
        return None
    prior = prior_pace(study.timeline, study.plan)
    signatures = sign_work(study.timeline, study.plan)
    replay = FocusedReplay(joined.replay, study.plan, signatures, prior.pace if study.step.is_true else None)
    if has_all_ranks and joined.shortfall_ms:
        return ShortfallPredictor(study.plan, prior, study.step, replay, joined.shortfall_ms)
    is_rough = not has_all_ranks or joined.misfit is not None
    return Predictor(study.plan, prior, study.step, replay, lacks_ranks=is_rough)
