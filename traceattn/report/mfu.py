"""Model FLOPs utilisation of the whole step, from the FLOPs of its matmuls, convolutions and attention calls."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from traceattn.attention.flops import count_flops
from traceattn.attention.linear import linear_attention_work
from traceattn.cost.families import PRODUCTS
from traceattn.cost.totals import MAX_UNCOUNTED_SHARE
from traceattn.quantities import percent
from traceattn.replay.study import Study
from traceattn.report.records import Mfu
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import pick, total_by

MAX_VISIBLE_DOUBT = 0.02  # of the FLOPs: with more in doubt, as under a mask of unknown form, there is no figure


@dataclass
class _Tally:
    """Over all traced steps."""

    flops_by_dtype: defaultdict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    surely_skipped_flops: float = 0  # those of the scores that a causal or windowed call never computes
    possibly_skipped_flops: float = 0
    total_ns: float = 0
    uncounted_ns: float = 0


def measure_mfu(study: Study) -> Mfu:
    step_ms = max(study.step.ms, study.busy_ms)
    if study.is_incomplete or study.timeline.mode != "device" or not step_ms:
        return _unknown("it needs complete device data")
    tally = _Tally()
    _count_products(study, tally)
    _count_attention(study, tally)
    if not tally.total_ns:
        return _unknown("no matmul ran")
    flops = sum(tally.flops_by_dtype.values())
    if not flops or tally.uncounted_ns > MAX_UNCOUNTED_SHARE * tally.total_ns:
        share = percent(tally.uncounted_ns / tally.total_ns)
        return _unknown(f"{share} of the matmul and attention time has no exact shapes")

    gpus = len(study.timeline.busy_by_gpu)
    tflops = flops / gpus / study.timeline.steps / step_ms / 1e9
    main_dtype = max(tally.flops_by_dtype, key=tally.flops_by_dtype.__getitem__)
    peak_tflops = study.peak.tflops(main_dtype) if study.peak else None
    share_of_peak = tflops / peak_tflops if peak_tflops else None
    is_exact = tally.possibly_skipped_flops - tally.surely_skipped_flops <= MAX_VISIBLE_DOUBT * flops
    visible = share_of_peak * (1 - tally.surely_skipped_flops / flops) if share_of_peak and is_exact else None
    notes = [] if study.step.is_true else ["over the traced step, so a lower bound"]
    if gpus > 1:
        notes.append(f"the mean of {gpus} GPUs")
    if linear_attention_work(study.timeline, study.category).any():
        notes.append("without the FLOPs of linear attention's own kernels")
    if share_of_peak and share_of_peak > 1:
        notes.insert(0, _why_above_peak(share_of_peak * (1 - tally.possibly_skipped_flops / flops)))
    return Mfu(tflops=tflops, share_of_peak=share_of_peak, visible_share_of_peak=visible, note="; ".join(notes) or None)


def _unknown(why: str) -> Mfu:
    return Mfu(tflops=None, share_of_peak=None, note=why)


def _why_above_peak(least_visible_share: float) -> str:
    if least_visible_share > 1:
        return "above the peak, so the peak or the step time is wrong"
    return "above the peak, because it counts attention scores that are masked and never computed"


def _count_products(study: Study, tally: _Tally) -> None:
    timeline, roofline = study.timeline, study.roofline
    # Checkpointing repeats the forward pass, and MFU counts it once.
    wanted = np.isin(study.category, [Category.MATMUL, Category.CONVOLUTION])
    wanted &= ~timeline.autograd.recomputed.encloses(timeline.work.place)
    has_flops = np.array([kind.family in PRODUCTS and kind.flops is not None for kind in roofline.kinds], bool)
    counted = wanted & pick(has_flops, roofline.work_kind, False)
    tally.total_ns += float(timeline.work.duration_ns[wanted].sum())
    tally.uncounted_ns += float(timeline.work.duration_ns[wanted & ~counted].sum())
    calls = total_by(roofline.call_kind[np.unique(roofline.work_call[counted])], None, len(roofline.kinds))
    for kind, count in zip(roofline.kinds, calls.tolist(), strict=True):
        if count and kind.flops:
            tally.flops_by_dtype[kind.dtype] += kind.flops * count


def _count_attention(study: Study, tally: _Tally) -> None:
    attention, recording = study.attention, study.timeline.trace.header.recording
    work_kind, kinds = attention.work_kind, len(attention.kinds)
    times_ns = total_by(work_kind[work_kind >= 0], study.timeline.work.duration_ns[work_kind >= 0], kinds).tolist()
    calls = total_by(attention.call_kind, None, kinds).tolist()
    for kind, time_ns, count in zip(attention.kinds, times_ns, calls, strict=True):
        if kind.recomputed:
            continue
        tally.total_ns += time_ns
        own, forward = (
            count_flops(kind.shape, phase, fused=kind.fused, recording=recording) for phase in (kind.phase, "forward")
        )
        if own is None or forward is None or not own.model.exact:
            tally.uncounted_ns += time_ns
            continue
        flops = own.model.exact * count
        tally.flops_by_dtype[kind.shape.dtype] += flops
        if kind.fused:  # an unfused call computes every score, whatever its mask
            # In the forward pass the two conventions differ only by the scores that are skipped.
            tally.surely_skipped_flops += flops * (1 - forward.kernel.high / forward.model.high)
            tally.possibly_skipped_flops += flops * (1 - forward.kernel.low / forward.model.high)
