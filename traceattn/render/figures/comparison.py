"""The figures of a comparison and of a ranking."""

import plotly.graph_objects as go

from traceattn.comparison.records import Basis, RankedRun, RankingSummary
from traceattn.comparison.waterfall import Waterfall
from traceattn.quantities import ms, signed_ms
from traceattn.render.figures.style import COLOURS, GRID, new_figure, plain_label

SLOWER, FASTER, NEUTRAL = "#d1495b", COLOURS["optimizer"], COLOURS["matmul"]
ROW_PIXELS = 34
FRAME_PIXELS = 130  # the title and the axis


def waterfall_figure(way: Waterfall, basis: Basis) -> go.Figure:
    changes_ms = [part.change_ms for part in way.parts]
    waterfall = go.Waterfall(
        x=["base", *(plain_label(part.name) for part in way.parts), "new"],
        y=[way.step.base_ms, *changes_ms, 0],
        measure=["absolute", *["relative"] * len(way.parts), "total"],
        hoverinfo="x+text",
        textposition="outside",
        cliponaxis=False,
        constraintext="none",
        text=[ms(way.step.base_ms), *map(signed_ms, changes_ms), ms(way.step.new_ms)],
        connector_line_color=GRID,
        increasing_marker_color=SLOWER,
        decreasing_marker_color=FASTER,
        totals_marker_color=NEUTRAL,
    )
    return new_figure("From the base step to the new one", [waterfall], "", f"ms per {basis} step", height=380)


def ranking_figure(ranking: RankingSummary) -> go.Figure:
    """In the order given, so that a series of commits shows where its step changed."""
    runs = sorted(ranking.runs, key=lambda run: run.position)
    bars = go.Bar(
        x=[run.step_ms for run in runs],
        y=[plain_label(run.source) for run in runs],
        orientation="h",
        marker_color=[_colour(run) for run in runs],
        error_x={"array": [run.margin_ms for run in runs], "color": COLOURS["unknown"]},
        text=[ms(run.step_ms) for run in runs],
        insidetextanchor="start",
        hovertext=[run.reason or "base" for run in runs],
        hoverinfo="y+text",
        showlegend=False,
    )
    height = FRAME_PIXELS + ROW_PIXELS * len(runs)
    figure = new_figure("Each run against the first", [bars], f"ms per {ranking.basis} step, ± noise", height=height)
    figure.add_vline(runs[0].step_ms, line={"color": COLOURS["unknown"], "dash": "dot", "width": 1})
    return figure.update_yaxes(autorange="reversed", type="category")


def _colour(run: RankedRun) -> str:
    if run.place is None:
        return COLOURS["kernel_gaps"]
    return NEUTRAL if not run.significant else SLOWER if run.step_change_ms > 0 else FASTER
