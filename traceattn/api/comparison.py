"""`traceattn.compare`, and its results for two runs and for several."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypedDict, overload

import msgspec

from traceattn.api.loading import Loadable, load
from traceattn.api.report import Report, has_events, study_of
from traceattn.api.result import Result, data_frame, inputs_of, set_inputs, summary_of
from traceattn.comparison import gates
from traceattn.comparison.compare import compare_summaries
from traceattn.comparison.ranking import against_first, rank_runs
from traceattn.comparison.records import CallPair, ComparisonSummary, OpChange, RankedRun, RankingSummary, Reason
from traceattn.comparison.waterfall import waterfall
from traceattn.errors import TraceError
from traceattn.render.comparison import comparison_document
from traceattn.render.document import Document
from traceattn.render.ranking import ranking_document
from traceattn.replay.study import Study
from traceattn.report.records import Summary
from traceattn.report.tables import struct_table

if TYPE_CHECKING:
    import pandas as pd


class Ranking(Result):
    """Get one from `traceattn.compare`, with three or more runs or a dict of them."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._comparisons = against_first(summaries)
        self._summary: RankingSummary = rank_runs(summaries, self._comparisons)

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A row for each run, the fastest first."""
        return data_frame(struct_table(self._summary.runs, RankedRun))

    def fail_if_slower(self, percent: float) -> str:
        """The gate of a `Comparison`, for every run against the first."""
        return gates.fail_if_any_slower(self._comparisons[1:], percent)

    def plot(self) -> Any:
        """Each run's step with its noise, in the order given, as a plotly figure."""
        from traceattn.render.figures.comparison import ranking_figure

        return ranking_figure(self._summary)

    def _document(self) -> Document:
        return ranking_document(self._summary)

    def _figures(self) -> list[Any]:
        return [self.plot()]


class Variants(dict[str, Report]):
    """A dict of reports, which displays as their ranking."""

    def _ranking(self) -> Ranking | None:
        """Made anew each time, since a dict can be changed."""
        can_rank = len(self) > 1 and all(isinstance(report, Report) for report in self.values())
        return compare(self) if can_rank else None

    def __repr__(self) -> str:
        ranking = self._ranking()
        return super().__repr__() if ranking is None else repr(ranking)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """IPython would otherwise print it as any dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        ranking = self._ranking()
        return None if ranking is None else ranking._repr_html_()


if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import Unpack

Comparable = Report | Loadable
StepTimes = Sequence[float | None]


class LoadOptions(TypedDict, total=False):
    """The arguments of `load` that hold for every run."""

    what_if: str | Sequence[str]
    peak_tflops: float | None
    attention_kernels: str | Sequence[str]
    attention_ranges: str | Sequence[str]
    executor: Any


class Comparison(Result):
    """Get one from `traceattn.compare`."""

    def __init__(self, summary: ComparisonSummary, studies: Sequence[Study] = ()) -> None:
        self._studies = studies
        self._summary: ComparisonSummary = summary

    @property
    def reasons(self) -> tuple[Reason, ...]:
        """Each has a `code` and a `text`; the main one first."""
        return self._summary.reasons

    @cached_property
    def changes(self) -> "pd.DataFrame":
        """A row for each part of the budget. `change_ms` adds up to the change of the step."""
        result, parts = self._summary, list(self._summary.change_ms)
        times_ms = {"base_ms": result.base.budget_ms, "new_ms": result.new.budget_ms, "change_ms": result.change_ms}
        return data_frame(
            {"part": parts} | {name: [by_part[part] for part in parts] for name, by_part in times_ms.items()}
        )

    @cached_property
    def attention(self) -> "pd.DataFrame":
        """A row for each phase and shape of attention, in both runs."""
        return data_frame(struct_table(self._summary.attention, CallPair))

    @cached_property
    def ops(self) -> "pd.DataFrame":
        """A row for each other op and shape, the largest change first."""
        return data_frame(struct_table(self._summary.ops, OpChange))

    def fail_if_slower(self, percent: float) -> str:
        """A gate for CI. If it passes, it returns a sentence that says why.

        Raises:
            AssertionError: The new run is more than `percent` slower, beyond noise.
            TraceError: That cannot be judged, as when a trace is cut off or the runs do different work.
        """
        return gates.fail_if_slower(self._summary, percent)

    def plot(self) -> Any:
        """The waterfall, as a plotly figure."""
        from traceattn.render.figures.comparison import waterfall_figure

        return waterfall_figure(waterfall(self._summary), self._summary.basis)

    def _document(self) -> Document:
        return comparison_document(self._summary)

    def _figures(self) -> list[Any]:
        return [self.plot()]


@overload
def compare(
    base: Comparable, new: Comparable, *, step_ms: StepTimes | None = None, **options: "Unpack[LoadOptions]"
) -> Comparison: ...
@overload
def compare(
    base: Comparable,
    new: Comparable,
    third: Comparable,
    /,
    *others: Comparable,
    step_ms: StepTimes | None = None,
    **options: "Unpack[LoadOptions]",
) -> Ranking: ...
@overload
def compare(
    base: Mapping[str, Comparable], *, step_ms: StepTimes | None = None, **options: "Unpack[LoadOptions]"
) -> Ranking: ...
def compare(  # type: ignore[misc]  # mypy cannot see that `others` takes the third run
    base: Comparable | Mapping[str, Comparable],
    new: Comparable | None = None,
    *others: Comparable,
    step_ms: StepTimes | None = None,
    **options: "Unpack[LoadOptions]",
) -> Comparison | Ranking:
    """Say why the step changed from `base` to `new`, or did not. Rank three or more runs against the first.

    Args:
        base, new, others: Reports, or anything that `load` takes. A dict of them, given alone, is ranked under its
            keys.
        step_ms: Each run's step time without the profiler, in the same order.
        options: Further arguments of `load`, for all runs.
    """
    inputs: list[str] = []
    result = _compare(base, new, others, partial(_reports, step_ms=step_ms, options=options, inputs=inputs))
    set_inputs(result, inputs)
    return result


def _compare(
    base: Comparable | Mapping[str, Comparable],
    new: Comparable | None,
    others: Sequence[Comparable],
    reports_of: Callable[[Sequence[Comparable]], Iterator[Report]],
) -> Comparison | Ranking:
    if isinstance(base, Mapping):
        if new is not None or others or len(base) < 2:
            raise TraceError("a dict of runs is given alone, and holds at least two.")
        summaries = [summary_of(report) for report in reports_of(list(base.values()))]
        return Ranking(_renamed(summaries, [str(name) for name in base]))
    if new is None:
        raise TraceError("compare takes at least two runs: compare(a, b), compare(*runs) or compare({name: run}).")
    runs = [base, new, *others]
    if others:
        summaries = [summary_of(report) for report in reports_of(runs)]
        return Ranking(_renamed(summaries, _distinct_names(runs, summaries)))
    reports = list(reports_of(runs))
    summaries = [summary_of(report) for report in reports]
    if summaries[0].source == summaries[1].source and all(isinstance(run, str | PurePath) for run in runs):
        summaries = _renamed(summaries, [_tail(run, 2) for run in map(str, runs)])
    studies = [study_of(report) for report in reports if has_events(report)]
    return Comparison(compare_summaries(*summaries), studies if len(studies) == len(reports) else ())


def _reports(
    runs: Sequence[Comparable], step_ms: StepTimes | None, options: LoadOptions, inputs: list[str]
) -> Iterator[Report]:
    """One at a time, so that a ranking never holds the events of all its runs. Their files are added to `inputs`."""
    if step_ms is None:
        step_ms = [None] * len(runs)
    if isinstance(step_ms, str) or not isinstance(step_ms, Sequence) or len(step_ms) != len(runs):
        raise TraceError(f"step_ms takes {len(runs)} times: one for each run, in their order.")
    for run, run_ms in zip(runs, step_ms, strict=True):
        if isinstance(run, Report) and (run_ms is not None or any(options.values())):
            raise TraceError(
                "a report's figures are fixed. Pass step_ms and other options to load(), or compare the traces."
            )
        report = run if isinstance(run, Report) else load(run, step_ms=run_ms, **options)
        inputs += inputs_of(report)
        yield report


def _renamed(summaries: Sequence[Summary], names: Sequence[str]) -> list[Summary]:
    return [msgspec.structs.replace(one, source=name) for one, name in zip(summaries, names, strict=True)]


def _tail(path: str, parts: int) -> str:
    return "/".join(PurePath(path).parts[-parts:])


def _distinct_names(runs: Sequence[Comparable], summaries: Sequence[Summary]) -> list[str]:
    """As little of each path as tells the runs apart. A saved report goes by its own file, and not by its trace's."""
    paths = [
        # The query of a URL can hold a token.
        os.fspath(run).partition("?")[0] if isinstance(run, str | os.PathLike) else summary.source
        for run, summary in zip(runs, summaries, strict=True)
    ]
    parts = 1
    while len({_tail(path, parts) for path in paths}) < len(set(map(PurePath, paths))):
        parts += 1
    names = [_tail(path, parts) for path in paths]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
