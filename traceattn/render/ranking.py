"""The layout of a ranking."""

from collections.abc import Sequence

from traceattn.comparison.records import RankedRun, RankingSummary, SeriesChange
from traceattn.quantities import counted, ms, signed_ms, times
from traceattn.render.comparison import LAST_LINE, fit_first_screen, name_cell
from traceattn.render.document import UNKNOWN, Block, Cell, Document, Items, Section, Table, number_cell, sections
from traceattn.render.sections.fixes import fixes_section
from traceattn.render.sections.modules import megabytes

FIRST_RUNS = 12
FIRST_CHANGES = 3
CHANGES = "Where it changed, in the order given"
REASONS = "Why, against the first run"


def ranking_document(ranking: RankingSummary) -> Document:
    runs = ranking.runs
    first = min(runs, key=lambda run: run.position)
    reasons = Items([f"{run.source}: {run.reason_text}" for run in runs if run.reason_text])
    fixes = fixes_section("Fixes for the fastest", ranking.next, ranking.what_if, step_is_true=ranking.basis == "true")
    document = Document(
        title=f"traceattn compare: {counted(len(runs), 'run')} against {first.source}",
        verdict=ranking.verdict,
        context=f"{ranking.basis} step times · against {first.source}"
        + (" · = marks a tie within noise" if any(run.tied for run in runs) else ""),
        doubts=[finding.text for finding in ranking.findings],
        last_line=LAST_LINE,
        sections=sections(
            Section("Ranking", [_runs(ranking, runs)], 0, brief=_brief_runs(ranking)),
            Section(REASONS, [reasons], 0),
            Section(CHANGES, [_changes(ranking.changes)], 0, brief=_brief_changes(ranking.changes)),
            fixes,
        ),
    )
    # Variants mostly differ from their neighbours, and want their reasons. In a series few do, and those matter.
    is_series = 2 * len(ranking.changes) < len(runs)
    spare = [REASONS, fixes.title, CHANGES] if is_series else [CHANGES, REASONS, fixes.title]
    return fit_first_screen(document, spare)


def _runs(ranking: RankingSummary, runs: Sequence[RankedRun]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            name_cell(f"{_place(run)} {run.source}"),
            number_cell(run.step_ms, ms),
            Cell(UNKNOWN) if run.place is None else number_cell(run.step_speedup, times),
            number_cell(run.attention_ms, ms),
            # Beside a true step it adds little.
            number_cell(run.work_ms if ranking.basis == "traced" else None, ms),
            number_cell(run.peak_memory_mb, megabytes),
            run.reason or "(base)",
        ]
        for run in runs
    ]
    return Table(["", "step", "speed-up", "attention", "GPU work", "peak memory", "reason"], rows)


def _place(run: RankedRun) -> str:
    return "- " if run.place is None else f"{run.place}{'=' if run.tied else '.'}"


def _brief_runs(ranking: RankingSummary) -> list[Block]:
    return [_runs(ranking, ranking.runs[:FIRST_RUNS]), _more(len(ranking.runs) - FIRST_RUNS, "slower run")]


def _changes(changes: Sequence[SeriesChange]) -> Items:
    return Items([f"{one.base} to {one.new}, {signed_ms(one.step_change_ms)}: {one.reason_text}" for one in changes])


def _brief_changes(changes: Sequence[SeriesChange]) -> list[Block]:
    rows: list[list[Cell | str]] = [
        [f"{one.base} → {one.new}", number_cell(one.step_change_ms, signed_ms), one.reason]
        for one in changes[:FIRST_CHANGES]
    ]
    return [Table(["", "step", "reason"], rows), _more(len(changes) - FIRST_CHANGES, "later change")]


def _more(count: int, noun: str) -> str:
    return f"And {counted(count, noun)}." if count > 0 else ""
