"""What one run of a variant shows: whether its fixes took effect, and whether the training is still the same."""

import statistics
from collections.abc import Sequence

import msgspec

from traceattn.causes.cause import WorkMatch
from traceattn.causes.registry import FIXES
from traceattn.quantities import ms
from traceattn.trace.formats.trial import Observed
from traceattn.trials.drift import Drift, drift_between, judge_drift
from traceattn.trials.inputs import Check, judge_batches
from traceattn.trials.records import BaselineRun, TrialRow, TrialStatus, small_percent
from traceattn.trials.runs import Run
from traceattn.trials.variants import Variant

UNEVEN_SHARE = 0.05  # between the mean step and the median; what a measurement is meant to be good to


def baseline_run(run: Run, base: Run | None = None) -> BaselineRun:
    """Give `base` for the rerun."""
    drift = drift_between(base.observed, run.observed) if base else None
    return BaselineRun(
        step_ms=run.step_ms,
        noise_ms=run.summary.step.noise_ms,
        peak_memory_mb=run.summary.memory.peak_mb,
        loss_drift=None if drift == float("inf") else drift,
        losses=run.observed.losses,
        trace=run.trace,
    )


def unmeasured_row(fix: str, status: TrialStatus, reason: str, trace: str | None = None) -> TrialRow:
    return TrialRow(fix=fix, status=status, reason=reason, trace=trace)


def took_effect(fix: str, before: Run, after: Run) -> bool:
    """The cause no longer shows, or shows in less of the work. A wait can shrink and stay, so only its time tells."""
    amounts = [
        [match.launches for match in run.matches(fix) if isinstance(match, WorkMatch)] for run in (before, after)
    ]
    return not all(amounts) or sum(amounts[1]) < sum(amounts[0])


def judge(variant: Variant, base: Run, rerun: Run | None, run: Run, notes: Sequence[str]) -> TrialRow:
    """A row whose status is `changes-loss`, or else `same` until its speed is settled."""
    fixes = list(variant.parts)
    drift = _drift(fixes, base, rerun, run)
    batches = _batches(base, rerun, run) if any(FIXES[fix].changes_loading for fix in fixes) else None
    checks = (batches.note if batches else None, _why_losses_do_not_agree(drift, base.observed))
    return TrialRow(
        fix=variant.name,
        status="changes-loss" if drift.check == "differ" or (batches and batches.check == "differ") else "same",
        step_ms=run.step_ms,
        noise_ms=run.summary.step.noise_ms,
        speedup=base.step_ms / run.step_ms,
        peak_memory_mb=run.summary.memory.peak_mb,
        one_off_s=_one_off_s(rerun or base, run),
        loss_check=drift.check,
        loss_drift=drift.share,
        loss_tolerance=drift.tolerance,
        batch_check=batches.check if batches else None,
        reason="; ".join(filter(None, (*checks, *notes, _doubt_about_steps(run)))) or None,
        lines=variant.added_lines(),
        losses=run.observed.losses,
        trace=run.trace,
        runs=1,
        patch=variant.diff_text(),
        command=variant.command_text(),
    )


def _drift(fixes: Sequence[str], base: Run, rerun: Run | None, run: Run) -> Drift:
    rounds = {FIXES[fix].rounds for fix in fixes}
    # The compiler fuses other ops once the model's ops have changed in any way.
    changes_model = "model" in rounds or (base.is_compiled and any(not FIXES[fix].removes_waiting for fix in fixes))
    precisions: set[str | None] = set()
    if changes_model:
        precisions = {*base.product_dtypes, *run.product_dtypes, *fixes}
    elif "weights" in rounds:
        precisions = {"fp32", *({one.dtype for one in base.recording.parameters} or base.product_dtypes)}
    old, again, new = base.observed, rerun.observed if rerun else None, run.observed
    if _passes_of_first_step(old) != _passes_of_first_step(new):
        old, again, new = _summed_by_step(old), _summed_by_step(again) if again else None, _summed_by_step(new)
    return judge_drift(old, again, new, precisions, keeps_dropout=not changes_model, on_gpu=base.on_gpu)


def _passes_of_first_step(observed: Observed) -> int:
    return observed.loss_steps.count(observed.loss_steps[0]) if observed.loss_steps else 0


def _summed_by_step(observed: Observed) -> Observed:
    """The passes that are accumulated share out one loss, so with other micro-batches only the sums can agree."""
    by_step: dict[int, list[float | None]] = {}
    for step, loss in zip(observed.loss_steps, observed.losses, strict=False):
        by_step.setdefault(step, []).append(loss)
    sums = (None if None in losses else sum(filter(None, losses)) for losses in by_step.values())
    return msgspec.structs.replace(observed, losses=tuple(sums))


def _batches(base: Run, rerun: Run | None, run: Run) -> Check:
    """The worst of the ranks."""
    reruns = dict(enumerate(rerun.ranks)) if rerun else {}
    pairs = enumerate(zip(base.ranks, run.ranks, strict=False))
    checks = [judge_batches(old, reruns.get(rank), new) for rank, (old, new) in pairs]
    return next((check for check in checks if check.check == "differ"), checks[0])


def _doubt_about_steps(run: Run) -> str | None:
    """The mean stays the measure even so, since slow steps that recur, as with a loader, are part of the training."""
    if run.recording.unsettled:
        return "its steps never settled, as it went on compiling or its loader was running down"
    median_ms = statistics.median(run.summary.step.samples_ms or [run.step_ms])
    if run.step_ms > (1 + UNEVEN_SHARE) * median_ms:
        return f"a few slow steps raise the mean; the median is {ms(median_ms)}"
    return None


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
