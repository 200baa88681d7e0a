"""Activation checkpointing."""

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.quantities import counted, ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.intervals import Intervals
from traceattn.trace.events import Mask

# Without checkpointing neither pass runs a Python hook for each saved tensor. From two host-bound models.
UNHOOKED_HOST_SHARE = Spread(0.72, 0.55, 1.0)
LEAST_RECOMPUTED_OPS = 4  # in one node. Fewer are a custom backward that happens to run with gradients on


class NoRecompute(Cause[WorkMatch]):
    """Checkpointing runs the forward pass again inside the backward pass, to save memory. Turn it off if the
    activations fit. In transformers it also keeps the cache off, and with a cache packed documents attend to each
    other, so set `use_cache=False`."""

    name, code, cost = "no-recompute", "recomputation", "memory"
    lines = ("model.gradient_checkpointing_disable(); model.config.get_text_config().use_cache = False",)

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        if not (which := _recomputed(step.work)).any():
            return Absent("nothing is recomputed in the backward pass")
        return [WorkMatch(work=step.work, which=which)]

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        step.remove(match.which)
        step.scale_host(match.which, 0)
        step.scale_host(step.work.in_model, UNHOOKED_HOST_SHARE)

    def describe(self, match: WorkMatch, study: Study) -> Words:
        cost = ms(match.time_ms)
        if not match.work.platform.is_cpu:
            cost += f" and {counted(match.launches, 'launch', 'launches')}"
        return Words(
            title=f"Turn checkpointing off, which repeats {cost}",
            evidence=f"Checkpointing runs the forward pass again inside backward{match.place}: {cost} per step. Turn "
            "it off, for all layers or some, if the activations fit in memory; in a model of your own, call the blocks "
            "directly. In transformers it also keeps use_cache off, without which packed documents get mixed.",
            lines=self.lines,
            where={"phase": ("backward",)},
        )


def _recomputed(work: StepWork) -> Mask:
    """From the first to the last op that a node runs again. Those between lack the mark if their inputs are frozen."""
    autograd = work.timeline.autograd
    ops = autograd.recomputed
    _, first, counts = np.unique(autograd.nodes.outermost().innermost(ops.start), return_index=True, return_counts=True)
    first, counts = first[counts >= LEAST_RECOMPUTED_OPS], counts[counts >= LEAST_RECOMPUTED_OPS]
    stretches = Intervals.union(ops.start[first], ops.end[first + counts - 1])
    # With the reentrant kind, the block's backward pass runs inside the same node, after the last of them.
    return stretches.overlap(work.work.place, work.work.place + 1) > 0
