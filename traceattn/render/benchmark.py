"""The layout of a benchmark."""

from traceattn.benchmark.records import BenchRow, BenchSummary
from traceattn.quantities import counted, figure, ms, percent, share_of, speedup
from traceattn.render.document import (
    Cell,
    Document,
    Items,
    Section,
    Table,
    findings_list,
    kernel_cell,
    number_cell,
    sections,
)
from traceattn.replay.prediction import Prediction

_LEGEND = "TFLOP/s is FlashAttention's count (causal halved, backward 2.5x); model is not halved, with backward 2x."


def bench_document(result: BenchSummary) -> Document:
    shapes = dict.fromkeys(row.shape for row in result.rows)
    on_cpu = result.device == "CPU"
    notes = [finding for finding in result.findings if finding.kind != "doubt"]
    return Document(
        title="traceattn bench",
        verdict=result.verdict,
        context=f"{result.device} · medians of {counted(result.repeats, 'repeat')} · "
        f"{'wall time' if on_cpu else 'host times without the profiler'}",
        doubts=[finding.text for finding in result.findings if finding.kind == "doubt"],
        sections=sections(
            Section("The training step under each backend", [_predictions(result)], 0),
            *(
                Section(
                    f"B, H, S, D = {shape}", [_timings([row for row in result.rows if row.shape == shape], on_cpu)], 0
                )
                for shape in shapes
            ),
            Section("", [_LEGEND if shapes else "", findings_list(notes)], 0),
            Section("Kernels", [_kernels(result)], 0),
            Section("Could not run", [_skipped(result, with_shapes=len(shapes) != 1)], 0),
            Section("Accuracy and CUDA events", [_checks(result)]),
            Section("Environment", [_environment(result)]),
        ),
    )


def _skipped(result: BenchSummary, *, with_shapes: bool) -> Items:
    texts = (
        f"{one.backend} at {one.shape}: {one.reason}" if with_shapes else f"{one.backend}: {one.reason}"
        for one in result.skipped
    )
    return Items(list(dict.fromkeys(texts)))


def _environment(result: BenchSummary) -> Table:
    values = result.versions | {"peak from": result.peak_source}
    return Table(["", "value"], [[name, value] for name, value in values.items() if value])


def _step_range(prediction: Prediction) -> str:
    low_ms, high_ms = prediction.step_low_ms, prediction.step_high_ms
    return "" if low_ms is None or high_ms is None else f"{figure(low_ms)} to {ms(high_ms)}"


def _microseconds(value_ms: float) -> str:
    return f"{figure(value_ms * 1e3)} µs"


def _timings(rows: list[BenchRow], on_cpu: bool) -> Table:
    return Table(
        ["backend", "phase", "time" if on_cpu else "device", "spread", "host", "TFLOP/s", "model", "of peak", "memory"],
        [
            [
                f"{row.backend} (wrong)" if row.correct is False else row.backend,
                row.phase,
                number_cell(row.device_ms, _microseconds),
                number_cell(share_of(row.spread_ms, row.device_ms), percent),
                number_cell(row.host_ms, _microseconds),
                number_cell(row.tflops, figure),
                number_cell(row.model_tflops, figure),
                number_cell(row.share_of_peak, percent),
                number_cell(row.peak_memory_mb, lambda size_mb: f"{figure(size_mb)} MB")
                if row.phase == "forward"
                else "",
            ]
            for row in rows
        ],
    )


def _predictions(result: BenchSummary) -> Table:
    return Table(
        ["backend", "attention", "step", "range", "speed-up"],
        [
            [
                one.backend,
                number_cell(one.attention_ms, ms),
                number_cell(one.prediction.step_ms, ms),
                _step_range(one.prediction),
                number_cell(one.prediction.gain, speedup),
            ]
            for one in result.predictions
        ],
    )


def _kernels(result: BenchSummary) -> Table:
    cells: dict[tuple[str, str, str], Cell] = {}
    for row in result.rows:
        if (cell := kernel_cell(row.kernel)).text:
            cells[row.backend, row.phase, cell.text] = cell
    return Table(
        ["backend", "phase", "longest kernel"], [[backend, phase, cell] for (backend, phase, _), cell in cells.items()]
    )


def _checks(result: BenchSummary) -> Table:
    return Table(
        ["backend", "shape", "phase", "between events", "relative error"],
        [
            [
                row.backend,
                row.shape,
                row.phase,
                number_cell(row.event_ms, _microseconds),
                number_cell(row.relative_error, "{:.1e}".format) if row.phase == "forward" else "",
            ]
            for row in result.rows
        ],
    )
