"""Several runs, each compared with the first and put in order of their step times."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from traceattn.comparison.compare import advice_for, doubts, explain
from traceattn.comparison.evidence import Evidence
from traceattn.comparison.reasons import find_reasons
from traceattn.comparison.records import Basis, ComparisonSummary, RankedRun, RankingSummary, SeriesChange
from traceattn.comparison.sides import common_basis
from traceattn.comparison.throughput import faster_or_slower
from traceattn.quantities import counted, ms
from traceattn.report.records import Summary

MAX_NAMED = 3  # runs in one sentence


def against_first(summaries: Sequence[Summary]) -> list[ComparisonSummary]:
    """A comparison for each run, also the first. All use one kind of step time, or they could not be ranked."""
    basis = common_basis(summaries)
    return [explain(Evidence(summaries[0], summary, basis)) for summary in summaries]


def rank_runs(summaries: Sequence[Summary], comparisons: Sequence[ComparisonSummary]) -> RankingSummary:
    """`comparisons` are those of `against_first`."""
    basis = comparisons[0].basis
    fastest_first = sorted(range(len(summaries)), key=lambda position: comparisons[position].new.step_ms)
    ranked = [position for position in fastest_first if _can_be_ranked(comparisons[position])]
    places = _places(ranked, summaries, basis)
    sharing = Counter(places.values())
    runs = tuple(
        _ranked_run(position, comparisons[position], place, tied=place is not None and sharing[place] > 1)
        for position, place in ((position, places.get(position)) for position in fastest_first)
    )
    advice, predictions = advice_for(summaries[ranked[0]]) if ranked else ((), ())
    return RankingSummary(
        verdict=" ".join(filter(None, [_verdict(runs, summaries, basis), _fastest_per_unit(comparisons)])),
        basis=basis,
        runs=runs,
        changes=_series_changes([summaries[position] for position in sorted(ranked)], basis),
        findings=doubts([(summary.source, summary) for summary in summaries], basis),
        next=advice,
        what_if=predictions,
    )


def _can_be_ranked(comparison: ComparisonSummary) -> bool:
    """A trace that is cold or has lost events gives no step time, unless that was measured apart."""
    is_timed = comparison.basis == "true" or (comparison.new.complete and comparison.new.steady)
    return is_timed and comparison.new.step_ms > 0 and comparison.reasons[0].code != "different-workload"


def _places(fastest_first: Sequence[int], summaries: Sequence[Summary], basis: Basis) -> dict[int, int]:
    """A run shares the place of the fastest run above it from which noise cannot tell it: 1, 1, 3."""
    places: dict[int, int] = {}
    leader = None
    for place, position in enumerate(fastest_first, 1):
        if leader is None or Evidence(summaries[leader], summaries[position], basis).noise.significant:
            leader = position
            places[leader] = place
        places[position] = places[leader]
    return places


def _ranked_run(position: int, comparison: ComparisonSummary, place: int | None, *, tied: bool) -> RankedRun:
    run, reason = comparison.new, comparison.reasons[0] if position else None
    return RankedRun(
        source=run.source,
        position=position,
        place=place,
        tied=tied,
        step_ms=run.step_ms,
        step_change_ms=comparison.step_change_ms,
        step_speedup=comparison.step_speedup,
        margin_ms=comparison.noise.margin_ms if position else None,
        significant=comparison.noise.significant,
        attention_ms=run.attention_ms,
        work_ms=run.work_ms,
        peak_memory_mb=run.peak_memory_mb,
        reason=reason.code if reason else None,
        reason_text=reason.text if reason else None,
    )


def _series_changes(series: Sequence[Summary], basis: Basis) -> tuple[SeriesChange, ...]:
    changes = []
    for before, after in pairwise(series):
        evidence = Evidence(before, after, basis)
        # Traced steps are too noisy to show most changes, and the GPU's work is not.
        if evidence.noise.significant or (basis == "traced" and evidence.work_changed):
            reason = find_reasons(evidence)[0]
            changes.append(
                SeriesChange(
                    base=before.source,
                    new=after.source,
                    step_change_ms=evidence.step_change_ms,
                    reason=reason.code,
                    reason_text=reason.text,
                )
            )
    return tuple(changes)


def _names(runs: Sequence[RankedRun]) -> str:
    names = [run.source for run in runs]
    if len(names) > MAX_NAMED:
        names[MAX_NAMED - 1 :] = [counted(len(names) - MAX_NAMED + 1, "other")]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _verdict(runs: Sequence[RankedRun], summaries: Sequence[Summary], basis: Basis) -> str:
    ranked = [run for run in runs if run.place is not None]
    sentences = [_outcome(ranked)] if len(ranked) > 1 else ["Fewer than two of these runs can be compared."]
    if basis == "traced" and (least := _least_work(ranked, summaries)):
        sentences.append(least)
    if left_out := [run for run in runs if run.place is None]:
        sentences.append(f"Not ranked, for other work or an unusable trace: {_names(left_out)}.")
    return " ".join(sentences)


def _fastest_per_unit(comparisons: Sequence[ComparisonSummary]) -> str | None:
    """Where the runs are one model at several sizes."""
    units = {one.throughput.unit for one in comparisons if one.throughput}
    if len(units) != 1 or not all(one.throughput or _can_be_ranked(one) for one in comparisons):
        return None
    speedups = [one.throughput.speedup if one.throughput else one.step_speedup for one in comparisons]
    best = speedups.index(max(speedups))
    against = f", {faster_or_slower(speedups[best], 1)} than {comparisons[0].new.source}" if best else ""
    return f"Per {units.pop()}, {comparisons[best].new.source} is fastest{against}."


def _outcome(ranked: Sequence[RankedRun]) -> str:
    best, winners = ranked[0], [run for run in ranked if run.place == 1]
    if len(winners) == len(ranked):
        return f"No step is faster than another beyond noise ({ms(best.step_ms)} to {ms(ranked[-1].step_ms)})."
    opening = f"{best.source} is fastest, at {ms(best.step_ms)}"
    if best.tied:
        opening = f"{_names(winners)} are fastest, tied within noise at about {ms(best.step_ms)}"
    # The run that the others are measured against, or the next best if it has won.
    others = ranked[len(winners) :]
    rival = next((run for run in others if run.position == 0), others[0])
    return f"{opening}: {faster_or_slower(rival.step_ms, best.step_ms)} than {rival.source} ({ms(rival.step_ms)})."


def _least_work(ranked: Sequence[RankedRun], summaries: Sequence[Summary]) -> str | None:
    """Where the profiler's noise leaves a tie, the GPU's work may still tell the runs apart."""
    tied = sorted((run.work_ms, run.position) for run in ranked if run.place == 1 and run.work_ms is not None)
    if len(tied) < 2:
        return None
    (least_ms, least), (most_ms, most) = tied[0], tied[-1]
    if not Evidence(summaries[least], summaries[most], "traced").work_changed:
        return None
    return (
        f"The GPU's work, which the profiler does not disturb, runs from {ms(least_ms)} in {summaries[least].source} "
        f"to {ms(most_ms)} in {summaries[most].source}."
    )
