"""The step's parts, the waiting of ranks, and the step against attention's speed-up."""

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from traceattn.quantities import label
from traceattn.render.figures.style import COLOURS, new_figure
from traceattn.replay.prediction import Prediction
from traceattn.report.records import Summary
from traceattn.waits.parts import PARTS

MAX_STEPS = 200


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
    return new_figure("Budget per step", traces, "ms", barmode="stack", yaxis_autorange="reversed")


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
    return new_figure(
        "Step time against attention speed-up",
        [band, line],
        "attention speed-up",
        "ms per step",
        yaxis_rangemode="tozero",
    )


def waiting_figure(summary: Summary) -> go.Figure:
    """The pale cell in a step is its straggler: the rank that waits for no one."""
    ranks = [rank for rank in summary.ranks if rank.waiting_by_step_ms]
    heatmap = go.Heatmap(
        x=list(range(len(ranks[0].waiting_by_step_ms))) if ranks else [],
        y=[str(rank.rank) for rank in ranks],
        z=[list(rank.waiting_by_step_ms) for rank in ranks],
        zmin=0,
        colorscale=[[0, "rgba(128, 128, 128, 0.08)"], [1, COLOURS["communication"]]],
        colorbar={"title": "ms"},
        hovertemplate="rank %{y}, step %{x}: %{z:.2f} ms<extra></extra>",
    )
    axes = {"xaxis_type": "category", "yaxis_type": "category", "yaxis_autorange": "reversed"}
    grid = {"xaxis_showgrid": False, "yaxis_showgrid": False}
    return new_figure("Waiting for other ranks", [heatmap], "step", "rank", **axes, **grid)


def naming_rank(figure: go.Figure, summary: Summary) -> go.Figure:
    """A chart of one rank's events, with that rank in its title if the job has others."""
    environment = summary.environment
    is_one_of_several = len(summary.ranks) > 1 or (environment.world_size is not None and environment.world_size > 1)
    if is_one_of_several and environment.rank is not None:
        figure.update_layout(title_text=f"{figure.layout.title.text}, rank {environment.rank}")
    return figure
