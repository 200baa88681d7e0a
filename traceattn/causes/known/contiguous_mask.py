"""A mask whose strides send SDPA to the math backend."""

import ast
from dataclasses import dataclass

from traceattn.attention.dispatch import MATH
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import EFFICIENT, FUSED_BACKENDS
from traceattn.attention.shape import AttentionMask, Shape
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.attention import (
    SDPA_PARAMETERS,
    AttentionMatch,
    backend_rows,
    calls_where,
    could_run,
    fuse,
    longest_kind,
    shape_now,
)
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

BIASED_ATTENTION_SPREAD = Spread(1, 0.3, 2)  # with a bias: cuDNN takes one that is not trained, which no trace tells


@dataclass(frozen=True, kw_only=True)
class StridedMask(AttentionMatch):
    mask: AttentionMask


class ContiguousMask(Cause[StridedMask]):
    """The fused backends need a stride of 1 in the last dimension of a mask or bias. A permuted one, such as T5's
    position bias, sends the call to the math backend. The fix is advised only where nothing else forces that."""

    name, code = "contiguous-mask", "unfused-attention"
    lines = ("F.scaled_dot_product_attention(q, k, v, attn_mask=mask.contiguous())",)
    is_noted = True
    after = ("sdpa",)

    def detect(self, step: EditableStep) -> list[StridedMask] | Absent:
        which = calls_where(step, lambda kind: _backend_then(step, kind) is not None)
        kind = longest_kind(step.work, which) if which.any() else None
        if kind is None or kind.shape.mask is None:
            return Absent("no mask's strides force the math backend")
        return [StridedMask(work=step.work, which=which, kind=kind, mask=kind.shape.mask)]

    def price(self, match: StridedMask, step: EditableStep) -> None:
        def rewrite(kind: CallKind) -> tuple[Shape, str]:
            return shape_now(step, kind), _backend_then(step, kind) or EFFICIENT

        fuse(step, match.which, rewrite, BIASED_ATTENTION_SPREAD)

    def describe(self, match: StridedMask, study: Study) -> Words:
        mask = match.mask
        return Words(
            title=f"Make the mask contiguous: its stride {mask.strides[-1]} forces sdpa-math",
            evidence=f"Attention is unfused (sdpa-math){match.place}: {match.time_text}. Its mask or bias of "
            f"shape {mask.dims} has the strides {mask.strides}, and the fused backends need 1 in the last place.",
            lines=self.lines,
            table="attention",
            where=backend_rows(match),
        )

    def patch_plain(self, match: StridedMask, sources: Sources) -> Patch:
        changes: list[Change] = []
        for call in sources.own("sdpa"):
            node = sources.node_of(call)
            if call.values.get("strided") and (mask := node.argument("attn_mask", SDPA_PARAMETERS.index("attn_mask"))):
                changes += sources.set_arguments(node, SDPA_PARAMETERS, attn_mask=_contiguous(node, mask))
        if not changes:
            raise UnpatchableError(f"a library passes the mask{match.place}, so add .contiguous() where it is made")
        return Patch(changes)


def _contiguous(call: CallNode, mask: ast.expr) -> str:
    code, function = call.file.code(mask), call.statement.function
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    if code in parameters:  # another caller may pass none
        return f"None if {code} is None else {code}.contiguous()"
    return (
        f"{code}.contiguous()"
        if isinstance(mask, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        else f"({code}).contiguous()"
    )


def _backend_then(step: EditableStep, kind: CallKind) -> str | None:
    is_strided = kind.shape.mask is not None and kind.shape.mask.last_dim_contiguous is False
    return could_run(step, kind, FUSED_BACKENDS, "mask-stride") if kind.backend == MATH and is_strided else None
