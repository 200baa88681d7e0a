"""The step of a whole job after a change."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np

from traceattn.replay.costs import Pace, busy_ms, price
from traceattn.replay.edits import UNCHANGED, Edit, Edits
from traceattn.replay.joint.edits import Carrier, Signatures, pieces_at
from traceattn.replay.joint.network import Network, rank_delays_ns
from traceattn.replay.joint.no_straggler import without_stragglers
from traceattn.replay.joint.rank_steps import RankPlan, RankSteps
from traceattn.replay.pacing import Prior
from traceattn.replay.plan import Plan
from traceattn.replay.prediction import Outcome, Prediction, Predictor, Replay, make_prediction
from traceattn.replay.simulation import repeats_of
from traceattn.waits.step_time import StepTime


class JointReplay:
    """Raises `DeadlockError` if the ranks cannot run with their collectives matched in this way."""

    def __init__(self, ranks: Sequence[RankPlan], members: Sequence[RankSteps]) -> None:
        self.ranks, self.members = ranks, members
        self._network = Network(members)
        self._repeats = min(repeats_of(rank.plan) for rank in ranks)

    @cached_property
    def _even_plans(self) -> list[Plan]:
        return without_stragglers([member.plan for member in self.members])

    def step_ms(self, edits: Sequence[Edit], paces: Sequence[Pace]) -> float:
        """With an edit and a pace for each rank. The edits differ only in their pieces."""
        plans = self._even_plans if edits[0].evens_ranks else [member.plan for member in self.members]
        # The budget has a collective on the host as waiting for other ranks, so either name speeds its transfer.
        host_transfer_share = edits[0].remaining("communication") * edits[0].remaining("wait_communication")
        delays_ns = [
            part_ns
            for member, plan, pace, edit in zip(self.members, plans, paces, edits, strict=True)
            for part_ns in rank_delays_ns(member, price(plan, edit, pace), host_transfer_share)
        ]
        length_ns = self._network.length_ns(np.concatenate(delays_ns), self._repeats)
        return length_ns / (self._repeats * plans[0].steps) / 1e6

    def as_traced_ms(self, edit: Edit) -> float:
        """With every host as fast as in its trace."""
        return self.step_ms([replace(edit, pieces=None)] * len(self.ranks), [Pace()] * len(self.ranks))


class FocusedReplay:
    """The joint replay as a predictor calls it: with the pace and the edit of the one rank in focus."""

    def __init__(self, joint: JointReplay, plan: Plan, signatures: Signatures, prior: Pace | None) -> None:
        """`prior` is the focus's own. Without a true step there is none, and all ranks go at one pace."""
        self._joint, self._prior = joint, prior
        self._carrier = Carrier(signatures, plan.work.duration_ns)
        self._sources = [
            None if rank.signatures is None else self._carrier.sources_of(rank.signatures)[member.window]
            for rank, member in zip(joint.ranks, joint.members, strict=True)
        ]

    def __call__(self, edit: Edit, pace: Pace) -> float:
        paces = [self._pace_of(rank.prior.pace, pace) for rank in self._joint.ranks]
        widened = edit.pieces and self._carrier.widen(edit.pieces)
        pieces = [None if widened is None or one is None else pieces_at(widened, one) for one in self._sources]
        return self._joint.step_ms([replace(edit, pieces=one) for one in pieces], paces)

    def _pace_of(self, own_prior: Pace, pace: Pace) -> Pace:
        """A rank's pace lies as far from its own prior as the focus's does from its."""
        if self._prior is None:
            return pace
        dispatch = own_prior.dispatch * pace.dispatch / self._prior.dispatch
        data = own_prior.data * pace.data / self._prior.data if self._prior.data else own_prior.data
        return replace(pace, dispatch=dispatch, data=data)


class ShortfallPredictor(Predictor):
    """The time that the replay lacks may stay, or shrink with the transfers and by as much as the GPU's work does."""

    def __init__(self, plan: Plan, prior: Prior, step: StepTime, replay: Replay, shortfall_ms: float) -> None:
        super().__init__(plan, prior, step, replay)
        self._shortfall_ms = shortfall_ms

    def predict(self, scenario: str, edits: Edits) -> Prediction:
        pace, edit = self.paces.likeliest, edits.likeliest
        saved_ms = busy_ms(self.plan, UNCHANGED) - busy_ms(self.plan, edit)
        least_left_ms = max(self._shortfall_ms * edit.remaining("communication") - saved_ms, 0)
        if edit.evens_ranks:
            least_left_ms = 0  # all of it may be waiting for the straggler
        before_ms, after_ms = self.unchanged_ms(pace) + self._shortfall_ms, self.replay(edit, pace)
        outcomes = [
            Outcome(self.step.ms, (after_ms + left_ms) / before_ms) for left_ms in (self._shortfall_ms, least_left_ms)
        ]
        return _widened(super().predict(scenario, edits), make_prediction(scenario, self.step, outcomes))


def _widened(prediction: Prediction, other: Prediction) -> Prediction:
    """With a range that holds the other's too."""
    ends = {"step_low_ms": min, "step_high_ms": max, "gain_low": min, "gain_high": max}
    return msgspec.structs.replace(
        prediction, **{end: outer(getattr(prediction, end), getattr(other, end)) for end, outer in ends.items()}
    )
