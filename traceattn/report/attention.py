"""The attention table: time, host cost and efficiency for each backend, shape and phase."""

from collections.abc import Iterable

import numpy as np

from traceattn.attention.dispatch import alternatives
from traceattn.attention.flops import Flops, Range, count_flops, decode_bytes
from traceattn.attention.rows import Row, attention_rows
from traceattn.quantities import share_of
from traceattn.replay.study import Study
from traceattn.report.records import AttentionSummary, Call
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import pick, total_by
from traceattn.trace.events import Floats, Kind


class CallTimes:
    """One entry for each single call, in nanoseconds; NaN where the trace does not say."""

    def __init__(self, study: Study) -> None:
        timeline, attention = study.timeline, study.attention
        work, events, calls = timeline.work, timeline.events, len(attention.call_kind)
        inside = np.flatnonzero(attention.work_call >= 0)
        call = attention.work_call[inside]
        self.launches = total_by(call, None, calls)
        self.device_ns = _or_nan(total_by(call, work.duration_ns[inside], calls), self.launches > 0)
        is_memset = events.kind[work.row[inside]] == Kind.MEMSET  # a kernel's own scratch space
        is_copy = (study.own_category[inside] == Category.COPIES) & ~is_memset
        self.copies_ns = total_by(call[is_copy], work.duration_ns[inside[is_copy]], calls)

        start_ns, end_ns = events.start_ns[attention.host_rows], events.end_ns[attention.host_rows]
        # Time spent waiting for the device is not the call's cost.
        own_ns = end_ns - start_ns - study.host.blocks.intervals().overlap(start_ns, end_ns)
        self.host_ns = _or_nan(
            total_by(attention.host_call, own_ns, calls), total_by(attention.host_call, None, calls) > 0
        )

        lost_before, lost_by_end = (
            np.searchsorted(timeline.lost_places, timeline.places.on_lane_of(attention.host_rows, time_ns))
            for time_ns in (start_ns, end_ns)
        )
        self.lost_a_kernel = total_by(attention.host_call, lost_by_end - lost_before, calls) > 0

        first = np.full(calls, -1)
        first[call[::-1]] = inside[::-1]
        self.launch_delay_ns = _or_nan(pick(study.host.launch_delay_ns, first), (first >= 0) & timeline.has_launches)


def _or_nan(values: np.ndarray, known: np.ndarray) -> Floats:
    return np.where(known, values, np.nan)


def _known(value: float | np.floating) -> float | None:
    return None if np.isnan(value) else float(value)


def total_device_ms(calls: Iterable[Call]) -> float:
    """Of the calls whose device time is known."""
    return float(sum(call.device_ms for call in calls if call.device_ms is not None))


def summarise_attention(study: Study) -> AttentionSummary:
    timeline, times = study.timeline, CallTimes(study)
    calls = [_call(study, times, row) for row in attention_rows(study.attention)]
    calls.sort(key=_ranking_ms, reverse=True)
    if not len(timeline.work) or (not calls and study.unresolved.any()):
        return AttentionSummary(
            forward_ms=None, backward_ms=None, recomputed_ms=None, share_of_step=None, share_of_device=None,
            samples_ms=(), calls=tuple(calls),
        )  # fmt: skip
    inside = np.flatnonzero(study.attention.work_call >= 0)
    by_step_ns = total_by(timeline.step[inside], timeline.work.duration_ns[inside], timeline.steps)
    return AttentionSummary(
        forward_ms=total_device_ms(call for call in calls if call.phase == "forward"),
        backward_ms=total_device_ms(call for call in calls if call.phase == "backward"),
        recomputed_ms=total_device_ms(call for call in calls if call.recomputed),
        share_of_step=share_of(study.budget_ms["attention"], max(study.step.ms, study.busy_ms)),
        share_of_device=share_of(total_device_ms(calls), timeline.per_step_ms(timeline.work.duration_ns.sum())),
        samples_ms=tuple((by_step_ns / 1e6).tolist()),
        calls=tuple(calls),
    )


def _ranking_ms(call: Call) -> float:
    return next((time_ms for time_ms in (call.device_ms, call.host_ms) if time_ms), 0.0)


def _rates(study: Study, row: Row, device_ns: float) -> Flops | None:
    """TFLOP/s of a row whose calls take `device_ns` together, each counted with its own sizes."""
    kernel = model = Range(0, 0)
    for kind, calls in row.kinds.items():
        flops = count_flops(kind.shape, kind.phase, fused=kind.fused, recording=study.timeline.trace.header.recording)
        if flops is None:
            return None
        kernel, model = kernel + flops.kernel * calls, model + flops.model * calls
    return Flops(kernel * (1e-3 / device_ns), model * (1e-3 / device_ns))


def _decode_gb_per_s(row: Row, device_ns: float) -> float | None:
    read_bytes = 0
    for kind, calls in row.kinds.items():
        if kind.phase != "forward" or (call_bytes := decode_bytes(kind.shape)) is None:
            return None
        read_bytes += call_bytes * calls
    return read_bytes / device_ns


def _highest_tflops(rate: Range, peak_tflops: float | None) -> float:
    """No call beats the peak, which narrows a range."""
    return rate.high if peak_tflops is None else max(min(rate.high, peak_tflops), rate.low)


def _call(study: Study, times: CallTimes, row: Row) -> Call:
    timeline, kind, which, peak = study.timeline, row.kind, row.calls, study.peak
    device_ns, host_ns = _known(times.device_ns[which].mean()), _known(times.host_ns[which].mean())
    main = study.attention.call_main[which]
    names = timeline.events.name[timeline.work.row[main[main >= 0]]]
    rates = gb_per_s = None
    # Lost kernels would make the rest look impossibly fast.
    lacks_much = study.is_incomplete and (len(timeline.lost_launches) or timeline.trace.unreadable_events)
    if device_ns and not lacks_much and not times.lost_a_kernel[which].any():
        rates, gb_per_s = _rates(study, row, device_ns * len(which)), _decode_gb_per_s(row, device_ns * len(which))
    peak_tflops = peak.tflops(kind.shape.dtype) if peak else None
    tflops = rates.kernel.exact if rates else None
    pace = study.predictor.paces.likeliest.dispatch if study.predictor and study.step.is_true else None
    options = alternatives(kind.backend, kind.shape, study.attention_platform, timeline.trace.header.recording)
    return Call(
        backend=kind.backend,
        phase=kind.phase,
        recomputed=kind.recomputed,
        fused=kind.fused,
        evidence=kind.evidence,
        kernel=timeline.events.names[np.bincount(names).argmax()] if len(names) else None,
        shape=kind.shape,
        count=len(which) / timeline.steps,
        launches_per_call=float(times.launches[which].mean()) if timeline.mode == "device" else 0.0,
        device_ms=None if device_ns is None else timeline.per_step_ms(device_ns * len(which)),
        host_ms=None if host_ns is None else timeline.per_step_ms(host_ns * len(which)),
        device_us_per_call=None if device_ns is None else device_ns / 1e3,
        host_us_per_call=None if host_ns is None else host_ns / 1e3,
        true_host_us_per_call=host_ns * pace / 1e3 if host_ns and pace else None,
        launch_delay_us=_known(np.median(times.launch_delay_ns[which]) / 1e3),
        copies_ms=timeline.per_step_ms(times.copies_ns[which].sum()),
        tflops=tflops,
        tflops_low=rates.kernel.low if rates else None,
        tflops_high=_highest_tflops(rates.kernel, peak_tflops) if rates else None,
        model_tflops=rates.model.exact if rates else None,
        peak_tflops=peak_tflops,
        share_of_peak=tflops / peak_tflops if tflops and peak_tflops and not gb_per_s else None,
        gb_per_s=gb_per_s,
        share_of_bandwidth=gb_per_s / peak.memory_gb_per_s if gb_per_s and peak and peak.memory_gb_per_s else None,
        alternatives=options if kind.phase == "forward" else (),
    )
