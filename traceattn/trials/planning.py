"""Which fixes to try, in which order, and which of them to combine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from traceattn.causes.registry import FIXES
from traceattn.errors import TraceError
from traceattn.replay.prediction import Prediction
from traceattn.report.records import Summary
from traceattn.trials.effects import EFFECTS, why_ruled_out
from traceattn.trials.records import JOINER, TrialRow
from traceattn.trials.signs import Signs

Fixes = tuple[str, ...]  # that are applied together

NEEDS_EDIT = "it needs an edit"
MOST_ADVISED = len(EFFECTS)
_EXCLUSIVE = (("cudnn", "flash"), ("compile", "graphs"))  # `graphs` is applied as a mode of torch.compile


@dataclass(frozen=True)
class Candidate:
    fixes: Fixes
    predicted_ms: float | None
    lines: tuple[str, ...]
    obstacle: str | None  # why there is no point in starting the script for it

    @property
    def name(self) -> str:
        return JOINER.join(self.fixes)

    @property
    def needs_edit(self) -> bool:
        return any(fix not in EFFECTS for fix in self.fixes)


def parse_fixes(given: str | Iterable[str]) -> list[Fixes]:
    """`bf16,compile` is two trials, and `bf16+compile` is one."""
    texts = [part for text in ([given] if isinstance(given, str) else given) for part in str(text).split(",")]
    chosen: dict[frozenset[str], Fixes] = {}
    for text in filter(str.strip, texts):
        fixes = tuple(dict.fromkeys(name.strip() for name in text.split(JOINER)))
        for name in fixes:
            if name not in FIXES:
                raise TraceError(f"{name!r} is no fix. These can be tried: {', '.join(EFFECTS)}.")
        if rivals := next((pair for pair in _EXCLUSIVE if set(pair) <= set(fixes)), None):
            raise TraceError(f"{' and '.join(rivals)} exclude each other. To try each, give {','.join(rivals)}.")
        chosen.setdefault(frozenset(fixes), fixes)
    if not chosen:
        raise TraceError(f"No fix was named. These can be tried: {', '.join(EFFECTS)}.")
    return list(chosen.values())


def _overlap(fixes: Fixes) -> bool:
    """Whether two do the same job. torch.compile does that of others only where it sees fit, so it never counts."""
    plain = set(fixes) - {"compile"}
    return any(set(pair) <= set(fixes) for pair in _EXCLUSIVE) or any(plain & set(FIXES[fix].excludes) for fix in plain)


class Planner:
    def __init__(self, base: Summary, signs: Signs, predict: Callable[..., Prediction]) -> None:
        self._signs = signs
        self._predict = predict
        advice = [finding for finding in base.findings if finding.kind == "advice" and finding.fix in FIXES]
        self._advice = {str(finding.fix): finding for finding in reversed(advice)}

    def candidates(self, chosen: Sequence[Fixes] | None) -> list[Candidate]:
        """Best predicted first. Unless some are `chosen`, they are the report's advice."""
        found = self._advised() if chosen is None else [self._candidate(fixes) for fixes in chosen]
        return sorted(found, key=lambda one: float("inf") if one.predicted_ms is None else one.predicted_ms)

    def combination(self, rows: Sequence[TrialRow]) -> Candidate | None:
        """Of the winners. Where two do the same job, the faster one is kept."""
        winners = sorted((row for row in rows if row.status == "faster"), key=lambda row: row.step_ms or float("inf"))
        fixes: Fixes = ()
        for row in winners:
            joined = tuple(dict.fromkeys([*fixes, *row.fix.split(JOINER)]))
            if not _overlap(joined):
                fixes = joined
        is_new = all(set(fixes) != set(row.fix.split(JOINER)) for row in rows)
        return self._candidate(fixes) if fixes and is_new else None

    def _advised(self) -> list[Candidate]:
        advised = [self._candidate((fix,)) for fix in reversed(self._advice)]
        if self._signs.on_gpu:
            return advised
        # Gains on a CPU are not predicted, so there is little advice. Whatever could apply is worth a run.
        others = (self._candidate((fix,)) for fix in EFFECTS if fix not in self._advice)
        return advised + [one for one in others if one.obstacle is None]

    def _candidate(self, fixes: Fixes) -> Candidate:
        lines = [line for fix in fixes for line in self._lines(fix)]
        obstacle = self._obstacle(fixes)
        is_pointless = obstacle and all(fix in EFFECTS for fix in fixes)
        return Candidate(fixes, None if is_pointless else self._predict(*fixes).step_ms, tuple(lines), obstacle)

    def _lines(self, fix: str) -> tuple[str, ...]:
        """The advice has them for this very script."""
        return self._advice[fix].lines if fix in self._advice and self._advice[fix].lines else FIXES[fix].lines

    def _obstacle(self, fixes: Fixes) -> str | None:
        if edits := [fix for fix in fixes if fix not in EFFECTS]:
            return NEEDS_EDIT if len(fixes) == 1 else f"{edits[0]} needs an edit"
        if harm := next(filter(None, (EFFECTS[fix].harm(self._signs) for fix in fixes)), None):
            return harm
        # One fix can open the way for another, as bf16 does for cudnn.
        reasons = [why_ruled_out(fix, self._signs) for fix in fixes]
        return "; ".join(dict.fromkeys(map(str, reasons))) if all(reasons) else None
