"""The attention calls' cost and efficiency."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from traceattn.render.figures.style import COLOURS, new_figure, plain_label
from traceattn.report.plot_data import tflops_spans
from traceattn.report.records import Call, Summary

MAX_CALLS = 12


def _call_names(calls: Sequence[Call]) -> list[str]:
    return [
        f"{plain_label(call.backend)} "
        f"{'recomputed' if call.recomputed else plain_label(call.phase)}<br>{plain_label(call.shape.describe())}"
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
    return new_figure(title, traces, unit, height=170 + 60 * len(calls), yaxis_autorange="reversed", showlegend=True)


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
        spans = tflops_spans(calls)
        figure.update_traces(error_x={"array": spans, "arrayminus": [0] * len(calls)}, selector={"name": "achieved"})
    return figure
