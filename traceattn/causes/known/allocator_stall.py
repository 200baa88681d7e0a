"""The allocator asking the driver for memory in warm steps."""

import math

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.quantities import counted, ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.summary import allocator_calls


class AllocatorStall(Cause[Match]):
    """After warm-up, torch's allocator should have all the memory that a step needs. Calls of `cudaMalloc` or
    `cudaFree` in a step mean changing shapes, or that memory is running short."""

    name = code = "allocator-stall"
    is_fix, speedups = False, {"wait_allocator": math.inf}
    removes_waiting, may_be_the_profilers = True, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        sizes = wait_sizes(step.study)
        return [Match(is_advised=sizes.exceeds(Wait.ALLOCATOR), is_largest_wait=sizes.must_be_advised(Wait.ALLOCATOR))]

    def describe(self, match: Match, study: Study) -> Words:
        counts, location = allocator_calls(study)
        calls = " and ".join(f"{counted(count, 'call')} of {name}" for name, count in counts.items()) or "the allocator"
        where = f", in {location.text}" if location.text else ""
        cause = "changing shapes, empty_cache() or memory running short"
        if "Host" in next(iter(counts), ""):
            cause = "that host memory is pinned anew in each step, where one buffer could be kept"
        waiting_ms = wait_sizes(study).ms[Wait.ALLOCATOR]
        return Words(
            title=f"Stop the calls of {' and '.join(list(counts)[:2]) or 'the allocator'} in the step",
            evidence=f"The step waits {ms(waiting_ms)} for {calls}{where}. After warm-up that means {cause}.",
            table="waits",
            where={"cause": ("wait_allocator",)},
        )
