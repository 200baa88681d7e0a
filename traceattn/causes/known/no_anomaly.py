"""Anomaly detection that was left on."""

from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import is_on_in_passes, switched_on_by
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.host import dispatch_before_ns, drop_work
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, share_of
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import BACKWARD, FORWARD

# Without tracebacks, the host's time for a launch of the forward pass against that for one of the backward pass.
# Chosen: both dispatch the same kinds of op.
FORWARD_PACE = Spread(1, 0.6, 2)
FORWARD_WORK = Spread(0.5, 0.25, 1.5)  # against the backward pass, which has two matmuls for each of its own


@dataclass(frozen=True, kw_only=True)
class NanChecks(WorkMatch):
    checks: float  # per step


class NoAnomaly(Cause[NanChecks]):
    """With anomaly detection on, every op of the forward pass saves a Python traceback, and the backward pass tests
    every gradient for NaN, with a sync each. The switch may stand in an imported module. Without it, a NaN no longer
    stops the run. With `check_nan=False` it leaves no event, and only a recording shows it."""

    name, code = "no-anomaly", "anomaly-detection"
    lines = ("# delete torch.autograd.set_detect_anomaly(True), or torch.autograd.detect_anomaly()",)
    arguments = {"lightning": {"detect_anomaly": "False"}}
    removes_waiting, comes_first, rounds = True, True, "nothing"
    explains = ("no-sync", "no-stall", "graphs", "reduce-overhead", "between-graphs")

    def detect(self, step: EditableStep) -> list[NanChecks] | Absent:
        timeline, work = step.timeline, step.work
        # A user's own hook may test for NaN too, but only the engine has this op.
        checks = len(timeline.autograd.accumulation.named("^aten::_is_any_true$")) / timeline.steps
        if not checks and not is_on_in_passes(timeline, "anomaly"):
            return Absent("anomaly detection is off")
        checking = timeline.autograd.accumulation.named("^aten::(isnan|_is_any_true|item)$")
        return [NanChecks(work=work, which=checking.encloses(work.work.place) & bool(checks), checks=checks)]

    def price(self, match: NanChecks, step: EditableStep) -> None:
        drop_work(step, match.which)
        work = step.work
        forward, backward = work.phase == FORWARD, (work.phase == BACKWARD) & ~match.which
        if step.study.plan is None:
            # On the CPU a traceback is saved inside its op, so only the backward pass tells what the ops need.
            share = share_of(work.ms(backward), work.ms(forward))
            step.scale(forward, Spread(*np.minimum(share * np.array(FORWARD_WORK), 1)))
        elif forward.any() and backward.any():
            dispatch_ns = dispatch_before_ns(work)
            share = share_of(float(dispatch_ns[backward].mean()), float(dispatch_ns[forward].mean()))
            step.scale_host(forward, Spread(*np.minimum(share * np.array(FORWARD_PACE), 1)))
            # Saving and freeing so many tracebacks makes Python pause, to collect garbage or to read source files.
            step.remove_pauses(step.study.host.stalls & step.study.host.threads.ops.outermost().intervals())

    def describe(self, match: NanChecks, study: Study) -> Words:
        calls = switched_on_by(study.timeline, "anomaly")
        own = [call.source for call in calls if not call.library]
        evidence = "Anomaly detection is on, so every op of the forward pass saves a traceback"
        if match.checks:
            evidence += f", and the backward pass tests {counted(match.checks, 'gradient')} per step for NaN"
        hint = "" if calls else " Look for detect_anomaly, also in imported modules; a recording names the line."
        return Words(
            title="Switch anomaly detection off" + (f", at {own[0]}" if own else ""),
            evidence=f"{evidence}. Keep it for debugging.{hint}",
            lines=(f"# delete the call at {own[0]}",) if own else self.lines,
            in_any_framework=bool(own),
            where={"phase": ("backward",)},
        )

    def patch(self, match: NanChecks, sources: Sources) -> Patch:
        if own := [call for call in sources.own("anomaly") if call.values.get("on")]:
            return Patch(sources.delete_calls(own))
        return super().patch(match, sources)

    def patch_plain(self, match: NanChecks, sources: Sources) -> Patch:
        libraries = [call.library for call in sources.noted("anomaly") if call.values.get("on")]
        raise UnpatchableError(f"{libraries[0] if libraries else 'a library'} switches it on, so look for its option")
