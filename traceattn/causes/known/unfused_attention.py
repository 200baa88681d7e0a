"""Unfused attention that no one fix of ours cures."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from traceattn.attention.dispatch import Alternative, alternatives
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import FLASH_HEAD_DIM
from traceattn.attention.rows import attention_rows
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.pricing.attention import BLIND_FUSED_SHARE
from traceattn.quantities import lower_first, ms, significant
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.intervals import total_by


class _Cure(NamedTuple):
    cause: str  # completes "Get a fused kernel: ..."
    lines: tuple[str, ...] = ()


_SDPA = "F.scaled_dot_product_attention"
_OF_BACKEND = {
    "hand-written": _Cure("attention is written out in separate ops", (f"{_SDPA}(q, k, v, attn_mask=mask)",)),
    "flex-uncompiled": _Cure("flex_attention is not compiled", ("flex_attention = torch.compile(flex_attention)",)),
}
_OF_OBSTACLE = {
    "rank": _Cure("q, k and v are not 4-D", ("q, k, v = (x.reshape(batch, heads, -1, dim) for x in (q, k, v))",)),
    "qkv-stride": _Cure("q, k or v is not contiguous", ("q, k, v = q.contiguous(), k.contiguous(), v.contiguous()",)),
    "mask-stride": _Cure("the mask is not contiguous", (f"{_SDPA}(q, k, v, attn_mask=mask.contiguous())",)),
    "mask": _Cure("the mask rules flash out", (f"{_SDPA}(q, k, v, is_causal=True)  # only if the mask is causal",)),
    "dtype": _Cure("their dtype rules it out", (f"{_SDPA}(q.half(), k.half(), v.half()).to(q.dtype)",)),
    "grouped-heads": _Cure(
        "k and v have fewer heads than q", ("k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))",)
    ),
    "unequal-lengths": _Cure(
        "is_causal meets unequal lengths", (f"{_SDPA}(q, k, v, causal_lower_right(q.size(2), k.size(2)))",)
    ),
}
HEAD_DIM_MULTIPLE = 8  # what the fused kernels need in 16 bits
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
        options = [
            (kind.shape, option)
            for kind in match.kinds
            if kind.phase == "forward"
            for option in alternatives(kind.backend, kind.shape, study.attention_platform, recording)
        ]
        text = f"Attention is unfused ({longest.backend})"
        text += f" and takes {ms(match.time_ms)}." if match.time_ms else "."
        cure = _OF_BACKEND.get(longest.backend)
        if (longest.backend, longest.evidence) == ("sdpa-math", "shapes"):
            text += " To fuse it, first record without torch.compile, which shows why SDPA fell back."
        elif options:
            shape, option = next((pair for pair in options if pair[1].remedy), options[0])
            cure = _cure(shape, option, on_cpu=study.attention_platform.is_cpu)
            because = " because" if option.recorded else ", probably because"
            text += f" {option.backend} did not run{because} {lower_first(option.reason.rstrip('.'))}."
            text += f" To fuse it, {option.remedy}." if option.remedy else ""
        return Words(
            title="Get a fused kernel" + (f": {cure.cause}" if cure else f" in place of {longest.backend} attention"),
            evidence=f"{text} A fused kernel is taken to be {SPEEDUP:g}x as fast.",
            lines=cure.lines if cure else (),
            table="attention",
            where={"backend": tuple(dict.fromkeys(kind.backend for kind in match.kinds))},
        )


def _cure(shape: Shape, option: Alternative, *, on_cpu: bool) -> _Cure | None:
    codes = [obstacle.code for obstacle in option.obstacles if obstacle.certain]
    if on_cpu and shape.dropout:
        line = f"{_SDPA}(q, k, v, dropout_p=0.0)  # changes the training; a GPU needs no such change"
        return _Cure("the CPU's takes no dropout", (line,))
    if not codes and option.status == "disabled":
        member = option.backend.removeprefix("sdpa-").upper() + "_ATTENTION"
        return _Cure(f"{option.backend} is switched off", (f"with sdpa_kernel(SDPBackend.{member}): ...",))
    cures = [_head_dim_cure(shape) if code == "head-dim" else _OF_OBSTACLE.get(code) for code in codes]
    if not cures or not (known := [cure for cure in cures if cure]) or len(known) < len(cures):
        return None
    return _Cure(known[0].cause, tuple(dict.fromkeys(line for cure in known for line in cure.lines)))


def _head_dim_cure(shape: Shape) -> _Cure | None:
    """Zeros add nothing to the scores, so padding is exact once the scale is that of the true head dim."""
    if not (own := shape.head_dim):
        return None
    v_dim = shape.v_head_dim or own
    padded = math.ceil(max(own, v_dim) / HEAD_DIM_MULTIPLE) * HEAD_DIM_MULTIPLE
    if padded > FLASH_HEAD_DIM or padded == own == v_dim:
        return _Cure(f"head dim {max(own, v_dim)} is too large")
    lines = (
        f"q, k, v = (F.pad(x, (0, {padded} - x.size(-1))) for x in (q, k, v))",
        f"{_SDPA}(q, k, v, scale={own} ** -0.5)[..., :{v_dim}]",
    )
    return _Cure(f"head dim {own if own != padded else v_dim} needs padding to {padded}", lines)
