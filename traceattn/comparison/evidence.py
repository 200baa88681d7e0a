"""What two runs show, worked out once for all that is said of them."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from traceattn.comparison import batches, noise, ops, pairing, sides, workload
from traceattn.comparison.records import Basis, CallPair, Noise, OpChange, Run
from traceattn.report.records import Summary

SAME_SPEED_SHARE = 0.03  # attention times closer than this are level


@dataclass(frozen=True)
class Evidence:
    base: Summary
    new: Summary
    basis: Basis

    @cached_property
    def before(self) -> Run:
        return sides.side(self.base, self.basis)

    @cached_property
    def after(self) -> Run:
        return sides.side(self.new, self.basis)

    @cached_property
    def likeness(self) -> workload.Likeness:
        return workload.likeness(self.base, self.new)

    @cached_property
    def lengths_vary(self) -> bool:
        return batches.lengths_vary(self.base) or batches.lengths_vary(self.new)

    @cached_property
    def calls(self) -> tuple[CallPair, ...]:
        return pairing.pair_calls(self.base, self.new, self.likeness)

    @cached_property
    def ops(self) -> tuple[OpChange, ...]:
        return ops.pair_ops(self.base, self.new, by_shape=not self.lengths_vary)

    @cached_property
    def change_ms(self) -> dict[str, float]:
        return {part: self.after.budget_ms[part] - part_ms for part, part_ms in self.before.budget_ms.items()}

    @property
    def step_change_ms(self) -> float:
        return self.after.step_ms - self.before.step_ms

    @property
    def change_elsewhere_ms(self) -> float:
        """Of the step, outside attention."""
        return self.step_change_ms - self.change_ms["attention"]

    @property
    def work_change_elsewhere_ms(self) -> float:
        """Of the work alone, which repeats far better than the waiting."""
        return sum(self.change_ms[part] for part in sides.OWN_WORK if part != "attention")

    @property
    def work_changed(self) -> bool:
        before_ms, after_ms, margin_ms = self.before.work_ms, self.after.work_ms, self.noise.work_margin_ms
        if before_ms is None or after_ms is None or margin_ms is None:
            return False
        return abs(after_ms - before_ms) > margin_ms

    @cached_property
    def attention_ms(self) -> tuple[float, float] | None:
        before_ms, after_ms = self.before.attention_ms, self.after.attention_ms
        if before_ms is None or after_ms is None or not all(map(sides.has_whole_times, (self.base, self.new))):
            return None
        return before_ms, after_ms

    @cached_property
    def noise(self) -> Noise:
        runs = (self.before, self.after)
        step_ms = statistics.fmean(run.step_ms for run in runs)
        work_ms = communication_ms = 0.0
        # Ops on a CPU are as noisy as any host.
        if self.base.time_basis == self.new.time_basis == "device":
            work_ms = statistics.fmean(sum(run.budget_ms[part] for part in sides.OWN_WORK) for run in runs)
            communication_ms = statistics.fmean(run.budget_ms["communication"] for run in runs)
        work_margin_ms = max(noise.BUSY_NOISE, self._luck_of_lengths) * work_ms
        usual_ms = (
            work_margin_ms
            + noise.COMMUNICATION_NOISE * communication_ms
            + noise.WAITING_NOISE[self.basis] * max(step_ms - work_ms - communication_ms, 0)
        )
        samples_ms = [sides.step_samples_ms(summary, self.basis) for summary in (self.base, self.new)]
        is_work_known = all(run.work_ms is not None for run in runs)
        return noise.judge_noise(self.step_change_ms, samples_ms, usual_ms, work_margin_ms if is_work_known else None)

    @cached_property
    def ran_same_kernels(self) -> bool:
        """On every rank, and at the same speed."""

        def kernels(run: Summary) -> set[tuple[object, ...]]:
            return {
                # One backend has kernels for several ranges of lengths.
                (call.backend, call.shape.is_varlen, call.kernel if call.fused and not self.lengths_vary else None)
                for call in run.attention.calls
            }

        same_backends = sides.backends_of(self.base) == sides.backends_of(self.new)
        is_same = same_backends and kernels(self.base) == kernels(self.new)
        return is_same and self._is_attention_within(workload.SAME_KERNEL_SPEED_SHARE)

    @cached_property
    def attention_is_level(self) -> bool:
        if self.ran_same_kernels:
            return True
        # A small saving counts only where the step shows it too.
        is_shown = min(-self.change_ms["attention"], -self.step_change_ms) > self.noise.margin_ms
        return self._is_attention_within(SAME_SPEED_SHARE) and not is_shown

    def _is_attention_within(self, share: float) -> bool:
        if self.attention_ms is None:
            return False
        before_ms, after_ms = self.attention_ms
        return abs(after_ms - before_ms) <= max(share, self._luck_of_lengths) * max(before_ms, after_ms)

    @cached_property
    def _luck_of_lengths(self) -> float:
        """The share by which the runs' work may differ only because each drew other lengths.

        It is measured on attention, which grows fastest with the length.
        """
        # A packed call can hold other lengths in each step under one shape.
        may_differ = self.likeness == "sampled" or (batches.is_packed(self.base) and batches.is_packed(self.new))
        return noise.luck_share(self.base.attention.samples_ms, self.new.attention.samples_ms) if may_differ else 0.0
