"""The figures of a watched run."""

import plotly.graph_objects as go

from traceattn.render.figures.style import COLOURS, new_figure, plain_label
from traceattn.runs.records import Run


def step_figure(run: Run) -> go.Figure:
    steps = [window.step for window in run.windows]
    traces = [_line("step", steps, [window.step_ms for window in run.windows], COLOURS["matmul"])]
    if any(window.data_wait_ms for window in run.windows):
        waits_ms = [window.data_wait_ms for window in run.windows]
        traces.append(_line("in the DataLoader", steps, waits_ms, COLOURS["wait_data"]))
    figure = new_figure("The step over time", traces, "step", "ms").update_yaxes(rangemode="tozero")
    for snap in run.snaps:
        figure.add_vline(
            snap.step, line={"dash": "dot", "color": COLOURS["other"]}, annotation_text=plain_label(snap.folder)
        )
    return figure


def growth_figure(run: Run) -> go.Figure:
    steps = [sample.step for sample in run.memory]
    sizes_mb = {"host": [one.host_mb for one in run.memory], "GPU": [one.gpu_mb for one in run.memory]}
    colours = {"host": COLOURS["host op"], "GPU": COLOURS["optimizer"]}
    traces = [_line(name, steps, sizes, colours[name]) for name, sizes in sizes_mb.items() if any(sizes)]
    figure = new_figure("Memory at the end of a step", traces, "step", "MB", showlegend=True)
    return figure.update_yaxes(rangemode="tozero")


def _line(name: str, steps: list[int], values: list[float] | list[float | None], colour: str) -> go.Scatter:
    return go.Scatter(x=steps, y=values, name=name, mode="lines", line={"color": colour})
