"""The sections on ops and kernels."""

from collections.abc import Sequence

from traceattn.quantities import figure, ms, number, percent
from traceattn.render.document import Block, Cell, Items, Table, kernel_cell, number_cell
from traceattn.report.records import KernelTime, OpTime, Summary
from traceattn.trace.header import NSIGHT

MAX_OPS = 20
MAX_NAME_CHARS = 40

_CAVEATS = {
    "cached": ("cached", "Cached: the data may come from the cache, so the headroom is at least this."),
    "beside-collective": ("overlapped", "Overlapped: every call ran beside a collective, which slows it."),
    "above-peak": ("above peak", "Above peak: it ran faster than its shapes allow, so it is not rated."),
    "estimate": ("estimate", "Estimate: the bytes depend on indexes or buffers that the trace does not describe."),
}


def roofline_blocks(summary: Summary) -> list[Block]:
    """The longest ops outside attention, each against the hardware."""
    ops = summary.ops[:MAX_OPS]
    caveats = [text for code, (_, text) in _CAVEATS.items() if any(op.caveat == code for op in ops)]
    return [op_rows(ops), _coverage_sentence(summary), Items(caveats)] if ops else []


def _coverage_sentence(summary: Summary) -> str:
    if summary.time_basis != "device":
        return ""
    if NSIGHT in summary.environment.versions:
        return "Nsight Systems records no dtypes, so no op is rated."
    if summary.environment.peak_source is None:
        return f"The peaks of {summary.environment.device} are not known, so no op is rated."
    if summary.roofline_coverage is None:
        return ""
    if not any(op.shape for op in summary.ops):
        return "These ops have no shapes, so none is rated. Record with record_shapes=True, and without CUDA graphs."
    return (
        "Headroom is the time beyond what the hardware needs at its peak. That least time is known for "
        f"{percent(summary.roofline_coverage)} of the device time outside the optimizer and communication; "
        "any other time has no model."
    )


def op_rows(ops: Sequence[OpTime]) -> Table:
    """A row's category is shown only where it is all that tells two rows apart."""
    described = [(op.op, op.shape, op.dtype) for op in ops]
    rows: list[list[Cell | str]] = [
        [
            _op_cell(op, with_category=described.count((op.op, op.shape, op.dtype)) > 1),
            op.shape,
            op.dtype or "",
            number_cell(op.count, number),
            number_cell(op.device_ms, ms),
            _limit_text(op),
            number_cell(op.share_of_peak, percent),
            number_cell(op.headroom_ms, ms),
            op.source or "",
        ]
        for op in ops
    ]
    return Table(["op", "shapes", "dtype", "calls", "time", "limit", "of peak", "headroom", "source"], rows)


def _op_cell(op: OpTime, *, with_category: bool) -> Cell:
    name = op.op.removeprefix("aten::")
    name = name if len(name) <= MAX_NAME_CHARS else name[: MAX_NAME_CHARS - 1] + "…"
    return Cell(f"{name} ({op.category})" if with_category else name, full=f"{op.op} ({op.category})")


def _limit_text(op: OpTime) -> str:
    caveat = _CAVEATS[op.caveat][0] if op.caveat in _CAVEATS else None
    return ", ".join(word for word in (op.limit, caveat) if word)


def mfu_sentence(summary: Summary) -> str:
    mfu = summary.mfu
    if mfu.tflops is None:
        return f"Whole-step MFU is unknown: {mfu.note}." if summary.time_basis == "device" else ""
    share = "" if mfu.share_of_peak is None else f", {percent(mfu.share_of_peak)} of peak"
    note = f" ({mfu.note})" if mfu.note else ""
    sentence = f"Whole-step MFU: {figure(mfu.tflops)} model TFLOP/s{share}{note}."
    if mfu.visible_share_of_peak is None or mfu.visible_share_of_peak == mfu.share_of_peak:
        return sentence
    return (
        f"{sentence} Counting only the attention scores that are computed, it is {percent(mfu.visible_share_of_peak)}."
    )


def kernel_rows(kernels: Sequence[KernelTime]) -> Table:
    return Table(
        ["kernel", "category", "count", "time"],
        [
            [kernel_cell(one.kernel), one.category, number_cell(one.count, number), number_cell(one.device_ms, ms)]
            for one in kernels
        ],
    )
