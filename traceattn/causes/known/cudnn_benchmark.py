"""Convolutions whose algorithms cuDNN picks by its heuristics."""

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import recorded_setting
from traceattn.causes.patches import Change, Patch, ReplaceStatement
from traceattn.causes.pricing.convolutions import cudnn_flag, is_depthwise
from traceattn.causes.pricing.matmuls import share_of_work_text
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import Category
from traceattn.timeline.model import Timeline

# Of a convolution's time beyond its least time, the share that the search leaves. Chosen, not measured.
EXCESS_LEFT = Spread(0.85, 0.5, 1)
_IN_CUDNN = r"^aten::cudnn_convolution"


class CudnnBenchmark(Cause[WorkMatch]):
    """cuDNN picks each convolution's algorithm by heuristics. With `benchmark = True` it times the candidates, once
    for each shape. So it is not advised where shapes change from step to step. A trace cannot say which algorithm
    would win, so the range is wide: measure it."""

    name, code, cost = "cudnn-benchmark", "cudnn-heuristics", "a search for each new input shape"
    lines = ("torch.backends.cudnn.benchmark = True",)
    arguments = {"lightning": {"benchmark": "True"}}
    after = ("bf16", "channels-last", "compile", "no-deterministic")

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        work, timeline = step.work, step.timeline
        if not len(timeline.ops.named(_IN_CUDNN)):
            return Absent("no convolution runs in cuDNN")
        flag = cudnn_flag(timeline, "benchmark")
        is_on = recorded_setting(timeline, "cudnn_benchmark") if flag is None else flag
        if is_on is None:
            return Absent("the trace has no shapes, and so does not say whether it is on")
        if is_on:
            return Absent("cuDNN's search is on already")
        if _shapes_change(timeline):
            return Absent("the convolutions' shapes change from step to step, and each new one would start a search")
        # torch has its own kernels for most depthwise convolutions.
        which = (work.category == Category.CONVOLUTION) & step.remains & ~work.ops_where(is_depthwise)
        return [WorkMatch(work=work, which=which)] if which.any() else Absent("all convolutions are depthwise")

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        work, peak, which = step.work, step.work.peak, match.which
        least_ns = work.of_ops(lambda kind: kind.least_ns(peak) if peak else None) * work.share_of_call
        present_ns = step.device_ns[:, which]
        # Where the least time is unknown, half is taken to be excess.
        excess_ns = np.maximum(np.where(np.isnan(least_ns[which]), present_ns / 2, present_ns - least_ns[which]), 0)
        step.device_ns[:, which] -= excess_ns * (1 - np.array(EXCESS_LEFT))[:, None]

    def describe(self, match: WorkMatch, study: Study) -> Words:
        return Words(
            title=f"Let cuDNN time its algorithms for the {ms(match.time_ms)} of convolutions",
            evidence=f"Convolutions are {share_of_work_text(match.work, match.which)}, and cuDNN picks their "
            "algorithms by heuristics. If the inputs keep their shapes, as in this trace, it can time them once.",
            lines=self.lines,
            where={"category": ("convolution",)},
        )

    def patch_plain(self, match: WorkMatch, sources: Sources) -> Patch:
        changes: list[Change] = [
            ReplaceStatement(statement.file.path, statement.start, f"{statement.target} = True")
            for statement in sources.assignments_to("cudnn.benchmark")
        ]
        if any(call.values.get("on") is False for call in sources.noted("cudnn-benchmark")) and changes:
            return Patch(changes, "the script switches it off itself, perhaps so that runs repeat to the bit")
        return Patch(sources.at_start(self.lines[0]))


def _shapes_change(timeline: Timeline) -> bool:
    events, rows = timeline.events, timeline.ops.named(_IN_CUDNN).row
    step, inputs = timeline.host_steps.step_of(events.start_ns[rows]), events.inputs[rows]
    return len({frozenset(inputs[step == one].tolist()) for one in np.unique(step[step >= 0]).tolist()}) > 1
