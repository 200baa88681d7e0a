"""The step, attention's share and the memory, against the length and against the batch."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go

from traceattn.render.figures.style import COLOURS, GRID, new_figure
from traceattn.report.outlook import Outlook, Point

# Each row of plots: the field of a point, the axis's title, the format of a value, and the colour.
_ROWS = (
    ("step_ms", "step, ms", "%{y:,.1f} ms", "matmul"),
    ("attention_share", "attention's share", "%{y:.0%}", "attention"),
    ("peak_memory_mb", "memory, MB", "%{y:,.0f} MB", "norm"),
)
_GAP_SHARE = 0.12  # of a plot's height


def length_figure(outlook: Outlook) -> go.Figure:
    return _figure("At other lengths", f"length, {outlook.length_unit}", outlook.by_length, outlook.length, outlook)


def batch_figure(outlook: Outlook) -> go.Figure:
    traced = outlook.traced.size if outlook.traced else None
    return _figure("At other batches", "batch", outlook.by_batch, traced, outlook)


def _figure(title: str, x_title: str, points: Sequence[Point], traced: int | None, outlook: Outlook) -> go.Figure:
    """The plots stand above one another, on one x axis. The traced size has the larger mark."""
    rows = [row for row in _ROWS if any(getattr(point, row[0]) for point in points)]
    figure = new_figure(title, [], x_title, showlegend=False, height=90 + 140 * max(len(rows), 1))
    sizes = [point.size for point in points]
    for place, (field, y_title, value_format, colour) in enumerate(reversed(rows)):
        number = str(place + 1) if place else ""
        traces = [_curve(points, field, traced, value_format, COLOURS[colour])]
        if field == "peak_memory_mb" and outlook.capacity_mb:
            traces.append(_capacity(sizes, outlook.capacity_mb))
        figure.add_traces([trace.update(yaxis=f"y{number}") for trace in traces])
        axis = {"tickformat": ".0%", "range": [0, 1]} if field == "attention_share" else _log_axis(points, field)
        domain = (place / len(rows), (place + 1 - _GAP_SHARE) / len(rows))
        style = {"title": y_title, "domain": domain, "gridcolor": GRID, "zeroline": False, "automargin": True}
        figure.update_layout({f"yaxis{number}": axis | style})
    return figure.update_xaxes(type="log", tickvals=sizes, ticktext=[f"{size:,}" for size in sizes])


def _curve(points: Sequence[Point], field: str, traced: int | None, value_format: str, colour: str) -> go.Scatter:
    return go.Scatter(
        x=[point.size for point in points],
        y=[getattr(point, field) for point in points],
        mode="lines+markers",
        line={"color": colour},
        marker={"size": [11 if point.size == traced else 5 for point in points]},
        hovertemplate=f"{value_format} at %{{x:,}}<extra></extra>",
    )


def _log_axis(points: Sequence[Point], field: str) -> dict[str, object]:
    """With a tick at each power of ten, or at 1, 2 and 5 where the values span few of those."""
    values = [value for point in points if (value := getattr(point, field))]
    is_wide = bool(values) and math.log10(max(values) / min(values)) > 2
    return {"type": "log", "dtick": 1 if is_wide else "D2", "minorloglabels": "complete", "tickformat": ",~r"}


def _capacity(sizes: Sequence[int], capacity_mb: float) -> go.Scatter:
    return go.Scatter(
        x=[sizes[0], sizes[-1]],
        y=[capacity_mb, capacity_mb],
        mode="lines+text",
        text=["the GPU's capacity", ""],
        textposition="top right",
        line={"color": COLOURS["unknown"], "dash": "dash", "width": 1},
        hovertemplate="%{y:,.0f} MB<extra></extra>",
    )
