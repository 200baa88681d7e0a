"""Gathering a study into the summary that every format shows."""

import msgspec
import numpy as np

from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import BEST_COMBINATION
from traceattn.quantities import share_of
from traceattn.replay.pacing import lasting_step_ms
from traceattn.replay.study import Study
from traceattn.report.attention import summarise_attention
from traceattn.report.collectives import collectives, communication
from traceattn.report.memory import memory
from traceattn.report.mfu import measure_mfu
from traceattn.report.modules import layers, module_coverage, module_tree, module_types
from traceattn.report.notes import find_all
from traceattn.report.ops import roofline_coverage, top_kernels, top_ops
from traceattn.report.records import Environment, StepTimes, Summary, Throughput
from traceattn.report.verdict import STANDARD_SCENARIOS, write_verdict
from traceattn.timeline.categories import Category
from traceattn.waits.summary import host_waits, launch_statistics, syncs


def summarise(advisor: Advisor, source: str) -> Summary:
    study = advisor.study
    timeline, header = study.timeline, study.timeline.trace.header
    on_device = timeline.mode == "device"
    attention = summarise_attention(study)
    by_op, by_phase_ms = host_waits(study)
    collective_rows, straggler = collectives(study), study.job.straggler if study.job else None
    summary = Summary(
        source=source,
        verdict="",
        steps=timeline.steps,
        steps_from=timeline.host_steps.source,
        time_basis="op" if timeline.mode == "cpu" else "device",
        step_ms=_step_times(study),
        device_ms=timeline.per_step_ms(timeline.work.duration_ns.sum()) if on_device else None,
        bound=study.bound,
        busy_share=min(share_of(study.busy_ms, study.step.ms), 1.0) if on_device and not study.is_incomplete else None,
        budget_ms=study.budget_ms,
        true_budget_ms=study.true_budget_ms,
        exposed_transfer_ms=study.exposed_transfer_ms if on_device else None,
        attention=attention,
        what_if=(),
        what_ifs_asked=len({scenario.text for scenario in study.settings.what_if}),
        findings=(),
        mfu=measure_mfu(study),
        launches=launch_statistics(study),
        syncs=syncs(study),
        host_waits=by_op,
        host_wait_by_phase_ms=by_phase_ms,
        communication=communication(study, collective_rows),
        collectives=collective_rows,
        ranks=study.job.ranks if study.job else (),
        straggler=straggler.rank if straggler else None,
        straggler_cause=straggler.evidence if straggler and straggler.rank is not None else None,
        ops=top_ops(study),
        roofline_coverage=roofline_coverage(study),
        kernels=top_kernels(study, np.ones(len(timeline.work), bool)),
        unclassified=top_kernels(study, study.category == Category.OTHER),
        layers=layers(study),
        module_types=module_types(study),
        modules=module_tree(study),
        module_coverage=module_coverage(study),
        memory=memory(study),
        throughput=_throughput(study),
        environment=Environment(
            device=timeline.device.name or "an unnamed GPU",
            peak_source=study.peak.source if study.peak else None,
            rank=header.rank,
            world_size=header.world_size,
            versions=header.versions,
            profiler_options=header.options,
        ),
    )
    findings = find_all(advisor, summary)
    asked = map(advisor.predict, (*study.settings.what_if, *(STANDARD_SCENARIOS if attention.calls else ())))
    advised = (
        advisor.predicted(one.scenario)
        for one in findings
        if one.scenario and (one.kind == "advice" or one.code == BEST_COMBINATION)
    )
    what_if = {prediction.scenario: prediction for prediction in (*asked, *advised)}
    return msgspec.structs.replace(
        summary, verdict=write_verdict(advisor, attention, findings), findings=findings, what_if=tuple(what_if.values())
    )


def _throughput(study: Study) -> Throughput:
    """The time of a cold step says nothing about training, so it gives no rates."""
    passes = study.passes
    samples, tokens = passes.samples_per_step, passes.tokens_per_step
    has_rates = study.step.ms > 0 and (study.step.is_true or study.timeline.warmup.is_typical)
    return Throughput(
        samples_per_step=samples,
        tokens_per_step=tokens,
        passes_per_step=passes.per_step,
        samples_per_s=samples / study.step.ms * 1e3 if samples and has_rates else None,
        tokens_per_s=tokens / study.step.ms * 1e3 if tokens and has_rates else None,
    )


def _profiler_overhead_ms(study: Study) -> float | None:
    """What the traced step has beyond the true one, as far as the profiler can have caused it."""
    if not study.step.is_true:
        return None
    lasting_ms = lasting_step_ms(study.lasting, study.plan)
    return max(study.traced.ms - max(study.step.ms, lasting_ms), 0.0)


def _step_times(study: Study) -> StepTimes:
    step, traced, predictor = study.step, study.traced, study.predictor
    least_ms = None
    if predictor and not step.is_true:
        least_ms = max(predictor.step_ms_at(predictor.paces.fastest), study.busy_ms)
    return StepTimes(
        traced=traced.ms,
        true=step.ms if step.is_true else None,
        device_busy=study.busy_ms if study.timeline.mode == "device" else None,
        true_source=step.source if step.is_true else None,
        true_low=least_ms,
        true_high=None if least_ms is None else traced.ms,
        profiler_overhead=_profiler_overhead_ms(study),
        traced_samples=traced.samples_ms,
        true_samples=step.samples_ms if step.is_true else (),
    )
