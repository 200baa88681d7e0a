"""How large each wait is, and which of them is the largest."""

from msgspec import Struct

from traceattn.quantities import share_of
from traceattn.replay.study import Study
from traceattn.waits.parts import Wait

# Shares of the step; chosen, not measured.
NOTABLE_SHARE = 0.02
ALWAYS_ADVISED_SHARE = 0.05  # the largest wait is advice from here on, even if it may be the profiler's doing

# Of a wait. A finding's gain is for all of the wait, so one culprit stands for it only if it causes nearly all.
NEARLY_ALL = 0.9
MAX_LISTED = 2  # culprits in the text of a finding, where no one stands for all


class WaitSizes(Struct, frozen=True):
    """Per step: without the profiler where the true step is known, and else as traced. HOST is without STALL here."""

    ms: dict[Wait, float]
    step_ms: float

    def exceeds(self, wait: Wait, share: float = NOTABLE_SHARE) -> bool:
        return self.ms[wait] > share * self.step_ms

    @property
    def largest(self) -> Wait:
        return max(self.ms, key=self.ms.__getitem__)

    def must_be_advised(self, wait: Wait) -> bool:
        return wait == self.largest and self.exceeds(wait, ALWAYS_ADVISED_SHARE)


def wait_sizes(study: Study) -> WaitSizes:
    budget_ms, idle, per_step_ms = study.true_budget_ms or study.budget_ms, study.idle, study.timeline.per_step_ms
    host_ms, stalled_ms = budget_ms["wait_host"], per_step_ms(idle.stalled_ns.sum())
    profiler_share = share_of(per_step_ms(idle.profiler_ns.sum()), study.budget_ms["wait_host"] - stalled_ms)
    # The profiler costs per event, so it hardly lengthens a stall: what it added to the host's part was dispatch.
    stalled_ms = min(stalled_ms, host_ms)
    sizes_ms: dict[Wait, float] = {
        Wait.SYNC: budget_ms["wait_sync"],
        Wait.DATA: budget_ms["wait_data"],
        Wait.STALL: stalled_ms,
        Wait.HOST: (host_ms - stalled_ms) * (1 - profiler_share),
        Wait.COMPILE: budget_ms["wait_compile"],
        Wait.ALLOCATOR: budget_ms["wait_allocator"],
        Wait.COMMUNICATION: budget_ms["communication"] + budget_ms["wait_communication"],
        Wait.TRANSFER: study.exposed_transfer_ms,
    }
    return WaitSizes(sizes_ms, study.step.ms)
