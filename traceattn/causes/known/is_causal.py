"""A causal mask that is passed as a tensor."""

from dataclasses import dataclass

import msgspec

from traceattn.attention.compiled import builds_causal_mask
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import EFFICIENT, FLASH, FUSED_BACKENDS
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.attention import (
    SDPA_PARAMETERS,
    AttentionMatch,
    backend_rows,
    calls_where,
    could_run,
    longest_kind,
    shape_now,
    switch,
)
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

_HINTS = {"mask": "is_causal", "src_mask": "is_causal", "attn_mask": "is_causal", "tgt_mask": "tgt_is_causal"}


@dataclass(frozen=True, kw_only=True)
class CausalMask(AttentionMatch):
    was_seen: bool  # the recorder read the mask's values
    is_built_by_compiler: bool


class IsCausal(Cause[CausalMask]):
    """A call that is given its causal mask as a tensor computes every score, and cannot use flash. Only the recorder
    sees a mask's values, so for any other trace the advice reads "If the mask is causal". It is not given for a mask
    that differs between the sequences of a batch, since that one is there for padding. A mask that is causal in one
    step may hide padding in another, so `try` first reads the masks of many steps."""

    name, code = "is-causal", "explicit-mask"
    lines = ("F.scaled_dot_product_attention(q, k, v, is_causal=True)  # and no attn_mask, if no batch has padding",)
    is_noted = True
    after = ("contiguous-mask",)
    drops_masks = True

    def detect(self, step: EditableStep) -> list[CausalMask] | Absent:
        def may_be_causal(kind: CallKind) -> bool:
            shape = shape_now(step, kind)
            is_square = bool(shape.masked) and shape.q_len == shape.kv_len
            return kind.backend in FUSED_BACKENDS and is_square and (shape.mask is None or shape.mask.may_be_causal)

        which = calls_where(step, may_be_causal)
        if not which.any():
            return Absent("no fused call is given a mask that may be causal")
        kind = longest_kind(step.work, which)
        mask = shape_now(step, kind).mask
        is_built = mask is not None and builds_causal_mask(step.timeline, mask.dims)
        was_seen = mask is not None and mask.kind == "causal"
        return [
            CausalMask(
                work=step.work,
                which=which,
                kind=kind,
                was_seen=was_seen,
                is_built_by_compiler=is_built,
                # A purely causal mask is the same for every sequence.
                is_advised=is_built or was_seen or not (mask and mask.is_per_sequence),
            )
        ]

    def price(self, match: CausalMask, step: EditableStep) -> None:
        def rewrite(kind: CallKind) -> tuple[Shape, str]:
            shape = msgspec.structs.replace(kind.shape, causal=True, masked=False, mask=None)
            # Where efficient ran for the mask's sake, cuDNN is not this torch's first choice.
            takes_flash = kind.backend == EFFICIENT and could_run(step, kind, (FLASH,), "mask")
            return shape, FLASH if takes_flash else kind.backend

        switch(step, match.which, rewrite)

    def describe(self, match: CausalMask, study: Study) -> Words:
        lines: tuple[str, ...] = self.lines
        if match.is_built_by_compiler:
            title = "Compile each layer, so that the causal mask is not built"
            known = "The compiled code builds that mask, which eager code would skip."
            lines = ("for layer in layers: layer.compile()  # in place of compiling the whole model",)
        elif match.was_seen:
            title = "Pass is_causal=True in place of the causal mask"
            known = (
                "The recorder saw that the mask is causal, in the one step that it read. "
                "The fix is wrong if other batches have padding, which `traceattn try` checks."
            )
        else:
            title = "If the mask is causal, pass is_causal=True in its place"
            known = (
                "The trace does not hold the mask's values, and this fix is right only for a causal one. "
                "For padding use varlen attention, and for other patterns FlexAttention."
            )
        given = f"{match.kind.backend} is given a mask as a tensor{match.place}, so it computes every score"
        evidence = f"{given} ({ms(match.time_ms)}). {known}"
        return Words(title=title, evidence=evidence, lines=lines, table="attention", where=backend_rows(match))

    def patch_plain(self, match: CausalMask, sources: Sources) -> Patch:
        changes: list[Change] = []
        for call in sources.noted("sdpa"):
            if call.values.get("mask") != "causal" or not call.stack:
                continue
            node = sources.node_of(call)
            if not call.library:
                changes += sources.set_arguments(node, SDPA_PARAMETERS, attn_mask=None, is_causal="True")
            elif call.library == "torch":  # Its layers take the mask with a hint, and then drop it themselves.
                hints = [hint for mask, hint in _HINTS.items() if node.argument(mask)]
                changes += sources.set_arguments(node, **dict.fromkeys(hints, "True"))
        if not changes:
            raise UnpatchableError(f"no line of the script passes only causal masks, so change the call{match.place}")
        return Patch(changes)
