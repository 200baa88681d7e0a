"""Starts the runs of a trial, within the time that it may take."""

import math
import re
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from traceattn.api.loading import load
from traceattn.api.report import advisor_of
from traceattn.api.result import summary_of
from traceattn.causes.registry import FIXES
from traceattn.errors import TraceError
from traceattn.quantities import counted
from traceattn.recorder.options import Progress
from traceattn.recorder.scratch.writes import HeldBack
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.trial.running import Start, remove_earlier_runs, start_script
from traceattn.trials.inputs import Check, judge_masks
from traceattn.trials.records import JOINER
from traceattn.trials.runs import Run
from traceattn.trials.search import StopError
from traceattn.trials.timings import Sample
from traceattn.trials.variants import Variant
from traceattn.waits.step_time import StepTime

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


class Starts:
    """Each run gets a folder that is named after its variant, and a repeat, which is only timed, has a number too."""

    def __init__(self, plan: Plan, minutes: float, hang_s: float | None, say: Progress) -> None:
        self.held_back: HeldBack | None = None  # by all the starts so far
        self.count = 0
        self._folder = plan.folder
        self._plan = plan
        self._minutes = minutes
        self._deadline_s = time.monotonic() + minutes * 60
        self._hang_s = hang_s
        self._say = say
        self._took_s: dict[str, float] = {}  # by the name of the variant, in its latest run
        self._longest_s: dict[str, float] = {}
        self._runs_of: Counter[str] = Counter()
        self._masks: Check | None = None

    def say(self, text: str) -> None:
        self._say(text)

    def baseline(self, original: Variant) -> Run:
        if self._plan.options.overwrite:
            remove_earlier_runs(self._folder, _is_run_name)
        try:
            start = self._start("baseline", original, self._hang_s)
        except StopError as stop:
            if stop.cause != "out-of-time":
                raise (Terminated if stop.cause == "terminated" else KeyboardInterrupt) from None
            raise TraceError(
                f"The script as it is was still running after {counted(self._minutes, 'minute')}, so no fix was tried. "
                "Allow more with --minutes, or take fewer steps with --timed."
            ) from None
        if not start.is_recorded:
            raise ScriptError(start)
        self._plan = start.outcome.plan  # A short script has been given a schedule that fits.
        self._original, self._base = original, _read(start)
        return self._base

    def run(self, variant: Variant, *, is_rerun: bool = False) -> Run | str:
        start = self._start("rerun" if is_rerun else variant.name, variant, self._hang_after_s(variant))
        if not start.is_recorded:
            return f"{start.failure()} (see {start.log})"
        try:
            return _read(start)
        except TraceError as error:
            return f"its trace cannot be used: {error}"

    def time(self, variant: Variant, first: Run) -> Sample | str:
        start = self._start(variant.name, variant, self._hang_after_s(variant), replace(self._plan, times_only=True))
        if not start.step_ms:
            return f"{start.failure()} (see {start.log})"
        return first.sample_of(StepTime(statistics.fmean(start.step_ms), "recorded", start.step_ms), start.ranks[0])

    def has_time_for(self, variants: Sequence[Variant]) -> bool:
        needed_s = sum(self._took_s.get(variant.name, self._longest_s["baseline"]) for variant in variants)
        return time.monotonic() + needed_s <= self._deadline_s

    def check_masks(self) -> Check:
        """Runs the script as it is, once, and times nothing."""
        if self._masks is None:
            skip = MASK_STEPS_FACTOR * self._base.observed.steps
            options = replace(self._plan.options, skip=skip, timed=0, wait=0, warmup=0, active=1, repeat=1)
            plan = replace(self._plan, options=options)
            start = self._start("masks", self._original, self._hang_after_s(self._original), plan)
            failure = Check("unknown", f"its masks could not be read, as {start.failure()} (see {start.log})")
            self._masks = judge_masks(start.ranks) if start.ended_well else failure
        return self._masks

    def _start(self, name: str, variant: Variant, hang_after_s: float | None, plan: Plan | None = None) -> Start:
        self._runs_of[name] += 1
        folder = name if self._runs_of[name] == 1 else f"{name}.{self._runs_of[name]}"
        self._say(f"start {self.count + 1}: {folder}")
        start = start_script(
            variant.command,
            replace(plan or self._plan, folder=self._folder / folder),
            patched=variant.patched,
            variables=variant.variables,
            timeout_s=self._deadline_s - time.monotonic(),
            hang_after_s=hang_after_s,
            start_up_s=self._longest_s.get("baseline", math.inf),
            redraw=name == "rerun",
            read_masks=name == "masks",
            progress=self._say,
        )
        self.count += 1 + start.was_restarted
        self._took_s[name] = start.outcome.wall_s
        self._longest_s[name] = max(self._longest_s.get(name, 0), start.outcome.wall_s)
        if start.outcome.held_back:
            self.held_back = (self.held_back or HeldBack()) | start.outcome.held_back
        stopped = start.outcome.stopped
        if stopped == "interrupted" or stopped == "terminated":
            raise StopError(stopped)
        if stopped and not start.hung_after_s and not (start.is_recorded or start.step_ms):
            raise StopError("out-of-time")
        return start

    def _hang_after_s(self, variant: Variant) -> float:
        # The baseline may have found its compiled code in the disk cache, where a fix has to compile anew.
        compiles = self._base.is_compiled or any(FIXES[fix].compiles for fix in variant.parts)
        usual_s = max(LEAST_HANG_S, HANG_FACTOR * self._longest_s["baseline"])
        return self._hang_s or usual_s + (COMPILE_ALLOWANCE_S if compiles else 0.0)


def _is_run_name(name: str) -> bool:
    name = re.sub(r"\.\d+$", "", name)
    return name in ("baseline", "rerun", "masks") or all(fix in FIXES for fix in name.split(JOINER))


def _read(start: Start) -> Run:
    folder = start.log.parent
    report = load(start.outcome.paths[0] if len(start.outcome.paths) == 1 else folder)
    return Run(summary_of(report), advisor_of(report), start.ranks, str(folder))
