"""The sections that only the Markdown has, for the maintainer who reads it."""

from collections.abc import Sequence

from traceattn.attention.kernel_names import without_parameters
from traceattn.quantities import ms, number, printable
from traceattn.render.document import UNKNOWN, Cell, Section, Table, number_cell, sections
from traceattn.render.sections.ops import kernel_rows
from traceattn.report.records import KernelTime
from traceattn.sharing.appendix import RunFacts

MAX_ATTENTION_KERNELS = 6


def bug_report_sections(runs: Sequence[RunFacts]) -> list[Section]:
    if len(runs) != 2:  # a report's own sections have its versions and its largest kernels
        return sections(
            Section("Kernels in attention", [_whole_names(run.attention_kernels) for run in runs]),
            Section("Settings", [_side_by_side(["value"], [run.settings for run in runs])]),
        )
    sides = {"base": runs[0], "new": runs[1]}
    return sections(
        *(Section(f"Largest kernels, {side}", [kernel_rows(run.kernels)]) for side, run in sides.items()),
        *(
            Section(f"Kernels in attention, {side}", [_whole_names(run.attention_kernels)])
            for side, run in sides.items()
        ),
        Section("Versions", [_side_by_side(list(sides), [run.versions for run in runs])]),
        Section("Settings", [_side_by_side(list(sides), [run.settings for run in runs])]),
    )


def _whole_names(kernels: Sequence[KernelTime]) -> Table:
    """With their template arguments, which say which tile sizes and options ran."""
    rows = [
        [
            number_cell(one.device_ms, ms),
            number_cell(one.count, number),
            Cell("", code=printable(without_parameters(one.kernel))),
        ]
        for one in kernels[:MAX_ATTENTION_KERNELS]
    ]
    return Table(["time", "count", "kernel"], rows)


def _side_by_side(headers: Sequence[str], values: Sequence[dict[str, str]]) -> Table:
    names = dict.fromkeys(name for own in values for name in own)
    return Table(["", *headers], [[name, *(own.get(name, UNKNOWN) for own in values)] for name in names])
