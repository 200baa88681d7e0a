"""`traceattn.share`: one archive for a bug report, with the report, a reproducer and a trimmed, scrubbed trace."""

import gzip
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from traceattn.api.comparison import Comparable, StepTimes, compare
from traceattn.api.loading import SHARED_PAIR, is_shared_pair, load
from traceattn.api.outputs import file_path, refuse_to_replace_foreign
from traceattn.api.report import Report, study_of
from traceattn.api.result import inputs_of, summary_of
from traceattn.errors import TraceError
from traceattn.files import AnyPath, atomic_write, refuse_to_replace, refuse_unwritable, scratch_folder
from traceattn.quantities import counted
from traceattn.sharing.anonymous import names_for
from traceattn.sharing.excerpt import take_excerpt
from traceattn.sharing.listing import listing
from traceattn.sharing.names import Names
from traceattn.sharing.repro.script import write_script
from traceattn.trace.locations import find_traces
from traceattn.trace.reader import Trace
from traceattn.trace.writer import trace_json

SCRIPT_NAME = "repro.py"


def both_of_an_archive(traces: Sequence[str]) -> list[str]:
    """An archive that `share` made of two traces stands for both."""
    found = find_traces(traces[0]) if len(traces) == 1 else []
    return found if is_shared_pair(found) else list(traces)


def reproducer(traces: Sequence[str], op: str | None) -> str:
    return write_script(list(map(study_of, _loaded(traces))), op)


def save_reproducer(traces: Sequence[str], op: str | None, output: AnyPath, *, overwrite: bool) -> AnyPath:
    path = file_path(output, SCRIPT_NAME)
    refuse_to_replace(path, traces)
    refuse_unwritable(path)
    if not overwrite:
        refuse_to_replace_foreign(path)
    reports = _loaded(traces)
    refuse_to_replace(path, [location for report in reports for location in inputs_of(report)])
    script = write_script(list(map(study_of, reports)), op)
    with atomic_write(path) as file:
        file.write(script.encode())
    return path


def _loaded(traces: Sequence[str]) -> list[Report]:
    return [load(trace) for trace in both_of_an_archive(traces)]


ARCHIVE_NAME = "bug.zip"
REMOVED_NAME = "removed.txt"
TRACES_BYTES = 21_000_000  # leaves room for the HTML within GitHub's 25 MB for an attachment
MAX_EVENTS = 1_000_000  # about what fits

_KEPT = (
    "A user's or a host's name is found only if a path or the metadata shows it, or if it is this machine's.\n"
    "Still in it: the names of ops and kernels, tensor shapes, numeric arguments, the GPU, versions and settings.\n"
)
_OWN_NAMES_KEPT = "So are the names of your ranges, classes, files and functions, which --neutral-names replaces.\n"
_LISTED = "The end of report.md lists all the text that is still in it.\n"


def share(
    trace: Comparable,
    other: Comparable | None = None,
    *,
    output: AnyPath = ARCHIVE_NAME,
    step_ms: float | StepTimes | None = None,
    neutral_names: bool = False,
    overwrite: bool = False,
) -> Path:
    """Pack a report, a reproducer and a trace without personal details into one archive, and return its path.

    The archive's `removed.txt` says what was taken out, and its `report.md` lists all the text that is left.

    Args:
        trace: A report, or anything that `load` takes.
        other: A second one. The archive then holds their comparison.
        output: The archive to write, or a folder for `bug.zip`.
        step_ms: The time of one step without the profiler; a pair for two traces.
        neutral_names: Also replace the names of your own ranges, modules, optimizers, autograd Functions, files and
            functions.
        overwrite: Replace the archive if it exists. An input is never replaced.

    Raises:
        TraceError: The input is unusable, or the archive cannot be written.
    """
    traces = [trace] if other is None else [trace, other]
    named = [one for one in traces if isinstance(one, str | Path)]
    path = _archive_path(output, named, overwrite)
    if len(named) == len(traces):
        traces = list(both_of_an_archive(list(map(str, named))))
    reports = _reports(traces, step_ms)
    locations = [location for report in reports for location in inputs_of(report)]
    refuse_to_replace(path, locations)
    names = names_for([study_of(report).timeline.trace for report in reports], locations, neutral=neutral_names)
    files = _contents(reports, names, _KEPT if neutral_names else _KEPT + _OWN_NAMES_KEPT)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name.endswith(".gz") else zipfile.ZIP_DEFLATED)
    return path


def _archive_path(output: AnyPath, inputs: Sequence[AnyPath], overwrite: bool) -> Path:
    path = file_path(output, ARCHIVE_NAME)
    refuse_to_replace(path, inputs)
    refuse_unwritable(path)
    if path.suffix.lower() != ".zip":
        raise TraceError(f"{path}: the archive's name must end in .zip.")
    with suppress(OSError):  # writing will name the cause
        if path.exists() and not overwrite:
            raise TraceError(
                f"{path}: already exists. Choose another path, or replace it with --force (overwrite=True)."
            )
    return path


def _reports(traces: Sequence[Comparable], step_ms: float | StepTimes | None) -> list[Report]:
    times_ms = [None] * len(traces) if step_ms is None else step_ms if isinstance(step_ms, Sequence) else [step_ms]
    if len(times_ms) != len(traces):
        raise TraceError("give the step's time once for each trace.")
    if any(isinstance(one, Report) and one_ms is not None for one, one_ms in zip(traces, times_ms, strict=True)):
        raise TraceError("a report's figures are fixed. Pass step_ms to load(), or share the trace.")
    return [
        one if isinstance(one, Report) else load(one, step_ms=one_ms)
        for one, one_ms in zip(traces, times_ms, strict=True)
    ]


def _contents(reports: Sequence[Report], names: Names, kept: str) -> dict[str, bytes]:
    members = [name.removeprefix("#") for name in SHARED_PAIR] if len(reports) == 2 else ["trace.json.gz"]
    traces, excerpts, removed = {}, [], ""
    for member, report in zip(members, reports, strict=True):
        traces[member], excerpt, gone = _pack_trace(report, names, TRACES_BYTES // len(reports))
        excerpts.append(excerpt)
        removed += f"Removed from {member}:\n" + "".join(f"- {text}\n" for text in gone)
    if names.left_in:
        left_in = counted(len(names.left_in), "name")
        kept += f"A user's or a host's name is also a word in {left_in} of torch's or a kernel's, and stays there.\n"
    # All else is made from the scrubbed traces, so that nothing removed comes back.
    trimmed = [
        _read_back(traces[member], member, report, names) for member, report in zip(members, reports, strict=True)
    ]
    result = compare(trimmed[0], trimmed[1]) if len(trimmed) == 2 else trimmed[0]
    rules = [study_of(report).settings.rules for report in trimmed]
    left = listing(excerpts, [text for one in rules for text in (*one.kernels, *one.ranges)])
    texts = {
        "report.md": f"{result.render('markdown')}\n{left}",
        "report.html": result.render("html"),
        REMOVED_NAME: removed + kept + _LISTED,
    }
    with suppress(TraceError):  # report.md says why there is none
        texts[SCRIPT_NAME] = write_script([study_of(report) for report in trimmed])
    return traces | {name: text.encode(errors="replace") for name, text in texts.items()}


def _read_back(packed: bytes, member: str, original: Report, names: Names) -> Report:
    settings = study_of(original).settings
    with scratch_folder() as folder:
        (folder / member).write_bytes(packed)
        return load(
            folder / member,
            what_if=[scenario.text for scenario in settings.what_if],
            peak_tflops=settings.peak_tflops,
            attention_kernels=settings.rules.kernels,
            attention_ranges=list(map(names.range, settings.rules.ranges)),
        )


def _pack_trace(report: Report, names: Names, limit_bytes: int) -> tuple[bytes, Trace, list[str]]:
    """As many of the first steps as fit, packed and as a trace, and what was removed."""
    study, summary = study_of(report), summary_of(report)
    timeline = study.timeline
    events = len(timeline.ops) + 2 * len(timeline.work) + len(timeline.events.allocations)
    steps = timeline.steps if events <= MAX_EVENTS else max(1, MAX_EVENTS * timeline.steps // events)
    while True:
        excerpt = take_excerpt(study, steps, names)
        packed = gzip.compress(trace_json(excerpt.trace, excerpt.marks), compresslevel=6, mtime=0)
        if len(packed) <= limit_bytes:
            others = [f"every rank but {summary.environment.rank}"] if len(summary.ranks) > 1 else []
            return packed, excerpt.trace, others + excerpt.removed
        if steps == 1:
            raise TraceError(
                f"{summary.source}: even one step takes {len(packed) / 1e6:.0f} MB. Mark shorter steps, or "
                "attach only `--format markdown`."
            )
        steps = max(1, min(steps - 1, int(0.9 * steps * limit_bytes / len(packed))))


def removed_from(archive: Path) -> str:
    with zipfile.ZipFile(archive) as opened:
        return opened.read(REMOVED_NAME).decode()
