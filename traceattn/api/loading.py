"""`traceattn.load`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec

from traceattn import processes
from traceattn.api.progress import progress_bar
from traceattn.api.report import Report, add_note, keep_alive
from traceattn.api.result import inputs_of, set_inputs
from traceattn.api.saved import read_saved_report
from traceattn.api.watched import WatchedRun, no_trace_error
from traceattn.attention.finder import UserRules
from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import Finding
from traceattn.causes.registry import parse_scenario
from traceattn.errors import TraceError
from traceattn.files import home_expanded
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.report.summarising import summarise
from traceattn.timeline.partition import split_trace
from traceattn.trace.locations import file_name, find_traces
from traceattn.trace.reader import NoEventsError, Trace, read_trace
from traceattn.trace.source import Progress
from traceattn.trace.watched import is_watched

SHARED_PAIR = ("#base.json.gz", "#new.json.gz")  # the members of an archive that `share` made of two traces


@runtime_checkable
class Profile(Protocol):
    """A finished `torch.profiler.profile`."""

    def export_chrome_trace(self, path: str) -> object: ...


Location = str | os.PathLike[str]
Loadable = Location | Sequence[Location] | Profile


def load(
    trace: Loadable,
    *,
    step_ms: float | None = None,
    what_if: str | Sequence[str] = (),
    peak_tflops: float | None = None,
    attention_kernels: str | Sequence[str] = (),
    attention_ranges: str | Sequence[str] = (),
    executor: Any = None,
) -> Report:
    """Analyse a trace.

    Args:
        trace: A file, plain or compressed; a folder, glob, fsspec URL or list of a job's traces; a finished
            `torch.profiler.profile`; the folder of a watched run; or a report saved as JSON.
        step_ms: The time of one step without the profiler. Overrides the recorder's.
        what_if: Scenarios to predict and show, such as `attention=2`.
        peak_tflops: The device's dense peak, if it is not known.
        attention_kernels: Regular expressions for further kernels that are attention.
        attention_ranges: Names of `record_function` ranges that are attention.
        executor: Analyses a job's ranks: anything with `submit`, such as a Dask `Client`. By default local processes.

    Raises:
        TraceError: The input is unusable. The message names the cause and the remedy.
    """
    settings = Settings(
        step_ms,
        peak_tflops,
        UserRules(_texts(attention_kernels), _texts(attention_ranges)),
        tuple(map(parse_scenario, _texts(what_if))),
    )
    if isinstance(trace, Profile):
        return _load_profile(trace, settings)
    named: list[Any] = list(trace) if isinstance(trace, list | tuple) else [trace]
    if not named or not all(isinstance(one, str | os.PathLike) for one in named):
        raise TraceError(f"a {type(trace).__name__} is no trace. Give a path, a URL or a torch.profiler.profile.")
    if len(named) == 1 and is_watched(home_expanded(named[0])):
        return _load_watched(home_expanded(named[0]), settings, executor)
    return _load_traces(named, settings, executor)


def _load_watched(location: Path, settings: Settings, executor: Any) -> Report:
    from traceattn.runs.summarising import summarise_run

    run, snap, logs = summarise_run(location)
    if snap is None and settings != Settings():
        raise no_trace_error(run)
    trace = None
    if snap is not None:
        try:
            trace = _load_traces([snap], settings, executor)
        except TraceError as error:
            if settings != Settings():
                raise
            # A trace that was moved or damaged must not hide the run.
            note = Finding(code="unreadable-snap", kind="note", text=str(error).replace(str(snap), snap.name))
            run = msgspec.structs.replace(run, findings=(*run.findings, note))
    report = WatchedRun(run, trace)
    set_inputs(report, [*inputs_of(report), *map(str, logs)])
    return report


def _load_traces(named: Sequence[Location], settings: Settings, executor: Any) -> Report:
    locations = find_traces(*(os.fspath(one) for one in named))
    name = file_name(os.fspath(named[0]).rstrip("/\\"))
    with progress_bar() as progress:
        if is_shared_pair(locations):
            text = (
                "This archive holds two traces, and this is the new one. `traceattn compare` on the archive "
                "compares them."
            )
            return add_note(
                _load_file(locations[1], name, settings, progress), Finding(code="two-traces", text=text, kind="note")
            )
        if len(locations) == 1:
            return _load_file(locations[0], name, settings, progress)
        return _load_job(locations, os.fspath(named[0]), name, settings, executor, progress)


def is_shared_pair(locations: Sequence[str]) -> bool:
    return len(locations) == 2 and all(map(str.endswith, locations, SHARED_PAIR))


def _texts(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _load_profile(profile: Profile, settings: Settings) -> Report:
    from traceattn.recorder.exporting import export_profile

    scratch = tempfile.TemporaryDirectory(prefix="traceattn-")
    path = Path(scratch.name) / "profile.json"
    export_profile(profile, path)
    report = _load_file(str(path), "a live profile", settings, None)
    keep_alive(report, scratch)
    return report


def _read_parts(location: str, progress: Progress | None) -> list[Trace]:
    trace = read_trace(location, progress=progress, workers=processes.usable_cores())
    if progress:
        progress("Analysing", 1, 1)
    try:
        return split_trace(trace)
    except TraceError as error:
        raise TraceError(f"{location}: {error}") from None


def _load_file(location: str, name: str, settings: Settings, progress: Progress | None) -> Report:
    try:
        parts = _read_parts(location, progress)
    except NoEventsError as error:
        report = read_saved_report(location, error, settings)
        set_inputs(report, [location])
        return report
    if len(parts) > 1:
        return _load_merged_job(location, parts, name, settings)
    study = Study(parts[0], settings)
    rank = parts[0].header.rank  # a trace that states none is the only rank of its run
    return _report(study, name, [(0 if rank is None else rank, location)])


def _report(study: Study, name: str, files: Sequence[tuple[int, str]]) -> Report:
    advisor = Advisor(study)
    return Report(summarise(advisor, name), advisor, files)


def _load_job(
    locations: Sequence[str], named: str, name: str, settings: Settings, executor: Any, progress: Progress | None
) -> Report:
    from traceattn.job.assembling import study_job  # a report on one trace is spared these imports
    from traceattn.job.workers import summarise_files

    members, unreadable = summarise_files(locations, settings, executor, progress)
    if not members:
        raise TraceError(f"{named}: no file here is a usable trace. {' '.join(unreadable[:3])}".strip())
    job = study_job(members, unreadable, lambda member: _read_parts(member.location, progress)[member.part], settings)
    return _report(job.study, name, job.files)


def _load_merged_job(location: str, parts: list[Trace], name: str, settings: Settings) -> Report:
    from traceattn.job.assembling import study_job
    from traceattn.job.members import members_of

    job = study_job(members_of(location, parts, settings), [], lambda member: parts[member.part], settings)
    return _report(job.study, name, job.files)


EXAMPLE = Path(__file__).with_name("example.json.xz")
