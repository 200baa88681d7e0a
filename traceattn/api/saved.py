"""Reading a report that was saved as JSON."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from traceattn.api.report import Report
from traceattn.api.watched import WatchedRun, no_trace_error
from traceattn.errors import TraceError
from traceattn.replay.settings import Settings
from traceattn.report.records import SCHEMA, Summary
from traceattn.runs.records import Run
from traceattn.trace.reader import NoEventsError
from traceattn.waits.parts import PARTS

T = TypeVar("T")

# No figure lies outside these, and the product or ratio of two that lie within cannot overflow.
MOST_FIGURE, LEAST_FIGURE = 1e100, 1e-100
MOST_TIME_MS = 1e12  # thirty years
MOST_STEPS, MOST_DEPTH = 10**9, 1000


def read_saved_report(location: str, no_events: NoEventsError, settings: Settings) -> Report:
    """The report in a file that proved to have no events. If it is no report either, that first error stands."""
    try:
        saved = msgspec.json.decode(no_events.text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if b'"verdict"' in no_events.text and b'"schema"' in no_events.text:
            raise _damaged(location, error) from None
        saved = None
    if not isinstance(saved, dict) or type(saved.get("schema")) is not int or "verdict" not in saved:
        raise TraceError(str(no_events)) from None
    if saved["schema"] > SCHEMA:
        raise TraceError(f"{location}: it was saved by a newer traceattn (schema {saved['schema']}). Upgrade.")
    run = _checked(location, saved["run"], Run, "$.run") if "run" in saved else None
    if "budget_ms" not in saved and "steps_from" not in saved:
        if run is not None:
            if settings != Settings():
                raise no_trace_error(run)
            return WatchedRun(run, None)
        raise TraceError(
            f"{location}: it is a saved comparison, benchmark or trial, not a trace or a report. Read it as plain JSON."
        )
    summary = _checked(location, saved, Summary, "$")
    if fault := next(_contradictions(summary), None):
        raise _damaged(location, fault) from None
    report = Report(_with_what_ifs(location, summary, settings), None)
    return report if run is None else WatchedRun(run, report)


def _checked(location: str, saved: object, kind: type[T], path: str) -> T:
    try:
        record = msgspec.convert(saved, kind)
    except msgspec.ValidationError as error:
        raise _damaged(location, error) from None
    if fault := next(_odd_figures(msgspec.to_builtins(record), path), None):
        raise _damaged(location, fault) from None
    return record


def _damaged(location: str, fault: object) -> TraceError:
    return TraceError(f"{location}: it is a saved report, but damaged ({fault}). Make it again from its trace.")


def _with_what_ifs(location: str, summary: Summary, settings: Settings) -> Summary:
    """Scenarios that the report has predicted can be asked for again. Nothing else can be set."""
    asked = dict.fromkeys(scenario.text for scenario in settings.what_if)
    predicted = {prediction.scenario: prediction for prediction in summary.what_if}
    if replace(settings, what_if=()) != Settings() or not asked.keys() <= predicted.keys():
        raise TraceError(
            f"{location}: it is a saved report, whose figures cannot be worked out anew. Give those options with its "
            "trace."
        )
    if not asked:
        return summary
    what_if = tuple(predicted[text] for text in asked | predicted)
    return msgspec.structs.replace(summary, what_if=what_if, what_ifs_asked=len(asked))


def _odd_figures(value: Any, path: str, is_time: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, one in value.items():
            yield from _odd_figures(one, f"{path}.{key}", is_time or key.endswith("_ms"))
    elif isinstance(value, list | tuple):
        for index, one in enumerate(value):
            yield from _odd_figures(one, f"{path}[{index}]", is_time)
    elif isinstance(value, int | float) and value:
        is_possible = LEAST_FIGURE < abs(value) < (MOST_TIME_MS if is_time else MOST_FIGURE)
        if not is_possible:
            yield f"`{path}` is out of range"


def _contradictions(summary: Summary) -> Iterator[str]:
    """What every report keeps to, and whatever shows or compares one relies on."""
    times = summary.step_ms
    if not 1 <= summary.steps <= MOST_STEPS:
        yield f"it has {summary.steps} steps"
    step_times_ms = [times.traced, times.true, times.device_busy, *times.traced_samples, *times.true_samples]
    if any(time_ms < 0 for time_ms in step_times_ms if time_ms is not None) or times.true == 0:
        yield "a step's time is not positive"
    for budget_ms in (summary.budget_ms, summary.true_budget_ms, *(rank.budget_ms for rank in summary.ranks)):
        if budget_ms is not None and (missing := [part for part in PARTS if part not in budget_ms]):
            yield f"a budget lacks {missing[0]}"
    if any(call.count <= 0 for call in summary.attention.calls):
        yield "a row of attention has no calls"
    if not all(0 <= module.depth <= MOST_DEPTH for module in summary.modules):
        yield "a module's depth is out of range"
    predicted = {prediction.scenario for prediction in summary.what_if}
    if not 0 <= summary.what_ifs_asked <= len(predicted):
        yield "it lacks a prediction that was asked for"
