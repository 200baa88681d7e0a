"""What is slow and has no fix of ours: attention that needs another remedy, and the headroom that is left."""

from collections.abc import Sequence

from traceattn.explain.findings.advice import Where, advise
from traceattn.explain.sections.attention import total_device_ms
from traceattn.explain.study import Study
from traceattn.replay.constants import BLIND_FUSED_SHARE
from traceattn.replay.scenarios import Scenario
from traceattn.results.advice import Finding
from traceattn.results.attention import Call
from traceattn.results.report import Summary
from traceattn.results.terms import Part
from traceattn.results.units import share_of, significant
from traceattn.results.wording import label, ms, percent

LARGE_CATEGORY_SHARE = 0.15  # of the step
NEAR_HARDWARE_SHARE = 0.35  # of the step; the best kernels themselves leave 10 to 25% of the peaks unused
LEAST_COVERAGE = 0.9
LEADERS = 3

_MEMORY_BOUND: tuple[Part, ...] = ("norm", "elementwise", "optimizer", "copies")
_REMEDIES = {
    "hand-written": "call F.scaled_dot_product_attention",
    "flex-uncompiled": "wrap flex_attention in torch.compile",
}


def unfixed_findings(study: Study, summary: Summary, fixed: Sequence[Finding]) -> list[Finding]:
    """Leaves out what a fix's finding has said already."""
    said = {finding.code for finding in fixed}
    rules = (_unfused_attention, _explicit_mask, _fp32_attention, _large_category, _near_hardware)
    return [finding for rule in rules if (finding := rule(study, summary)) and finding.code not in said]


def _rows(calls: Sequence[Call]) -> Where:
    return {"backend": tuple(dict.fromkeys(call.backend for call in calls))}


def _unfused_attention(study: Study, summary: Summary) -> Finding | None:
    if not (calls := [call for call in summary.attention.calls if not call.fused]):
        return None
    option = next((option for call in calls for option in call.alternatives if option.remedy), None)
    remedy = _REMEDIES.get(calls[0].backend) or (option.remedy if option else None)
    if (calls[0].backend, calls[0].evidence) == ("sdpa-math", "shapes"):
        option, remedy = None, "first record without torch.compile, which shows why SDPA fell back"
    text = f"Attention is unfused ({calls[0].backend})"
    text += f" and takes {ms(total_device_ms(calls))}." if calls[0].device_ms else "."
    if option:
        because = " because" if option.recorded else ", probably because"
        text += f" {option.backend} did not run{because} {option.reason.rstrip('.')}."
    speedup = significant(1 / BLIND_FUSED_SHARE.likeliest, 2)
    return advise(
        study,
        "unfused-attention",
        text + (f" To fuse it, {remedy}." if remedy else ""),
        scenario=Scenario({"fused": speedup}),
        change=f"A fused kernel, if {speedup:g}x as fast,",
        table="attention",
        where=_rows(calls),
        title=f"Get a fused kernel in place of {calls[0].backend} attention",
    )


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
