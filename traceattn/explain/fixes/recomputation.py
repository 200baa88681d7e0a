"""`no-recompute`: activation checkpointing off."""

import numpy as np

from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.explain.fixes.work import StepWork
from traceattn.kineto.events import Mask
from traceattn.replay.constants import UNHOOKED_HOST_SHARE
from traceattn.results.wording import counted, ms
from traceattn.timeline.intervals import Intervals

LEAST_RECOMPUTED_OPS = 4  # in one node. Fewer are a custom backward that happens to run with gradients on


def _recomputed(work: StepWork) -> Mask:
    """From the first to the last op that a node runs again. Those between lack the mark if their inputs are frozen."""
    autograd = work.timeline.autograd
    ops = autograd.recomputed
    _, first, counts = np.unique(autograd.nodes.outermost().innermost(ops.start), return_index=True, return_counts=True)
    first, counts = first[counts >= LEAST_RECOMPUTED_OPS], counts[counts >= LEAST_RECOMPUTED_OPS]
    stretches = Intervals.union(ops.start[first], ops.end[first + counts - 1])
    # With the reentrant kind, the block's backward pass runs inside the same node, after the last of them.
    return stretches.overlap(work.work.place, work.work.place + 1) > 0


def _keep_activations(draft: Draft) -> Outcome:
    work = draft.work
    which = _recomputed(work)
    if not which.any():
        return NotApplicable("nothing is recomputed in the backward pass")
    draft.remove(which)
    draft.scale_host(which, 0)
    draft.scale_host(work.in_model, UNHOOKED_HOST_SHARE)
    launches = counted(which.sum() / work.steps, "launch", "launches")
    cost = ms(work.ms(which)) if work.platform.is_cpu else f"{ms(work.ms(which))} and {launches}"
    return Applied(
        f"Checkpointing runs the forward pass again inside backward{work.place_text(which)}: {cost} per step. Turn it "
        "off, for all layers or some, if the activations fit in memory; in a model of your own, call the blocks "
        "directly. In transformers it also keeps use_cache off, without which packed documents get mixed.",
        f"Turn checkpointing off, which repeats {cost}",
        where={"phase": ("backward",)},
    )


NO_RECOMPUTE = Fix(
    "no-recompute",
    "recomputation",
    "Turn activation checkpointing off",
    ("model.gradient_checkpointing_disable(); model.config.get_text_config().use_cache = False",),
    _keep_activations,
    cost="memory",
)
