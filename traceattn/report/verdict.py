"""The sentences that open a report: the first thing to change, attention's share, and what a faster one would gain."""

import math
from collections.abc import Sequence

from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import Finding, outcome, predicted_speedup, what_speeds_up
from traceattn.quantities import WAITING_FOR, percent, share_of, speedup
from traceattn.replay.scenarios import Scenario
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import wait_sizes
from traceattn.report.records import AttentionSummary
from traceattn.waits.parts import Wait

STANDARD_SCENARIOS = (Scenario({"attention": 2}), Scenario({"attention": math.inf}))
HOST_LIMIT_SHARE = 0.75  # of attention's time; if a free attention saves less, the verdict says why


def write_verdict(advisor: Advisor, attention: AttentionSummary, findings: Sequence[Finding]) -> str:
    study = advisor.study
    if not len(study.timeline.work):
        return "Attention's share is unknown: the trace has no device work to measure."
    if study.timeline.warmup.capture_steps and not study.timeline.warmup.is_typical:
        return "This trace shows a CUDA graph being captured, which runs no kernel, so attention's share is unknown."
    if any(finding.code == "unexplained-idle" for finding in findings):
        # Gains are shares of a step that the trace largely does not show.
        return _attention_share(study, attention)
    on_attention = [_attention_share(study, attention), _attention_gain(advisor, attention)]
    first = next((finding for finding in findings if finding.kind == "advice"), None)
    if first is None:
        headroom = [finding.text for finding in findings if finding.code == "near-hardware"]
        sentences = [*on_attention, _transfer_share(study), *headroom]
    elif attention.calls and (advisor.predict(STANDARD_SCENARIOS[0]).gain_low or 0) > (first.gain or 0):
        sentences = [*on_attention, _transfer_share(study), _advice(advisor, first)]
    else:
        sentences = [_transfer_share(study), _advice(advisor, first), *on_attention]
    return " ".join(filter(None, sentences))


def _attention_share(study: Study, attention: AttentionSummary) -> str:
    if attention.share_of_step is None or attention.share_of_device is None:
        return "Attention seems to run here, but its time cannot be separated."
    if study.is_incomplete:
        return f"Attention is {percent(attention.share_of_device)} of the work that this incomplete trace still holds."
    if not attention.calls:
        waits_for = WAITING_FOR.get(study.bound)
        return "This trace shows no attention." + (f" The GPU mostly waits for {waits_for}." if waits_for else "")
    at_least = "at least " if study.unresolved.any() else ""
    if study.timeline.mode == "cpu":
        return f"Attention is {at_least}{percent(attention.share_of_device)} of the op time on the CPU."
    if not (study.step.is_true and study.step_fits_trace and study.timeline.warmup.is_typical):
        whole = "busy time" if _waits_for_transfers(study) else "work"
        return f"Attention is {at_least}{percent(attention.share_of_device)} of the GPU's {whole}."
    return f"Attention is {at_least}{percent(attention.share_of_step)} of this step."


def _attention_gain(advisor: Advisor, attention: AttentionSummary) -> str | None:
    study = advisor.study
    if not attention.calls or attention.share_of_step is None or attention.share_of_device is None:
        return None
    twice, free = map(advisor.predict, STANDARD_SCENARIOS)
    if free.gain is None or free.gain_high is None:
        return None
    # By Amdahl's law alone, a free attention would save all of its time.
    saved_share = free.gain_high / (1 + free.gain_high)
    waits_for, because = WAITING_FOR.get(study.bound), ""
    straggler = study.job.straggler if study.job else None
    if straggler and straggler.cause != "attention" and free.gain < attention.share_of_device / 2:
        because = f", because {straggler.pacesetter} sets the pace"
    elif straggler:
        because = f". {straggler.pacesetter[0].upper()}{straggler.pacesetter[1:]} sets the pace"
    elif waits_for and free.gain < attention.share_of_device / 2:
        because = f", because the GPU mostly waits for {waits_for}"
    elif study.true_budget_ms and saved_share < HOST_LIMIT_SHARE * attention.share_of_step:
        because = ", as the GPU would then wait longer"
    if speedup(free.gain_high) == speedup(0):
        return f"Not even a free attention would make {what_speeds_up(free)} faster{because}."
    return (
        f"Doubling its speed would make {what_speeds_up(twice)} {predicted_speedup(twice)} as fast, and a free "
        f"attention {predicted_speedup(free)}{because}."
    )


def _waits_for_transfers(study: Study) -> bool:
    return study.bound == "transfer" or (study.bound == "mixed" and wait_sizes(study).largest == Wait.TRANSFER)


def _transfer_share(study: Study) -> str | None:
    """The budget has these copies among the GPU's work, so the verdict says that they are waiting."""
    if not _waits_for_transfers(study):
        return None
    share = share_of(study.exposed_transfer_ms, max(study.step.ms, study.busy_ms))
    step = "step" if study.step.is_true else "traced step"
    return f"For {percent(share)} of the {step} the GPU only copies to or from the CPU."


def _advice(advisor: Advisor, first: Finding) -> str | None:
    if first.title is None or first.scenario is None:
        return None
    prediction = advisor.predicted(first.scenario)
    if prediction.gain is None:
        return None
    return f"{first.title}. That {outcome(prediction, step_is_true=advisor.study.step.is_true)}."
