"""Finding attention calls in an editable step, and what they would take in another fused kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from traceattn.attention.dispatch import alternatives, with_recorded_mask
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, EFFICIENT, FLASH, Platform, obstacles_to
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Filter, WorkMatch
from traceattn.causes.pricing.memory import drop_scores
from traceattn.cost.times import attention_ns, backend_slowdown
from traceattn.replay.constants import Spread
from traceattn.replay.editable import CERTAIN, EditableStep
from traceattn.replay.work import StepWork
from traceattn.timeline.intervals import pick
from traceattn.trace.events import Floats, Mask

SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
CUDNN_FIRST_FROM_TORCH = (2, 9)  # on Hopper and Blackwell
OTHER_BACKEND_SPREAD = Spread(1, 0.8, 1.2)  # of a fused call's time, scaled from that of another fused call
NEW_ATTENTION_SPREAD = Spread(1.15, 0.8, 2.5)  # of its time worked out from the shape alone; the worst keeps a mask
BLIND_FUSED_SHARE = Spread(0.2, 0.07, 0.4)  # without shapes or a peak: unfused calls became 3.8 to 20 times as fast

Rewrite = Callable[[CallKind], tuple[Shape, str]]  # to a call's new shape and backend


@dataclass(frozen=True, kw_only=True)
class AttentionMatch(WorkMatch):
    kind: CallKind  # of the longest call


def default_backend(work: StepWork, shape: Shape) -> str:
    return preferred_backend(work.platform, shape)


def preferred_backend(platform: Platform, shape: Shape) -> str:
    """The fused backend that torch would most likely pick."""
    cudnn_first = platform.is_hopper_or_blackwell and not platform.torch_before(CUDNN_FIRST_FROM_TORCH)
    order = (CUDNN, FLASH) if cudnn_first else (FLASH,)
    return next((backend for backend in order if not obstacles_to(backend, shape, platform)), EFFICIENT)


def per_work(work: StepWork, which: Mask, figure: Callable[[CallKind], float | None]) -> Floats:
    attention = work.study.attention
    kind_of_work = pick(attention.call_kind, work.attention_call)
    table = np.full(len(attention.kinds) + 1, math.nan)
    for number in np.unique(kind_of_work[which]).tolist():
        value = figure(attention.kinds[number])
        table[number] = math.nan if value is None else value
    return table[kind_of_work]


def fuse(step: EditableStep, which: Mask, rewrite: Rewrite, spread: Spread = NEW_ATTENTION_SPREAD) -> None:
    """Each unfused call becomes one kernel, and the copies that put its results in order go."""
    work, plan = step.work, step.work.study.plan

    def new_call_ns(kind: CallKind) -> float | None:
        shape, backend = rewrite(kind)
        return attention_ns(shape, kind.phase, backend, work.peak, work.platform)

    is_main = np.isin(np.arange(work.window.start, work.window.stop), work.study.attention.call_main)
    whole_call_ns = work.attention_totals(step.device_ns[0])
    step.set(which & is_main, whole_call_ns, CERTAIN)
    step.remove(which & ~is_main)
    new_ns = per_work(work, which, new_call_ns)
    step.shorten(which & is_main, new_ns, spread, BLIND_FUSED_SHARE)
    if plan:
        step.scale_host(which, plan.fused_host_share)
        follows = np.append(False, which[:-1]) & ~which
        step.device_ns[:, follows] *= plan.work.layout_copy_share[follows]
    step.made_fused |= which
    drop_scores(step, which)


def switch(step: EditableStep, which: Mask, rewrite: Rewrite) -> None:
    """Fused calls become other fused calls. Scaling their measured time cancels much of the model's error."""
    work = step.work

    def ratio(kind: CallKind) -> float:
        shape, backend = rewrite(kind)
        old_ns = attention_ns(kind.shape, kind.phase, kind.backend, work.peak, work.platform)
        new_ns = attention_ns(shape, kind.phase, backend, work.peak, work.platform)
        if old_ns and new_ns and shape != kind.shape:
            return new_ns / old_ns
        skipped = 0.5 if shape.causal and not kind.shape.causal else 1
        return skipped * backend_slowdown(work.platform, backend) / backend_slowdown(work.platform, kind.backend)

    step.device_ns[:, which] *= per_work(work, which, ratio)[which]
    step.scale(which, OTHER_BACKEND_SPREAD)


def in_half(shape: Shape) -> Shape:
    return msgspec.structs.replace(shape, dtype="bf16")


def calls_where(step: EditableStep, test: Callable[[CallKind], bool]) -> Mask:
    """The work of such calls, unless an earlier fix has replaced them."""
    work = step.work
    return work.study.attention.work_where(test)[work.window] & ~step.made_fused


def longest_kind(work: StepWork, which: Mask) -> CallKind:
    attention = work.study.attention
    return attention.kinds[attention.call_kind[work.attention_call[work.longest(which)]]]


def shape_now(step: EditableStep, kind: CallKind) -> Shape:
    shape = with_recorded_mask(kind.shape, step.work.timeline.trace.header.recording)
    return in_half(shape) if shape.dtype == "fp32" and "bf16" in step.applied else shape


def could_run(
    step: EditableStep, kind: CallKind, backends: tuple[str, ...], *without: str, selected: bool = False
) -> str | None:
    """The first of these backends that would take the call once those obstacles are gone.

    One that the script has switched off counts only if it is `selected`.
    """
    work = step.work
    gone = (*without, "dtype") if "bf16" in step.applied else without
    options = alternatives(kind.backend, kind.shape, work.platform, work.timeline.trace.header.recording)
    able = {
        option.backend
        for option in options
        if option.can_run_without(*gone) and (selected or option.status != "disabled")
    }
    return next((backend for backend in backends if backend in able), None)


def backend_rows(match: AttentionMatch) -> Filter:
    return {"backend": (match.kind.backend,)}
