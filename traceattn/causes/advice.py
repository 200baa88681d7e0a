"""The findings that the causes lead to, in the order in which a user should act on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from traceattn.causes.advisor import Advisor
from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.finding import BEST_COMBINATION, Finding, outcome
from traceattn.causes.frameworks import call_text
from traceattn.causes.registry import CAUSES, exclude_each_other, scenario_of
from traceattn.quantities import lower_first, size
from traceattn.replay.scenarios import Scenario

WORTHWHILE_GAIN = 0.02  # chosen: about what two runs of one script differ by


class Found(NamedTuple):
    cause: Cause[Any]
    finding: Finding


def find_causes(advisor: Advisor) -> tuple[list[Finding], list[Finding]]:
    """The advice, best first and followed by the best combination; and the notes on what would gain too little."""
    found = [one for cause in CAUSES.values() if (one := _find(advisor, cause))]
    explained = {name for one in found if one.finding.kind == "advice" for name in one.cause.explains}
    found = [one for one in found if one.cause.name not in explained]
    said = {one.finding.code for one in found if one.cause.is_fix}
    found = [one for one in found if one.cause.is_fix or one.finding.code not in said]
    advice = _ranked(advisor, [one for one in found if one.finding.kind == "advice"])
    notes = [one.finding for one in found if one.finding.kind == "note"]
    return [*_with_alternatives_marked(advice), *_combined(advisor, advice)], notes


def _find(advisor: Advisor, cause: Cause[Any], after: Sequence[str] = ()) -> Found | None:
    """Where the cause shows, or would after those fixes."""
    study = advisor.study
    if cause.removes_waiting and not study.timeline.warmup.is_typical:
        return None
    is_priced_work = cause.is_fix and not cause.removes_waiting
    scenario = scenario_of([*after, cause.name]) if after else cause.scenario
    if is_priced_work and advisor.why_unpredictable(scenario):
        return None
    found = advisor.apply(scenario).found[cause.name] if after else advisor.detect(cause.name)
    matches = [] if isinstance(found, Absent) else [match for match in found if match.is_advised]
    # One replay settles most fixes, where a prediction with its range takes five.
    must_gain = is_priced_work and not (cause.is_noted or cause.saves_only_memory)
    if not matches or (must_gain and advisor.rough_gain(scenario) < WORTHWHILE_GAIN):
        return None
    words = cause.describe(matches[0], study)
    if not words.in_any_framework and (arguments := cause.arguments.get(advisor.framework)):
        words = replace(words, lines=(call_text(study.timeline, advisor.framework, arguments),))
    if elsewhere := [match.location.text for match in matches[1:] if match.location.text]:
        words = replace(words, evidence=f"{words.evidence} The same holds for {', '.join(elsewhere)}.")
    if after:
        words = replace(words, title=f"With {' + '.join(after)}, {lower_first(words.title)}")
    if cause.saves_only_memory:
        note = Finding(code=cause.code, kind="note", text=words.evidence, title=words.title, table=words.table)
        return Found(cause, msgspec.structs.replace(note, fix=cause.name, lines=words.lines, cost=cause.cost))
    finding = _finding(advisor, cause, scenario, matches[0], words)
    if finding.kind == "advice" and (prediction := advisor.predict(scenario)).fits is False:
        needed = size((prediction.peak_memory_mb or 0) * 1e6)
        text = f"{finding.text} But the step would then need {needed}, which does not fit in this GPU's memory."
        return Found(cause, msgspec.structs.replace(finding, kind="note", text=text))
    if finding.kind == "note" and not (
        matches[0].is_worth_a_note and (not is_priced_work or _is_noted(cause, finding))
    ):
        return None
    return Found(cause, finding)


def _is_noted(cause: Cause[Any], finding: Finding) -> bool:
    return cause.is_noted and finding.gain is not None and finding.gain > 0


def _finding(advisor: Advisor, cause: Cause[Any], scenario: Scenario, match: Match, words: Words) -> Finding:
    """What gains too little to bother with is only a note."""
    text = words.evidence + (f" The fix costs {cause.cost}." if cause.cost else "")
    finding = Finding(code=words.code or cause.code, text=text, kind="note", table=words.table, where=words.where)
    prediction = advisor.predict(scenario)
    if prediction.gain is None or prediction.gain_low is None or prediction.gain_high is None:
        return finding
    gain = prediction.gain
    if not advisor.study.step.is_true:
        gain = prediction.gain_low if cause.may_be_the_profilers else advisor.rough_gain(scenario)
    insists = cause.comes_first or (match.is_largest_wait and prediction.gain_high >= WORTHWHILE_GAIN)
    change = "The change" if cause.is_fix or not cause.removes_waiting else "Ending all such waiting"
    if len(scenario.fixes) > 1:
        change = f"Together, {' + '.join(scenario.fixes)}"
    return msgspec.structs.replace(
        finding,
        text=f"{text} {change} {outcome(prediction, step_is_true=advisor.study.step.is_true)}.",
        kind="advice" if (insists or gain >= WORTHWHILE_GAIN) and not match.is_only_a_note else "note",
        scenario=scenario.text,
        gain=gain,
        fix=cause.name if cause.is_fix else None,
        title=words.title,
        lines=words.lines,
        cost=cause.cost,
    )


def _ranked(advisor: Advisor, advice: Sequence[Found]) -> list[Found]:
    """By gain, with the rewrites last, and then as the causes' relations say."""
    ranked = sorted(
        advice, key=lambda one: (not one.cause.comes_first, one.cause.needs_rewrite, -(one.finding.gain or 0))
    )
    for one in list(ranked):
        place = ranked.index(one)
        leaders = [
            at
            for at in range(place + 1, len(ranked))
            if one.cause.follows(ranked[at].cause, advisor.apply(ranked[at].cause.scenario).step)
        ]
        if leaders:
            ranked.insert(leaders[-1], ranked.pop(place))
    return ranked


def _with_alternatives_marked(advice: Sequence[Found]) -> list[Finding]:
    """A fix that does the job of a better one is offered in its place, and not on top of it."""
    marked, better = [], list[str]()
    for cause, finding in advice:
        if rivals := sorted(name for name in better if exclude_each_other(name, cause.name)):
            title = f"Or {lower_first(finding.title or '')}"
            finding = msgspec.structs.replace(finding, title=title, instead_of=rivals[0])
        else:
            better.append(cause.name)
        marked.append(finding)
    return marked


def _combined(advisor: Advisor, advice: Sequence[Found]) -> list[Finding]:
    """The best combination, after advice on those of its fixes that gain only with another. `advice` is best first."""
    advised = [one.cause.name for one in advice if one.cause.is_fix]
    chosen = _best_combination(advisor, advised)
    if len(chosen) < 2:
        return []
    later = [
        _find(advisor, CAUSES[name], [opener for opener in chosen if opener in CAUSES[name].opened_by])
        for name in chosen
        if name not in advised
    ]
    prediction, gain = advisor.predict(scenario_of(chosen)), advisor.rough_gain(scenario_of(chosen))
    if prediction.gain is None:
        return []
    together = " + ".join(chosen)
    combination = Finding(
        code=BEST_COMBINATION,
        kind="note",
        text=f"Together, {together} {outcome(prediction, step_is_true=advisor.study.step.is_true)}.",
        title=f"Together: {together}",
        scenario=prediction.scenario,
        gain=gain,
        table="steps",
    )
    found = [one.finding for one in later if one and one.finding.kind == "advice"]
    # Advice that is no fix, such as on a stall, may gain more than all the fixes together.
    return [*found, combination] if gain > (advice[0].finding.gain or 0) else found


def _best_combination(advisor: Advisor, advised: Sequence[str]) -> list[str]:
    """Best first, each fix that still gains on top of those before it."""
    opened = [name for name, cause in CAUSES.items() if name not in advised and set(cause.opened_by) & set(advised)]
    chosen: list[str] = []
    best_gain = 0.0
    for name in [*advised, *opened]:
        if not any(exclude_each_other(name, other) for other in chosen):
            gain = advisor.rough_gain(scenario_of([*chosen, name]))
            gains_more = 1 + gain >= (1 + best_gain) * (1 + WORTHWHILE_GAIN)
            if gains_more and not (chosen and advisor.overflows(scenario_of([*chosen, name]))):
                chosen, best_gain = [*chosen, name], gain
    return chosen
