"""Notes on what is slow and has no fix, and on the headroom that is left."""

from collections.abc import Sequence

from traceattn.causes.cause import Filter
from traceattn.causes.finding import Finding
from traceattn.quantities import label, ms, percent, share_of
from traceattn.replay.study import Study
from traceattn.report.attention import total_device_ms
from traceattn.report.records import Call, Summary
from traceattn.waits.parts import Part

LARGE_CATEGORY_SHARE = 0.15  # of the step
NEAR_HARDWARE_SHARE = 0.35  # of the step; the best kernels themselves leave 10 to 25% of the peaks unused
LEAST_COVERAGE = 0.9
LEADERS = 3

_MEMORY_BOUND: tuple[Part, ...] = ("norm", "elementwise", "optimizer", "copies")


def _rows(calls: Sequence[Call]) -> Filter:
    return {"backend": tuple(dict.fromkeys(call.backend for call in calls))}


def _explicit_mask(_: Study, summary: Summary) -> Finding | None:
    if not (calls := [call for call in summary.attention.calls if call.shape.masked]):
        return None
    text = (
        f"{calls[0].backend} is given a mask as a tensor ({ms(total_device_ms(calls))}), which rules out flash and "
        "makes it compute every score. Varlen attention skips padding, and FlexAttention any other masked block."
    )
    return Finding(code="explicit-mask", text=text, kind="note", table="attention", where=_rows(calls))


def _fp32_attention(_: Study, summary: Summary) -> Finding | None:
    calls = [call for call in summary.attention.calls if call.shape.dtype in ("fp32", "fp64")]
    if not calls or summary.time_basis != "device":
        return None
    text = (
        f"Attention runs in {calls[0].shape.dtype} ({ms(total_device_ms(calls))}), which flash and cuDNN do not take."
    )
    return Finding(code="fp32-attention", text=text, kind="note", table="attention", where=_rows(calls))


def _large_category(study: Study, summary: Summary) -> Finding | None:
    part = max(_MEMORY_BOUND, key=summary.budget_ms.__getitem__)
    part_ms = summary.budget_ms[part]
    if part_ms <= LARGE_CATEGORY_SHARE * summary.step.ms or study.is_incomplete:
        return None
    if part == "copies" and 2 * study.exposed_transfer_ms > part_ms:
        return None  # mostly waiting for transfers, which has its own finding
    ops = [op for op in summary.ops if op.category == part]
    leaders = ", ".join(list(dict.fromkeys(op.op for op in ops))[:LEADERS])
    text = (
        f"{label(part).capitalize()} work takes {ms(part_ms)}, {percent(share_of(part_ms, summary.step.ms))} of the "
        f"step, led by {leaders}."
    )
    if headrooms_ms := [op.headroom_ms for op in ops if op.headroom_ms is not None]:
        text += f" The same ops at the hardware's limit would save {ms(sum(headrooms_ms))}, and more needs fewer ops."
    return Finding(code="large-category", text=text, kind="note", table="kernels", where={"category": (part,)})


def _near_hardware(_: Study, summary: Summary) -> Finding | None:
    """Counts all waiting, and all time that has no rating, as if it could go."""
    if summary.bound != "device" or summary.roofline_coverage is None or summary.roofline_coverage < LEAST_COVERAGE:
        return None
    least_ms = sum(op.device_ms - op.headroom_ms for op in summary.ops if op.headroom_ms is not None)
    least_ms += sum(
        call.device_ms * call.share_of_peak for call in summary.attention.calls if call.device_ms and call.share_of_peak
    )
    spare_share = 1 - share_of(least_ms, summary.step.ms)
    if not 0 <= spare_share <= NEAR_HARDWARE_SHARE:
        return None
    text = (
        f"This step is within {percent(spare_share)} of the hardware: with every op at its limit and no waiting it "
        f"would take {ms(least_ms)}. Only fewer or cheaper ops can gain more."
    )
    return Finding(code="near-hardware", text=text, kind="note", table="ops")


RULES = (_explicit_mask, _fp32_attention, _large_category, _near_hardware)
