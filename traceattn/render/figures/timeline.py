"""One step, as it was traced."""

import base64
import gzip
from collections.abc import Sequence
from statistics import median
from typing import Any

import msgspec
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from traceattn.quantities import duration, label
from traceattn.render.figures.style import COLOURS, new_figure, plain_label
from traceattn.report.plot_data import Description, Lane
from traceattn.report.records import Summary
from traceattn.trace.events import numbering

MAX_BARS = 2500  # per lane, in a figure that is drawn once. More would make it slow to zoom.
MAX_ZOOM_BYTES = 1_300_000  # the timeline's part of the page's 8 MB: about 180,000 events
GZIP_LEVEL = 6  # zlib's default. Python's 9 is much slower on digits.
MAX_LINE_CHARS = 60
LANE_PIXELS, FRAME_PIXELS = 52, 150
# plotly widens an opaque bar to a whole pixel, which would paint over every short gap.
TO_SCALE_OPACITY = 0.98


def step_to_show(summary: Summary) -> int:
    """The middle one. In a job with a straggler, that in which the others wait longest for the rank shown."""
    waiting_ms = {rank.rank: rank.waiting_by_step_ms for rank in summary.ranks if rank.waiting_by_step_ms}
    own_ms = waiting_ms.pop(summary.environment.rank, ()) if summary.environment.rank is not None else ()
    has_straggler = any(finding.code == "straggler" for finding in summary.findings)
    # Where the ranks recorded different steps, the waiting is of only some, which are not known by number.
    if not (has_straggler and waiting_ms) or any(len(one) != summary.steps for one in (own_ms, *waiting_ms.values())):
        return summary.steps // 2
    return max(range(summary.steps), key=lambda step: median(one[step] for one in waiting_ms.values()) - own_ms[step])


def timeline_figure(lanes: Sequence[Lane], step: int) -> go.Figure:
    traces = [trace for lane in lanes for trace in _bars_by_part(lane.pooled(MAX_BARS))]
    for first_of_part in {trace["name"]: trace for trace in reversed(traces)}.values():
        first_of_part["showlegend"] = True
    figure = new_figure(
        f"Step {step}, as traced",
        traces,
        "ms since the host began it",
        height=FRAME_PIXELS + LANE_PIXELS * len(lanes),
        barmode="overlay",
        yaxis_autorange="reversed",
        yaxis_fixedrange=True,
        hoverlabel_align="left",
    )
    figure.zoom_data = lambda: _zoom_data(lanes)
    return figure


def _bars_by_part(lane: Lane) -> list[dict[str, Any]]:
    texts = ["<br>".join(_lines(one)) for one in lane.descriptions]
    by_part: dict[str, list[tuple[float, float, str]]] = {}
    bars = zip(lane.start_ms, lane.duration_ms, lane.count.tolist(), lane.described_by.tolist(), strict=True)
    for start_ms, duration_ms, count, at in bars:
        heading = duration(duration_ms) if count == 1 else f"{duration(duration_ms)} in {count:,} events. The longest:"
        by_part.setdefault(lane.descriptions[at].part, []).append((start_ms, duration_ms, f"{heading}<br>{texts[at]}"))
    traces = []
    for part, own in by_part.items():
        starts_ms, durations_ms, hovers = zip(*own, strict=True)
        colour = COLOURS[part] if lane.is_marks else _to_scale(COLOURS[part])
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "y": [lane.title] * len(own),
                "base": starts_ms,
                "x": durations_ms,
                "name": label(part),
                "legendgroup": part,
                "showlegend": False,
                "marker": {"color": colour, "line": {"width": 0}},
                "customdata": hovers,
                "hovertemplate": "%{customdata}",
            }
        )
    return traces


def _to_scale(colour: str) -> str:
    return "rgba({}, {}, {}, {})".format(*hex_to_rgb(colour), TO_SCALE_OPACITY)


def _lines(description: Description) -> list[str]:
    """A wait goes by its cause."""
    lines = [description.name or label(description.part), *(f"{fact}: {text}" for fact, text in description.facts)]
    return [plain_label(_shortened(line)) for line in lines]


def _shortened(line: str) -> str:
    """In the middle, since both a path and a kernel's name end in what tells them apart."""
    kept = MAX_LINE_CHARS // 2
    return line if len(line) <= MAX_LINE_CHARS else f"{line[:kept]}…{line[1 - kept :]}"


def _zoom_data(lanes: Sequence[Lane]) -> str:
    """Every event, as gzipped JSON in base64. Only a step too large for the page has its shortest ones pooled."""
    most_bars = max(len(lane.count) for lane in lanes)
    while True:
        content = msgspec.json.encode(_packed([lane.pooled(most_bars) for lane in lanes]))
        text = base64.b64encode(gzip.compress(content, GZIP_LEVEL, mtime=0)).decode()
        if len(text) <= MAX_ZOOM_BYTES:
            return text
        most_bars //= 2


def _packed(lanes: Sequence[Lane]) -> dict[str, Any]:
    """Each distinct part and line of text is written once, and referred to by its number."""
    part_numbers, line_numbers = numbering(), numbering()
    packed_lanes = [
        {
            "title": lane.title,
            "isMarks": lane.is_marks,
            "sincePreviousNs": lane.since_previous_ns,
            "durationNs": lane.duration_ns.tolist(),
            "count": lane.count.tolist() if (lane.count > 1).any() else None,
            "describedBy": lane.described_by.tolist(),
            "descriptions": [
                [part_numbers[one.part], *(line_numbers[line] for line in _lines(one))] for one in lane.descriptions
            ],
        }
        for lane in lanes
    ]
    parts = [{"name": label(part), "colour": COLOURS[part]} for part in part_numbers]
    return {"lanes": packed_lanes, "parts": parts, "lines": list(line_numbers)}
