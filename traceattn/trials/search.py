"""The rounds of a trial: each winner is kept, and the advice for the script with it is tried next. Then the proof."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from traceattn.causes.registry import FIXES
from traceattn.quantities import ms
from traceattn.trials.inputs import Check
from traceattn.trials.judging import judge, took_effect, unmeasured_row
from traceattn.trials.planning import Candidate, Fixes, Planner, advised_fixes
from traceattn.trials.records import JOINER, StopCause, TrialRow, TrialStatus
from traceattn.trials.runs import Run
from traceattn.trials.timings import Sample, Speedup, Timings
from traceattn.trials.variants import Variant

# A smaller change of the step counts as none. Work on the CPU shares its cores and caches with all else.
LEAST_GAIN_ON_GPU, LEAST_GAIN_ON_CPU = 0.01, 0.05
LISTED_BASE_RUNS = 2  # the baseline and the rerun have rows, and their repeats do not
MOST_RUNS = 3  # of one variant, to settle its row
MOST_TRIES = 2  # of one fix, which another can have opened the way for
LEAST_PAIRS, MOST_PAIRS = 2, 5  # of the proof
PROOF_MARGIN_SHARE = 1 / 3  # of the gain: the proof ends once its interval is this narrow on either side


class StopError(Exception):
    def __init__(self, cause: StopCause) -> None:
        self.cause = cause


class Starter(Protocol):
    """Starts the script. Raises StopError when no more may be started."""

    def run(self, variant: Variant, *, is_rerun: bool = False) -> Run | str:
        """The run, or why it failed."""

    def time(self, variant: Variant, first: Run) -> Sample | str:
        """Another run like `first`, which is only timed; or why it failed."""

    def check_masks(self) -> Check: ...

    def has_time_for(self, variants: Sequence[Variant]) -> bool: ...

    def say(self, text: str) -> None: ...


class Measured(NamedTuple):
    variant: Variant
    run: Run

    @property
    def key(self) -> frozenset[str]:
        return frozenset(self.variant.parts)


class Search:
    def __init__(self, base: Run, planner: Planner, starter: Starter) -> None:
        self.base = self.best = Measured(planner.original, base)
        self.rerun: Run | None = None
        self.rerun_failure: str | None = None
        self.rows: dict[frozenset[str], TrialRow] = {}
        self.waiting: list[Fixes] = []
        self.stopped: StopCause | None = None
        self.timings = Timings()
        self.timings.add(self.base.key, base.sample)
        self.proof_pairs = 0
        self._planner, self._starter = planner, starter
        self._measured: dict[frozenset[str], Measured] = {}
        self._least_gain = LEAST_GAIN_ON_GPU if base.on_gpu else LEAST_GAIN_ON_CPU

    def run(self, chosen: Sequence[Fixes] | None) -> None:
        """Whatever stops it, what was found so far stays."""
        try:
            if chosen is None:
                self._follow_advice()
            else:
                self._try_each(chosen)
            self._drop_idle_parts()
            self._prove()
        except StopError as stop:
            self.stopped = stop.cause
        except KeyboardInterrupt:
            self.stopped = "interrupted"

    def _follow_advice(self) -> None:
        tries: Counter[str] = Counter()
        has_won = True
        while has_won:
            most = MOST_TRIES if self.best.run.on_gpu else 1
            fixes = [fix for fix in advised_fixes(self.best.run) if fix not in self.best.key and tries[fix] < most]
            self.waiting, has_won = [(fix,) for fix in fixes], False
            while self.waiting and not has_won:
                (fix,) = self.waiting[0]
                if (row := self._try_next(self.best, was_asked=False)) is None:
                    return
                tries[fix] += 1 if row.status in ("same", "slower") else MOST_TRIES
                if has_won := row.status == "faster":
                    self.best = self._measured[frozenset(row.fix.split(JOINER))]

    def _try_each(self, chosen: Sequence[Fixes]) -> None:
        """Each alone, and then the other winners on top of the best."""
        self.waiting, winners = list(chosen), list[Measured]()
        while self.waiting and (row := self._try_next(self.base, was_asked=True)):
            if row.status == "faster":
                winners.append(self._measured[frozenset(row.fix.split(JOINER))])
                winners.sort(key=lambda winner: self.timings.step_ms(winner.key))
                self.best = winners[0]
        if self.waiting:
            return
        for winner in winners[1:]:
            self.waiting = [tuple(fix for fix in winner.variant.parts if fix not in self.best.key)]
            row = self._try_next(self.best, was_asked=True) if self.waiting[0] else None
            if row and row.status == "faster":
                self.best = self._measured[frozenset(row.fix.split(JOINER))]
        self.waiting = [fixes for fixes in self.waiting if fixes]

    def _try_next(self, on: Measured, *, was_asked: bool) -> TrialRow | None:
        """The first of `waiting`, on top of a variant. None if the time that is left is needed for the proof."""
        candidate = self._planner.candidate(self.waiting[0], on.variant, on.run, was_asked=was_asked)
        if isinstance(candidate, TrialRow):
            row = candidate
            self.rows.setdefault(frozenset(row.fix.split(JOINER)), row)
        elif not self._starter.has_time_for([candidate.variant, *self._proof_runs()]):
            self.stopped = "out-of-time"
            return None
        else:
            row = self._measure(candidate, on)
            self.rows[frozenset(candidate.variant.parts)] = row
        del self.waiting[0]
        outcome = f"{ms(row.step_ms)} a step" if row.step_ms else f"as {row.reason}"
        self._starter.say(f"{row.fix}: {row.status if row.settled else 'unsure'}, {outcome}")
        return row

    def _proof_runs(self) -> list[Variant]:
        return [self.base.variant, self.best.variant] * LEAST_PAIRS if self.best.key else []

    def _measure(self, candidate: Candidate, on: Measured) -> TrialRow:
        row = self._first_run(candidate, on)
        row = replace(row, predicted_ms=candidate.predicted_ms, against=on.variant.name if on.key else None)
        if row.status != "same":
            return row
        new = self._measured[frozenset(candidate.variant.parts)]
        self.rows[new.key] = _with_note(replace(row, settled=False), "it was stopped before its speed was settled")
        status = self._settle(on, new)
        row = self._with_timing(replace(row, status=status or "same"), new)
        if status:
            return row
        why = "its runs vary too much to tell, so stop other work on this machine"
        if self.timings.runs(new.key) < MOST_RUNS:
            why = "it could not be repeated often enough to be sure, so allow more --minutes"
        return _with_note(replace(row, settled=False), why)

    def _first_run(self, candidate: Candidate, on: Measured) -> TrialRow:
        variant, notes = candidate.variant, list(candidate.notes)
        if (key := frozenset(variant.parts)) in self._measured:
            return replace(self.rows[key], status="same")
        if any(FIXES[fix].drops_masks for fix in candidate.fixes):
            masks = self._starter.check_masks()
            if masks.check != "agree":
                return unmeasured_row(
                    variant.name, "not-applicable" if masks.check == "differ" else "failed", masks.note
                )
            notes.append(masks.note)
        self._run_again()
        run = self._starter.run(variant)
        if isinstance(run, str):
            return replace(unmeasured_row(variant.name, "failed", run), patch=variant.diff_text())
        idle = [fix for fix in candidate.fixes if not took_effect(fix, on.run, run)]
        if idle:
            why = f"the patch took no effect: the trace shows as much for {' and '.join(idle)} to fix as before"
            if len(idle) == len(candidate.fixes):
                return replace(unmeasured_row(variant.name, "not-applicable", why, run.trace), needs_edit=True)
            notes.append(why)
        row = judge(variant, self.base.run, self.rerun, run, notes)
        if row.status == "same":
            self._measured[key] = Measured(variant, run)
            self.timings.add(key, run.sample)
        return row

    def _run_again(self) -> None:
        """It shows how far the step and the losses move by chance."""
        if self.rerun is None and self.rerun_failure is None:
            run = self._starter.run(self.base.variant, is_rerun=True)
            if isinstance(run, str):
                self.rerun_failure = run
            else:
                self.rerun = run
                self.timings.add(self.base.key, run.sample)

    def _settle(self, before: Measured, after: Measured) -> TrialStatus | None:
        while (status := self.timings.status(before.key, after.key, self._least_gain)) is None:
            needed = [before.variant, after.variant, *self._proof_runs()]
            is_spent = self.timings.runs(after.key) >= MOST_RUNS or not self._starter.has_time_for(needed)
            if is_spent or not self._repeat([before, after]):
                break
        return status

    def _repeat(self, pair: Sequence[Measured]) -> bool:
        """Whether all of them ran. Only then do they count, so that the pairs stay whole."""
        samples = []
        for variant, first in pair:
            sample = self._starter.time(variant, first)
            if isinstance(sample, str):
                self._starter.say(f"{variant.name}: {sample}")
                return False
            samples.append(sample)
        for measured, sample in zip(pair, samples, strict=True):
            self.timings.add(measured.key, sample)
        return True

    def _with_timing(self, row: TrialRow, measured: Measured) -> TrialRow:
        step_ms = self.timings.step_ms(measured.key)
        base_ms, base_runs = self.timings.step_ms(self.base.key), self.timings.runs(self.base.key)
        row = replace(row, step_ms=step_ms, speedup=base_ms / step_ms, runs=self.timings.runs(measured.key))
        if abs(base_ms / self.base.run.step_ms - 1) > self._least_gain and base_runs > LISTED_BASE_RUNS:
            return _with_note(row, f"the speed-up is against {ms(base_ms)}, the mean of {base_runs} runs with no fix")
        return row

    def _drop_idle_parts(self) -> None:
        """A later fix can leave an earlier one with nothing to gain. The last has just shown its own gain."""
        for fix in list(self.best.variant.parts)[:-1]:
            without = self._planner.variant({name: one for name, one in self.best.variant.parts.items() if name != fix})
            if not self._starter.has_time_for([without, *self._proof_runs()]):
                return
            if (key := frozenset(without.parts)) not in self.rows:
                self.rows[key] = self._measure(Candidate((), without), self.base)
            if key in self._measured and self._settle(self._measured[key], self.best) in ("same", "slower"):
                self._starter.say(f"{fix} adds nothing beside the others, so it is left out")
                self.best = self._measured[key]

    def _prove(self) -> None:
        """On runs of its own, since those that chose the patch may have been lucky. Only its precision ends it."""
        # The patch's first run may have spent long on compiling, which a repeat finds in the compiler's cache.
        pair = [self.base.variant] * 2
        while self.best.key and self.proof_pairs < MOST_PAIRS and self._starter.has_time_for(pair):
            self._starter.say(
                f"proof: the script as it is and with {self.best.variant.name}, pair {self.proof_pairs + 1}"
            )
            if not self._repeat([self.base, self.best][:: -1 if self.proof_pairs % 2 else 1]):
                return
            self.proof_pairs += 1
            speedup = self.speedup()
            margin = math.log(speedup.high / speedup.likeliest)
            if self.proof_pairs >= LEAST_PAIRS and margin <= PROOF_MARGIN_SHARE * abs(math.log(speedup.likeliest)):
                return

    def speedup(self) -> Speedup:
        """Of the best variant: from the proof, or from all its runs if there was no time for one."""
        return self.timings.speedup(self.base.key, self.best.key, 95, self.proof_pairs)


def _with_note(row: TrialRow, note: str) -> TrialRow:
    return replace(row, reason="; ".join(filter(None, (note, row.reason))))
