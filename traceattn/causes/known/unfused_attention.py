"""Unfused attention that no one fix of ours cures."""

from dataclasses import dataclass

from traceattn.attention.dispatch import alternatives
from traceattn.attention.finder import CallKind
from traceattn.attention.rows import attention_rows
from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.pricing.attention import BLIND_FUSED_SHARE
from traceattn.quantities import ms, significant
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.intervals import total_by

_REMEDIES = {
    "hand-written": "call F.scaled_dot_product_attention",
    "flex-uncompiled": "wrap flex_attention in torch.compile",
}
SPEEDUP = significant(1 / BLIND_FUSED_SHARE.likeliest, 2)


@dataclass(frozen=True, kw_only=True)
class Unfused(Match):
    kinds: list[CallKind]  # the longest first
    time_ms: float


class UnfusedAttention(Cause[Unfused]):
    """Attention runs unfused for another reason than those that `sdpa`, `contiguous-mask`, `cudnn` and `flash` cure,
    such as a head dim that no fused kernel takes. The finding gives torch's reason and the remedy."""

    name = code = "unfused-attention"
    is_fix, speedups = False, {"fused": SPEEDUP}

    def detect(self, step: EditableStep) -> list[Unfused] | Absent:
        timeline, attention = step.timeline, step.study.attention
        if all(kind.fused for kind in attention.kinds):
            return Absent("all attention is fused")
        call_ns = total_by(attention.work_call + 1, timeline.work.duration_ns, len(attention.call_kind) + 1)[1:]
        rows = [row for row in attention_rows(attention) if not row.kind.fused]
        rows.sort(key=lambda row: -call_ns[row.calls].sum())
        time_ms = timeline.per_step_ms(sum(call_ns[row.calls].sum() for row in rows))
        return [Unfused(kinds=[row.kind for row in rows], time_ms=time_ms)]

    def describe(self, match: Unfused, study: Study) -> Words:
        longest, recording = match.kinds[0], study.timeline.trace.header.recording
        options = (
            option
            for kind in match.kinds
            if kind.phase == "forward"
            for option in alternatives(kind.backend, kind.shape, study.attention_platform, recording)
        )
        option = next((option for option in options if option.remedy), None)
        remedy = _REMEDIES.get(longest.backend) or (option.remedy if option else None)
        if (longest.backend, longest.evidence) == ("sdpa-math", "shapes"):
            option, remedy = None, "first record without torch.compile, which shows why SDPA fell back"
        text = f"Attention is unfused ({longest.backend})"
        text += f" and takes {ms(match.time_ms)}." if match.time_ms else "."
        if option:
            because = " because" if option.recorded else ", probably because"
            text += f" {option.backend} did not run{because} {option.reason.rstrip('.')}."
        return Words(
            title=f"Get a fused kernel in place of {longest.backend} attention",
            evidence=text + (f" To fuse it, {remedy}." if remedy else ""),
            change=f"A fused kernel, if {SPEEDUP:g}x as fast,",
            table="attention",
            where={"backend": tuple(dict.fromkeys(kind.backend for kind in match.kinds))},
        )
