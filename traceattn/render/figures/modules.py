"""Time by module, and memory over the step."""

from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go

from traceattn.render.figures.style import COLOURS, new_figure, plain_label
from traceattn.report.records import Summary
from traceattn.timeline.module_tree import short_path

MAX_BARS = 15


def modules_figure(summary: Summary) -> go.Figure:
    """The modules with the most time of their own, so that no time is drawn twice."""
    rows = sorted(summary.modules, key=lambda one: -one.own_ms)[:MAX_BARS]
    bars = go.Bar(
        y=list(range(len(rows))),
        x=[one.own_ms for one in rows],
        orientation="h",
        marker_color=COLOURS["matmul"],
        customdata=[
            [plain_label(one.module), plain_label(one.type), one.count, plain_label(one.source or "")] for one in rows
        ],
        hovertemplate="%{customdata[0]}<br>%{customdata[2]} × %{customdata[1]}<br>%{x:,.2f} ms"
        "<br>%{customdata[3]}<extra></extra>",
    )
    figure = new_figure("Own time by module", [bars], "ms per step", height=120 + 24 * len(rows))
    # Two classes can share a folded path, and plotly would put equal labels on one bar.
    labels = [plain_label(short_path(one.module)) for one in rows]
    return figure.update_yaxes(autorange="reversed", tickvals=bars.y, ticktext=labels, zeroline=False, showgrid=False)


def memory_figure(curve: Mapping[str, Any]) -> go.Figure:
    """`curve` has the columns of `report.memory`, for the events to draw.

    They are drawn in order rather than by time, since a host that runs ahead does all of it in a sliver of the step.
    """
    labels = [
        "<br>".join(plain_label(part) for part in parts if part)
        for parts in zip(curve["phase"], curve["op"], curve["module"], curve["source"], strict=True)
    ]
    series = {"all tensors": ("allocated_mb", "matmul"), "allocated by attention": ("attention_mb", "attention")}
    traces = [
        go.Scatter(
            x=list(range(len(labels))),
            customdata=list(curve["time_ms"]),
            y=list(curve[column]),
            name=name,
            mode="lines",
            fill="tozeroy",
            line={"color": COLOURS[colour], "shape": "hv", "width": 1},
            hovertext=labels,
            hovertemplate="%{y:,.0f} MB at %{customdata:,.2f} ms into the step<br>%{hovertext}",
        )
        for name, (column, colour) in series.items()
        if column == "allocated_mb" or any(curve[column])
    ]
    title = f"Memory over step {curve['step'][0]}" if labels else "Memory"
    return new_figure(
        title,
        traces,
        "allocations and frees, in order",
        "MB",
        showlegend=True,
        xaxis_showticklabels=False,
    )
