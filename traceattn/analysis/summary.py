"""Gathering a study into the summary that every format shows."""

import msgspec
import numpy as np

from traceattn.analysis import breakdown
from traceattn.analysis.calls import summarise_attention
from traceattn.analysis.findings import find_all
from traceattn.analysis.mfu import measure_mfu
from traceattn.analysis.results import AttentionSummary, Environment, StepTimes, Summary
from traceattn.analysis.study import Study
from traceattn.analysis.wording import WAITING_FOR, gain, gain_range, percent
from traceattn.timeline.categories import Category

STANDARD_SCENARIOS = ("attention=2", "attention=inf")
HOST_LIMIT_SHARE = 0.75  # of attention's time; if a free attention saves less, the verdict says why


def summarise(study: Study, source: str) -> Summary:
    timeline, header = study.timeline, study.timeline.trace.header
    on_device = timeline.mode == "device"
    attention = summarise_attention(study)
    host_waits, by_phase_ms = breakdown.host_waits(study)
    summary = Summary(
        source=source,
        verdict=_verdict(study, attention),
        steps=timeline.steps,
        steps_from=timeline.host_steps.source,
        time_basis="op" if timeline.mode == "cpu" else "device",
        step_ms=_step_times(study),
        device_ms=timeline.per_step_ms(timeline.work.duration_ns.sum()) if on_device else None,
        bound=study.bound,
        busy_share=min(study.busy_ms / (study.step_ms or 1), 1.0) if on_device and not study.is_incomplete else None,
        budget_ms=study.budget_ms,
        true_budget_ms=study.true_budget_ms,
        attention=attention,
        what_if=(),
        findings=(),
        mfu=measure_mfu(study),
        launches=breakdown.launch_statistics(study),
        syncs=breakdown.syncs(study),
        host_waits=host_waits,
        host_wait_by_phase_ms=by_phase_ms,
        communication=breakdown.communication(study),
        ops=breakdown.top_ops(study),
        kernels=breakdown.top_kernels(study, np.ones(len(timeline.work), bool)),
        unclassified=breakdown.top_kernels(study, study.category == Category.OTHER),
        layers=breakdown.layers(study),
        environment=Environment(
            device=timeline.device.name or "an unnamed GPU",
            peak_source=study.peak.source if study.peak else None,
            rank=header.rank,
            world_size=header.world_size,
            versions=header.versions,
            profiler_options=header.options,
        ),
    )
    findings = find_all(study, summary)
    advised = (finding.scenario for finding in findings if finding.scenario and finding.kind == "advice")
    scenarios = dict.fromkeys([*study.settings.what_if, *(STANDARD_SCENARIOS if attention.calls else ()), *advised])
    return msgspec.structs.replace(summary, findings=findings, what_if=tuple(map(study.predict, scenarios)))


def _step_times(study: Study) -> StepTimes:
    timeline, true_ms = study.timeline, study.true_ms
    low_ms = study.least_step_ms if true_ms is None else None
    return StepTimes(
        traced=study.traced_ms,
        true=true_ms,
        device_busy=study.busy_ms if timeline.mode == "device" else None,
        true_source=None if true_ms is None else "recorded" if study.true_samples_ms else "given",
        true_low=low_ms,
        true_high=None if low_ms is None else study.traced_ms,
        profiler_overhead=None if true_ms is None else max(study.traced_ms - true_ms, 0.0),
        traced_samples=tuple(((timeline.step_end_ns - timeline.step_start_ns) / 1e6).tolist()),
        true_samples=study.true_samples_ms,
    )


def _verdict(study: Study, attention: AttentionSummary) -> str:
    if not len(study.timeline.work):
        return "Attention's share is unknown: the trace has no device work to measure."
    if attention.share_of_step is None or attention.share_of_device is None:
        return "Attention seems to run here, but its time cannot be separated."
    if study.is_incomplete:
        return f"Attention is {percent(attention.share_of_device)} of the work that this incomplete trace still holds."
    waits_for = WAITING_FOR.get(study.bound)
    if not attention.calls:
        return "This trace shows no attention." + (f" The GPU mostly waits for {waits_for}." if waits_for else "")
    at_least = "at least " if study.unresolved.any() else ""
    if study.timeline.mode == "cpu":
        opening = f"Attention is {at_least}{percent(attention.share_of_device)} of the op time on the CPU."
    elif study.true_ms is None:
        opening = f"Attention is {at_least}{percent(attention.share_of_device)} of the GPU's work."
    else:
        opening = f"Attention is {at_least}{percent(attention.share_of_step)} of this step."
    twice, free = map(study.predict, STANDARD_SCENARIOS)
    if twice.gain is None or free.gain is None:
        return opening
    twice_text, free_text = (
        gain(one.gain or 0) if study.true_ms else gain_range(one.gain_low or 0, one.gain_high or 0)
        for one in (twice, free)
    )
    # By Amdahl's law alone, a free attention would save all of its time.
    saved_share = (free.gain_high or 0) / (1 + (free.gain_high or 0))
    because = ""
    if waits_for and free.gain < attention.share_of_device / 2:
        because = f", because the GPU mostly waits for {waits_for}"
    elif study.true_ms and study.timeline.mode == "device" and saved_share < HOST_LIMIT_SHARE * attention.share_of_step:
        because = ", as the GPU would then wait longer"
    return f"{opening} Twice as fast would gain {twice_text}; free would gain {free_text}{because}."
