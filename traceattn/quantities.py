"""Shares and rounding, and how figures are written in sentences and tables."""

import math
import re

MAX_TEXT_CHARS = 2000
# Control codes could drive a terminal, and direction marks could reorder what the reader sees.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def share_of(part: float, whole: float) -> float:
    """Nothing is no share of an empty whole, such as a step of no length. Neither figure may be an unknown."""
    return part / whole if whole else 0.0


def significant(value: float, digits: int) -> float:
    """Rounded to so many digits, for a figure that is shown as well as used."""
    if not value or not math.isfinite(value):
        return value
    return round(value, digits - 1 - math.floor(math.log10(abs(value))))


PART_LABELS = {
    "wait_host": "waiting for host",
    "wait_sync": "waiting after syncs",
    "wait_data": "waiting for data",
    "wait_compile": "waiting for guards or compilation",
    "wait_allocator": "waiting for the allocator",
    "wait_communication": "waiting for other ranks",
    "kernel_gaps": "gaps between kernels",
    "other": "other kernels",
    "run_to_run": "difference between runs",
}
WAITING_FOR = {"host": "the host", "input": "data", "communication": "other ranks"}  # by bound


def lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]


def printable(text: str) -> str:
    text = text if len(text) <= MAX_TEXT_CHARS else text[: MAX_TEXT_CHARS - 1] + "…"
    return UNPRINTABLE.sub("\ufffd", text)


def label(part: str) -> str:
    return PART_LABELS.get(part, part)


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    value = value if abs(value) >= 0.0005 else 0
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 or size == 0 else 1 if size >= 9.995 else 2 if size >= 0.1 else 3}f}"


def ms(value_ms: float) -> str:
    return f"{value_ms:,.1f} ms" if 99.95 <= abs(value_ms) < 1000 else f"{figure(value_ms)} ms"


def duration(value_ms: float) -> str:
    return f"{figure(value_ms * 1e3)} µs" if value_ms < 0.9995 else ms(value_ms)


def long_duration(value_s: float) -> str:
    for unit, unit_s in (("h", 3600), ("min", 60)):
        if value_s >= 2 * unit_s:
            return f"{figure(value_s / unit_s)} {unit}"
    return f"{figure(value_s)} s"


def signed_ms(value_ms: float) -> str:
    return ("+" if value_ms >= 0.0005 else "") + ms(value_ms)


def size(size_bytes: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= unit_bytes:
            return f"{figure(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"


def megabytes(size_mb: float) -> str:
    return size(size_mb * 1e6)


def percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.0195 or abs(share) < 0.0005 else f"{share:.1%}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 9.995 else f"{ratio:,.0f}x"


def speedup(gain: float) -> str:
    """From a speed-up minus one. A predicted one has no more digits than it can stand for."""
    ratio = 1 + gain
    return f"{ratio:.1f}x" if 1.995 <= ratio < 9.95 else times(ratio)


def speedup_range(low: float, high: float) -> str:
    return speedup(high) if speedup(low) == speedup(high) else f"{speedup(low)} to {speedup(high)}"


def number(count: float) -> str:
    return f"{count:,.0f}" if count >= 20 or abs(count - round(count)) < 0.05 else f"{count:.1f}"


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"{number(count)} {noun if number(count) == '1' else plural or noun + 's'}"


def without_folders(frame: str) -> str:
    """Reports get shared, and a frame's folders can name the user."""
    return re.split(r"[/\\]", frame)[-1]


def microseconds(value: float) -> str:
    return f"{figure(value)} µs"
