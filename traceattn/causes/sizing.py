"""The sizes and the GPU that a scenario asks for, held against those of the traced step."""

import math

import msgspec

from traceattn.cost.gpus import peak_of
from traceattn.cost.times import Gpu
from traceattn.quantities import counted, number
from traceattn.replay.prediction import Prediction
from traceattn.replay.scenarios import MOST_FACTOR, Amount, Scenario, Size
from traceattn.replay.study import Study

AMPERE = (8, 0)


class UnsizableError(Exception):
    """The trace cannot show that size. The message says why."""


def size_of(scenario: Scenario, study: Study) -> Size:
    passes, amounts = study.passes, scenario.amounts
    if scenario.gpu and (why := _why_no_other_gpu(scenario, study)):
        raise UnsizableError(why)
    if not amounts:
        return Size(gpu=scenario.gpu)
    if passes.samples is None:
        raise UnsizableError("the batch is unknown, as the trace lacks shapes; record it with record_shapes=True")
    batch = _factor("batch", amounts.get("batch"), passes.samples)
    length = merged = 1.0
    if "length" in amounts:
        if passes.length is None:
            raise UnsizableError(why_no_length(study))
        length = _factor("length", amounts["length"], passes.length)
    if "micro-batch" in amounts:
        merged = _factor("micro-batch", amounts["micro-batch"], passes.samples * batch)
        if why := why_not_merged(study, merged):
            raise UnsizableError(why)
    return Size(batch, length, merged, scenario.gpu)


def _factor(name: str, amount: Amount | None, traced: float) -> float:
    if amount is None:
        return 1.0
    wanted = amount.value * traced if amount.is_factor else amount.value
    if wanted < 1:
        raise UnsizableError(f"the {name} is {number(traced)}, and cannot be less than 1")
    factor = (round(wanted) if float(traced).is_integer() else wanted) / traced
    if not 1 / MOST_FACTOR <= factor <= MOST_FACTOR:
        raise UnsizableError(f"the {name} is {number(traced)}, and can be predicted within {MOST_FACTOR}x of that")
    return factor


def why_no_length(study: Study) -> str:
    if not study.attention.kinds:
        return "the model has no length: it takes no sequences, and has no attention"
    if study.passes.batches[0].is_images:
        return "the model has no one length: it takes images, and its attention has windows or several lengths"
    return "the model has no one length, as when it generates text"


def why_not_merged(study: Study, merged: float) -> str | None:
    passes = study.passes
    if merged == 1:
        return None
    if not passes.per_step or passes.per_step != passes.accumulated:
        return "the steps do not all run the same number of like forward and backward passes"
    if study.updates_between_passes:
        return "the optimizer runs between the passes, so they are not those of one update"
    if merged < 1 or math.isclose(passes.per_step / merged, round(passes.per_step / merged)):
        return None
    if passes.per_step == 1:
        return "a step has one pass, so there are none to merge; batch=2x makes it larger"
    choices = ", ".join(f"{factor}x" for factor in passes.merges)
    return f"a step has {counted(passes.per_step, 'pass', 'passes')}, which merge evenly only by {choices}"


def _why_no_other_gpu(scenario: Scenario, study: Study) -> str | None:
    assert scenario.gpu is not None
    if study.timeline.mode == "cpu":
        return "a trace of the CPU does not show which kernels a GPU would run"
    for device, peak in ((study.timeline.device, study.peak), (scenario.gpu, peak_of(scenario.gpu.name))):
        if peak is None or not (peak.half_tflops and peak.bytes_per_ns and peak.fp32_tflops):
            return f"the peaks of {device.name or 'the traced GPU'} are not all known"
    return None


def per_unit_of_work(prediction: Prediction, scenario: Scenario, study: Study) -> Prediction:
    """A step of another size is compared per sample, or per token if its length changes."""
    size = size_of(scenario, study)
    work = size.batch * size.length
    if (size.batch, size.length) == (1, 1) or prediction.gain is None:
        return prediction
    gains = {name: (1 + getattr(prediction, name)) * work - 1 for name in ("gain", "gain_low", "gain_high")}
    if prediction.gain_of == "gpu-work":
        return msgspec.structs.replace(prediction, **gains)
    prediction = msgspec.structs.replace(prediction, **gains, gain_of="sample" if size.length == 1 else "token")
    if (
        study.bound != "input"
        or size.batch <= 1
        or "no-data-wait" in scenario.fixes
        or "wait_data" in scenario.speedups
    ):
        return prediction
    # Workers load while the step runs, so the wait that the replay scales is only a part of a batch's loading.
    least_ms, most_gain = study.step.ms * size.batch, size.length - 1
    steps = {name: max(getattr(prediction, name), least_ms) for name in ("step_ms", "step_low_ms", "step_high_ms")}
    return msgspec.structs.replace(prediction, **steps, **{name: min(gain, most_gain) for name, gain in gains.items()})


def describe_size(size: Size, study: Study) -> list[str]:
    """What was scaled, as parts of a prediction's note."""
    passes, parts = study.passes, []
    if size.changes_shapes and passes.samples:
        batch = counted(passes.samples * size.pass_batch, "sample")
        is_images = passes.batches[0].is_images
        if passes.length and (size.length != 1 or not is_images):
            batch += f" of {number(passes.length * size.length)} {'patches' if is_images else 'tokens'}"
        count = (passes.accumulated or 1) / size.merged
        parts.append(batch if count == 1 else f"{counted(count, 'pass', 'passes')} of {batch}")
    if size.length != 1 and passes.length and len(others := second_lengths(study)) == 1:
        parts.append(f"the other length grows from {others[0]:,} to {number(others[0] * size.length)}")
    elif size.length != 1 and second_lengths(study):
        parts.append("the other lengths grow by the same factor")
    if size.gpu:
        parts.append(f"on {size.gpu.name}, with the same host")
        if not (own := Gpu(study.peak, study.attention_platform)).is_same_chip(own.replaced_by(size.gpu)):
            parts.append("from its data sheet, and not checked by a run")
        is_in_bf16 = any(kind.dtype == "bf16" for kind in study.roofline.kinds)
        if is_in_bf16 and size.gpu.compute_capability and size.gpu.compute_capability < AMPERE:
            parts.append("in fp16, as it has no bf16")
    if size.batch > 1 and study.host.loading.total_ns:
        parts.append("if the loader keeps up" if study.bound != "input" else "the loader stays the limit")
    return parts


def second_lengths(study: Study) -> list[int]:
    """Those of attention calls over whole sequences that are not the input's, such as a decoder's."""
    batches = set(study.passes.batches)
    shapes = [kind.shape for kind in study.attention.kinds if not kind.shape.is_varlen]
    whole = [shape for shape in shapes if any(shape.batch == batch.samples for batch in batches)]
    lengths = {size for shape in whole for size in (shape.q_len, shape.kv_len) if size}
    return sorted(lengths - {batch.length for batch in batches})
