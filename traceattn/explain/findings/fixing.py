"""Advice from the fixes that change the step's work, and the best combination of all fixes."""

from collections.abc import Sequence

import msgspec

from traceattn.explain.findings.advice import WORTHWHILE_GAIN, advise
from traceattn.explain.fixes import FIXES
from traceattn.explain.fixes.unit import Applied
from traceattn.explain.predicting import rough_gain, why_unpredictable
from traceattn.explain.study import Study
from traceattn.replay.scenarios import UNCHANGED, scenario_of
from traceattn.results.advice import BEST_COMBINATION, Finding
from traceattn.results.terms import WORK_FIXES
from traceattn.results.wording import lower_first, ms, predicted_gain

# Fixes whose evidence is worth a note even where they would gain little, since it says what attention ran.
_NOTED = ("sdpa", "contiguous-mask", "is-causal", "cudnn")
_WORTH_MORE_LATER = ("pad-dims", "channels-last")  # in fp32 these may change nothing, and after bf16 much
_PRECISIONS = ("bf16", "tf32")


def fix_findings(study: Study) -> list[Finding]:
    if why_unpredictable(study, UNCHANGED):
        return []
    found = (_advise(study, name) for name in WORK_FIXES if _is_worth_predicting(study, name))
    return [one for one in found if one and (one.kind == "advice" or (one.fix in _NOTED and _gain(one) > 0))]


def _is_worth_predicting(study: Study, name: str) -> bool:
    """One replay settles most fixes, where a prediction with its range takes five."""
    if not study.fixing.apply([name]).changes_anything:
        return False
    return name in _NOTED or rough_gain(study, scenario_of([name])) >= WORTHWHILE_GAIN


def _gain(finding: Finding) -> float:
    return -1.0 if finding.gain is None else finding.gain


def _advise(study: Study, name: str, after: Sequence[str] = ()) -> Finding | None:
    fix, scenario = FIXES[name], scenario_of([*after, name])
    outcome = study.fixing.apply(scenario.fixes).outcomes[name]
    if not isinstance(outcome, Applied) or not outcome.is_advised:
        return None
    title = outcome.title or fix.title
    finding = advise(
        study,
        outcome.code or fix.code,
        outcome.evidence + (f" The fix costs {fix.cost}." if fix.cost else ""),
        scenario=scenario,
        change=" + ".join([*after, name]) if after else "It",
        table=outcome.table,
        where=outcome.where,
        title=f"With {' + '.join(after)}, {lower_first(title)}" if after else title,
        fix=name,
    )
    return msgspec.structs.replace(finding, lines=outcome.lines or fix.lines, cost=fix.cost)


def cause_before_syncs(study: Study, advice: Sequence[Finding]) -> list[Finding]:
    """Where a fix removes most of the syncs, it names their real cause, and so goes before the advice on syncs."""
    fixes = [finding.fix for finding in advice]
    if "no-sync" not in fixes or study.plan is None:
        return list(advice)
    blocks, place = study.plan.blocks, fixes.index("no-sync")

    def removes_most(finding: Finding) -> bool:
        if finding.fix not in WORK_FIXES:
            return False
        drops_sync = study.fixing.apply([finding.fix]).edits.likeliest.drops_sync
        return bool(2 * drops_sync[blocks.target[blocks.is_sync]].sum() > blocks.is_sync.sum())

    causes = [finding for finding in advice[place:] if removes_most(finding)]
    return [*advice[:place], *causes, *(finding for finding in advice[place:] if finding not in causes)]


def mark_alternatives(advice: Sequence[Finding]) -> list[Finding]:
    """A fix that does the job of a better one is offered in its place, and not on top of it."""
    marked, better = [], set[str]()
    for finding in advice:
        if finding.fix and finding.title and (rivals := sorted(better.intersection(FIXES[finding.fix].alternatives))):
            finding = msgspec.structs.replace(finding, title=f"Or {lower_first(finding.title)}", instead_of=rivals[0])
        elif finding.fix:
            better.add(finding.fix)
        marked.append(finding)
    return marked


def combine(study: Study, advice: Sequence[Finding]) -> list[Finding]:
    """The best combination, after advice on those of its fixes that gain only with another. `advice` is best first."""
    advised = [finding.fix for finding in advice if finding.fix and finding.scenario]
    chosen = _best_combination(study, advised)
    if len(chosen) < 2:
        return []
    precisions = [name for name in chosen if name in _PRECISIONS]
    later = [_advise(study, name, precisions) for name in chosen if name not in advised]
    prediction = study.predict(scenario_of(chosen))
    gain = rough_gain(study, scenario_of(chosen))
    if prediction.gain is None:
        return []
    together = " + ".join(chosen)
    outcome = "gain" if prediction.step_ms is None else f"make the step {ms(prediction.step_ms)}:"
    combination = Finding(
        code=BEST_COMBINATION,
        kind="note",
        text=f"Together, {together} would {outcome} {predicted_gain(prediction)}.",
        title=f"Together: {together}",
        scenario=prediction.scenario,
        gain=gain,
        table="steps",
    )
    found = [finding for finding in later if finding and finding.kind == "advice"]
    # Advice that is no fix, such as on a stall, may gain more than all the fixes together.
    return [*found, combination] if gain > _gain(advice[0]) else found


def _best_combination(study: Study, advised: Sequence[str]) -> list[str]:
    """Best first, each fix that still gains on top of those before it."""
    candidates = list(dict.fromkeys(advised))
    if set(_PRECISIONS) & set(advised):
        candidates += [name for name in _WORTH_MORE_LATER if name not in advised]
    chosen: list[str] = []
    best_gain = 0.0
    for name in candidates:
        if not set(FIXES[name].alternatives) & set(chosen):
            gain = rough_gain(study, scenario_of([*chosen, name]))
            if 1 + gain >= (1 + best_gain) * (1 + WORTHWHILE_GAIN):
                chosen, best_gain = [*chosen, name], gain
    return chosen
