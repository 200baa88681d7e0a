"""Gradient accumulation over passes that are too small for the GPU."""

from dataclasses import dataclass, replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.pricing.memory import predict_memory
from traceattn.causes.sizing import why_not_merged
from traceattn.quantities import counted, number, size
from traceattn.replay.editable import EditableStep
from traceattn.replay.lifetimes import traced_peak_bytes
from traceattn.replay.study import Study


@dataclass(frozen=True, kw_only=True)
class SmallPasses(Match):
    passes: int
    samples: float  # in each
    merged: int  # so many become one
    peak_bytes: float | None  # afterwards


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
        return Words(
            title=f"Run {counted(passes, 'pass', 'passes')} of {samples} samples, not {match.passes} of "
            f"{number(match.samples)}",
            evidence=f"A step accumulates {match.passes} passes of {counted(match.samples, 'sample')}, and each pays "
            f"for all of the model's launches. Make the batch {match.merged} times as large, and accumulate that many "
            f"times fewer. {memory}",
            lines=(f"batch_size, accumulation_steps = {samples}, {passes}",),
            table="steps",
        )
