"""Notes and doubts about the steps: how they were found, and whether they are alike and typical of training."""

import numpy as np

from traceattn.causes.finding import Finding
from traceattn.quantities import counted, ms, percent, share_of
from traceattn.replay.study import Study
from traceattn.report.records import Summary
from traceattn.timeline.host_names import PROFILER_STEP
from traceattn.timeline.unusual import Unusual
from traceattn.timeline.warmup import ColdSign
from traceattn.trace.formats.recording import LeftOut
from traceattn.trace.remedies import remedies_for

UNEVEN_STEPS_RATIO = 2.0

_COLD_SIGNS: dict[ColdSign | None, str] = {
    "first-calls": "{} went into starting libraries and kernels' first calls",
    "compilation": "{} went into compiling",
    "slow-first-step": "the GPU idled {} longer than in any later step",
}
_LEFT_OUT_WORK = {
    "evaluation": "an evaluation",
    "checkpoint": "a checkpoint",
    "prefill": "a new prompt (prefill)",
    "no-grad": "an evaluation or other work without gradients",
    "no-backward": "no backward pass, as in validation",
    "tuning": "autotuning",
}
_HOW_INFERRED = {
    "optimizer": "they were inferred from the optimizer's steps",
    "repetition": "they were inferred from the repeating kernels",
    "whole-trace": "the whole trace is taken as one step",
}


def cold_start(study: Study, _: Summary) -> Finding | None:
    warmup = study.timeline.warmup
    if not warmup.cold_steps:
        return None
    sign = _COLD_SIGNS[warmup.cold_sign].format(ms(warmup.cold_ns / 1e6))
    cold = "step was" if warmup.cold_steps == 1 else f"{warmup.cold_steps} steps were"
    if warmup.is_typical:
        text = f"The first {cold} cold: {sign}. The figures are of the {study.timeline.steps} steps that follow."
    elif warmup.are_left_out:
        text = (
            f"The first {cold} cold: {sign}. The figures are of the one step that follows, which may not have "
            "settled, so there is no bound and no advice on waits, and gains are of the GPU's work alone."
        )
    else:
        text = (
            f"The trace is of a cold start: {sign}. Its waiting says nothing about training, so there is no bound and "
            "no advice on waits, and gains are of the GPU's work alone."
        )
    return Finding(code="cold-start", kind="doubt", text=f"{text} Run a few steps before recording.", table="steps")


def graph_capture(study: Study, _: Summary) -> Finding | None:
    warmup = study.timeline.warmup
    if not warmup.capture_steps:
        return None
    if warmup.are_left_out:
        text = (
            f"A CUDA graph was captured in {warmup.capture_steps} of the {warmup.recorded_steps} recorded steps. Its "
            "kernels do not run then, so the figures are of the other steps."
        )
    else:
        text = (
            "A CUDA graph is being captured here. Its kernels are launched but do not run, so there is no bound and "
            "no advice on waits. Record the steps that replay the graph."
        )
    return Finding(code="graph-capture", kind="doubt", text=text, table="steps")


def left_out_steps(study: Study, _: Summary) -> Finding | None:
    """Those that the recorder passed over, and those of the trace itself."""
    recording = study.timeline.trace.header.recording
    each = [_unrecorded_text(one) for one in (recording.left_out if recording else ()) if one.steps > 0]
    each += map(_unusual_text, study.timeline.left_out)
    if not each:
        return None
    text = f"Left out of every figure: {' and '.join(each)}."
    if any(one.kind == "tuning" and one.steps > 1 for one in study.timeline.left_out):
        text += " Kernels are tuned for each new shape, so use fewer shapes if this goes on."
    return Finding(code="left-out-steps", kind="note", text=text)


def _unrecorded_text(left_out: LeftOut) -> str:
    text = f"{counted(left_out.steps, 'step')} with {_LEFT_OUT_WORK.get(left_out.work, 'other work')}"
    if left_out.extra_ms is None or left_out.extra_ms <= 0:
        return text
    return f"{text} ({ms(left_out.extra_ms)} more each)"


def _unusual_text(unusual: Unusual) -> str:
    time = ms(unusual.mean_ns / 1e6) + (" each" if unusual.steps > 1 else "")
    return f"{counted(unusual.steps, 'step')} with {_LEFT_OUT_WORK[unusual.kind]} ({time})"


def tuning_in_every_step(study: Study, _: Summary) -> Finding | None:
    """Without a backward pass it may well be a benchmark, whose timed kernels are its work."""
    timeline = study.timeline
    if not timeline.always_tunes or not len(timeline.autograd.engine) or not timeline.warmup.is_typical:
        return None
    text = (
        "Every step here times kernels over and over, as autotuning does, and the figures include those runs. Record "
        "later steps. Kernels are tuned for each new shape, so use fewer shapes if this goes on."
    )
    return Finding(code="autotuning", kind="doubt", text=text, table="steps")


def serving_phases(study: Study, summary: Summary) -> Finding | None:
    """Prefill and decode are different workloads, and a mean over both describes neither."""
    phases = study.timeline.host_steps.phases
    if len(set(phases)) < 2:
        return None
    each = "; ".join(_phase_figures(study, summary, phase) for phase in dict.fromkeys(phases))
    text = f"The figures below are means over steps of different kinds. Taken apart: {each}."
    return Finding(code="serving-phases", kind="doubt", text=text, table="steps")


def _phase_figures(study: Study, summary: Summary, phase: str) -> str:
    timeline = study.timeline
    is_own = np.array(timeline.host_steps.phases) == phase
    start_ns, end_ns = timeline.step_start_ns[is_own], timeline.step_end_ns[is_own]
    traced_ns, busy_ns = float((end_ns - start_ns).mean()), float(timeline.busy.overlap(start_ns, end_ns).mean())
    figures = (
        f"{counted(len(start_ns), f'{phase} step')} of {ms(traced_ns / 1e6)}, "
        f"{percent(share_of(busy_ns, traced_ns))} busy"
    )
    if summary.attention.share_of_device is None:
        return figures
    work_ns = timeline.work.duration_ns * is_own[timeline.step]
    share = share_of(float(work_ns[study.attention.work_call >= 0].sum()), float(work_ns.sum()))
    return f"{figures}, with attention {percent(share)} of the GPU's work"


def inferred_steps(study: Study, summary: Summary) -> Finding | None:
    if not (how := _HOW_INFERRED.get(summary.steps_from)):
        return None
    text = f"There are no step markers, so {how}. {remedies_for(summary.environment.versions).steps}"
    if summary.steps_from == "optimizer" and len(study.timeline.annotations.named(PROFILER_STEP)):
        text = "A step marker holds several optimizer steps, so each of those is taken as a step."
    return Finding(code="inferred-steps", kind="note", text=text, table="steps")


def uneven_steps(study: Study, summary: Summary) -> Finding | None:
    shortest_ms, longest_ms = min(summary.step_ms.traced_samples), max(summary.step_ms.traced_samples)
    if longest_ms <= UNEVEN_STEPS_RATIO * shortest_ms or len(set(study.timeline.host_steps.phases)) > 1:
        return None
    text = (
        f"The traced steps run from {ms(shortest_ms)} to {ms(longest_ms)}, so their mean may describe none of them. "
        "Warm up for longer, or record more steps."
    )
    return Finding(code="uneven-steps", kind="note", text=text, table="steps")


def several_gpus(study: Study, _: Summary) -> Finding | None:
    timeline = study.timeline
    if len(busy_by_gpu := timeline.busy_by_gpu) < 2:
        return None
    busy_ms = [timeline.per_step_ms(busy.total_ns) for busy in busy_by_gpu.values()]
    least, most = (percent(share_of(one, study.traced.ms)) for one in (min(busy_ms), max(busy_ms)))
    how = "take turns" if timeline.gpus_take_turns else "overlap"
    text = (
        f"One process drives {len(busy_ms)} GPUs, which {how}: each is busy for "
        f"{most if least == most else f'{least} to {most}'} of the traced step. Work is summed over them, and the step "
        "counts as busy while any of them is."
    )
    devices = timeline.trace.header.devices
    if len({devices[gpu].name for gpu in busy_by_gpu if gpu in devices}) > 1:
        text += f" They differ, but all are held to the peaks of the {timeline.device.name}."
        return Finding(code="several-gpus", kind="doubt", text=text)
    return Finding(code="several-gpus", kind="note", text=text)


STEPS_WITH_WARMUP = 8  # with fewer, the recorder has no step to spare for warming up

_EVERY_STEP_WORK = {"evaluation": "switches a model to eval mode", "checkpoint": "calls torch.save"}
_INFERENCE_STEPS: dict[str | None, str] = {
    "decode": "These steps are decode: each generates one token. Reading the prompt (prefill) is not among them.",
    "prefill": "These steps are prefill: each reads a whole prompt, and none decodes from a cache.",
    "both": "Each of these steps holds both prefill and decode.",
}
_ONE_CALL_EACH = "The script had taken no optimizer step, so each step here is one call of its model."


def work_in_every_step(study: Study, _: Summary) -> Finding | None:
    recording = study.timeline.trace.header.recording
    does = [words for work, words in _EVERY_STEP_WORK.items() if recording and work in recording.in_every_step]
    if not does:
        return None
    text = f"Every step {' and '.join(does)}, so any evaluation or checkpoint there is part of the step time."
    return Finding(code="work-in-every-step", kind="note", text=text)


def short_recording(study: Study, summary: Summary) -> Finding | None:
    recording = study.timeline.trace.header.recording
    if not recording or recording.script_steps is None:
        return None
    text = (
        f"The script ran only {counted(recording.script_steps, 'step')}, of which the recorder timed "
        f"{len(recording.step_ms)} and profiled {summary.steps}."
    )
    if recording.script_steps >= STEPS_WITH_WARMUP:
        return Finding(code="short-recording", kind="note", text=f"{text} Run more steps for steadier figures.")
    return Finding(code="short-recording", kind="doubt", text=f"{text} They may include warming up: run more steps.")


def inference_steps(study: Study, _: Summary) -> Finding | None:
    recording = study.timeline.trace.header.recording
    if not recording or recording.steps_from != "module":
        return None
    return Finding(code="inference-steps", kind="note", text=_INFERENCE_STEPS.get(recording.generation, _ONE_CALL_EACH))


RULES = (
    cold_start, graph_capture, left_out_steps, tuning_in_every_step, serving_phases, inferred_steps, uneven_steps,
    several_gpus, short_recording, inference_steps, work_in_every_step,
)  # fmt: skip
