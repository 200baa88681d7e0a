"""`fused-optimizer`: one pass over the parameters in place of one for each op."""

import re

import numpy as np

from traceattn.budget.syncs import GRAD_SCALER
from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.precision import needs_grad_scaler
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.replay.constants import FUSED_OPTIMIZER_HOST_SHARE, FUSED_OPTIMIZER_SPREAD, Spread
from traceattn.results.wording import counted, ms
from traceattn.timeline.model import Timeline
from traceattn.timeline.phases import OPTIMIZER

# Passes over a tensor of the parameters' size. Fused Adam reads the parameter, its gradient and two moments, and writes
# three of those. Its last unfused op, addcdiv, reads three and writes one. SGD scales its momentum with a mul.
FUSED_ADAM_PASSES, ADDCDIV_PASSES = 7, 4
FUSED_SGD_PASSES, MUL_PASSES = 5, 2

_HAS_FUSED_FORM = r"^Optimizer\.step#(AdamW?|SGD)\.step$"
_ALREADY_FUSED = r"(?i)fused_?(adam|sgd)|^triton_"

UNSAFE_UNDER_SCALER = (
    "SGD has momentum and runs under a GradScaler: if the first step overflows, fused SGD goes on with momentum "
    "that it never wrote"
)


def has_scaled_momentum(timeline: Timeline) -> bool:
    """Whether SGD with momentum steps under a GradScaler."""
    return _has_sgd_momentum(timeline) and len(timeline.ops.named(r"^aten::_amp_(foreach_non_finite|update_scale)")) > 0


def _has_sgd_momentum(timeline: Timeline) -> bool:
    """Unfused SGD multiplies nothing but its momentum."""
    steps = timeline.annotations.named(r"^Optimizer\.step#SGD\.step$").outermost()
    return bool(steps.encloses(timeline.ops.named(r"^aten::(_foreach_)?mul_$").start).any())


def _fuse_optimizer(draft: Draft) -> Outcome:
    work, timeline = draft.work, draft.work.timeline
    steps = timeline.annotations.named(_HAS_FUSED_FORM).outermost()
    which = steps.encloses(work.work.place) & (work.phase == OPTIMIZER)
    if not which.any():
        return NotApplicable("no step of Adam, AdamW or SGD runs on this device")
    if (which & (work.kernels_named(_ALREADY_FUSED) | work.under_op(_ALREADY_FUSED))).any():
        return NotApplicable("the optimizer is fused already")
    gets_scaler = "bf16" in draft.applied and needs_grad_scaler(work)
    if has_scaled_momentum(timeline) or (gets_scaler and _has_sgd_momentum(timeline)):
        return NotApplicable(UNSAFE_UNDER_SCALER)
    name = re.sub(r"^.*#|\.step$", "", steps.name(0))
    gauge, passes = (
        ("mul", FUSED_SGD_PASSES / MUL_PASSES) if name == "SGD" else ("addcdiv", FUSED_ADAM_PASSES / ADDCDIV_PASSES)
    )
    # The fused kernels take the place of the gauge op's, whose time tells what a pass costs here.
    stays = which & work.under_op(rf"^aten::(_foreach_)?{gauge}_$")
    if not stays.any():
        return NotApplicable(f"{name} makes a single pass over the parameters already")
    draft.scale(stays, Spread(*(passes * np.array(FUSED_OPTIMIZER_SPREAD))))
    draft.remove(which & ~stays)
    draft.scale_host(which, FUSED_OPTIMIZER_HOST_SHARE)

    evidence = f"{name} takes {ms(work.ms(which))}"
    if not work.platform.is_cpu:
        evidence += f" in {counted(which.sum() / work.steps, 'launch', 'launches')} per step"
    evidence += ", as it goes through all parameters once for each of its ops."
    if (scaler_syncs := work.study.host.syncs.are(GRAD_SCALER)).any():
        draft.drop_syncs(scaler_syncs)
        evidence += " With a fused optimizer, GradScaler also no longer syncs."
    return Applied(
        evidence,
        f"Fuse {name}, which takes {ms(work.ms(which))}",
        (f"torch.optim.{name}(model.parameters(), ..., fused=True)",),
        where={"category": ("optimizer",)},
    )


FUSED_OPTIMIZER = Fix(
    "fused-optimizer",
    "unfused-optimizer",
    "Fuse the optimizer",
    ("torch.optim.AdamW(model.parameters(), ..., fused=True)",),
    _fuse_optimizer,
)
