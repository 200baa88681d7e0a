"""A Python loop that launches a few small ops for each parameter."""

import ast
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.loops import batched
from traceattn.causes.patches import Insert, Patch, ReplaceStatement, UnpatchableError
from traceattn.causes.pricing.host import drop_work
from traceattn.causes.sources import Sources
from traceattn.quantities import counted
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import BACKWARD
from traceattn.timeline.modules import Location
from traceattn.trace.events import Indexes, Mask

LEAST_TENSORS = 16  # chosen: a loop over fewer costs under a millisecond
LEAST_BLIND_TENSORS = 48  # without shapes, where a short loop may as well be a part of the model
PARAMETER_SHARE = 0.5  # of a loop's ops on whole tensors; frozen weights and buffers are not known as parameters
# A foreach op still checks each tensor, and allocates its results. Chosen, not measured.
FOREACH_HOST_SHARE = Spread(0.15, 0.05, 0.5)
FOREACH_SPREAD = Spread(1.2, 0.5, 1.6)  # of its bytes' time; at best one lerp stands for several ops

_HAS_FOREACH_FORM = (
    r"^aten::(add|sub|mul|div|lerp|copy|zero|addcmul|addcdiv|sqrt|pow|abs|neg|sign|clamp(_min|_max)?|maximum|minimum"
    r"|reciprocal|max|norm|linalg_vector_norm)_?$"
)
_READS = r"^aten::(item|is_nonzero)$"
# These have no foreach form, but do not end a loop.
_BETWEEN = r"^aten::(sum|mean|any|all|isnan|isinf|isfinite|gt|lt|clone|to|\w+_like)$"
# `fused-optimizer` cures the first, and the wrappers' own copies are not the user's to change.
_NOT_THE_USERS = r"^Optimizer\.(step#(AdamW?|SGD)\.step$|zero_grad#)|^FSDP::|^FullySharded|^DistributedDataParallel\."
_TORCHS_OPTIMIZER = r"^Optimizer\.step#(Adadelta|Adagrad|Adamax|ASGD|NAdam|RAdam|RMSprop|Rprop)\.step$"


@dataclass(frozen=True, kw_only=True)
class Loop(WorkMatch):
    tensors: int
    reads: Mask  # of a value in each turn
    takes_norms: bool

    @cached_property
    def location(self) -> Location:
        """The body may have several lines, of which none has most of the time."""
        return self.work.location(np.arange(len(self.work)) == np.argmax(self.which))


class Foreach(Cause[Loop]):
    """A loop over the parameters, for an average of weights, for norms or for clipping, makes hundreds of tiny
    launches. The `torch._foreach_*` ops take lists of tensors, and make a few. They hold all their results at once.
    `try` rewrites a loop whose body is only in-place arithmetic."""

    name, code = "foreach", "parameter-loop"
    lines = ("torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 1 - decay)  # under no_grad",)
    rounds = "weights"

    def detect(self, step: EditableStep) -> list[Loop] | Absent:
        work, timeline = step.work, step.timeline
        if work.platform.is_cpu:
            return Absent("on a CPU the foreach ops are loops themselves")
        op = timeline.work_op[work.window]
        is_outside = (op >= 0) & (work.phase != BACKWARD) & (work.attention_call < 0)
        is_outside &= ~timeline.annotations.named(_NOT_THE_USERS).encloses(work.work.place)
        batchable, reads, between = (
            is_outside & timeline.events.named(op, names) for names in (_HAS_FOREACH_FORM, _READS, _BETWEEN)
        )
        batchable &= ~work.kernels_named("HtoD|DtoH")
        # Each stretch of such ops within one step is a candidate.
        stretch = np.cumsum(~(batchable | reads | between) | (np.diff(timeline.step[work.window], prepend=0) > 0))
        numbers, counts = np.unique(stretch[batchable], return_counts=True)
        loops: dict[tuple[int, ...], tuple[Mask, int]] = {}
        for number in numbers[counts >= LEAST_TENSORS].tolist():
            repeated, tensors = _repeated(work, np.flatnonzero(batchable & (stretch == number)))
            if tensors:
                first = int(np.argmax(repeated))
                key = (int(step.study.modules.work.source[work.window][first]), int(timeline.events.name[op[first]]))
                loops[key] = repeated | loops.get(key, (False, 0))[0], tensors
        is_norm = timeline.events.named(op, "norm$")
        found = [
            Loop(
                work=work,
                which=which,
                tensors=tensors,
                reads=reads & np.isin(stretch, stretch[which]) & (np.append(False, (which | between)[:-1])),
                takes_norms=bool((which & is_norm).any()),
            )
            for which, tensors in loops.values()
        ]
        return sorted(found, key=lambda loop: -loop.launches) or Absent("no loop launches ops for each parameter")

    def price(self, match: Loop, step: EditableStep) -> None:
        work, members = step.work, np.flatnonzero(match.which)
        bytes_ns = work.streaming_ns(work.of_ops(lambda kind: kind.bytes)) * work.share_of_call
        own_ns = np.fmin(bytes_ns, step.device_ns[0])
        # In each step, one launch stands for all.
        step_of = step.timeline.step[work.window]
        _, first = np.unique(step_of[members], return_index=True)
        new_ns = np.zeros(len(work))
        new_ns[members[first]] = np.add.reduceat(own_ns[members], first)
        step.set(match.which, new_ns, FOREACH_SPREAD)
        step.scale_host(match.which, FOREACH_HOST_SHARE)
        reads = np.flatnonzero(match.reads)
        is_followed = np.append(np.diff(step_of[reads]) == 0, False)[: len(reads)]
        drop_work(step, np.isin(np.arange(len(work)), reads[is_followed]))

    def describe(self, match: Loop, study: Study) -> Words:
        where = f" at {match.location.source}" if match.location.source else ""
        launches, reads = counted(match.launches, "launch", "launches"), match.reads.sum() / match.work.steps
        lines: tuple[str, ...] = self.lines
        if match.takes_norms:
            lines = ("norms = torch.stack(torch._foreach_norm(tensors))  # to clip, torch.nn.utils.clip_grad_norm_",)
        elif study.timeline.annotations.named(_TORCHS_OPTIMIZER).encloses(match.work.work.place[match.which]).any():
            lines = ("# give the optimizer foreach=True",)
        evidence = f"A loop{where} goes through {match.tensors} tensors one by one, with {launches} per step"
        if reads >= LEAST_TENSORS:
            evidence += f" and {counted(reads, 'sync')}, for which one .tolist() would do"
        return Words(
            title=f"Batch the loop over {match.tensors} tensors{where}, which makes {launches}",
            evidence=f"{evidence}. The torch._foreach ops take them all at once.",
            lines=lines,
            table="ops",
        )

    def patch_plain(self, match: Loop, sources: Sources) -> Patch:
        statement = sources.statement_of_match(match.location)
        loop = next((one for one in statement.within_function() if isinstance(one.node, ast.For)), None)
        if loop is None:
            raise UnpatchableError(f"the ops at {statement.source} stand in no for loop, so batch them by hand")
        (first, *rest), may_alias = batched(loop)
        path = loop.file.path
        return Patch(
            [
                *sources.importing(loop.file, "torch."),
                ReplaceStatement(path, loop.start, first),
                *(Insert(path, loop.start, line) for line in rest),
            ],
            "a tensor that the loop meets twice, as tied weights are in a state_dict, would be updated otherwise"
            if may_alias
            else None,
        )


def _repeated(work: StepWork, members: Indexes) -> tuple[Mask, int]:
    """Of one stretch, the work of the ops that recur for each parameter, and for how many. 0 if it is no such loop."""
    events = work.timeline.events
    op = work.timeline.work_op[work.window]
    calls = np.unique(op[members])
    has_shapes = any(events.inputs_of(row).types for row in calls[:1].tolist())
    names, counts = np.unique(events.name[calls], return_counts=True)
    recurs = counts >= (LEAST_TENSORS if has_shapes else LEAST_BLIND_TENSORS)
    calls = calls[np.isin(events.name[calls], names[recurs])]
    which = np.isin(op, calls)
    if not len(calls) or (has_shapes and not _works_on_parameters(work, calls)):
        return which, 0
    return which, int(counts[recurs].min())


def _works_on_parameters(work: StepWork, calls: Indexes) -> bool:
    events = work.timeline.events
    storing = work.timeline.ops.named("^torch::autograd::AccumulateGrad$").row
    _, distinct = np.unique(events.inputs[storing], return_index=True)
    parameters = {events.inputs_of(row).shape(0) for row in storing[distinct].tolist()} - {()}
    shapes = [events.inputs_of(row).shape(0) for row in calls.tolist()]
    tensors = [shape for shape in shapes if math.prod(shape) > 1]
    known = [shape for shape in tensors if shape in parameters]
    # One shape alone may be that of a parameter by chance.
    return len(set(known)) > 1 and len(known) >= max(LEAST_TENSORS, PARAMETER_SHARE * len(tensors))
