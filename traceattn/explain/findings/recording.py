"""Findings from what the recorder noted about the steps that it took from a script."""

from traceattn.explain.study import Study
from traceattn.results.advice import Finding
from traceattn.results.report import Summary
from traceattn.results.wording import counted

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


RULES = (short_recording, inference_steps, work_in_every_step)
