"""Launches that wait for their own kernel."""

import numpy as np

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.patches import Patch, SetVariable
from traceattn.causes.sources import Sources
from traceattn.quantities import counted
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study


class AsyncLaunch(Cause[Match]):
    """With `CUDA_LAUNCH_BLOCKING=1` every launch waits for its kernel, so the host and the GPU never work at once.
    Trainer's `full_determinism=True` sets it too. Keep it for debugging."""

    name, code = "async-launch", "launch-blocking"
    lines = ("unset CUDA_LAUNCH_BLOCKING",)
    removes_waiting, comes_first, rounds = True, True, "nothing"
    explains = ("no-sync", "graphs", "reduce-overhead", "between-graphs")

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        if not step.study.host.blocks.is_blocking_launch.any():
            return Absent("no launch waits for its kernel")
        return [Match()]

    def price(self, match: Match, step: EditableStep) -> None:
        step.edit = step.edit.unblocking("launch")

    def describe(self, match: Match, study: Study) -> Words:
        count = np.count_nonzero(study.host.blocks.is_blocking_launch) / study.timeline.steps
        return Words(
            title="Unset CUDA_LAUNCH_BLOCKING, which makes every launch wait for its kernel",
            evidence=f"{counted(count, 'launch', 'launches')} per step return only when their kernel has ended, so the "
            "host and the GPU never work at once. That is what CUDA_LAUNCH_BLOCKING=1 does; keep it for debugging.",
            lines=self.lines,
            table="waits",
            where={"cause": ("wait_host",)},
        )

    def patch(self, match: Match, sources: Sources) -> Patch:
        if sources.framework_values.get("full_determinism"):
            return Patch(
                sources.set_in_framework({"full_determinism": "False"}), "runs would no longer repeat to the bit"
            )
        own = sources.assignments_to("['CUDA_LAUNCH_BLOCKING']")
        return Patch(
            [one for line in own for one in sources.delete_statement(line)]
            or [SetVariable("CUDA_LAUNCH_BLOCKING", "0")]
        )
