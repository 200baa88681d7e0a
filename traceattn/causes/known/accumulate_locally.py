"""Gradients that are all-reduced in every accumulated pass."""

import ast
from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.host import drop_work
from traceattn.causes.source_files import Statement
from traceattn.causes.sources import Sources
from traceattn.quantities import counted
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.intervals import Intervals

DDP_FORWARD = r"^DistributedDataParallel\.forward$"
_BUCKET_COPIES = r"^torch(::|\.)distributed(::|\.ddp\.)reducer::(mul_out|copy_)"


@dataclass(frozen=True, kw_only=True)
class EarlyReductions(WorkMatch):
    passes: int
    all_reduces: float  # per step, in all passes but the last
    early: Intervals  # from each step's start to that of its last backward pass


class AccumulateLocally(Cause[EarlyReductions]):
    """DDP all-reduces the gradients in every backward pass, though only the last of a step needs to. Under `no_sync()`
    the others only add to the local gradients. It must hold the forward pass too. Trainer, Lightning's automatic loop
    and accelerate's `accumulate` do this themselves."""

    name, code = "accumulate-locally", "early-all-reduce"
    lines = ("with contextlib.nullcontext() if is_last_pass else model.no_sync(): ...  # forward and backward",)
    removes_waiting, rounds = True, "weights"

    def detect(self, step: EditableStep) -> list[EarlyReductions] | Absent:
        study, timeline, work = step.study, step.timeline, step.work
        if not len(timeline.annotations.named(DDP_FORWARD)):
            return Absent("the model is not wrapped in DistributedDataParallel")
        passes = study.passes
        if (passes.accumulated or 1) < 2 or study.updates_between_passes:
            return Absent("no step accumulates the gradients of several passes")
        events, autograd = timeline.events, timeline.autograd
        backward_ns = np.sort(events.start_ns[autograd.engine.row])
        last_ns = np.array(list({one.step: one.start_ns for one in passes.main}.values()))
        early = Intervals.union(timeline.host_steps.start_ns, backward_ns[np.searchsorted(backward_ns, last_ns)])
        # DDP's hooks run between the nodes. The all-reduces of SyncBatchNorm and tensor parallelism run inside them.
        calls = timeline.ops.named("^c10d::allreduce_$")
        calls = calls.take(autograd.engine.encloses(calls.start) & ~autograd.nodes.encloses(calls.start))
        calls = calls.take(early.overlap(events.start_ns[calls.row], events.start_ns[calls.row] + 1) > 0)
        if not len(calls):
            return Absent("only the last pass of a step all-reduces")
        is_early = early.overlap(work.work.launch_ns, work.work.launch_ns + 1) > 0
        which = calls.encloses(work.work.place) | (is_early & work.under_op(_BUCKET_COPIES))
        return [
            EarlyReductions(
                work=work,
                which=which,
                passes=passes.accumulated or 1,
                all_reduces=len(calls) / timeline.steps,
                early=early,
            )
        ]

    def price(self, match: EarlyReductions, step: EditableStep) -> None:
        drop_work(step, match.which)
        step.remove_pauses(step.study.host.communicating & match.early)

    def describe(self, match: EarlyReductions, study: Study) -> Words:
        return Words(
            title=f"All-reduce the gradients once per step, not in each of its {match.passes} passes",
            evidence=f"A step accumulates {match.passes} passes, and only the last needs to all-reduce. DDP makes "
            f"{counted(match.all_reduces, 'all-reduce')} in the others, which model.no_sync() would skip.",
            lines=self.lines,
            where={"category": ("communication",)},
        )

    def patch_plain(self, match: EarlyReductions, sources: Sources) -> Patch:
        forwards = [call for call in sources.own("forward") if call.name == "DistributedDataParallel"]
        if len(forwards) != 1:
            raise UnpatchableError("the script does not call its DDP model in just one place, so add no_sync() by hand")
        call = sources.node_of(forwards[0])
        first, last = sources.pass_span(forwards[0], with_backward=True)
        if first.function is not call.statement.function:
            raise UnpatchableError("the model is called in another function than backward(), so add no_sync() by hand")
        context = f"contextlib.nullcontext() if {_is_last_pass(last)} else {call.file.code(call.node.func)}.no_sync()"
        return Patch(sources.wrap(first, last, context))


def _is_last_pass(backward: Statement) -> str:
    """The script's own condition for it: that of the `if` around the update, or the last turn of a `range`."""
    loop, block = backward.file.parents[backward.node], backward.block
    later = block[block.index(backward.node) + 1 :]
    updating = [one for one in later if _updates(one)]
    leaves_early = bool(updating) and any(map(_may_leave, later[: later.index(updating[0])]))
    if not leaves_early and len(updating) == 1 and isinstance(update := updating[0], ast.If) and not update.orelse:
        before = [node for one in block[: block.index(update)] for node in ast.walk(one)]
        assigned = {ast.unparse(node) for node in before if isinstance(getattr(node, "ctx", None), ast.Store)}
        parts = list(ast.walk(update.test))
        calls_only_len = all(ast.unparse(node.func) == "len" for node in parts if isinstance(node, ast.Call))
        if calls_only_len and not assigned & {ast.unparse(node) for node in parts}:
            return f"({ast.unparse(update.test)})"
    if isinstance(loop, ast.For) and not updating and isinstance(loop.target, ast.Name) and loop.target.id != "_":
        skips = _may_leave(loop)
        turns = loop.iter
        if not skips and isinstance(turns, ast.Call) and ast.unparse(turns.func) == "range" and len(turns.args) == 1:
            return f"{loop.target.id} + 1 == {ast.unparse(turns.args[0])}"
    raise UnpatchableError(f"nothing at {backward.source} says which pass is the last, so add no_sync() by hand")


def _may_leave(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(statement))


def _updates(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "step" for node in ast.walk(statement))
