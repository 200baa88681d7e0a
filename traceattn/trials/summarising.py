"""The answer that all the rows add up to."""

from collections.abc import Iterator, Sequence

from traceattn.causes.finding import Finding
from traceattn.quantities import counted, ms, percent, times
from traceattn.trials.drift import MOST_TELLING_TOLERANCE, RERUN_FACTOR
from traceattn.trials.judging import Run, baseline_run
from traceattn.trials.planning import Candidate
from traceattn.trials.records import JOINER, BaselineRun, StopCause, TrialRow, TrialSummary, Untried

# Host-bound steps differ by about 5% between processes. Twice that is no longer usual.
UNSTEADY_SHARE = 0.1
_NO_DOUBT_HERE = ("no-device-events",)  # A step on the CPU is timed as truly as one on a GPU.


def summarise_trials(
    script: str,
    base: Run,
    rerun: Run | None,
    rerun_failure: str | None,
    rows: Sequence[TrialRow],
    untried: Sequence[Candidate],
    stopped: StopCause | None,
    starts: int,
) -> TrialSummary:
    winners = [row for row in rows if row.status == "faster"]
    best = min(winners, key=lambda row: row.step_ms or float("inf"), default=None)
    baseline, second = baseline_run(base), baseline_run(rerun, base) if rerun else None
    verdict = _win(best, base) if best else _no_win(rows, untried, base)
    return TrialSummary(
        verdict=verdict,
        script=script,
        device=base.summary.environment.device,
        best=best.fix if best else None,
        lines=best.lines if best else (),
        baseline=baseline,
        rerun=second,
        trials=tuple(rows),
        untried=tuple(Untried(fix=one.name, predicted_ms=one.predicted_ms) for one in untried),
        stopped=stopped,
        starts=starts,
        findings=(
            *_stop_doubts(stopped, untried),
            *_rerun_doubts(baseline, second, rerun_failure),
            *(one for one in base.summary.findings if one.kind == "doubt" and one.code not in _NO_DOUBT_HERE),
        ),
    )


def _win(best: TrialRow, base: Run) -> str:
    assert best.step_ms is not None and best.speedup is not None
    compared = "outputs" if base.observed.outputs else "losses"
    losses = f"{compared} agree" if best.loss_check == "agree" else f"{compared} could not be compared, so check them"
    if best.batch_check == "unknown":
        losses += ", but the batches were not compared across an epoch's border, so check them"
    lines = "this line" if len(best.lines) == 1 else f"these {len(best.lines)} lines"
    return (
        f"{best.fix.replace(JOINER, f' {JOINER} ')}: {ms(base.step_ms)} to {ms(best.step_ms)} ({times(best.speedup)}), "
        f"measured; {losses}; add {lines}."
    )


def _no_win(rows: Sequence[TrialRow], untried: Sequence[Candidate], base: Run) -> str:
    step = f"The step takes {ms(base.step_ms)}"
    if not rows and not untried:
        return f"{step}, and the report advises no fix. To try one all the same, name it with --fix."
    if all(row.step_ms is None for row in rows):
        return f"{step}. No fix was measured."
    if changers := [row.fix for row in rows if row.status == "changes-loss"]:
        names = " and with ".join(changers)
        return f"{step}. No fix made it faster and kept the losses and batches, which changed with {names}."
    return f"{step}. No fix that was measured made it faster beyond noise."


def _stop_doubts(stopped: StopCause | None, untried: Sequence[Candidate]) -> Iterator[Finding]:
    if untried:
        cause = "The time ran out" if stopped == "out-of-time" else "The trials were interrupted"
        remedy = " Allow more with --minutes." if stopped == "out-of-time" else ""
        names = ", ".join(one.name for one in untried)
        text = f"{cause}, with {counted(len(untried), 'fix', 'fixes')} left to try: {names}.{remedy}"
        yield Finding(code="untried", kind="doubt", text=text)


def _rerun_doubts(base: BaselineRun, rerun: BaselineRun | None, failure: str | None) -> Iterator[Finding]:
    if failure:
        text = (
            f"The script failed when it was started a second time, with no fix ({failure}). If it resumes from files "
            "that it wrote, or refuses to replace them, switch that off."
        )
        yield Finding(code="rerun-failed", kind="doubt", text=text)
    if rerun is None:
        return
    if abs(rerun.step_ms - base.step_ms) > UNSTEADY_SHARE * base.step_ms:
        text = (
            f"Two runs with no fix took {ms(base.step_ms)} and {ms(rerun.step_ms)} a step, so the speed-ups are rough. "
            "Stop other work on this machine, or time more steps with --timed."
        )
        yield Finding(code="unsteady", kind="doubt", text=text)
    if rerun.loss_drift is not None and RERUN_FACTOR * rerun.loss_drift > MOST_TELLING_TOLERANCE:
        text = (
            f"Two runs with no fix differ by {percent(rerun.loss_drift)} in their losses, which could hide a "
            "fix's own drift. Give the script and its dataset fixed seeds, and switch off dropout."
        )
        yield Finding(code="losses-vary", kind="doubt", text=text)
