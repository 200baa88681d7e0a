"""Applies scenarios to one study, and predicts the step that each leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from traceattn.causes.cause import Absent
from traceattn.causes.frameworks import Framework, framework_of
from traceattn.causes.pricing.memory import PredictedMemory, predict_memory
from traceattn.causes.pricing.sizes import resize_work
from traceattn.causes.pricing.transfers import may_be_of_the_start
from traceattn.causes.registry import CAUSES
from traceattn.causes.sizing import UnsizableError, describe_size, per_unit_of_work, size_of
from traceattn.quantities import share_of
from traceattn.replay.editable import EditableStep
from traceattn.replay.edits import OWN_WORK, UNCHANGED, Edit, Edits
from traceattn.replay.plan import HostPart
from traceattn.replay.prediction import (
    Prediction,
    around_step,
    gain_of,
    no_prediction,
    predict_gpu_work,
    predict_on_cpu,
)
from traceattn.replay.scenarios import Scenario, Size
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline import host_names
from traceattn.waits.parts import WORK_PARTS

MOST_TUNING_SHARE = 0.2  # of the GPU's time; chosen, not measured


@dataclass
class Applied:
    """A scenario's step, and what each of its fixes found there."""

    step: EditableStep
    found: dict[str, list[Any] | Absent]
    unpriced: dict[str, str]  # why the effect of a fix is unknown

    @cached_property
    def edits(self) -> Edits:
        return self.step.edits()

    @cached_property
    def memory(self) -> PredictedMemory:
        return predict_memory(self.step)


class Advisor:
    """Each scenario is worked out once."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._applied: dict[tuple[object, ...], Applied] = {}
        self._detected: dict[str, list[Any] | Absent] = {}
        self._predictions: dict[str, Prediction] = {}

    @cached_property
    def work(self) -> StepWork:
        return StepWork(self.study)

    @cached_property
    def framework(self) -> Framework:
        return framework_of(self.study.timeline)

    @cached_property
    def _unedited(self) -> EditableStep:
        return EditableStep(self.work)

    def detect(self, name: str) -> list[Any] | Absent:
        """In the step as it was traced."""
        if name not in self._detected:
            self._detected[name] = CAUSES[name].detect(self._unedited)
        return self._detected[name]

    def apply(self, scenario: Scenario) -> Applied:
        """Only for a scenario that `why_unpredictable` has no objection to."""
        key = (frozenset(scenario.fixes), frozenset(scenario.speedups.items()), size_of(scenario, self.study))
        if key not in self._applied:
            self._applied[key] = self._apply(scenario)
        return self._applied[key]

    def _apply(self, scenario: Scenario) -> Applied:
        step = EditableStep(self.work, Edit(parts={part: 1 / speedup for part, speedup in scenario.speedups.items()}))
        step.size = size_of(scenario, self.study)
        applied = Applied(step, {}, {})
        for name, cause in CAUSES.items():
            if name not in scenario.fixes:
                continue
            is_edited = step.applied or step.size != Size()
            found = applied.found[name] = cause.detect(step) if is_edited else self.detect(name)
            if why := cause.why_unpriced(step):
                applied.unpriced[name] = why
            elif not isinstance(found, Absent):
                for match in found:
                    cause.price(match, step)
                step.applied.add(name)
        if step.size != Size():
            resize_work(step)
        return applied

    def predict(self, scenario: Scenario) -> Prediction:
        if scenario.text not in self._predictions:
            self._predictions[scenario.text] = self._predict(scenario)
        return self._predictions[scenario.text]

    def predicted(self, scenario_text: str) -> Prediction:
        """A prediction that was made earlier, such as the one behind a finding."""
        return self._predictions[scenario_text]

    def rough_gain(self, scenario: Scenario) -> float:
        """The likeliest gain without its range, which is cheaper. It is 0 where nothing can be predicted."""
        if self.study.predictor and not self.why_unpredictable(scenario):
            return gain_of(self.study.predictor.rough_ratio(self.apply(scenario).edits.likeliest))
        return self.predict(scenario).gain or 0.0

    def overflows(self, scenario: Scenario) -> bool:
        """Whether the step would not fit in the GPU. Only a fix that costs memory can bring that about."""
        return (
            any(CAUSES[name].cost == "memory" for name in scenario.fixes) and self.apply(scenario).memory.fits is False
        )

    def _predict(self, scenario: Scenario) -> Prediction:
        study, text = self.study, scenario.text
        if why := self.why_unpredictable(scenario):
            return no_prediction(text, why)
        applied = self.apply(scenario)
        for name, why in applied.unpriced.items():
            return no_prediction(text, f"{name}: {why}")
        if study.predictor:
            prediction = study.predictor.predict(text, applied.edits)
        else:
            prediction = (_on_cpu if study.timeline.mode == "cpu" else _of_gpu_work)(text, applied)
        notes = [
            f"{name} changes nothing, as {found.reason}"
            for name, found in applied.found.items()
            if isinstance(found, Absent)
        ]
        peak_bytes, fits = applied.memory
        device = scenario.gpu or study.timeline.device
        if fits is None and peak_bytes is not None and device.memory_bytes and study.timeline.mode != "cpu":
            notes.append("it may not fit")
        if scenario.amounts or scenario.gpu:
            notes += describe_size(applied.step.size, study)
            prediction = per_unit_of_work(prediction, scenario, study)
        return msgspec.structs.replace(
            prediction,
            note="; ".join(filter(None, [*notes, prediction.note])) or None,
            peak_memory_mb=None if peak_bytes is None else peak_bytes / 1e6,
            fits=fits,
        )

    def why_unpredictable(self, scenario: Scenario) -> str | None:
        study, timeline = self.study, self.study.timeline
        if not timeline.warmup.is_typical and (why := _why_not_from_cold_steps(study, scenario)):
            return why
        if study.is_incomplete or not (timeline.has_launches or timeline.mode == "cpu"):
            return "the trace lacks device work or its launches"
        if timeline.warmup.is_typical and not study.step_fits_trace:
            return "the given step time cannot be that of the traced step"
        changes_attention = {"attention", "fused"} & scenario.speedups.keys()
        if changes_attention and not study.attention.kinds and study.unresolved.any():
            return "attention could not be separated"
        if any(CAUSES[name].needs_all_ranks for name in scenario.fixes) and not (study.job and study.job.is_replayed):
            return "it needs the traces of several ranks whose collectives match"
        try:
            size_of(scenario, study)
        except UnsizableError as error:
            return str(error)
        return None


def _why_not_from_cold_steps(study: Study, scenario: Scenario) -> str | None:
    """A cold step runs the kernels that a warm one does, but its waiting is its own."""
    timeline, work = study.timeline, study.timeline.work
    if timeline.warmup.capture_steps and not timeline.warmup.are_left_out:
        return "the trace has no warm step that runs its kernels"
    if scenario.speedups.keys() - OWN_WORK or any(CAUSES[name].removes_waiting for name in scenario.fixes):
        return "the waiting of a cold step says nothing about training"
    compiling = study.host.threads.labelled(host_names.COMPILATION)
    while_compiling = compiling.overlap(work.launch_ns, work.launch_ns + 1) > 0
    if work.duration_ns[while_compiling].sum() > MOST_TUNING_SHARE * work.duration_ns.sum():
        return "much of the GPU's work is the compiler's tuning"
    return None


def _of_gpu_work(scenario: str, applied: Applied) -> Prediction:
    """What may be of the start is left out. The low end of the range keeps it, in case every step has it."""
    study, work, edit = applied.step.study, applied.step.work, applied.edits.likeliest
    before_ns = np.where(may_be_of_the_start(work), 0, work.traced_ns)
    after_ns = before_ns * np.array([edit.remaining(part) for part in WORK_PARTS])[work.category]
    after_ns[study.attention.work_where(lambda kind: not kind.fused)] *= edit.remaining("fused")
    totals_ns = [after_ns @ one.pieces.device_share if one.pieces else after_ns.sum() for one in applied.edits]
    ratios = [
        1 - share_of(float(before_ns.sum() - total_ns), float(whole_ns))
        for whole_ns in (before_ns.sum(), work.traced_ns.sum())
        for total_ns in totals_ns
    ]
    return predict_gpu_work(scenario, ratios)


def _on_cpu(scenario: str, applied: Applied) -> Prediction:
    study, work, edit = applied.step.study, applied.step.work, applied.edits.likeliest
    timeline = study.timeline
    unfused_ms = work.ms(study.attention.work_where(lambda kind: not kind.fused))
    stalled_ns = float(study.idle.stalled_ns.sum())
    paused_ns = max(stalled_ns * (1 - edit.remaining_host(HostPart.STALL)), applied.step.removed_pause_ns)
    saved_ms = [
        timeline.per_step_ms(paused_ns * edit.remaining("wait_host"))
        + (timeline.per_step_ms(work.traced_ns @ (1 - one.pieces.device_share)) if one.pieces else 0)
        for one in applied.edits
    ]
    if study.job and (replay := study.job.replay_on_cpu):
        ratio, whole_ms = share_of(replay(edit), replay(UNCHANGED)), study.traced.ms
        return around_step(scenario, study.step, [max(ratio - share_of(one_ms, whole_ms), 0) for one_ms in saved_ms])
    return predict_on_cpu(scenario, edit, study.step, study.budget_ms, unfused_ms, saved_ms)
