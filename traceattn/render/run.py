"""The layout of a watched run, above that of its latest trace."""

from dataclasses import replace

import msgspec

from traceattn.quantities import counted, long_duration, ms, percent, share_of, times
from traceattn.render.document import Block, Cell, Document, Section, Table, findings_list, number_cell, sections
from traceattn.runs.records import Run

PLOT_CHARS = 60
_HEIGHTS = "▁▂▃▄▅▆▇█"
_DETAILS = "Add --details for the evidence and all else."


def run_document(run: Run, trace: Document | None) -> Document:
    own = sections(
        Section("Where the time went", [_parts(run)], 0),
        Section("The step over time", _plot(run), 0),
        Section("What to change", [_advice(run)], 0),
        Section("", [one.text for one in run.findings if one.kind == "note" and one.code != "short-run"], 0),
        Section("Snaps", [_snaps(run)], 0),
        Section("Notes on the run", [findings_list([one for one in run.findings if one.code == "short-run"])], 1),
    )
    last_line = _DETAILS if run.ended else f"`traceattn snap` takes a trace, to see inside the step. {_DETAILS}"
    if trace:
        cautions = [f"Caution: {doubt}" for doubt in trace.doubts]
        title = f"Latest trace ({run.snaps[-1].folder})" if run.snaps else "Latest trace"
        own.append(Section(title, [*cautions, trace.verdict, trace.context], 0))
        # The run has filled the first screen, so the terminal shows the rest of the trace only on request.
        own += [
            replace(section, depth=max(section.depth, 1), title=section.title or "About the trace")
            for section in trace.sections
        ]
        last_line = _DETAILS
    return Document(
        title=f"traceattn report: {run.source}",
        verdict=run.verdict,
        context=_context(run),
        doubts=[finding.text for finding in run.findings if finding.kind == "doubt"],
        sections=own,
        last_line=last_line,
    )


def _context(run: Run) -> str:
    rank = [f"rank {run.rank} of {run.world_size}"] if run.world_size > 1 else []
    step = [] if run.step_ms is None else [f"{ms(run.step_ms)} per step"]
    state = "ended" if run.silent_s is None else f"last heard from {long_duration(run.silent_s)} ago"
    return " · ".join([run.device, *rank, counted(run.steps, "step"), *step, state])


def _parts(run: Run) -> Table:
    counts = {"evaluation": run.evaluations, "checkpoints": run.checkpoints, "epoch_starts": run.epoch_starts}
    rows: list[list[Cell | str]] = [
        [
            name.replace("_", " ") + (f" ({counts[name]:,})" if counts.get(name) else ""),
            number_cell(seconds, long_duration),
            number_cell(share_of(seconds, run.wall_s), percent),
            Cell("", bar=share_of(seconds, run.wall_s)),
        ]
        for name, seconds in msgspec.structs.asdict(run.parts_s).items()
        if seconds
    ]
    return Table(["", "time", "share", ""], rows)


def _plot(run: Run) -> list[Block]:
    """A line of bars that rise from zero, so that noise does not look like a change."""
    windows = run.windows
    if len(windows) < 2:
        return []
    chars = min(PLOT_CHARS, len(windows))
    groups = [windows[place * len(windows) // chars : (place + 1) * len(windows) // chars] for place in range(chars)]
    steps_ms = [sum(one.step_ms for one in group) / len(group) for group in groups]
    bars = "".join(_HEIGHTS[round(share_of(one, max(steps_ms)) * (len(_HEIGHTS) - 1))] for one in steps_ms)
    return [f"{ms(steps_ms[0])} {bars} {ms(steps_ms[-1])}"]


def _advice(run: Run) -> Table:
    rows: list[list[Cell | str]] = [
        [
            Cell(f"{place}. {finding.title}", code="\n".join(finding.lines), remark=finding.text),
            Cell("–") if finding.gain is None else Cell(times(1 + finding.gain), finding.gain),
        ]
        for place, finding in enumerate((one for one in run.findings if one.kind == "advice"), 1)
    ]
    return Table(["", "at most"], rows)


def _snaps(run: Run) -> Table:
    rows: list[list[Cell | str]] = [
        [
            snap.folder,
            Cell(f"{snap.step:,}", snap.step),
            number_cell(snap.step_before_ms, ms),
            number_cell(snap.step_after_ms, ms),
        ]
        for snap in run.snaps
    ]
    return Table(["", "at step", "step before", "step after"], rows)
