"""Findings about the trace itself: what it lacks, and how far it can be believed."""

import numpy as np

from traceattn.causes.finding import Finding, FindingKind
from traceattn.quantities import counted, ms, percent, share_of, times
from traceattn.replay.study import Study
from traceattn.report.notes.steps import RULES as STEP_RULES
from traceattn.report.records import Summary
from traceattn.timeline.intervals import pick
from traceattn.trace.remedies import remedies_for
from traceattn.waits.lost_work import TOLERATED_LOSS

OVERHEAD_SHARE = 0.1  # of the true step
MISMATCH_SHARE = 0.15  # true and traced steps are different runs, and differ this much unremarked
PROFILER_PAUSE_SHARE = 0.05  # of the traced step
NOTABLE_SKEW_NS = 5_000
UNEXPLAINED_SHARE = 0.2  # of the traced step


def _finding(code: str, kind: FindingKind, text: str, table: str | None = None) -> Finding:
    return Finding(code=code, kind=kind, text=text, table=table)


def truncated(study: Study, _: Summary) -> Finding | None:
    if not study.timeline.trace.truncated:
        return None
    text = (
        "The file is cut off, so events are missing and the times are lower bounds. Copy it again, or let the "
        "profiler finish writing."
    )
    return _finding("truncated", "doubt", text)


def no_device_events(study: Study, summary: Summary) -> Finding | None:
    timeline = study.timeline
    if timeline.mode == "device":
        return None
    if timeline.mode == "lost":
        text = (
            f"The host made {counted(len(timeline.lost_launches), 'kernel launch', 'kernel launches')}, but the "
            "trace has no device events, "
            "so device time is unknown. CUPTI probably failed to start: check that no other profiler is attached "
            "and that it matches the driver."
        )
        return _finding("no-device-events", "doubt", text)
    if unknown := timeline.trace.unknown_categories:
        why = (
            f"Its events of kind {', '.join(unknown[:3])} are not understood; with such an accelerator, op time is "
            "only the host's part."
        )
    elif timeline.events.named(timeline.ops.row, "_for_mps$|_mps_|^aten::mps_").any():
        why = "The profiler does not see an Apple GPU, so op time is only the host's part."
    elif recording := timeline.trace.header.recording:  # the recorder profiles any GPU that is in use
        why = "The script ran on the CPU."
        if "gpu" in recording.versions:
            why = "The script held a GPU, so either these steps did not use it or CUPTI, which traces it, had stopped."
    else:
        why = remedies_for(summary.environment.versions).device_work
    return _finding(
        "no-device-events", "doubt", f"The trace has no GPU work, so every time here is op time on the CPU. {why}"
    )


def kernels_missing(study: Study, _: Summary) -> Finding | None:
    timeline = study.timeline
    lost = len(timeline.lost_launches)
    if timeline.mode != "device" or (not lost and len(timeline.work)):
        return None
    if not lost:
        return _finding(
            "kernels-missing",
            "doubt",
            "None of the device work has its launch in the trace, so it cannot be attributed. Record again.",
        )
    share = study.loss.kernels_share if len(timeline.work) else 1.0
    attention_share = _lost_share_of_attention(study)
    lacks_attention = attention_share > TOLERATED_LOSS
    of_attention = f" and {percent(attention_share)} of attention's" if lacks_attention else ""
    text = (
        f"{counted(lost, 'launch has', 'launches have')} no kernel in the trace. That is about {percent(share)} of the "
        f"GPU's time{of_attention}, so device time is a lower bound and the idle time near them is unexplained. Record "
        "fewer steps, and synchronize before the profiler stops."
    )
    return _finding("kernels-missing", "doubt" if study.is_incomplete or lacks_attention else "note", text)


def _lost_share_of_attention(study: Study) -> float:
    """A loss that is small beside the step can still be much of a short attention."""
    timeline, attention = study.timeline, study.attention
    events, lost = timeline.events, timeline.lost_launches
    places = timeline.places.on_lane_of(lost, events.start_ns[lost])
    # A call that lost its only kernel is not among the calls, but its op has the name of theirs.
    fused_ops = timeline.work_op[attention.work_where(lambda kind: kind.fused)]
    is_in_call = np.isin(pick(events.name, timeline.top_ops.row_at(places)), events.name[fused_ops[fused_ops >= 0]])
    is_in_call |= timeline.places.spans(attention.host_rows).encloses(places)
    lost_ns = float(study.loss.launch_ns[is_in_call].sum())
    return share_of(lost_ns, lost_ns + float(timeline.work.duration_ns[attention.work_call >= 0].sum()))


def no_launches(study: Study, summary: Summary) -> Finding | None:
    if study.timeline.mode != "device" or study.timeline.has_launches:
        return None
    return _finding(
        "no-launches",
        "doubt",
        "The trace has kernels but no launch calls, so idle time has no cause and nothing can be predicted. "
        + remedies_for(summary.environment.versions).launches,
    )


def unexplained_idle(study: Study, summary: Summary) -> Finding | None:
    unknown_ms = summary.budget_ms["unknown"]
    if study.is_incomplete or not study.timeline.has_launches or unknown_ms <= UNEXPLAINED_SHARE * study.traced.ms:
        return None
    share = share_of(unknown_ms, study.traced.ms)
    text = (
        f"For {ms(unknown_ms)} per traced step ({percent(share)}) the GPU shows nothing, "
        "though work was queued or the host was waiting for it. It may have run kernels that the trace lacks, another "
        "process's or a graph's, so shares and gains may be off. Synchronize before recording, and try without graphs."
    )
    return Finding(code="unexplained-idle", kind="doubt", text=text, table="waits", where={"cause": ("unknown",)})


def repaired(study: Study, _: Summary) -> Finding | None:
    repairs = study.timeline.trace.repairs
    return _finding("repaired", "note", f"The file needed repair: {'; '.join(repairs)}.") if repairs else None


def unreadable_events(study: Study, _: Summary) -> Finding | None:
    trace, hole_ms = study.timeline.trace, study.timeline.per_step_ms(study.loss.unreadable_ns)
    if not trace.unreadable_events:
        return None
    hole = f" For {ms(hole_ms)} per step the GPU may have run them." if hole_ms else ""
    text = (
        f"In {counted(trace.unreadable_events, 'place')} the file could not be read "
        f"({percent(trace.unreadable_share)} of its bytes), so kernels or ops may be missing.{hole} Copy it again, or "
        "record anew."
    )
    return _finding("unreadable-events", "doubt" if study.is_incomplete else "note", text)


def uncounted_work(study: Study, _: Summary) -> Finding | None:
    events, rows = study.timeline.events, study.timeline.uncounted_work
    if not len(rows):
        return None
    total_ms = float((events.end_ns[rows] - events.start_ns[rows]).sum()) / 1e6
    text = (
        f"Left out of every figure: {counted(len(rows), 'kernel or copy', 'kernels and copies')} ({ms(total_ms)} in "
        "all) launched before or outside the steps that are analysed."
    )
    return _finding("uncounted-work", "note", text)


def no_shapes(study: Study, summary: Summary) -> Finding | None:
    timeline = study.timeline
    if not summary.attention.calls or any(call.shape.is_known for call in summary.attention.calls):
        return None
    if summary.launches and summary.launches.graph_launches and timeline.trace.header.options.count("record_shapes"):
        why = (
            "Kernels replayed from a CUDA graph have no shapes, so TFLOP/s is unavailable. Record one run without "
            "graphs."
        )
    elif any(timeline.events.inputs_of(row).dims for row in timeline.ops.row[:200].tolist()):
        why = (
            "The attention calls' shapes cannot be read from their ops, so TFLOP/s is unavailable. Time the shape "
            "with `traceattn bench`."
        )
    else:
        why = (
            f"Shapes were not recorded, so TFLOP/s is unavailable. {remedies_for(summary.environment.versions).shapes}"
        )
    return _finding("no-shapes", "note", why)


def nsight_export(study: Study, summary: Summary) -> Finding | None:
    timeline, header = study.timeline, study.timeline.trace.header
    if not header.is_nsight:
        return None
    sentences = []
    if not len(timeline.ops):
        sentences.append(
            "This export has no ops, so kernels go by their names alone, and no wait is traced to an op. "
            + remedies_for(header.versions).shapes
        )
    if timeline.mode == "device" and not timeline.device.name:
        sentences.append("The export does not name its GPU: export all tables, or give the peak with --peak-tflops.")
    sentences.append(
        "Nsight Systems records no dtypes, strides or scalar arguments, so ops are not rated against the hardware, "
        "some causes cannot be found, and gains are less exact. `traceattn record` stores those, and lines and memory."
    )
    return _finding("nsight-export", "note", " ".join(sentences))


def no_true_step(study: Study, summary: Summary) -> Finding | None:
    low_ms = summary.step_ms.true_low
    if study.given_step_omits_waits or low_ms is None or low_ms > (1 - OVERHEAD_SHARE) * study.traced.ms:
        return None
    text = (
        f"The profiler slows the host, so the real step is between {ms(low_ms)} and {ms(study.traced.ms)}, and much "
        "waiting may not be real. Pass the unprofiled step as --step-ms, or use `traceattn record`."
    )
    return _finding("no-true-step", "doubt" if summary.bound == "unknown" else "note", text)


def profiler_overhead(study: Study, summary: Summary) -> Finding | None:
    overhead_ms = summary.step_ms.profiler_overhead
    if not study.timeline.warmup.is_typical:
        return None
    if not study.step.is_true or not overhead_ms or overhead_ms < OVERHEAD_SHARE * study.step.ms:
        return None
    waiting_ms = max(study.traced.ms - study.busy_ms, overhead_ms)
    slowdown = share_of(study.traced.ms, study.traced.ms - overhead_ms)
    text = (
        f"The profiler made the step {times(slowdown)} as long: {ms(overhead_ms)} of the "
        f"trace's {ms(waiting_ms)} of waiting are not there without it."
    )
    return _finding("profiler-overhead", "note", text, "waits")


def profiler_pause(study: Study, _: Summary) -> Finding | None:
    paused_ms = study.timeline.per_step_ms(study.idle.profiler_ns.sum())
    if paused_ms <= PROFILER_PAUSE_SHARE * study.traced.ms:
        return None
    text = (
        f"For {ms(paused_ms)} per traced step the GPU waits while the profiler gets or empties a buffer. That wait is "
        "not there without the profiler."
    )
    return Finding(code="profiler-pause", kind="note", text=text, table="waits", where={"cause": ("wait_host",)})


def _omitted_waits(study: Study, given_ms: float) -> Finding:
    loading_ms, long_work_ms = study.lasting.loading.usual_ms, study.lasting.long_work.usual_ms
    omitted = f"the {ms(loading_ms)} that each step waits for its loader"
    if long_work_ms > loading_ms:
        omitted = f"the {ms(long_work_ms)} that each step spends in long host work, I/O or a sleep"
    text = (
        f"The given step of {ms(given_ms)} has no room for {omitted}, which the profiler cannot cause. The figures are "
        f"therefore of the {study.step.source} step. Time the whole loop, with the loading and a sync at its end."
    )
    return _finding("step-time-mismatch", "doubt", text)


def step_mismatch(study: Study, _: Summary) -> Finding | None:
    if study.given_step_omits_waits and study.settings.given_step_ms is not None:
        return _omitted_waits(study, study.settings.given_step_ms)
    true_ms = study.step.ms
    is_comparable = study.timeline.mode == "device" or not study.step_fits_trace
    if not study.step.is_true or not is_comparable or not study.timeline.warmup.is_typical:
        return None
    if study.timeline.mode != "device" and true_ms < study.traced.ms:
        odd = f"is far shorter than the {ms(study.traced.ms)} under the profiler"
    elif true_ms < (1 - MISMATCH_SHARE) * study.busy_ms:
        odd = f"is shorter than the {ms(study.busy_ms)} for which the GPU is busy in each traced step"
    elif true_ms > (1 + 2 * MISMATCH_SHARE) * study.traced.ms:
        odd = f"is longer than the {ms(study.traced.ms)} under the profiler"
    else:
        return None
    return _finding(
        "step-time-mismatch",
        "doubt",
        f"The true step of {ms(true_ms)} {odd}. Check that both are the same workload, and one step each.",
    )


def doubtful_baseline(study: Study, _: Summary) -> Finding | None:
    recording = study.timeline.trace.header.recording
    if not recording or study.step.source != "recorded" or not (recording.tainted or recording.unsettled):
        return None
    if recording.unsettled:
        text = (
            "The steps had not settled when they were timed (compilation, or a loader's stock of batches running "
            "down). Skip more steps."
        )
        return _finding("unsettled-baseline", "doubt", text)
    text = (
        "A profiler had already run in this process, which leaves the host 15 to 30% slower, so the true step may "
        "be too long. Record in a fresh process."
    )
    return _finding("tainted-baseline", "note" if study.bound == "device" else "doubt", text)


def clock_skew(study: Study, _: Summary) -> Finding | None:
    skew_ns = study.timeline.clock_skew_ns
    if skew_ns < NOTABLE_SKEW_NS:
        return None
    return _finding(
        "clock-skew",
        "note",
        f"The device's clock lags the host's by about {skew_ns / 1e3:,.0f} µs. Launch delays are corrected for that.",
    )


RULES = (
    truncated, no_device_events, kernels_missing, no_launches, unreadable_events, *STEP_RULES,
    unexplained_idle, step_mismatch, doubtful_baseline, no_true_step, profiler_overhead, profiler_pause, no_shapes,
    nsight_export, repaired, uncounted_work, clock_skew,
)  # fmt: skip
