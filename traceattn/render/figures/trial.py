"""The figure of a trial."""

import plotly.graph_objects as go

from traceattn.render.figures.style import COLOURS, new_figure, plain_label
from traceattn.render.trial import baseline_runs
from traceattn.trials.records import BaselineRun, TrialRow, TrialSummary

_STATUS_COLOURS = {
    "no fix": COLOURS["matmul"],
    "faster": COLOURS["optimizer"],
    "same": COLOURS["other"],
    "slower": COLOURS["wait_sync"],
    "changes-loss": COLOURS["wait_data"],
}
BAR_PIXELS = 36
FRAME_PIXELS = 160


def trial_figure(result: TrialSummary) -> go.Figure:
    """A bar for each measured step, with its noise, and a mark where it was predicted."""
    measured = [row for row in result.trials if row.step_ms is not None]
    runs: list[tuple[str, str, BaselineRun | TrialRow]] = [(name, "no fix", run) for name, run in baseline_runs(result)]
    runs += [(plain_label(row.fix), row.status, row) for row in measured]
    traces = []
    for status, colour in _STATUS_COLOURS.items():
        if alike := {name: run for name, own_status, run in runs if own_status == status}:
            noise = {"array": [run.noise_ms for run in alike.values()], "thickness": 1, "color": COLOURS["other"]}
            steps_ms = [run.step_ms for run in alike.values()]
            traces.append(
                go.Bar(x=steps_ms, y=list(alike), error_x=noise, orientation="h", name=status, marker_color=colour)
            )
    if predicted := {plain_label(row.fix): row.predicted_ms for row in measured if row.predicted_ms is not None}:
        mark = {"symbol": "diamond", "size": 9, "color": COLOURS["attention"]}
        traces.append(
            go.Scatter(x=list(predicted.values()), y=list(predicted), mode="markers", marker=mark, name="predicted")
        )
    height = FRAME_PIXELS + BAR_PIXELS * len(runs)
    figure = new_figure("The step with each fix", traces, "ms per step", height=height, barmode="overlay")
    return figure.update_yaxes(categoryorder="array", categoryarray=[name for name, _, _ in reversed(runs)])
