"""Runs of different sizes, compared per token or per sample."""

import math
from collections.abc import Sequence

from traceattn.comparison.records import Rates
from traceattn.comparison.workload import SAME_AMOUNT_SHARE, trains
from traceattn.quantities import percent, times
from traceattn.report.records import Summary, Throughput

PERCENT_UP_TO_RATIO = 1.2  # a larger change reads better as a factor


def faster_or_slower(before_ms: float, after_ms: float) -> str:
    ratio = max(before_ms, after_ms) / min(before_ms, after_ms)
    amount = percent(ratio - 1) if ratio < PERCENT_UP_TO_RATIO else times(ratio)
    return f"{amount} {'faster' if after_ms < before_ms else 'slower'}"


def rates(base: Summary, new: Summary, steps_ms: Sequence[float]) -> Rates | None:
    """None unless the runs differ in their samples, tokens or passes, and both have a rate."""
    before, after = base.throughput, new.throughput
    if not (before.samples_per_s and after.samples_per_s and all(steps_ms)) or trains(base) != trains(new):
        return None
    if (base.environment.world_size or 1) != (new.environment.world_size or 1):
        return None  # the ranks may share their samples, or not
    if all(math.isclose(*pair, rel_tol=SAME_AMOUNT_SHARE) for pair in zip(_sizes(before), _sizes(after), strict=True)):
        return None
    has_tokens = bool(before.tokens_per_step and after.tokens_per_step)
    amounts = [(one.tokens_per_step if has_tokens else one.samples_per_step) or 0 for one in (before, after)]
    base_per_s, new_per_s = (amount / step_ms * 1e3 for amount, step_ms in zip(amounts, steps_ms, strict=True))
    return Rates(
        unit="token" if has_tokens else "sample",
        base_per_s=base_per_s,
        new_per_s=new_per_s,
        speedup=new_per_s / base_per_s,
    )


def _sizes(throughput: Throughput) -> list[float]:
    return [size or 0 for size in (throughput.samples_per_step, throughput.tokens_per_step, throughput.passes_per_step)]


def rates_text(found: Rates, noise_share: float) -> str:
    """`noise_share` is the least change of a step that means anything."""
    figures = f"{found.base_per_s:,.0f} to {found.new_per_s:,.0f} {found.unit}s/s"
    if abs(found.speedup - 1) <= noise_share:
        return f"Per {found.unit}, they are level within noise ({figures})."
    return f"Per {found.unit}, the new run is {faster_or_slower(found.speedup, 1)} ({figures})."
