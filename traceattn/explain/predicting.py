"""Which predictor answers a scenario, or why none can."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from traceattn.budget.transfers import is_transfer
from traceattn.explain.fixes.unit import NotApplicable
from traceattn.replay.costs import Edits
from traceattn.replay.prediction import gain_of, no_prediction
from traceattn.replay.scenarios import UNCHANGED, Scenario
from traceattn.replay.sequential import around_step, predict_gpu_work, predict_on_cpu
from traceattn.results.advice import Prediction
from traceattn.results.terms import WORK_PARTS
from traceattn.results.units import share_of
from traceattn.timeline import host_names
from traceattn.timeline.categories import Category

if TYPE_CHECKING:
    from traceattn.explain.study import Study

MOST_TUNING_SHARE = 0.2  # of the GPU's time; chosen, not measured


def predict(study: "Study", scenario: Scenario) -> Prediction:
    if why := why_unpredictable(study, scenario):
        return no_prediction(scenario, why)
    fixed = study.fixing.apply(scenario.fixes) if scenario.fixes else None
    outcomes = fixed.outcomes.items() if fixed else ()
    left_out = [(name, outcome) for name, outcome in outcomes if isinstance(outcome, NotApplicable)]
    if unknown := next((f"{name}: {one.reason}" for name, one in left_out if one.effect_is_unknown), None):
        return no_prediction(scenario, unknown)
    edits = fixed.edits if fixed and fixed.changes_anything else None
    if study.predictor:
        prediction = study.predictor.predict(scenario, edits)
    else:
        prediction = (_on_cpu if study.timeline.mode == "cpu" else _of_gpu_work)(study, scenario, edits)
    notes = [f"{name} changes nothing, as {outcome.reason}" for name, outcome in left_out]
    return msgspec.structs.replace(prediction, note="; ".join(filter(None, [*notes, prediction.note])) or None)


def rough_gain(study: "Study", scenario: Scenario) -> float:
    """The likeliest gain without its range, which is cheaper. It is 0 where nothing can be predicted."""
    if study.predictor and not why_unpredictable(study, scenario):
        edit = study.fixing.apply(scenario.fixes).edits.likeliest if scenario.fixes else None
        return gain_of(study.predictor.rough_ratio(scenario, edit))
    gain = study.predict(scenario).gain
    return 0.0 if gain is None else gain


def why_unpredictable(study: "Study", scenario: Scenario) -> str | None:
    timeline = study.timeline
    if not timeline.warmup.is_typical and (why := _why_not_from_cold_steps(study, scenario)):
        return why
    if study.is_incomplete or not (timeline.has_launches or timeline.mode == "cpu"):
        return "the trace lacks device work or its launches"
    if timeline.warmup.is_typical and not study.step_fits_trace:
        return "the given step time cannot be that of the traced step"
    changes_attention = {"attention", "fused"} & scenario.speedups.keys()
    if changes_attention and not study.attention.kinds and study.unresolved.any():
        return "attention could not be separated"
    if "no-straggler" in scenario.switches and not (study.job and study.job.is_replayed):
        return "it needs the traces of several ranks whose collectives match"
    return None


def _why_not_from_cold_steps(study: "Study", scenario: Scenario) -> str | None:
    """A cold step runs the kernels that a warm one does, but its waiting is its own."""
    timeline, work = study.timeline, study.timeline.work
    if timeline.warmup.capture_steps and not timeline.warmup.are_left_out:
        return "the trace has no warm step that runs its kernels"
    if scenario.changes_waiting:
        return "the waiting of a cold step says nothing about training"
    compiling = study.host.threads.labelled(host_names.COMPILATION)
    while_compiling = compiling.overlap(work.launch_ns, work.launch_ns + 1) > 0
    if work.duration_ns[while_compiling].sum() > MOST_TUNING_SHARE * work.duration_ns.sum():
        return "much of the GPU's work is the compiler's tuning"
    return None


def _of_gpu_work(study: "Study", scenario: Scenario, edits: Edits | None) -> Prediction:
    """Collectives wait for other cold ranks, and a transfer may be that of the weights, so both are left out.

    The low end of the range keeps them, in case every step has them.
    """
    work = study.fixing.work
    is_left_out = (work.category == Category.COMMUNICATION) | is_transfer(study.timeline, study.category)
    before_ns = np.where(is_left_out, 0, work.traced_ns)
    after_ns = before_ns * np.array([scenario.remaining(part) for part in WORK_PARTS])[work.category]
    after_ns[study.attention.work_where(lambda kind: not kind.fused)] *= scenario.remaining("fused")
    totals_ns = [after_ns @ edit.device_share for edit in edits] if edits else [after_ns.sum()]
    ratios = [
        1 - share_of(float(before_ns.sum() - total_ns), float(whole_ns))
        for whole_ns in (before_ns.sum(), work.traced_ns.sum())
        for total_ns in totals_ns
    ]
    return predict_gpu_work(scenario, ratios)


def _on_cpu(study: "Study", scenario: Scenario, edits: Edits | None) -> Prediction:
    timeline = study.timeline
    duration_ns = timeline.work.duration_ns
    unfused_ms = timeline.per_step_ms(duration_ns[study.attention.work_where(lambda kind: not kind.fused)].sum())
    saved_ms = [0.0]
    if edits:
        traced_ns, steps = study.fixing.work.traced_ns, study.fixing.work.steps
        saved_ms = [float(traced_ns @ (1 - edit.device_share)) / steps / 1e6 for edit in edits]
    if "no-stall" in scenario.switches:
        stalled_ms = study.timeline.per_step_ms(study.idle.stalled_ns.sum()) * scenario.remaining("wait_host")
        saved_ms = [one_ms + stalled_ms for one_ms in saved_ms]
    if study.job and (replay := study.job.replay_on_cpu):
        ratio, whole_ms = share_of(replay(scenario), replay(UNCHANGED)), study.traced.ms
        return around_step(scenario, study.step, [max(ratio - share_of(one_ms, whole_ms), 0) for one_ms in saved_ms])
    return predict_on_cpu(scenario, study.step, study.budget_ms, unfused_ms, saved_ms)
