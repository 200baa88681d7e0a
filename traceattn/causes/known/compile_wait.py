"""Compiling that goes on during the training."""

import math

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.summary import largest_compile_kind


class CompileWait(Cause[Match]):
    """The GPU waits while torch.compile compiles again or checks its guards, while cuDNN plans for a new shape, or
    while CUDA graphs are recorded. Changing shapes are the usual reason. The finding says which it is."""

    name = code = "compile-wait"
    is_fix, speedups, removes_waiting = False, {"wait_compile": math.inf}, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        sizes = wait_sizes(step.study)
        return [Match(is_advised=sizes.exceeds(Wait.COMPILE), is_largest_wait=sizes.must_be_advised(Wait.COMPILE))]

    def describe(self, match: Match, study: Study) -> Words:
        kind = largest_compile_kind(study)
        return Words(
            title=kind.title,
            evidence=f"The step waits {ms(wait_sizes(study).ms[Wait.COMPILE])} for {kind.what}. {kind.remedy}",
            table="waits",
            where={"cause": ("wait_compile",)},
        )
