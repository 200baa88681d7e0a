"""Every op against the hardware's roof."""

from collections.abc import Sequence

import plotly.graph_objects as go

from traceattn.quantities import ms, percent
from traceattn.render.figures.style import COLOURS, GRID, new_figure, plain_label
from traceattn.report.roofline_plot import Point, Roof, RooflinePlot

LARGEST_MARKER_PX = 34
_LEFT, _RIGHT = {"xaxis": "x", "yaxis": "y"}, {"xaxis": "x2", "yaxis": "y2"}


def roofline_figure(plot: RooflinePlot) -> go.Figure:
    longest_ms = max((point.op.device_ms for point in (*plot.products, *plot.streams)), default=1)
    traces = [
        *(_roof(roof, _LEFT, name_at=-1) for roof in plot.product_roofs),
        *(_roof(roof, _RIGHT, name_at=0) for roof in plot.stream_roofs),
        *_points(plot.products, longest_ms, "%{y:,.1f} TFLOP/s", _LEFT),
        *_points(plot.streams, longest_ms, "%{y:,.0f} GB/s", _RIGHT),
    ]
    axis = {"type": "log", "gridcolor": GRID, "automargin": True, "nticks": 4, "tickformat": ",~r"}
    return new_figure("Ops against the hardware (area is time)", traces, "").update_layout(
        height=440,
        legend={"itemsizing": "constant"},
        xaxis=axis | {"domain": (0, 0.45), "title": "matmuls and convolutions: FLOPs per byte"},
        yaxis=axis | {"title": "TFLOP/s"},
        xaxis2=axis | {"domain": (0.55, 1), "anchor": "y2", "title": "other ops: MB per call"},
        yaxis2=axis | {"anchor": "x2", "title": "GB/s"},
    )


def _roof(roof: Roof, panel: dict[str, str], *, name_at: int) -> go.Scatter:
    """Its name stands at one end, where few ops lie."""
    names = [""] * len(roof.x)
    names[name_at] = f"{plain_label(roof.name)} peak"
    return go.Scatter(
        x=roof.x,
        y=roof.y,
        mode="lines+text",
        text=names,
        textposition="top left" if name_at else "top right",
        line={"color": COLOURS["unknown"], "width": 1.5},
        showlegend=False,
        hoverinfo="y",
        **panel,
    )


def _points(points: Sequence[Point], longest_ms: float, rate: str, panel: dict[str, str]) -> list[go.Scatter]:
    traces = []
    for category in dict.fromkeys(point.op.category for point in points):
        own = [point for point in points if point.op.category == category]
        marker = {
            "color": COLOURS.get(category, COLOURS["other"]),
            "size": [point.op.device_ms for point in own],
            "sizemode": "area",
            "sizeref": 2 * longest_ms / LARGEST_MARKER_PX**2,
            "sizemin": 2,
        }
        traces.append(
            go.Scatter(
                x=[point.x for point in own],
                y=[point.y for point in own],
                mode="markers",
                name=plain_label(category),
                marker=marker,
                hovertext=[_hover_text(point) for point in own],
                hovertemplate=f"%{{hovertext}}<br>{rate}<extra></extra>",
                **panel,
            )
        )
    return traces


def _hover_text(point: Point) -> str:
    op = point.op
    share = None if op.share_of_peak is None else f"{percent(op.share_of_peak)} of peak"
    lines = [
        (op.op, op.dtype),
        (op.shape, op.source),
        (ms(op.device_ms), f"limited by {op.limit}", share, op.caveat),
    ]
    return "<br>".join(plain_label(", ".join(part for part in line if part)) for line in lines)
