"""plotly figures. They are returned, and never shown unasked."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from traceattn.analysis.benchmark import BenchRow, BenchSummary
from traceattn.analysis.budget import PARTS
from traceattn.analysis.comparing.results import ComparisonSummary
from traceattn.analysis.results import Call, Prediction, Summary
from traceattn.analysis.series import Bars
from traceattn.analysis.wording import label, ms, signed_ms
from traceattn.render.comparison import waterfall_parts
from traceattn.render.document import printable

MAX_CALLS = 12
MAX_STEPS = 200

# Attention is the one warm, strong colour; other work is blue and green, waiting is muted.
COLOURS = {
    "attention": "#e8590c", "matmul": "#3b78b8", "convolution": "#5f5fc4", "norm": "#2f9e9e", "elementwise": "#74add8",
    "optimizer": "#4d9e54", "other": "#8fa3b0", "copies": "#a3c585", "communication": "#9160b8",
    "wait_host": "#9b9b9b", "wait_sync": "#c9a227", "wait_data": "#c4708f", "wait_compile": "#a1785a",
    "wait_allocator": "#7d8450", "wait_communication": "#c1a3d9", "kernel_gaps": "#c8c8c8", "unknown": "#666666",
    "host op": "#7f8fa6", "host op, backward": "#55657e",
}  # fmt: skip
_GRID = "rgba(128, 128, 128, 0.25)"


def _plain(text: str) -> str:
    """plotly reads some HTML in its labels, `%{…}` as a template and `$…$` as TeX."""
    return html.escape(printable(text), quote=False).replace("%{", "%&#123;").replace("$", "&#36;")


def _figure(title: str, traces: Sequence[Any], x_title: str, y_title: str = "", **layout: Any) -> go.Figure:
    axis = {"gridcolor": _GRID, "zerolinecolor": _GRID, "automargin": True}
    figure = go.Figure(list(traces))
    figure.update_layout(
        template="none", title={"text": title, "x": 0, "font": {"size": 15}}, height=340, font={"color": "#7d8590"},
        paper_bgcolor="rgba(0,0,0,0)", plot_bgcolor="rgba(0,0,0,0)", margin={"t": 40, "l": 10, "r": 10, "b": 10},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "traceorder": "normal"},
        xaxis=axis | {"title": x_title}, yaxis=axis | {"title": y_title},
    )  # fmt: skip
    return figure.update_layout(**layout)


def budget_figure(summary: Summary, steps: Mapping[str, Any] | None) -> go.Figure:
    """`steps` is the table of steps; a saved report has only their mean."""
    rows = (
        {
            f"step {step}": {part: float(steps[f"{part}_ms"][step]) for part in PARTS}
            for step in steps["step"][:MAX_STEPS]
        }
        if steps
        else {"traced": summary.budget_ms}
    )
    rows |= {"no profiler": summary.true_budget_ms} if summary.true_budget_ms else {}
    traces = [
        go.Bar(
            y=list(rows),
            x=[row[part] for row in rows.values()],
            name=label(part),
            orientation="h",
            marker_color=COLOURS[part],
            hovertemplate="%{x:.2f} ms",
        )
        for part in PARTS
        if any(row.get(part) for row in rows.values())
    ]
    return _figure("Budget per step", traces, "ms", barmode="stack", yaxis_autorange="reversed")


def timeline_figure(lanes: Sequence[Bars], step: int) -> go.Figure:
    first_of_part = {bars.part: bars for bars in reversed(lanes)}
    traces = [
        go.Bar(
            y=[bars.lane] * len(bars.names),
            base=bars.start_ms,
            x=bars.duration_ms,
            orientation="h",
            name=label(bars.part),
            legendgroup=bars.part,
            showlegend=first_of_part[bars.part] is bars,
            marker={"color": COLOURS[bars.part], "line_width": 0},
            customdata=[
                f"{_plain(name)} {ms(duration_ms)}"
                for name, duration_ms in zip(bars.names, bars.duration_ms, strict=True)
            ],
            hovertemplate="%{customdata}",
        )
        for bars in lanes
    ]
    return _figure(
        f"Step {step}, as traced",
        traces,
        "ms since the host began it",
        barmode="overlay",
        yaxis_autorange="reversed",
        yaxis_fixedrange=True,
    )


def _call_names(calls: Sequence[Call]) -> list[str]:
    return [
        f"{_plain(call.backend)} "
        f"{'recomputed' if call.recomputed else _plain(call.phase)}<br>{_plain(call.shape.describe())}"
        for call in calls
    ]


def _per_call(title: str, calls: Sequence[Call], series: Mapping[str, tuple[str, str]], unit: str) -> go.Figure:
    traces = [
        go.Bar(
            y=_call_names(calls),
            x=values,
            name=name,
            orientation="h",
            marker_color=COLOURS[colour],
            hovertemplate=f"%{{x:,.1f}} {unit}",
        )
        for name, (field, colour) in series.items()
        if any(values := [getattr(call, field) for call in calls])
    ]
    return _figure(title, traces, unit, height=170 + 60 * len(calls), yaxis_autorange="reversed", showlegend=True)


def calls_figure(summary: Summary) -> go.Figure:
    series = {
        "device": ("device_us_per_call", "attention"),
        "host, traced": ("host_us_per_call", "wait_host"),
        "host, estimated true": ("true_host_us_per_call", "matmul"),
    }
    return _per_call("Host against device time per call", summary.attention.calls[:MAX_CALLS], series, "µs")


def efficiency_figure(summary: Summary) -> go.Figure:
    calls = [call for call in summary.attention.calls if call.tflops_low][:MAX_CALLS]
    series = {"achieved": ("tflops_low", "attention"), "dense peak": ("peak_tflops", "kernel_gaps")}
    figure = _per_call("TFLOP/s against the peak", calls, series, "TFLOP/s")
    if any(call.tflops is None for call in calls):
        spans = [(call.tflops_high or 0) - (call.tflops_low or 0) for call in calls]
        figure.update_traces(error_x={"array": spans, "arrayminus": [0] * len(calls)}, selector={"name": "achieved"})
    return figure


def speedup_figure(curve: Sequence[tuple[float, Prediction]]) -> go.Figure:
    speedups = [speedup for speedup, _ in curve]
    edges_ms = [one.step_low_ms for _, one in curve] + [one.step_high_ms for _, one in reversed(curve)]
    band = go.Scatter(
        x=speedups + speedups[::-1],
        y=edges_ms,
        fill="toself",
        fillcolor="rgba(232, 89, 12, 0.15)",
        mode="none",
        name="range",
        hoverinfo="skip",
    )
    line = go.Scatter(
        x=speedups,
        y=[one.step_ms for _, one in curve],
        name="predicted",
        line_color=COLOURS["attention"],
        hovertemplate="%{x}x: %{y:.1f} ms",
    )
    return _figure(
        "Step time against attention speed-up",
        [band, line],
        "attention speed-up",
        "ms per step",
        yaxis_rangemode="tozero",
    )


def waterfall_figure(result: ComparisonSummary) -> go.Figure:
    parts = waterfall_parts(result)
    changes_ms = [new_ms - base_ms for _, base_ms, new_ms in parts]
    waterfall = go.Waterfall(
        x=["base", *(_plain(name) for name, _, _ in parts), "new"],
        y=[result.base.step_ms, *changes_ms, 0],
        measure=["absolute", *["relative"] * len(parts), "total"],
        hoverinfo="x+text",
        textposition="outside",
        cliponaxis=False,
        text=[ms(result.base.step_ms), *map(signed_ms, changes_ms), ms(result.new.step_ms)],
        connector_line_color=_GRID,
        increasing_marker_color="#d1495b",
        decreasing_marker_color=COLOURS["optimizer"],
        totals_marker_color=COLOURS["matmul"],
    )
    return _figure(
        "From the base step to the new one", [waterfall], "", f"ms per {_plain(result.basis)} step", height=380
    )


def bench_figure(result: BenchSummary) -> go.Figure:
    """Over length; with a single length, by backend."""
    rows = [row for row in result.rows if row.tflops]
    if len({row.q_len for row in rows}) < 2:
        bars = [
            go.Bar(
                x=[
                    _plain(row.backend) + f"<br>{_plain(row.shape)}" * (len({r.shape for r in rows}) > 1)
                    for row in rows
                    if row.phase == phase
                ],
                y=[row.tflops for row in rows if row.phase == phase],
                name=phase,
                marker_color=COLOURS[colour],
            )
            for phase, colour in (("forward", "attention"), ("backward", "matmul"))
        ]
        return _figure("TFLOP/s by backend", bars, "", "TFLOP/s")
    backends = list(dict.fromkeys(row.backend for row in rows))
    lines: dict[tuple[str, str, str], list[BenchRow]] = {}
    for row in sorted(rows, key=lambda row: row.q_len):
        lines.setdefault(
            (row.backend, row.phase, f"B {row.batch}, H {row.heads}/{row.kv_heads}, D {row.head_dim}, {row.dtype}"), []
        ).append(row)
    several = len({rest for _, _, rest in lines}) > 1
    palette = [
        COLOURS[part]
        for part in ("attention", "matmul", "optimizer", "communication", "wait_sync", "norm", "wait_data", "wait_host")
    ]
    traces = [
        go.Scatter(
            x=[row.q_len for row in line],
            y=[row.tflops for row in line],
            name=_plain(f"{backend} {phase}" + f" ({rest})" * several),
            line={
                "color": palette[backends.index(backend) % len(palette)],
                "dash": "solid" if phase == "forward" else "dot",
            },
        )
        for (backend, phase, rest), line in lines.items()
    ]
    return _figure(
        "TFLOP/s over length",
        traces,
        "length",
        "TFLOP/s",
        xaxis_type="log",
        xaxis_tickvals=sorted({row.q_len for row in rows}),
        height=440,
    )
