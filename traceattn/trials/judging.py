"""Turns the runs of a script into rows: did the fix take effect, do the losses agree, and is the step faster?"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from traceattn.causes.registry import FIXES
from traceattn.comparison.compare import compare_summaries
from traceattn.quantities import ms
from traceattn.report.records import Summary
from traceattn.trace.formats.trial import Applied, Observed
from traceattn.trials.drift import Drift, drift_between, judge_drift
from traceattn.trials.effects import EFFECTS
from traceattn.trials.inputs import Check, judge_batches
from traceattn.trials.planning import Candidate
from traceattn.trials.records import BaselineRun, TrialRow, TrialStatus, small_percent
from traceattn.trials.signs import Signs

# A GPU's kernels repeat to 1% between processes, but work on the CPU shares its cores and caches with all else.
CPU_NOISE = 0.05
UNEVEN_SHARE = 0.05  # between the mean step and the median; what a measurement is meant to be good to


@dataclass(frozen=True)
class Run:
    """One start of the script that left a whole recording."""

    summary: Summary
    signs: Signs
    observed: Observed
    trace: str
    other_ranks: tuple[Observed, ...] = ()  # what they observed; `observed` is the first rank's

    @property
    def ranks(self) -> tuple[Observed, ...]:
        return (self.observed, *self.other_ranks)

    @property
    def step_ms(self) -> float:
        return self.summary.step.ms

    @property
    def unqueued_ms(self) -> float | None:
        """The step without its wait for a free core."""
        share = self.observed.queued_share
        return None if share is None else self.step_ms * (1 - share)

    @property
    def peak_memory_mb(self) -> float | None:
        return self.summary.memory.peak_mb

    @property
    def settling_s(self) -> float | None:
        """How much longer the first steps took than as many later ones."""
        first_s = self.observed.first_steps_s
        return None if first_s is None else first_s - self.observed.first_steps * self.step_ms / 1e3


def baseline_run(run: Run, base: Run | None = None) -> BaselineRun:
    """Give `base` for the rerun."""
    drift = drift_between(base.observed, run.observed) if base else None
    return BaselineRun(
        step_ms=run.step_ms,
        noise_ms=run.summary.step.noise_ms,
        peak_memory_mb=run.peak_memory_mb,
        loss_drift=None if drift == float("inf") else drift,
        losses=run.observed.losses,
        trace=run.trace,
    )


def unmeasured_row(
    candidate: Candidate, status: TrialStatus, reason: str, trace: str | None = None, needs_edit: bool = False
) -> TrialRow:
    return TrialRow(
        fix=candidate.name,
        status=status,
        predicted_ms=candidate.predicted_ms,
        reason=reason,
        needs_edit=needs_edit or candidate.needs_edit,
        lines=candidate.lines,
        trace=trace,
    )


def judge(candidate: Candidate, base: Run, rerun: Run | None, run: Run, masks: Check | None = None) -> TrialRow:
    """Give the check of the `masks` for a fix that drops some."""
    applied = {fix: run.observed.applied.get(fix, Applied()) for fix in candidate.fixes}
    idle = [fix for fix in candidate.fixes if not _took_effect(fix, applied[fix], base.signs, run.signs)]
    obstacles = {fix: applied[fix].obstacle or "the trace shows no sign of it" for fix in idle}
    if len(candidate.fixes) == 1 and idle:
        return unmeasured_row(candidate, "not-applicable", obstacles[idle[0]], run.trace, applied[idle[0]].needs_edit)
    notes = [f"{fix} took no effect here: {obstacle}" for fix, obstacle in obstacles.items()]
    if len(idle) == len(candidate.fixes):
        return unmeasured_row(candidate, "not-applicable", "; ".join(notes), run.trace)
    notes += filter(None, (EFFECTS[fix].caveat(run.signs) for fix in candidate.fixes if fix not in idle))
    notes += filter(None, [_doubt_about_steps(run)])
    # A CUDA graph can hide a fix's effect, so there its line stays.
    needed = [fix for fix in candidate.fixes if fix not in idle or not run.signs.shows_ops]

    drift = _drift(candidate.fixes, base, rerun, run)
    batches = _batches(base, rerun, run) if any(EFFECTS[fix].changes_loading for fix in needed) else None
    checks = (
        batches.note if batches else None,
        _why_losses_do_not_agree(drift, base.observed),
        masks.note if masks else None,
    )
    notes = [*filter(None, checks), *notes]
    speed = _speed(base, rerun or base, run)
    if speed != "same" and _is_due_to_contention(speed, base, rerun or base, run):
        speed = "same"
        notes.append("the difference is time spent waiting for a free core, so stop other work on this machine")
    return TrialRow(
        fix=candidate.name,
        status="changes-loss" if drift.check == "differ" or (batches and batches.check == "differ") else speed,
        predicted_ms=candidate.predicted_ms,
        step_ms=run.step_ms,
        noise_ms=run.summary.step.noise_ms,
        speedup=base.step_ms / run.step_ms,
        peak_memory_mb=run.peak_memory_mb,
        one_off_s=_one_off_s(rerun or base, run),
        loss_check=drift.check,
        loss_drift=drift.share,
        loss_tolerance=drift.tolerance,
        batch_check=batches.check if batches else None,
        reason="; ".join(notes) or None,
        lines=tuple(line for fix in needed for line in _lines(fix, applied[fix])),
        losses=run.observed.losses,
        trace=run.trace,
    )


def _drift(fixes: Sequence[str], base: Run, rerun: Run | None, run: Run) -> Drift:
    rounds = {EFFECTS[fix].rounds for fix in fixes}
    # The compiler fuses other ops once it has nothing to recompute.
    changes_model = "model" in rounds or ("no-recompute" in fixes and base.signs.compiled_graphs > 0)
    precisions: set[str | None] = set()
    if changes_model:
        precisions = {*base.signs.products, *run.signs.products, *fixes}
        if base.signs.on_gpu and base.signs.channels_first_convolutions + base.signs.channels_last_convolutions:
            precisions.add("tf32")  # cuDNN uses it for fp32 convolutions unless it is told not to.
    elif "weights" in rounds:
        precisions = {"fp32", *(base.signs.weight_dtypes or base.signs.products)}
    return judge_drift(
        base.observed,
        rerun.observed if rerun else None,
        run.observed,
        precisions,
        keeps_dropout=not changes_model,
        on_gpu=base.signs.on_gpu,
    )


def _batches(base: Run, rerun: Run | None, run: Run) -> Check:
    """The worst of the ranks."""
    reruns = dict(enumerate(rerun.ranks)) if rerun else {}
    pairs = enumerate(zip(base.ranks, run.ranks, strict=False))
    checks = [judge_batches(old, reruns.get(rank), new) for rank, (old, new) in pairs]
    return next((check for check in checks if check.check == "differ"), checks[0])


def _doubt_about_steps(run: Run) -> str | None:
    """The mean stays the measure even so, since slow steps that recur, as with a loader, are part of the training."""
    if run.signs.is_unsettled:
        return "its steps never settled, as it went on compiling or its loader was running down"
    median_ms = statistics.median(run.summary.step.samples_ms or [run.step_ms])
    if run.step_ms > (1 + UNEVEN_SHARE) * median_ms:
        return f"a few slow steps raise the mean; the median is {ms(median_ms)}"
    return None


def _lines(fix: str, applied: Applied) -> tuple[str, ...]:
    return (applied.line,) if applied.line else FIXES[fix].lines


def _took_effect(fix: str, applied: Applied, base: Signs, new: Signs) -> bool:
    if fix == "no-data-wait" and applied.line is None:
        return False  # A trace shows that there are workers, but not how many.
    if EFFECTS[fix].shown(base, new):
        return True
    # In a CUDA graph only the kernels show, and these fixes change those of the matmuls or convolutions.
    return not new.shows_ops and fix in ("bf16", "channels-last") and new.product_kernels != base.product_kernels


def _speed(base: Run, rerun: Run, run: Run) -> TrialStatus:
    """A change counts only if it is beyond the noise from both runs of the baseline."""
    margin_ms = compare_summaries(base.summary, run.summary).noise.margin_ms
    if not base.signs.on_gpu:
        margin_ms = max(margin_ms, CPU_NOISE * base.step_ms)
    if run.step_ms < min(base.step_ms, rerun.step_ms) - margin_ms:
        return "faster"
    return "slower" if run.step_ms > max(base.step_ms, rerun.step_ms) + margin_ms else "same"


def _is_due_to_contention(speed: TrialStatus, base: Run, rerun: Run, run: Run) -> bool:
    """Whether the change is gone once each run's wait for a core is taken off. A GPU works on during such a wait."""
    base_ms, rerun_ms, run_ms = base.unqueued_ms, rerun.unqueued_ms, run.unqueued_ms
    if base.signs.on_gpu or base_ms is None or rerun_ms is None or run_ms is None:
        return False
    margin_ms = CPU_NOISE * base_ms
    if speed == "faster":
        return run_ms >= min(base_ms, rerun_ms) - margin_ms
    return run_ms <= max(base_ms, rerun_ms) + margin_ms


def _one_off_s(plain: Run, run: Run) -> float | None:
    if plain.settling_s is None or run.settling_s is None:
        return None
    return max(0.0, run.settling_s - plain.settling_s)


def _why_losses_do_not_agree(drift: Drift, base: Observed) -> str | None:
    what = "the losses" if base.losses else "the model's outputs"
    where = f", from loss {drift.at} on" if base.losses else ""
    share, tolerance = small_percent(drift.share or 0), small_percent(drift.tolerance or 0)
    return {
        None: None,
        "no-losses": "the run showed no loss or output to compare",
        "not-finite": f"{what} are not finite, or not zero where the baseline's are{where}",
        "baseline-not-finite": f"{what} are not all finite with no fix either",
        "too-far": f"{what} differ by up to {share}, where rounding and chance explain {tolerance}{where}",
        "gradual": f"{what} part by degrees, up to {share}{where}, as rounding can make them in a sensitive training",
        "scatter": f"{what} differ by {share}, and two runs with no fix differ too much to judge that",
        "flat": f"{what} vary too little from batch to batch to show a difference",
    }[drift.cause]
