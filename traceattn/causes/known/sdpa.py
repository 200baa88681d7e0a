"""Attention that is written out as matmuls and a softmax."""

from traceattn.attention.finder import CallKind
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.pricing.attention import (
    AttentionMatch,
    backend_rows,
    calls_where,
    default_backend,
    fuse,
    longest_kind,
    shape_now,
)
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

HAND_WRITTEN = "hand-written"


class Sdpa(Cause[AttentionMatch]):
    """Attention is written by hand, so it keeps every score in memory. One call of `scaled_dot_product_attention`
    computes the same in a fused kernel. `nn.MultiheadAttention` runs by hand as long as it returns its weights, and
    transformers and timm have a switch."""

    name, code = "sdpa", "unfused-attention"
    lines = ('F.scaled_dot_product_attention(q, k, v, ...)  # in transformers: attn_implementation="sdpa"',)
    is_noted = True
    after = ("no-recompute", "bf16")

    def detect(self, step: EditableStep) -> list[AttentionMatch] | Absent:
        which = calls_where(step, lambda kind: kind.backend == HAND_WRITTEN)
        if not which.any():
            return Absent("no attention is written by hand")
        return [AttentionMatch(work=step.work, which=which, kind=longest_kind(step.work, which))]

    def price(self, match: AttentionMatch, step: EditableStep) -> None:
        def rewrite(kind: CallKind) -> tuple[Shape, str]:
            shape = shape_now(step, kind)
            return shape, default_backend(step.work, shape)

        fuse(step, match.which, rewrite)

    def describe(self, match: AttentionMatch, study: Study) -> Words:
        return Words(
            title=f"Replace hand-written attention with SDPA{match.place}",
            evidence=f"Attention is unfused (hand-written){match.place}: {match.time_text}. Call "
            "F.scaled_dot_product_attention (in nn.MultiheadAttention, pass need_weights=False).",
            lines=self.lines,
            table="attention",
            where=backend_rows(match),
        )
