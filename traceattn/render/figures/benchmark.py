"""The figure of a benchmark."""

import plotly.graph_objects as go

from traceattn.benchmark.records import BenchRow, BenchSummary
from traceattn.render.figures.style import COLOURS, new_figure, plain_label


def bench_figure(result: BenchSummary) -> go.Figure:
    """Over length; with a single length, by backend."""
    rows = [row for row in result.rows if row.tflops]
    if len({row.q_len for row in rows}) < 2:
        has_several_shapes = len({row.shape for row in rows}) > 1
        bars = [
            go.Bar(
                x=[
                    plain_label(row.backend) + (f"<br>{plain_label(row.shape)}" if has_several_shapes else "")
                    for row in rows
                    if row.phase == phase
                ],
                y=[row.tflops for row in rows if row.phase == phase],
                name=phase,
                marker_color=COLOURS[colour],
            )
            for phase, colour in (("forward", "attention"), ("backward", "matmul"))
        ]
        return new_figure("TFLOP/s by backend", bars, "", "TFLOP/s", showlegend=True)
    backends = list(dict.fromkeys(row.backend for row in rows))
    lines: dict[tuple[str, str, str], list[BenchRow]] = {}
    for row in sorted(rows, key=lambda row: row.q_len):
        lines.setdefault(
            (row.backend, row.phase, f"B {row.batch}, H {row.heads}/{row.kv_heads}, D {row.head_dim}, {row.dtype}"), []
        ).append(row)
    several = len({rest for _, _, rest in lines}) > 1
    palette = [
        COLOURS[part]
        for part in ("attention", "matmul", "optimizer", "communication", "wait_sync", "norm", "wait_data", "wait_host")
    ]
    traces = [
        go.Scatter(
            x=[row.q_len for row in line],
            y=[row.tflops for row in line],
            name=plain_label(f"{backend} {phase} ({rest})" if several else f"{backend} {phase}"),
            line={
                "color": palette[backends.index(backend) % len(palette)],
                "dash": "solid" if phase == "forward" else "dot",
            },
        )
        for (backend, phase, rest), line in lines.items()
    ]
    return new_figure(
        "TFLOP/s over length",
        traces,
        "length",
        "TFLOP/s",
        xaxis_type="log",
        xaxis_tickvals=sorted({row.q_len for row in rows}),
        yaxis_rangemode="tozero",
        height=440,
    )
