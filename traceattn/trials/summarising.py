"""The answer that all the rows add up to."""

import math
from collections.abc import Iterator, Sequence

import msgspec

from traceattn.causes.finding import Finding
from traceattn.causes.registry import scenario_of
from traceattn.quantities import counted, ms, percent, size, times
from traceattn.trials.drift import MOST_TELLING_TOLERANCE, RERUN_FACTOR
from traceattn.trials.judging import baseline_run
from traceattn.trials.planning import Fixes
from traceattn.trials.records import JOINER, BaselineRun, Part, Proof, StopCause, TrialRow, TrialSummary, Untried
from traceattn.trials.runs import Run
from traceattn.trials.search import Search

# Host-bound steps differ by about 5% between processes. Twice that is no longer usual.
UNSTEADY_SHARE = 0.1
NOTABLE_ONE_OFF_S = 2.0  # less is within what two starts differ by
_NO_DOUBT_HERE = ("no-device-events",)  # A step on the CPU is timed as truly as one on a GPU.


def summarise_trials(script: str, search: Search, starts: int) -> TrialSummary:
    base, best = search.base.run, search.best.variant
    proof = _proof(search)
    is_proven = proof is not None and proof.speedup_low > 1
    rows = sorted(search.rows.values(), key=lambda row: row.step_ms is None)
    if proof and not is_proven:
        rows = [_unconfirmed(row) if row.status == "faster" else row for row in rows]
    baseline, second = baseline_run(base), baseline_run(search.rerun, base) if search.rerun else None
    untried = tuple(
        Untried(fix=JOINER.join(fixes), predicted_ms=_predicted_ms(search, fixes)) for fixes in search.waiting
    )
    summary = TrialSummary(
        verdict=_no_win(rows, untried, base, proof),
        script=script,
        device=base.summary.environment.device,
        best=None,
        lines=(),
        baseline=baseline,
        rerun=second,
        trials=tuple(rows),
        untried=untried,
        stopped=search.stopped,
        starts=starts,
        proof=proof,
        findings=(
            *_stop_doubts(search.stopped, untried, proof),
            *_rerun_doubts(baseline, second, search.rerun_failure),
            *(one for one in base.summary.findings if one.kind == "doubt" and one.code not in _NO_DOUBT_HERE),
        ),
    )
    if proof is None or not is_proven:
        return summary
    return msgspec.structs.replace(
        summary,
        verdict=_win(search.rows[search.best.key], proof, base),
        best=search.rows[search.best.key].fix,
        lines=best.added_lines(),
        patch=best.diff_text(),
        command=best.command_text(),
        parts=_parts(search),
    )


def _predicted_ms(search: Search, fixes: Fixes) -> float | None:
    return search.best.run.advisor.predict(scenario_of(fixes)).step_ms


def _unconfirmed(row: TrialRow) -> TrialRow:
    return msgspec.structs.replace(row, status="same", reason="it seemed faster, but further runs did not confirm that")


def _proof(search: Search) -> Proof | None:
    if not search.best.key:
        return None
    speedup = search.speedup()
    before_ms, after_ms = (search.timings.step_ms(one.key, search.proof_pairs) for one in (search.base, search.best))
    # The first run that compiled had no cache, and the later ones did.
    costs_s = [
        row.one_off_s for key, row in search.rows.items() if key <= search.best.key and row.one_off_s is not None
    ]
    one_off_s = max(costs_s, default=None)
    pays_back = one_off_s is not None and after_ms < before_ms
    return Proof(
        pairs=search.proof_pairs,
        baseline_ms=before_ms,
        step_ms=after_ms,
        speedup=speedup.likeliest,
        speedup_low=speedup.low,
        speedup_high=speedup.high,
        peak_memory_mb=search.best.run.summary.memory.peak_mb,
        one_off_s=one_off_s,
        payback_steps=math.ceil((one_off_s or 0) * 1e3 / (before_ms - after_ms)) if pays_back else None,
    )


def _parts(search: Search) -> tuple[Part, ...]:
    """Fixes that were only measured together share a row."""
    parts, so_far, unmeasured = [], frozenset[str](), list[str]()
    before_ms = search.timings.step_ms(so_far)
    for fix in search.best.variant.parts:
        so_far, unmeasured = so_far | {fix}, [*unmeasured, fix]
        if search.timings.runs(so_far):
            step_ms = search.timings.step_ms(so_far)
            parts.append(
                Part(fix=JOINER.join(unmeasured), before_ms=before_ms, step_ms=step_ms, speedup=before_ms / step_ms)
            )
            before_ms, unmeasured = step_ms, []
    return tuple(parts)


def _win(best: TrialRow, proof: Proof, base: Run) -> str:
    compared = "outputs" if base.observed.outputs else "losses"
    losses = (
        f"The {compared} agree" if best.loss_check == "agree" else f"Check the {compared}, which could not be compared"
    )
    if best.batch_check == "unknown":
        losses += ", but the batches were not compared across an epoch's border, so check them"
    sentences = [
        f"With {best.fix.replace(JOINER, f' {JOINER} ')}, the step is {times(proof.speedup)} as fast "
        f"({_interval(proof)}): {ms(proof.baseline_ms)} became {ms(proof.step_ms)}.",
        f"{losses}.",
    ]
    if (before_mb := base.summary.memory.peak_mb) and proof.peak_memory_mb:
        before, after = size(before_mb * 1e6), size(proof.peak_memory_mb * 1e6)
        sentences.append(
            f"Peak memory stays at {after}." if before == after else f"Peak memory goes from {before} to {after}."
        )
    if proof.one_off_s and proof.one_off_s >= NOTABLE_ONE_OFF_S and proof.payback_steps:
        paid = counted(proof.payback_steps, "step")
        sentences.append(f"It takes {proof.one_off_s:,.0f} s longer to start, which is paid back after {paid}.")
    return " ".join(sentences)


def _interval(proof: Proof) -> str:
    return f"{times(proof.speedup_low)} to {times(proof.speedup_high)}"


def _no_win(rows: Sequence[TrialRow], untried: Sequence[Untried], base: Run, proof: Proof | None) -> str:
    step = f"The step takes {ms(base.step_ms)}"
    if proof:
        return f"{step}. What seemed faster was not confirmed: its speed-up lies anywhere from {_interval(proof)}."
    if not rows and not untried:
        return f"{step}, and the report advises no fix. To try one all the same, name it with --fix."
    if all(row.step_ms is None for row in rows):
        return f"{step}. No fix was measured."
    if changers := [row.fix for row in rows if row.status == "changes-loss"]:
        names = " and with ".join(changers)
        return f"{step}. No fix made it faster and kept the losses and batches, which changed with {names}."
    if unsure := [row for row in rows if not row.settled and (row.speedup or 0) > 1]:
        best = max(unsure, key=lambda row: row.speedup or 0)
        return f"{step}. With {best.fix} it seemed {times(best.speedup or 0)} as fast, but that could not be confirmed."
    return f"{step}. No fix that was measured made it faster beyond noise."


def _stop_doubts(stopped: StopCause | None, untried: Sequence[Untried], proof: Proof | None) -> Iterator[Finding]:
    if proof and not proof.pairs:
        text = "The proof was not run, so the speed-up is from the runs that chose the patch, and may be too high."
        yield Finding(code="unproven", kind="doubt", text=text)
    if untried:
        cause = "The time ran out" if stopped == "out-of-time" else "The trials were interrupted"
        remedy = " Allow more with --minutes." if stopped == "out-of-time" else ""
        names = ", ".join(one.fix for one in untried)
        text = f"{cause}, with {counted(len(untried), 'fix', 'fixes')} left to try: {names}.{remedy}"
        yield Finding(code="untried", kind="doubt", text=text)


def _rerun_doubts(base: BaselineRun, rerun: BaselineRun | None, failure: str | None) -> Iterator[Finding]:
    if failure:
        text = (
            f"The script failed when it was started a second time, with no fix ({failure}). A script that "
            "fails only now and then cannot be measured."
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
