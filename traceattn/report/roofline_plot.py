"""What the roofline figure plots."""

from collections.abc import Sequence
from dataclasses import dataclass

from traceattn.cost.gpus import Peak
from traceattn.report.records import OpTime

MAX_POINTS = 150
LEAST_SHARE = 0.0005  # of the ops' time. Smaller rows would only stretch the axes
_PRODUCT_CATEGORIES = ("matmul", "convolution")


@dataclass(frozen=True)
class Point:
    op: OpTime
    x: float
    y: float


@dataclass(frozen=True)
class Roof:
    name: str
    x: tuple[float, ...]
    y: tuple[float, ...]


@dataclass(frozen=True)
class RooflinePlot:
    """Two panels, since the FLOPs of a copy or of a Triton kernel would say nothing."""

    products: list[Point]  # TFLOP/s over FLOPs per byte
    product_roofs: list[Roof]
    streams: list[Point]  # all other ops: GB/s over the MB of one call
    stream_roofs: list[Roof]


def roofline_plot(ops: Sequence[OpTime], peak: Peak | None) -> RooflinePlot:
    products, streams = [], []
    least_ms = LEAST_SHARE * sum(op.device_ms for op in ops)
    for op in [op for op in ops if op.limit and op.device_ms >= least_ms][:MAX_POINTS]:
        if not (op.bytes and op.device_ms and op.count):
            continue
        if op.category in _PRODUCT_CATEGORIES and op.flops:
            products.append(Point(op, op.flops / op.bytes, op.flops / op.device_ms / 1e9))
        else:
            streams.append(Point(op, op.bytes / op.count / 1e6, op.bytes / op.device_ms / 1e6))
    if peak is None:
        return RooflinePlot(products, [], streams, [])
    stream_roofs = []
    if streams and peak.memory_gb_per_s:
        stream_roofs = [Roof("memory", _extent(streams), (peak.memory_gb_per_s,) * 2)]
    return RooflinePlot(products, _product_roofs(products, peak), streams, stream_roofs)


def _extent(points: Sequence[Point]) -> tuple[float, float]:
    """With a margin on a logarithmic axis."""
    return min(point.x for point in points) / 2, max(point.x for point in points) * 2


def _product_roofs(points: Sequence[Point], peak: Peak) -> list[Roof]:
    tflops_by_name: dict[str, float | None] = {}
    for dtype in sorted({point.op.dtype for point in points if point.op.dtype}):
        if dtype == "fp32":
            tflops_by_name |= {"fp32": peak.fp32_tflops, "tf32": peak.tf32_tflops}
        else:
            tflops_by_name[dtype] = peak.tflops(dtype)
    return [_roof(name, tflops, peak, _extent(points)) for name, tflops in tflops_by_name.items() if tflops]


def _roof(name: str, tflops: float, peak: Peak, extent: tuple[float, float]) -> Roof:
    if not peak.memory_gb_per_s:
        return Roof(name, extent, (tflops, tflops))
    tb_per_s = peak.memory_gb_per_s / 1e3
    ridge = tflops / tb_per_s  # the FLOPs per byte at which arithmetic takes over from memory
    low, high = min(extent[0], ridge / 2), max(extent[1], ridge * 2)
    return Roof(name, (low, ridge, high), (low * tb_per_s, tflops, tflops))
