"""Deterministic mode."""

from dataclasses import dataclass

import numpy as np

from traceattn.attention.dispatch import recorded_calls
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, FUSED_BACKENDS
from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import is_on_in_passes, switched_on_by
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.attention import calls_where, default_backend, switch
from traceattn.causes.pricing.convolutions import cudnn_flag
from traceattn.causes.pricing.host import drop_work
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import pick
from traceattn.trace.events import Mask

# Chosen, not measured. Most convolutions keep their algorithm, and a few have only a far slower deterministic one.
CONVOLUTION_SHARE = Spread(0.95, 0.5, 1)
SORTED_SCATTER_SHARE = Spread(0.4, 0.15, 1)  # atomic adds in place of a sort
_SCATTERS = r"^aten::(index_add|index_copy|scatter|scatter_add|scatter_reduce)_?$"
_ALLOCATES = r"^aten::(empty|empty_strided|resize_)$"
RISK = "runs would no longer repeat to the bit"


@dataclass(frozen=True, kw_only=True)
class Deterministic(WorkMatch):
    fills: Mask
    attention: Mask  # which cuDNN would take
    convolutions: Mask
    scatters: Mask


class NoDeterministic(Cause[Deterministic]):
    """`torch.use_deterministic_algorithms(True)` fills every new tensor, sorts in place of atomic adds, and rules out
    cuDNN's attention. `cudnn.deterministic` only narrows the choice of convolutions. You may want runs that repeat to
    the bit, so `try` measures this fix only if you name it."""

    name, code, cost = "no-deterministic", "deterministic-mode", "exact repeatability"
    lines = ("# delete torch.use_deterministic_algorithms(True) and torch.backends.cudnn.deterministic = True",)
    arguments = {"trainer": {"full_determinism": "False"}, "lightning": {"deterministic": "False"}}
    after, excludes, explains = ("cudnn",), ("cudnn",), ("cudnn", "cudnn-benchmark")

    def detect(self, step: EditableStep) -> list[Deterministic] | Absent:
        work, timeline, ops = step.work, step.timeline, step.timeline.ops
        fills = np.flatnonzero(timeline.events.named(ops.row, "^aten::fill_$") & (ops.parent >= 0))
        fills = fills[timeline.events.named(pick(ops.row, ops.parent[fills]), _ALLOCATES)]
        is_on = bool(len(fills)) or is_on_in_passes(timeline, "deterministic")
        if not is_on and not cudnn_flag(timeline, "deterministic"):
            return Absent("deterministic mode is off")

        def cudnn_was_refused(kind: CallKind) -> bool:
            probes = recorded_calls(kind.shape, timeline.trace.header.recording)
            is_allowed = all(CUDNN in probe.enabled for probe in probes) and "cudnn" not in step.applied
            ran_other = kind.backend in FUSED_BACKENDS and kind.backend != CUDNN
            return ran_other and is_allowed and default_backend(work, kind.shape) == CUDNN

        filling, on_gpu = ops.take(fills).encloses(work.work.place), not work.platform.is_cpu
        attention = calls_where(step, cudnn_was_refused) & ~filling & is_on
        convolutions = (work.category == Category.CONVOLUTION) & ~filling & on_gpu
        scatters = work.under_op(_SCATTERS) & ~filling & (is_on and on_gpu)
        return [
            Deterministic(
                work=work,
                which=filling | attention | convolutions | scatters,
                fills=filling,
                attention=attention,
                convolutions=convolutions,
                scatters=scatters,
            )
        ]

    def price(self, match: Deterministic, step: EditableStep) -> None:
        drop_work(step, match.fills)
        switch(step, match.attention, lambda kind: (kind.shape, CUDNN))
        step.scale(match.convolutions, CONVOLUTION_SHARE)
        step.scale(match.scatters, SORTED_SCATTER_SHARE)

    def describe(self, match: Deterministic, study: Study) -> Words:
        work, calls = match.work, switched_on_by(study.timeline, "deterministic", "cudnn-deterministic")
        own = [str(call.source) for call in calls if not call.library]
        effects = (
            (match.fills, f"fills {counted(match.fills.sum() / work.steps, 'new tensor')} per step"),
            (match.attention, "keeps attention from cuDNN"),
            (match.convolutions, "rules out some of cuDNN's convolutions"),
            (match.scatters, "sorts in place of atomic adds"),
        )
        listed = "; ".join(f"{what} ({ms(work.ms(which))})" for which, what in effects if which.any())
        return Words(
            title="Switch deterministic mode off" + (f", at {own[0]}" if own else ""),
            evidence=f"Deterministic mode is on. It {listed or 'rules out some kernels'}.",
            lines=(f"# delete {' and '.join(own)}",) if own else self.lines,
            in_any_framework=bool(own),
        )

    def patch(self, match: Deterministic, sources: Sources) -> Patch:
        changes = sources.delete_calls([call for call in sources.own("deterministic") if call.values.get("on")])
        for call in sources.own("cudnn-deterministic"):
            if call.values.get("on") and (statement := sources.statement_of(call.stack[0])).target:
                changes += sources.delete_statement(statement)
        by_library = [
            call.library
            for kind in ("deterministic", "cudnn-deterministic")
            for call in sources.noted(kind)
            if call.values.get("on") and call.library
        ]
        if by_library and (sources.framework == "lightning" or sources.framework_values.get("full_determinism")):
            changes += sources.set_in_framework(self.arguments[sources.framework])
        if not changes:
            library = by_library[0] if by_library else "a library"
            raise UnpatchableError(f"{library} switches it on, so look for its option")
        return Patch(changes, RISK)
