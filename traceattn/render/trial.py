"""The layout of a trial."""

from traceattn.quantities import counted, figure, ms, times
from traceattn.render.document import Block, Cell, Code, Document, Section, Table, number_cell, sections
from traceattn.trials.records import BaselineRun, TrialRow, TrialSummary, small_percent

_HEADERS = ("fix", "result", "predicted", "measured", "noise", "speed-up", "peak memory", "one-off", "loss drift")
_BLANK = Cell("")


def trial_document(result: TrialSummary) -> Document:
    runs = [_baseline_cells(name, run) for name, run in baseline_runs(result)]
    runs += [_cells(row) for row in result.trials]
    return Document(
        title=f"traceattn try: {result.script}",
        verdict=result.verdict,
        context=f"{result.script} · {result.device} · started {counted(result.starts, 'time')}",
        doubts=[finding.text for finding in result.findings if finding.kind == "doubt"],
        sections=sections(
            Section("The patch", _patch(result), 0),
            Section("Runs", [Table(_HEADERS, runs)], 0),
            Section("Losses", [_losses(result)]),
            Section("Traces", [_traces(result)]),
        ),
    )


def _patch(result: TrialSummary) -> list[Block]:
    gains: list[list[Cell | str]] = [
        [part.fix, number_cell(part.before_ms, ms), number_cell(part.step_ms, ms), number_cell(part.speedup, times)]
        for part in result.parts
    ]
    blocks: list[Block] = [Table(["part", "before", "after", "speed-up"], gains)]
    if result.patch:
        blocks.append(Code(result.patch))
    if result.apply:
        blocks += ["Apply it with:", Code(result.apply)]
    if result.command:
        blocks += ["Start the script with:", Code(result.command)]
    return blocks


def _status(row: TrialRow) -> str:
    """A row of a later round is held against the winner before it."""
    if not row.settled:
        return "unsure"
    link = {"faster": "than", "slower": "than", "same": "as"}.get(row.status)
    return f"{row.status} {link} {row.against}" if link and row.against else row.status


def baseline_runs(result: TrialSummary) -> list[tuple[str, BaselineRun]]:
    return [("baseline", result.baseline), *([("rerun", result.rerun)] if result.rerun else [])]


def _baseline_cells(name: str, run: BaselineRun) -> list[Cell | str]:
    drift = _BLANK if run.loss_drift is None else number_cell(run.loss_drift, small_percent)
    return [name, "", _BLANK, *_step(run), _BLANK, number_cell(run.peak_memory_mb, _megabytes), _BLANK, drift]


def _cells(row: TrialRow) -> list[Cell | str]:
    code = "\n".join(row.lines) if row.step_ms is None else None
    name = Cell(row.fix, code=code, remark=row.reason)
    predicted = _BLANK if row.predicted_ms is None else number_cell(row.predicted_ms, ms)
    if row.step_ms is None:
        return [name, row.status, predicted, *[_BLANK] * 6]
    return [
        name,
        _status(row),
        predicted,
        *_step(row),
        number_cell(row.speedup, times),
        number_cell(row.peak_memory_mb, _megabytes),
        number_cell(row.one_off_s, lambda seconds: f"{seconds:,.0f} s"),
        number_cell(row.loss_drift, small_percent),
    ]


def _step(run: BaselineRun | TrialRow) -> list[Cell]:
    return [number_cell(run.step_ms, ms), number_cell(run.noise_ms, lambda noise_ms: f"±{figure(noise_ms)}")]


def _megabytes(size_mb: float) -> str:
    return f"{figure(size_mb)} MB"


def _losses(result: TrialSummary) -> Table:
    def listed(losses: tuple[float | None, ...]) -> str:
        return ", ".join("not finite" if loss is None else f"{loss:.5g}" for loss in losses[:5])

    rows: list[list[Cell | str]] = [[name, listed(run.losses), _BLANK] for name, run in baseline_runs(result)]
    rows += [
        [row.fix, listed(row.losses), number_cell(row.loss_tolerance, small_percent)]
        for row in result.trials
        if row.losses
    ]
    return Table(["run", "first losses", "drift allowed"], rows if result.baseline.losses else [])


def _traces(result: TrialSummary) -> Table:
    rows = [[name, run.trace] for name, run in baseline_runs(result)]
    return Table(["run", "folder"], rows + [[row.fix, row.trace] for row in result.trials if row.trace])
