"""An optimizer that goes through the parameters once for each of its ops."""

import re
from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import recorded_calls
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.matmuls import needs_grad_scaler
from traceattn.causes.pricing.memory import drop_optimizer_buffers
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import OPTIMIZER
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Mask
from traceattn.waits.syncs import GRAD_SCALER

# A fused optimizer. The host still walks through the parameters, but once and not for each op.
FUSED_OPTIMIZER_SPREAD = Spread(1.05, 0.95, 1.3)
FUSED_OPTIMIZER_HOST_SHARE = Spread(0.3, 0.1, 0.7)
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


@dataclass(frozen=True, kw_only=True)
class UnfusedUpdate(WorkMatch):
    optimizer: str
    stays: Mask  # the fused kernels take the place of this op's, whose time tells what a pass costs here
    scaler_syncs: Mask


class FusedOptimizer(Cause[UnfusedUpdate]):
    """With `fused=True`, Adam, AdamW and SGD make one pass over the parameters, and a GradScaler no longer syncs. It
    is not advised for SGD with momentum under a GradScaler: if the first step overflows, fused SGD goes on with
    momentum that it never wrote. Nor is it under Lightning's mixed precision with gradient clipping, which raises."""

    name, code = "fused-optimizer", "unfused-optimizer"
    after = ("compile",)
    arguments = {"trainer": {"optim": '"adamw_torch_fused"'}}
    rounds = "weights"

    def detect(self, step: EditableStep) -> list[UnfusedUpdate] | Absent:
        work, timeline = step.work, step.timeline
        updates = timeline.annotations.named(_HAS_FUSED_FORM).outermost()
        which = updates.encloses(work.work.place) & (work.phase == OPTIMIZER)
        if not which.any():
            return Absent("no step of Adam, AdamW or SGD runs on this device")
        if (which & (work.kernels_named(_ALREADY_FUSED) | work.under_op(_ALREADY_FUSED))).any():
            return Absent("the optimizer is fused already")
        gets_scaler = "bf16" in step.applied and needs_grad_scaler(work)
        if has_scaled_momentum(timeline) or (gets_scaler and _has_sgd_momentum(timeline)):
            return Absent(UNSAFE_UNDER_SCALER)
        clipping = [
            call.values for call in recorded_calls(timeline, "lightning") if call.values.get("gradient_clip_val")
        ]
        if any("bf16" in step.applied or "mixed" in str(values.get("precision")) for values in clipping):
            return Absent("Lightning cannot clip the gradients of a fused optimizer under mixed precision")
        name = re.sub(r"^.*#|\.step$", "", updates.name(0))
        stays = which & work.under_op(rf"^aten::(_foreach_)?{'mul' if name == 'SGD' else 'addcdiv'}_$")
        if not stays.any():
            return Absent(f"{name} makes a single pass over the parameters already")
        scaler_syncs = step.study.host.syncs.are(GRAD_SCALER)
        return [UnfusedUpdate(work=work, which=which, optimizer=name, stays=stays, scaler_syncs=scaler_syncs)]

    def price(self, match: UnfusedUpdate, step: EditableStep) -> None:
        passes = FUSED_SGD_PASSES / MUL_PASSES if match.optimizer == "SGD" else FUSED_ADAM_PASSES / ADDCDIV_PASSES
        step.scale(match.stays, Spread(*(passes * np.array(FUSED_OPTIMIZER_SPREAD))))
        step.remove(match.which & ~match.stays)
        step.scale_host(match.which, FUSED_OPTIMIZER_HOST_SHARE)
        step.drop_syncs(match.scaler_syncs)
        drop_optimizer_buffers(step)

    def describe(self, match: UnfusedUpdate, study: Study) -> Words:
        name = match.optimizer
        own = [call for call in recorded_calls(study.timeline, "optimizer") if call.source and not call.library]
        evidence = f"{name} takes {match.time_text}, as it goes through all parameters once for each of its ops."
        if match.scaler_syncs.any():
            evidence += " With a fused optimizer, GradScaler also no longer syncs."
        return Words(
            title=f"Fuse {name}, which takes {ms(match.time_ms)}",
            evidence=evidence,
            lines=(f"torch.optim.{name}(..., fused=True)" + "".join(f"  # {call.source}" for call in own[:1]),),
            in_any_framework=bool(own) or name != "AdamW",
            where={"category": ("optimizer",)},
        )

    def patch(self, match: UnfusedUpdate, sources: Sources) -> Patch:
        own = [call for call in sources.own("optimizer") if call.name in ("Adam", "AdamW", "SGD")]
        if not own and match.optimizer == "AdamW":
            return super().patch(match, sources)
        if not own:
            raise UnpatchableError(f"a library makes the {match.optimizer}, so have it pass fused=True")
        return Patch(
            [one for call in own for one in sources.set_arguments(sources.node_of(call), fused="True", foreach=None)]
        )


def has_scaled_momentum(timeline: Timeline) -> bool:
    """Whether SGD with momentum steps under a GradScaler."""
    return _has_sgd_momentum(timeline) and len(timeline.ops.named(r"^aten::_amp_(foreach_non_finite|update_scale)")) > 0


def _has_sgd_momentum(timeline: Timeline) -> bool:
    """Unfused SGD multiplies nothing but its momentum."""
    steps = timeline.annotations.named(r"^Optimizer\.step#SGD\.step$").outermost()
    return bool(steps.encloses(timeline.ops.named(r"^aten::(_foreach_)?mul_$").start).any())
