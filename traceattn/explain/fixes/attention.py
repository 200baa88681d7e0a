"""The fixes for attention calls: `sdpa`, `contiguous-mask`, `is-causal`, `cudnn` and `flash`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from traceattn.attention.compiled import builds_causal_mask
from traceattn.attention.dispatch import MATH, alternatives, with_recorded_mask
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, EFFICIENT, FLASH, FUSED_BACKENDS
from traceattn.attention.shape import Shape
from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.fused_attention import default_backend, fuse, in_half, switch
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.explain.fixes.work import StepWork
from traceattn.kineto.events import Mask
from traceattn.replay.constants import BIASED_ATTENTION_SPREAD
from traceattn.results.wording import counted, ms

HAND_WRITTEN = "hand-written"


def _calls_where(draft: Draft, test: Callable[[CallKind], bool]) -> Mask:
    """The work of such calls, unless an earlier fix has replaced them."""
    work = draft.work
    return work.study.attention.work_where(test)[work.window] & ~draft.made_fused


def _longest_kind(work: StepWork, which: Mask) -> CallKind:
    attention = work.study.attention
    return attention.kinds[attention.call_kind[work.attention_call[work.longest(which)]]]


def _shape_now(draft: Draft, kind: CallKind) -> Shape:
    shape = with_recorded_mask(kind.shape, draft.work.timeline.trace.header.recording)
    return in_half(shape) if shape.dtype == "fp32" and "bf16" in draft.applied else shape


def _could_run(
    draft: Draft, kind: CallKind, backends: tuple[str, ...], *without: str, selected: bool = False
) -> str | None:
    """The first of these backends that would take the call once those obstacles are gone.

    One that the script has switched off counts only if it is `selected`.
    """
    work = draft.work
    gone = (*without, "dtype") if "bf16" in draft.applied else without
    options = alternatives(kind.backend, kind.shape, work.platform, work.timeline.trace.header.recording)
    able = {
        option.backend
        for option in options
        if option.can_run_without(*gone) and (selected or option.status != "disabled")
    }
    return next((backend for backend in backends if backend in able), None)


def _applied(work: StepWork, which: Mask, evidence: str, title: str, code: str | None = None) -> Applied:
    rows = {"backend": (_longest_kind(work, which).backend,)}
    return Applied(evidence, title, code=code, table="attention", where={**rows})


def _cost_text(work: StepWork, which: Mask) -> str:
    if work.platform.is_cpu:
        return ms(work.ms(which))
    return f"{ms(work.ms(which))} in {counted(which.sum() / work.steps, 'launch', 'launches')} per step"


def _call_sdpa(draft: Draft) -> Outcome:
    work = draft.work
    which = _calls_where(draft, lambda kind: kind.backend == HAND_WRITTEN)
    if not which.any():
        return NotApplicable("no attention is written by hand")

    def rewrite(kind: CallKind) -> tuple[Shape, str]:
        shape = _shape_now(draft, kind)
        return shape, default_backend(work, shape)

    fuse(draft, which, rewrite)
    evidence = (
        f"Attention is unfused (hand-written){work.place_text(which)}: {_cost_text(work, which)}. Call "
        "F.scaled_dot_product_attention (in nn.MultiheadAttention, pass need_weights=False)."
    )
    return _applied(work, which, evidence, f"Replace hand-written attention with SDPA{work.place_text(which)}")


def _make_mask_contiguous(draft: Draft) -> Outcome:
    work = draft.work

    def backend_then(kind: CallKind) -> str | None:
        is_strided = kind.shape.mask is not None and kind.shape.mask.last_dim_contiguous is False
        return _could_run(draft, kind, FUSED_BACKENDS, "mask-stride") if kind.backend == MATH and is_strided else None

    which = _calls_where(draft, lambda kind: backend_then(kind) is not None)
    mask = _longest_kind(work, which).shape.mask if which.any() else None
    if mask is None:
        return NotApplicable("no mask's strides force the math backend")
    fuse(draft, which, lambda kind: (_shape_now(draft, kind), backend_then(kind) or EFFICIENT), BIASED_ATTENTION_SPREAD)
    evidence = (
        f"Attention is unfused (sdpa-math){work.place_text(which)}: {_cost_text(work, which)}. Its mask or bias of "
        f"shape {mask.dims} has the strides {mask.strides}, and the fused backends need 1 in the last place."
    )
    title = f"Make the mask contiguous: its stride {mask.strides[-1]} forces sdpa-math"
    return _applied(work, which, evidence, title)


def _pass_is_causal(draft: Draft) -> Outcome:
    work = draft.work

    def may_be_causal(kind: CallKind) -> bool:
        shape = _shape_now(draft, kind)
        is_square = bool(shape.masked) and shape.q_len == shape.kv_len
        return kind.backend in FUSED_BACKENDS and is_square and (shape.mask is None or shape.mask.may_be_causal)

    def rewrite(kind: CallKind) -> tuple[Shape, str]:
        shape = msgspec.structs.replace(kind.shape, causal=True, masked=False, mask=None)
        # Where efficient ran for the mask's sake, cuDNN is not this torch's first choice.
        takes_flash = kind.backend == EFFICIENT and _could_run(draft, kind, (FLASH,), "mask")
        return shape, FLASH if takes_flash else kind.backend

    which = _calls_where(draft, may_be_causal)
    if not which.any():
        return NotApplicable("no fused call is given a mask that may be causal")
    switch(draft, which, rewrite)
    kind = _longest_kind(work, which)
    mask = _shape_now(draft, kind).mask
    given = f"{kind.backend} is given a mask as a tensor{work.place_text(which)}, so it computes every score"
    if mask and builds_causal_mask(work.timeline, mask.dims):
        evidence = f"{given} ({ms(work.ms(which))}). The compiled code builds that mask, which eager code would skip."
        outcome = _applied(work, which, evidence, "Compile each layer, so that the causal mask is not built")
        return replace(
            outcome, lines=("for layer in layers: layer.compile()  # in place of compiling the whole model",)
        )
    if mask and mask.kind == "causal":
        evidence = (
            f"{given} ({ms(work.ms(which))}). The recorder saw that the mask is causal, in the one step that it read. "
            "The fix is wrong if other batches have padding, which `traceattn try` checks."
        )
        return _applied(work, which, evidence, "Pass is_causal=True in place of the causal mask")
    evidence = (
        f"{given} ({ms(work.ms(which))}). The trace does not hold the mask's values, and this fix is right only for a "
        "causal one. For padding use varlen attention, and for other patterns FlexAttention."
    )
    outcome = _applied(work, which, evidence, "If the mask is causal, pass is_causal=True in its place")
    # A purely causal mask is the same for every sequence. One for each sequence is there for padding or packing.
    return replace(outcome, is_advised=not (mask and mask.is_per_sequence))


def _select(backend: str, name: str, draft: Draft) -> Outcome:
    work = draft.work

    def could_switch(kind: CallKind) -> bool:
        gone = ("mask",) if "is-causal" in draft.applied else ()
        changed_by_dtype = kind.shape.dtype == "fp32" and "bf16" in draft.applied  # bf16 has chosen its backend
        is_sound = not kind.shape.looks_swapped and not changed_by_dtype
        return is_sound and _could_run(draft, kind, (backend,), *gone, selected=True) is not None

    which = _calls_where(draft, could_switch)
    if not which.any() or work.platform.is_cpu:
        return NotApplicable(f"{name} already runs, or may not take these calls")
    unfused = which & _calls_where(draft, lambda kind: not kind.fused)
    fuse(draft, unfused, lambda kind: (kind.shape, backend))
    switch(draft, which & ~unfused, lambda kind: (kind.shape, backend))
    ran = _longest_kind(work, which).backend
    title = f"Select {name} attention in place of {ran}"
    if ran == MATH:
        evidence = f"Attention is unfused (sdpa-math): {_cost_text(work, which)}, although {name} could run it."
        return _applied(work, which, evidence, title, "unfused-attention")
    evidence = f"{ran} ran ({ms(work.ms(which))}), and {name} could. `traceattn bench --like TRACE` times both."
    return _applied(work, which, evidence, title)


def _backend_fix(fix: str, backend: str, name: str, other: str) -> Fix:
    line = f"with sdpa_kernel(SDPBackend.{fix.upper()}_ATTENTION): ...  # both from torch.nn.attention"
    return Fix(
        fix,
        "faster-backend",
        f"Select {name} attention",
        (line,),
        partial(_select, backend, name),
        alternatives=(other,),
    )


SDPA = Fix(
    "sdpa",
    "unfused-attention",
    "Replace hand-written attention with SDPA",
    ('F.scaled_dot_product_attention(q, k, v, ...)  # in transformers: attn_implementation="sdpa"',),
    _call_sdpa,
)
CONTIGUOUS_MASK = Fix(
    "contiguous-mask",
    "unfused-attention",
    "Make the attention mask contiguous",
    ("F.scaled_dot_product_attention(q, k, v, attn_mask=mask.contiguous())",),
    _make_mask_contiguous,
)
IS_CAUSAL = Fix(
    "is-causal",
    "explicit-mask",
    "Pass is_causal=True in place of the causal mask",
    ("F.scaled_dot_product_attention(q, k, v, is_causal=True)  # and no attn_mask, if no batch has padding",),
    _pass_is_causal,
)
CUDNN_BACKEND = _backend_fix("cudnn", CUDNN, "cuDNN", "flash")
FLASH_BACKEND = _backend_fix("flash", FLASH, "flash", "cudnn")
