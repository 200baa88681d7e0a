"""The script of `traceattn repro`."""

from collections.abc import Sequence

from traceattn.api.loading import is_shared_pair, load
from traceattn.api.outputs import file_path, refuse_to_replace_foreign
from traceattn.api.report import Report, study_of
from traceattn.api.result import inputs_of
from traceattn.files import AnyPath, atomic_write, refuse_to_replace, refuse_unwritable
from traceattn.kineto.locations import find_traces
from traceattn.sharing.repro.script import write_script

SCRIPT_NAME = "repro.py"


def both_of_an_archive(traces: Sequence[str]) -> list[str]:
    """An archive that `share` made of two traces stands for both."""
    found = find_traces(traces[0]) if len(traces) == 1 else []
    return found if is_shared_pair(found) else list(traces)


def reproducer(traces: Sequence[str], op: str | None) -> str:
    return write_script(list(map(study_of, _reports(traces))), op)


def save_reproducer(traces: Sequence[str], op: str | None, output: AnyPath, *, overwrite: bool) -> AnyPath:
    path = file_path(output, SCRIPT_NAME)
    refuse_to_replace(path, traces)
    refuse_unwritable(path)
    if not overwrite:
        refuse_to_replace_foreign(path)
    reports = _reports(traces)
    refuse_to_replace(path, [location for report in reports for location in inputs_of(report)])
    script = write_script(list(map(study_of, reports)), op)
    with atomic_write(path) as file:
        file.write(script.encode())
    return path


def _reports(traces: Sequence[str]) -> list[Report]:
    return [load(trace) for trace in both_of_an_archive(traces)]
