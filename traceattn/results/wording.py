"""Figures as they are written in sentences and tables."""

import re

from traceattn.results.advice import Prediction

# A range of gains is wide if it spans this much, and this share of the likeliest gain.
WIDE_RANGE_GAIN, WIDE_RANGE_SHARE = 0.03, 0.6
NEARLY_NO_GAIN, MOST_GAIN_IN_PERCENT = 0.05, 10  # "1.0x" would hide a small gain
LEAST_SHOWN_SHARE = 0.0005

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


def signed_ms(value_ms: float) -> str:
    return ("+" if value_ms >= 0.0005 else "") + ms(value_ms)


def size(size_bytes: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= unit_bytes:
            return f"{figure(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"


def percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.0195 or abs(share) < 0.0005 else f"{share:.1%}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 9.995 else f"{ratio:,.0f}x"


def gain(share: float) -> str:
    """A speed-up minus one, as a percentage while that is easy to read."""
    return percent(max(share, 0)) if share < 1 else f"{share + 1:,.1f}x"


def gain_range(low: float, high: float) -> str:
    """Both ends in one unit."""
    if gain(low) == gain(high):
        return gain(high)
    if high < 1:
        return f"{gain(low)} to {gain(high)}"
    if low < NEARLY_NO_GAIN and high < MOST_GAIN_IN_PERCENT:
        return f"{gain(low)} to {percent(high)}"
    return f"{max(low, 0) + 1:,.1f}x to {gain(high)}"


def predicted_gain(prediction: Prediction) -> str:
    """The likeliest gain, or the range where one figure would claim too much."""
    return _gain_or_range(prediction) + (" in GPU time" if prediction.gain_of == "gpu-work" else "")


def _gain_or_range(prediction: Prediction) -> str:
    likeliest, low, high = prediction.gain, prediction.gain_low, prediction.gain_high
    if likeliest is None or low is None or high is None:
        return "an unknown amount"
    if likeliest < -LEAST_SHOWN_SHARE:
        # A likely loss that may also be a real gain is not stated as if certain.
        return f"{percent(low)} to {percent(high)}" if high > WIDE_RANGE_GAIN else percent(likeliest)
    is_wide = high - low > max(WIDE_RANGE_GAIN, WIDE_RANGE_SHARE * likeliest)
    return gain_range(low, high) if is_wide else gain(likeliest)


def number(count: float) -> str:
    return f"{count:,.0f}" if count >= 20 or abs(count - round(count)) < 0.05 else f"{count:.1f}"


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"{number(count)} {noun if number(count) == '1' else plural or noun + 's'}"


def without_folders(frame: str) -> str:
    """Reports get shared, and a frame's folders can name the user."""
    return re.split(r"[/\\]", frame)[-1]


def microseconds(value: float) -> str:
    return f"{figure(value)} µs"
