"""Gradient accumulation over passes that are too small for the GPU."""

from dataclasses import dataclass, replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.frameworks import call_text, framework_of
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.memory import predict_memory
from traceattn.causes.sizing import why_not_merged
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, number, size
from traceattn.replay.editable import EditableStep
from traceattn.replay.lifetimes import traced_peak_bytes
from traceattn.replay.study import Study

_ACCUMULATION = {
    "trainer": "gradient_accumulation_steps",
    "accelerate": "gradient_accumulation_steps",
    "lightning": "accumulate_grad_batches",
}
_TRAINERS_BATCH = "per_device_train_batch_size"


@dataclass(frozen=True, kw_only=True)
class SmallPasses(Match):
    passes: int
    samples: float  # in each
    merged: int  # so many become one
    peak_bytes: float | None  # afterwards
    may_not_fit: bool


class MicroBatch(Cause[SmallPasses]):
    """A step accumulates the gradients of several small passes. Fewer, larger ones train on the same samples with
    fewer launches and fuller kernels, as far as the memory allows. Batch norms and losses that compare the samples of
    a pass then see other batches."""

    name, code, cost = "micro-batch", "small-passes", "memory"
    lines = ("# multiply the batch size, and divide the accumulation steps, by the same factor",)
    # How far the passes can merge depends on the memory that these leave.
    after = ("no-recompute", "bf16", "sdpa", "chunked-loss", "trim-padding", "fused-optimizer")

    def detect(self, step: EditableStep) -> list[SmallPasses] | Absent:
        passes = step.study.passes
        if not passes.merges or passes.samples is None or step.size.merged != 1:
            return Absent("no step is seen to accumulate several like passes")
        if why := why_not_merged(step.study, passes.merges[0]):
            return Absent(why)
        # Where no merge is known to fit, the smallest is the one to try.
        for merged in reversed(passes.merges):
            memory = predict_memory(step.with_size(replace(step.size, merged=merged)))
            if memory.fits:
                break
        return [
            SmallPasses(
                passes=round(passes.accumulated or 1),
                samples=passes.samples * step.size.batch,
                merged=merged,
                peak_bytes=memory.peak_bytes,
                may_not_fit=not (memory.fits or step.work.platform.is_cpu),
            )
        ]

    def price(self, match: SmallPasses, step: EditableStep) -> None:
        step.size = replace(step.size, merged=match.merged)

    def describe(self, match: SmallPasses, study: Study) -> Words:
        passes, samples = match.passes // match.merged, number(match.samples * match.merged)
        before_bytes = traced_peak_bytes(study)
        memory = "The trace does not show whether that fits in memory, which a recording would."
        if match.peak_bytes is not None and before_bytes is not None:
            memory = f"The peak of memory goes from {size(before_bytes)} to {size(match.peak_bytes)}."
        line = f"batch_size, accumulation_steps = {samples}, {passes}"
        if (framework := framework_of(study.timeline)) == "trainer":
            arguments = {_TRAINERS_BATCH: samples.replace(",", ""), _ACCUMULATION[framework]: str(passes)}
            line = call_text(study.timeline, framework, arguments)
        return Words(
            title=f"Run {counted(passes, 'pass', 'passes')} of {samples} samples, not {match.passes} of "
            f"{number(match.samples)}",
            evidence=f"A step accumulates {match.passes} passes of {counted(match.samples, 'sample')}, and each pays "
            f"for all of the model's launches. Make the batch {match.merged} times as large, and accumulate that many "
            f"times fewer. {memory}",
            lines=(line,),
            table="steps",
        )

    def patch(self, match: SmallPasses, sources: Sources) -> Patch:
        """Only Trainer counts everything in optimizer steps, so only its patch is safe."""
        framework, values = sources.framework, sources.framework_values
        name = _ACCUMULATION.get(framework)
        if name is None or not _accumulates(name, match.passes, sources):
            raise UnpatchableError(
                f"the script accumulates by itself, so make its batch {match.merged} times as large by hand, and "
                "its accumulation steps that many times fewer"
            )
        fewer = {name: str(match.passes // match.merged)}
        risk = "the larger passes may not fit in memory" if match.may_not_fit else None
        if framework == "trainer":
            batch = int(values.get(_TRAINERS_BATCH) or match.samples) * match.merged
            return Patch(sources.set_in_framework({_TRAINERS_BATCH: str(batch), **fewer}), risk)
        counting = f"whatever the script counts in batches would come {match.merged} times less often"
        return Patch([*sources.set_in_framework(fewer), *_larger_loaders(match, sources)], risk or counting)


def _accumulates(name: str, passes: int, sources: Sources) -> bool:
    """Whether it is the framework that does. Of an Accelerator, only the call shows that."""
    if name in sources.framework_values:
        return sources.framework_values[name] == passes
    return any(sources.node_of(call).argument(name) for call in sources.own(sources.framework))


def _larger_loaders(match: SmallPasses, sources: Sources) -> list[Change]:
    read = {call.name for call in sources.noted("batch")}
    loaders = [
        call
        for call in sources.own("loader")
        if call.values.get("batch_size") == match.samples and (not read or call.values.get("dataset") in read)
    ]
    if not loaders:
        raise UnpatchableError(f"the script makes no DataLoader with batch_size={number(match.samples)} itself")
    larger = str(round(match.samples * match.merged))
    return [
        change
        for call in loaders
        for change in sources.set_arguments(sources.node_of(call), ("dataset", "batch_size"), batch_size=larger)
    ]
