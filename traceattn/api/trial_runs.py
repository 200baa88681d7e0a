"""The order of the runs that `try` makes, and the time that each may take."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from traceattn.api.loading import load
from traceattn.api.report import Report, study_of
from traceattn.api.result import summary_of
from traceattn.causes.registry import FIXES
from traceattn.errors import TraceError
from traceattn.quantities import counted, ms
from traceattn.recorder.options import Progress
from traceattn.recorder.scratch.writes import HeldBack
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.trial.running import Start, remove_earlier_runs, start_script
from traceattn.trials.inputs import Check, judge_masks
from traceattn.trials.judging import Run, judge, unmeasured_row
from traceattn.trials.planning import MOST_ADVISED, Candidate, Fixes, Planner
from traceattn.trials.records import JOINER, StopCause, TrialRow, TrialSummary
from traceattn.trials.signs import read_signs
from traceattn.trials.summarising import summarise_trials

# A run has hung once it finishes no step for this many times as long as the whole baseline took.
HANG_FACTOR = 3
LEAST_HANG_S = 60.0
COMPILE_ALLOWANCE_S = 600.0  # Models of a few layers took up to 140 s to compile.
# The masks are read for this many times the baseline's steps, since a run with a fix may take more to settle.
MASK_STEPS_FACTOR = 2


class ScriptError(TraceError):
    """The script failed with no fix applied."""

    def __init__(self, start: Start) -> None:
        super().__init__(f"With no fix applied, {start.failure()}. Its whole output is in {start.log}.")
        self.output = start.output()
        self.exit_code = None if start.hung_after_s else start.outcome.exit_code


class Terminated(KeyboardInterrupt):
    """SIGTERM came before the baseline was recorded, so there is no result."""


class _Stop(Exception):
    def __init__(self, cause: StopCause) -> None:
        self.cause = cause


class Trials:
    """Runs the baseline, the baseline again, each fix, and the winners together."""

    def __init__(
        self,
        command: Sequence[str],
        plan: Plan,
        minutes: float,
        hang_s: float | None,
        say: Progress,
    ) -> None:
        self._command = command
        self._folder = plan.folder
        self._plan = plan
        self.held_back: HeldBack | None = None  # by all the starts so far
        self._minutes = minutes
        self._deadline_s = time.monotonic() + minutes * 60
        self._hang_s = hang_s
        self._say = say
        self._starts = 0
        self._script_compiles = False
        self._took_s: dict[str, float] = {}  # by the name of the run
        self._rerun: Run | None = None
        self._rerun_failure: str | None = None
        self._rows: list[TrialRow] = []
        self._masks: Check | None = None

    def run(self, script: str, chosen: Sequence[Fixes] | None) -> TrialSummary:
        most = 2 + (MOST_ADVISED + 1 if chosen is None else len(chosen) + (len(chosen) > 1))
        most += chosen is None or any("is-causal" in fixes for fixes in chosen)
        self._say(
            "The script will be started twice as it is, once for each fix (twice for is-causal), and once for the "
            f"winners together: at most {most} times (unless it runs out of steps), and for at most "
            f"{counted(self._minutes, 'minute')}."
        )
        if self._plan.options.overwrite:
            remove_earlier_runs(self._folder, _is_run_name)
        base, report = self._baseline()
        planner = Planner(base.summary, base.signs, report.what_if)
        candidates = planner.candidates(chosen)
        self._rows = [unmeasured_row(one, "not-applicable", one.obstacle) for one in candidates if one.obstacle]
        waiting = [one for one in candidates if not one.obstacle]
        stopped: StopCause | None = None
        try:
            if waiting:
                self._announce(base, waiting)
                self._run_again()
                self._run_each(base, planner, waiting)
        except _Stop as stop:
            stopped = stop.cause
        except KeyboardInterrupt:
            stopped = "interrupted"
        untried = [one for one in waiting if all(row.fix != one.name for row in self._rows)]
        rows = sorted(self._rows, key=lambda row: row.step_ms is None)
        stopped = stopped or ("out-of-time" if untried else None)
        return summarise_trials(script, base, self._rerun, self._rerun_failure, rows, untried, stopped, self._starts)

    def _baseline(self) -> tuple[Run, Report]:
        try:
            start = self._start("baseline", (), self._hang_s)
        except _Stop as stop:
            if stop.cause != "out-of-time":
                raise (Terminated if stop.cause == "terminated" else KeyboardInterrupt) from None
            raise TraceError(
                f"The script as it is was still running after {counted(self._minutes, 'minute')}, so no fix was tried. "
                "Allow more with --minutes, or take fewer steps with --timed."
            ) from None
        if not start.is_recorded:
            raise ScriptError(start)
        self._plan = start.outcome.plan  # A short script has been given a schedule that fits.
        base, report = _read(start)
        # The baseline may have found its compiled code in the disk cache, where a fix has to compile anew.
        self._script_compiles = base.signs.compiled_graphs > 0
        return base, report

    def _announce(self, base: Run, waiting: Sequence[Candidate]) -> None:
        count = 1 + len(waiting) + any("is-causal" in one.fixes for one in waiting)
        starts = f"up to {count} more times" + (", and once more if several win" if len(waiting) > 1 else "")
        names = ", ".join(one.name for one in waiting)
        self._say(f"baseline: {ms(base.step_ms)} a step. To try {names}, the script will be started {starts}.")

    def _run_again(self) -> None:
        start = self._start("rerun", (), self._hang_after_s(()))
        if start.is_recorded:
            self._rerun, _ = _read(start)
            self._say(f"rerun: {ms(self._rerun.step_ms)} a step")
        else:
            self._rerun_failure = start.failure()
            self._say(f"rerun: {self._rerun_failure}")

    def _run_each(self, base: Run, planner: Planner, waiting: list[Candidate]) -> None:
        """Adds the winners' combination to `waiting`, and keeps time for it."""
        for candidate in waiting:
            winners_s = [self._took_s[row.fix] for row in self._rows if row.status == "faster"]
            kept_s = max(winners_s) if planner.combination(self._rows) else 0.0
            if self._deadline_s - time.monotonic() < min(self._took_s.values()) + kept_s:
                break
            self._try(base, candidate)
        if together := planner.combination(self._rows):
            waiting.append(together)
            self._try(base, together)

    def _try(self, base: Run, candidate: Candidate) -> None:
        row = self._measure(base, candidate)
        self._rows.append(row)
        self._say(f"{row.fix}: {row.status}, " + (f"{ms(row.step_ms)} a step" if row.step_ms else f"as {row.reason}"))

    def _measure(self, base: Run, candidate: Candidate) -> TrialRow:
        masks = self._read_masks(base) if "is-causal" in candidate.fixes else None
        if masks and masks.check != "agree":
            return unmeasured_row(candidate, "not-applicable" if masks.check == "differ" else "failed", masks.note)
        start = self._start(candidate.name, candidate.fixes, self._hang_after_s(candidate.fixes))
        if not start.is_recorded:
            return unmeasured_row(candidate, "failed", f"{start.failure()} (see {start.log})")
        try:
            return judge(candidate, base, self._rerun, _read(start)[0], masks)
        except TraceError as error:
            return unmeasured_row(candidate, "failed", f"its trace cannot be used: {error}")

    def _read_masks(self, base: Run) -> Check:
        """Runs the script as it is, once, and times nothing."""
        if self._masks is None:
            skip = MASK_STEPS_FACTOR * base.observed.steps
            options = replace(self._plan.options, skip=skip, timed=0, wait=0, warmup=0, active=1, repeat=1)
            start = self._start("masks", (), self._hang_after_s(()), replace(self._plan, options=options))
            failure = Check("unknown", f"its masks could not be read, as {start.failure()} (see {start.log})")
            self._masks = judge_masks(start.ranks) if start.ended_well else failure
        return self._masks

    def _start(self, name: str, fixes: Fixes, hang_after_s: float | None, plan: Plan | None = None) -> Start:
        self._say(f"start {self._starts + 1}: {name}")
        start = start_script(
            self._command,
            replace(plan or self._plan, folder=self._folder / name),
            fixes,
            timeout_s=self._deadline_s - time.monotonic(),
            hang_after_s=hang_after_s,
            start_up_s=self._took_s.get("baseline", math.inf),
            redraw=name == "rerun",
            read_masks=name == "masks",
            progress=self._say,
        )
        self._starts += 1 + start.was_restarted
        self._took_s[name] = start.outcome.wall_s
        if start.outcome.held_back:
            self.held_back = (self.held_back or HeldBack()) | start.outcome.held_back
        stopped = start.outcome.stopped
        if stopped == "interrupted" or stopped == "terminated":
            raise _Stop(stopped)
        if stopped and not start.hung_after_s and not start.is_recorded:
            raise _Stop("out-of-time")
        return start

    def _hang_after_s(self, fixes: Fixes) -> float:
        compiles = "compile" in fixes or "graphs" in fixes or self._script_compiles
        usual_s = max(LEAST_HANG_S, HANG_FACTOR * self._took_s["baseline"])
        return self._hang_s or usual_s + (COMPILE_ALLOWANCE_S if compiles else 0.0)


def _is_run_name(name: str) -> bool:
    return name in ("baseline", "rerun", "masks") or all(fix in FIXES for fix in name.split(JOINER))


def _read(start: Start) -> tuple[Run, Report]:
    folder = start.log.parent
    report = load(start.outcome.paths[0] if len(start.outcome.paths) == 1 else folder)
    return Run(
        summary_of(report),
        read_signs(study_of(report), summary_of(report)),
        start.ranks[0],
        str(folder),
        start.ranks[1:],
    ), report
