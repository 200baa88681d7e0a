"""The step of a whole job, under a scenario."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from traceattn.replay.costs import Edit, Pace, price
from traceattn.replay.joint.courses import Course
from traceattn.replay.joint.edits import Carrier, Signatures, edit_at
from traceattn.replay.joint.evening import without_stragglers
from traceattn.replay.joint.network import Network, rank_delays_ns
from traceattn.replay.joint.rank_plan import RankPlan
from traceattn.replay.plan import Plan
from traceattn.replay.scenarios import Scenario
from traceattn.replay.simulation import repeats_of

NO_STRAGGLER = "no-straggler"


class JointReplay:
    """Raises `DeadlockError` if the ranks cannot run with their collectives matched in this way."""

    def __init__(self, ranks: Sequence[RankPlan], courses: Sequence[Course]) -> None:
        self.ranks, self.courses = ranks, courses
        self._network = Network(courses)
        self._repeats = min(repeats_of(rank.plan) for rank in ranks)

    @cached_property
    def _even_plans(self) -> list[Plan]:
        return without_stragglers([course.plan for course in self.courses])

    def step_ms(self, scenario: Scenario, paces: Sequence[Pace], edits: Sequence[Edit | None]) -> float:
        """With a pace and an edit for each rank."""
        plans = self._even_plans if NO_STRAGGLER in scenario.switches else [course.plan for course in self.courses]
        # The budget has a collective on the host as waiting for other ranks, so either name speeds its transfer.
        host_transfer_share = scenario.remaining("communication") * scenario.remaining("wait_communication")
        delays_ns = [
            part_ns
            for course, plan, pace, edit in zip(self.courses, plans, paces, edits, strict=True)
            for part_ns in rank_delays_ns(course, price(plan, scenario, pace, edit), host_transfer_share)
        ]
        length_ns = self._network.length_ns(np.concatenate(delays_ns), self._repeats)
        return length_ns / (self._repeats * plans[0].steps) / 1e6

    def as_traced_ms(self, scenario: Scenario) -> float:
        """With every host as fast as in its trace."""
        return self.step_ms(scenario, [Pace()] * len(self.ranks), [None] * len(self.ranks))


class FocusedReplay:
    """The joint replay as a predictor calls it: with the pace and the edit of the one rank in focus."""

    def __init__(self, joint: JointReplay, plan: Plan, signatures: Signatures, prior: Pace | None) -> None:
        """`prior` is the focus's own. Without a true step there is none, and all ranks go at one pace."""
        self._joint, self._prior = joint, prior
        self._carrier = Carrier(signatures, plan.work.duration_ns)
        self._sources = [
            None if rank.signatures is None else self._carrier.sources_of(rank.signatures)[course.window]
            for rank, course in zip(joint.ranks, joint.courses, strict=True)
        ]

    def __call__(self, scenario: Scenario, pace: Pace, edit: Edit | None) -> float:
        paces = [self._pace_of(rank.prior.pace, pace) for rank in self._joint.ranks]
        widened = edit and self._carrier.widen(edit)
        edits = [None if widened is None or sources is None else edit_at(widened, sources) for sources in self._sources]
        return self._joint.step_ms(scenario, paces, edits)

    def _pace_of(self, own_prior: Pace, pace: Pace) -> Pace:
        """A rank's pace lies as far from its own prior as the focus's does from its."""
        if self._prior is None:
            return pace
        dispatch = own_prior.dispatch * pace.dispatch / self._prior.dispatch
        data = own_prior.data * pace.data / self._prior.data if self._prior.data else own_prior.data
        return replace(pace, dispatch=dispatch, data=data)
