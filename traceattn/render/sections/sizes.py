"""The section on other batches and lengths."""

from traceattn.quantities import ms, percent, size, speedup
from traceattn.render.document import UNKNOWN, Block, Cell, Table, number_cell
from traceattn.report.outlook import MOST_SEARCHED_FACTOR, Outlook, Point

_FITS = {True: "fits", False: "does not fit", None: "may not fit"}
_WAITS_FOR = {"input": "the loader", "communication": "other ranks"}


def gigabytes(size_mb: float) -> str:
    return size(size_mb * 1e6)


def sizes_blocks(outlook: Outlook | None) -> list[Block]:
    if outlook is None:
        return []
    traced = outlook.traced
    if traced is None:
        return [f"Other sizes cannot be predicted: {outlook.why_not}."]
    sentences = [_largest_batch(outlook, traced), _device_bound(outlook, traced), _half_attention(outlook, traced)]
    if not outlook.step_is_true:
        sentences.append("The true step is unknown, so the host is taken at its usual pace without the profiler.")
    batches = {point.size: point for point in (traced, outlook.device_bound_from, outlook.largest_batch) if point}
    rows = [_row(batch, outlook.length, batches[batch]) for batch in sorted(batches)]
    if (longer := outlook.half_attention_from) and longer.size != outlook.length:
        rows.append(_row(traced.size, longer.size, longer))
    table = Table(["batch", "length", "step", "attention", "memory", ""], rows)
    return [" ".join(filter(None, sentences)), *([table] if len(rows) > 1 else [])]


def _row(batch: int, length: int | None, point: Point) -> list[Cell | str]:
    return [
        Cell(f"{batch:,}", batch),
        Cell(f"{length:,}" if length else UNKNOWN, length),
        number_cell(point.step_ms, ms),
        number_cell(point.attention_share, percent),
        number_cell(point.peak_memory_mb, gigabytes),
        "" if point.peak_memory_mb is None else _FITS[point.fits],
    ]


def _largest_batch(outlook: Outlook, traced: Point) -> str:
    largest = outlook.largest_batch
    if largest is None or largest.peak_memory_mb is None:
        return "The largest batch that fits is unknown, as the trace lacks the step's memory; a recording has it."
    if largest.size == traced.size:
        return f"No batch above this one of {traced.size:,} is sure to fit."
    each = f" in each of {outlook.passes:,} passes" if outlook.passes > 1 else ""
    return (
        f"The largest batch that fits is {largest.size:,}{each}, with {gigabytes(largest.peak_memory_mb)}. Against "
        f"{traced.size:,}, it is {speedup(largest.gain)} as fast per sample."
    )


def _device_bound(outlook: Outlook, traced: Point) -> str:
    point = outlook.device_bound_from
    if point is None:
        limit = f": the step waits for {_WAITS_FOR[outlook.waits_for]}" if outlook.waits_for else ""
        return f"No larger batch makes the GPU the limit{limit}."
    if point.size == traced.size:
        return "The GPU is the limit already."
    return f"The GPU becomes the limit at a batch of about {point.size:,}{_unless_it_fits(point)}."


def _half_attention(outlook: Outlook, traced: Point) -> str | None:
    point, share, unit = outlook.half_attention_from, traced.attention_share, outlook.length_unit
    if not share:
        return None
    if outlook.length is None:
        return f"Other lengths cannot be predicted, as {outlook.why_no_length}."
    if point is None:
        return f"Attention stays under half the step up to {outlook.length * MOST_SEARCHED_FACTOR:,} {unit}."
    if point.size == outlook.length:
        return f"Attention is {percent(share)} of the step already, so a faster attention pays here."
    return (
        f"Attention is {percent(share)} of the step at {outlook.length:,} {unit}, and half of it from about "
        f"{point.size:,} on{_unless_it_fits(point, ' at this batch')}. From there, twice as fast an attention makes "
        "the step 1.33x as fast or more."
    )


def _unless_it_fits(point: Point, where: str = "") -> str:
    return "" if point.fits or point.peak_memory_mb is None else f", which {_FITS[point.fits]}{where}"
