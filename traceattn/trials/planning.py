"""Which fixes to try, and the variant of the script that has them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from traceattn.causes.cause import Absent
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.registry import FIXES, exclude_each_other, scenario_of
from traceattn.causes.sources import Sources
from traceattn.errors import TraceError
from traceattn.trials.judging import unmeasured_row
from traceattn.trials.records import JOINER, TrialRow
from traceattn.trials.runs import Run
from traceattn.trials.variants import Variant, make_variant

Fixes = tuple[str, ...]  # that are applied together


@dataclass(frozen=True)
class Candidate:
    fixes: Fixes  # those that it adds
    variant: Variant
    predicted_ms: float | None = None
    notes: tuple[str, ...] = ()


def parse_fixes(given: str | Iterable[str]) -> list[Fixes]:
    """`bf16,compile` is two trials, and `bf16+compile` is one."""
    texts = [part for text in ([given] if isinstance(given, str) else given) for part in str(text).split(",")]
    chosen: dict[frozenset[str], Fixes] = {}
    for text in filter(str.strip, texts):
        fixes = tuple(dict.fromkeys(name.strip() for name in text.split(JOINER)))
        for name in fixes:
            if name not in FIXES:
                raise TraceError(f"{name!r} is no fix. These can be tried: {', '.join(sorted(FIXES))}.")
        if rivals := next((pair for pair in combinations(fixes, 2) if _are_rivals(*pair)), None):
            raise TraceError(f"{' and '.join(rivals)} exclude each other. To try each, give {','.join(rivals)}.")
        chosen.setdefault(frozenset(fixes), fixes)
    if not chosen:
        raise TraceError(f"No fix was named. These can be tried: {', '.join(sorted(FIXES))}.")
    return list(chosen.values())


def _are_rivals(fix: str, other: str) -> bool:
    """The compiler does the job of others only where it sees fit, so it can be tried beside them."""
    return exclude_each_other(fix, other) and FIXES[fix].compiles == FIXES[other].compiles


def advised_fixes(run: Run) -> list[str]:
    """Best first. Gains on a CPU are mostly not predicted, so there whatever shows is worth a run."""
    advice = [finding.fix for finding in run.summary.findings if finding.kind == "advice" and finding.fix]
    shown = [] if run.on_gpu else [fix for fix in FIXES if any(match.is_advised for match in run.matches(fix))]
    return list(dict.fromkeys([*advice, *shown]))


class Planner:
    def __init__(self, base: Run, command: Sequence[str]) -> None:
        self._sources = Sources(base.observed, base.recording.settings, on_gpu=base.on_gpu)
        self._command = command
        self.original = Variant(tuple(command))

    def candidate(self, fixes: Fixes, on: Variant, run: Run, *, was_asked: bool) -> Candidate | TrialRow:
        """These fixes on top of a variant, which made `run`; or the row that says why there is nothing to run.

        A fix takes the place of an earlier one that does the same job.
        """
        parts = {name: patch for name, patch in on.parts.items() if not any(_are_rivals(name, fix) for fix in fixes)}
        scenario = scenario_of(fixes)
        found = run.advisor.apply(scenario).found
        absent = {fix: one.reason for fix, one in found.items() if isinstance(one, Absent)}
        if len(absent) == len(fixes):
            return unmeasured_row(JOINER.join(fixes), "not-applicable", "; ".join(dict.fromkeys(absent.values())))
        predicted_ms = run.advisor.predict(scenario).step_ms
        self._sources.unpatched_source = on.original_source
        try:
            added = {fix: self._patch(fix, matches) for fix in fixes if isinstance(matches := found[fix], list)}
            variant = self.variant(parts | added)
            if (variant.patched, variant.command, variant.variables) == (on.patched, on.command, on.variables):
                raise UnpatchableError("the script has that setting already, so the cause lies elsewhere")
        except UnpatchableError as error:
            return self._left_to_the_user(fixes, run, str(error), predicted_ms, needs_edit=True)
        risks = tuple(patch.risk for patch in added.values() if patch.risk)
        if risks and not was_asked:
            why = f"{risks[0]}, so it is tried only with --fix {JOINER.join(fixes)}"
            return self._left_to_the_user(fixes, run, why, predicted_ms, needs_edit=False)
        left_out = tuple(f"{fix} is left out, as {reason}" for fix, reason in absent.items())
        return Candidate(tuple(added), variant, predicted_ms, risks + left_out)

    def variant(self, parts: Mapping[str, Patch]) -> Variant:
        return make_variant(self._command, self._sources, parts)

    def _patch(self, fix: str, matches: Sequence[Any]) -> Patch:
        patches = [FIXES[fix].patch(match, self._sources) for match in matches]
        return Patch([change for patch in patches for change in patch.changes], patches[0].risk)

    def _left_to_the_user(
        self, fixes: Fixes, run: Run, reason: str, predicted_ms: float | None, *, needs_edit: bool
    ) -> TrialRow:
        advised = {finding.fix: finding.lines for finding in run.summary.findings}
        return TrialRow(
            fix=JOINER.join(fixes),
            status="not-applicable",
            reason=reason,
            predicted_ms=predicted_ms,
            needs_edit=needs_edit,
            lines=tuple(line for fix in fixes for line in advised.get(fix) or FIXES[fix].lines),
        )
