"""The colours and layout that all figures share."""

import html
from collections.abc import Callable, Sequence
from typing import Any

import plotly.graph_objects as go
import plotly.io as pio

from traceattn.quantities import printable

# Attention is the one warm, strong colour; other work is blue and green, waiting is muted.
COLOURS = {
    "attention": "#e8590c", "matmul": "#3b78b8", "convolution": "#5f5fc4", "norm": "#2f9e9e", "elementwise": "#74add8",
    "optimizer": "#4d9e54", "other": "#8fa3b0", "copies": "#a3c585", "communication": "#9160b8",
    "wait_host": "#9b9b9b", "wait_sync": "#c9a227", "wait_data": "#c4708f", "wait_compile": "#a1785a",
    "wait_allocator": "#7d8450", "wait_communication": "#c1a3d9", "kernel_gaps": "#c8c8c8", "unknown": "#666666",
    "host op": "#7f8fa6", "host op, backward": "#55657e", "work of earlier steps": "#b9c7d6",
}  # fmt: skip
GRID = "rgba(128, 128, 128, 0.25)"
CLEAR = "rgba(0, 0, 0, 0)"

# plotly's "Share chart" button would upload a figure's data, kernel names included, to Plotly's cloud.
PRIVATE_CONFIG = {"showSendToCloud": False}


class PrivateFigure(go.Figure):
    """A plotly figure without the "Share chart" button. plotly takes that setting only where a figure is shown."""

    # Of a timeline: makes what the page needs to draw it anew at each zoom.
    zoom_data: Callable[[], str] | None = None

    def show(self, *args: Any, **options: Any) -> None:
        super().show(*args, **_privately(options))

    def to_html(self, config: dict[str, Any] | None = None, *args: Any, **options: Any) -> str:
        return super().to_html(PRIVATE_CONFIG | (config or {}), *args, **options)

    def write_html(self, file: Any, config: dict[str, Any] | None = None, *args: Any, **options: Any) -> None:
        super().write_html(file, PRIVATE_CONFIG | (config or {}), *args, **options)

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(*args, **_privately(options))

    def _ipython_display_(self) -> None:
        if pio.renderers.render_on_display and pio.renderers.default:
            self.show()
        else:
            print(repr(self))


def _privately(options: dict[str, Any]) -> dict[str, Any]:
    """A config that is passed replaces the renderer's, so what the user has set there is carried over."""
    names = options.get("renderer") or pio.renderers.default
    config: dict[str, Any] = {}
    for name in names.split("+"):
        if name in pio.renderers:
            config |= getattr(pio.renderers[name], "config", None) or {}
    return options | {"config": config | PRIVATE_CONFIG | (options.get("config") or {})}


def plain_label(text: str) -> str:
    """plotly reads some HTML in its labels, `%{…}` as a template and `$…$` as TeX."""
    return html.escape(printable(text), quote=False).replace("%{", "%&#123;").replace("$", "&#36;")


def new_figure(title: str, traces: Sequence[Any], x_title: str, y_title: str = "", **layout: Any) -> go.Figure:
    # The unseen ticks keep the labels apart from the bars.
    axis = {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, "ticks": "outside", "tickcolor": CLEAR}
    axis |= {"exponentformat": "none", "separatethousands": True}  # not "20k MB"
    figure = PrivateFigure(list(traces))
    figure.update_layout(
        template="none", title={"text": title, "x": 0, "font": {"size": 15}}, height=340, font={"color": "#7d8590"},
        paper_bgcolor=CLEAR, plot_bgcolor=CLEAR, margin={"t": 40, "l": 10, "r": 10, "b": 10},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "traceorder": "normal"},
        xaxis=axis | {"title": x_title}, yaxis=axis | {"title": y_title},
    )  # fmt: skip
    return figure.update_layout(**layout)
