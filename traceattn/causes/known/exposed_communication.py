"""Collectives that no computation hides."""

import math

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import wait_sizes
from traceattn.waits.parts import Wait


class ExposedCommunication(Cause[Match]):
    """The step waits for collectives with nothing beside them. That includes the waiting for slower ranks, so the
    advice on a straggler comes first."""

    name = code = "exposed-communication"
    is_fix, speedups, removes_waiting = False, {"communication": math.inf, "wait_communication": math.inf}, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        sizes = wait_sizes(step.study)
        return [
            Match(
                is_advised=sizes.exceeds(Wait.COMMUNICATION), is_largest_wait=sizes.must_be_advised(Wait.COMMUNICATION)
            )
        ]

    def describe(self, match: Match, study: Study) -> Words:
        return Words(
            title="Hide or shorten the communication that the step waits for",
            evidence=f"{ms(wait_sizes(study).ms[Wait.COMMUNICATION])} of communication is not hidden behind "
            "computation, waiting for slower ranks included. Send less or less often, as with gradient accumulation, "
            "or give each rank more to compute.",
            where={"category": ("communication",)},
        )

    def follows(self, other: Cause, edited: EditableStep) -> bool:
        return other.name in ("no-straggler", "accumulate-locally")
