"""Ops that run in double precision."""

import ast
import re

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Change, Patch, ReplaceCall, SetArgument, UnpatchableError
from traceattn.causes.pricing.matmuls import MATMUL_SPREAD, named_as
from traceattn.causes.pricing.memory import made_by
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.cost.families import PRODUCTS
from traceattn.cost.kinds import OpKind
from traceattn.cost.times import LEAST_KERNEL_NS, Gpu, Op, cost
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.memory import EditableMemory
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.modules import Location
from traceattn.trace.events import Mask
from traceattn.trace.inputs import Inputs

HALVED_SPREAD = Spread(1, 0.6, 1.5)  # around half the time, for half the bytes; chosen
# A card for graphics has 1/32 or 1/64 of its fp32 rate in fp64, which then limits even elementwise ops. In fp32 they
# take about this many times as long as their bytes. Chosen, not measured.
STREAMING_SLOWDOWN = 2
_TENSOR_ARGUMENTS = 3
_DTYPE = re.compile(r"torch\.(float64|double)\b")


class NoFp64(Cause[WorkMatch]):
    """Ops in fp64 move twice the bytes, and most GPUs compute them 32 or 64 times more slowly. The dtype comes from
    `.double()`, or unnoticed from numpy, and spreads to all that is computed from it. Some sums do need it, so `try`
    measures this fix only if you name it."""

    name, code, cost = "no-fp64", "fp64-ops", "precision"
    lines = ("x.float()  # in place of x.double(), and after torch.from_numpy()",)

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        work = step.work
        which = (_on_fp64_tensors(work) | named_as(work, "fp64")) & step.remains
        return [WorkMatch(work=work, which=which)] if which.any() else Absent("no op is seen to run in fp64")

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        work, capability = step.work, step.timeline.device.compute_capability
        new_ns, gpu = step.device_ns[0] / 2, Gpu(work.peak, work.platform)
        if not work.platform.is_cpu:
            if work.platform.is_nvidia and capability and capability[1]:
                halved_bytes = work.of_ops(lambda kind: kind.bytes) * work.share_of_call / 2
                new_ns = np.fmin(new_ns, STREAMING_SLOWDOWN * work.streaming_ns(halved_bytes))
            new_ns = np.maximum(new_ns, LEAST_KERNEL_NS)
        product_ns = work.of_ops(lambda kind: _product_ns(kind, gpu)) * work.share_of_call
        step.shorten(match.which & np.isnan(product_ns), new_ns, HALVED_SPREAD)
        step.shorten(match.which & ~np.isnan(product_ns), product_ns, MATMUL_SPREAD)

        def edit(memory: EditableMemory) -> None:
            # A cast allocates inside `aten::to`, and writes in the `aten::copy_` within that.
            memory.scale(made_by(work, memory, match.which & work.ops_where(lambda kind: kind.dtype == "fp64")), 0.5)

        step.memory_edits.append(edit)

    def describe(self, match: WorkMatch, study: Study) -> Words:
        work = match.work
        first = work.location(np.arange(len(work)) == np.argmax(match.which)).source
        longest = work.kind_of(work.longest(match.which))
        source = match.location.source or first
        return Words(
            title=f"Use fp32 for the {ms(match.time_ms)} of ops in fp64" + (f", at {source}" if source else ""),
            evidence=f"Ops on fp64 tensors take {match.time_text}{f', led by {longest.name}' if longest else ''}"
            f"{f', and the first is at {first}' if first else ''}. Look for .double(), and for arrays from numpy.",
            lines=self.lines,
            table="ops",
        )

    def patch_plain(self, match: WorkMatch, sources: Sources) -> Patch:
        modules, work = match.work.study.modules, match.work
        where = modules.work.take(np.flatnonzero(match.which) + work.window.start)
        changes: list[Change] = []
        for source in np.unique(where.source[(where.source >= 0) & (where.library_source < 0)]).tolist():
            statement = sources.statement_of_match(Location(source=modules.sources[source]))
            for call in statement.file.calls():
                if call.statement == statement:
                    changes += _in_fp32(call)
        if not changes:
            raise UnpatchableError(f"no line asks for fp64{match.place}, so cast the tensors where they are made")
        return Patch(changes, "a sum or a solver may need that precision")


def _on_fp64_tensors(work: StepWork) -> Mask:
    if not work.platform.is_cpu:
        return work.ops_where(lambda kind: _has_fp64_tensor(kind.inputs))
    # On the CPU the work is the ops themselves, and only matmuls and convolutions have a kind.
    events, rows = work.timeline.events, work.work.row
    _, first, which = np.unique(events.inputs[rows], return_index=True, return_inverse=True)
    return np.array([_has_fp64_tensor(events.inputs_of(row)) for row in rows[first].tolist()], bool)[which]


def _has_fp64_tensor(inputs: Inputs) -> bool:
    """A Python number is recorded as a double too, but has no shape."""
    return any(inputs.dtype(at) == "fp64" and inputs.shape(at) for at in range(_TENSOR_ARGUMENTS))


def _product_ns(kind: OpKind, gpu: Gpu) -> float | None:
    if kind.family not in PRODUCTS or kind.flops is None or kind.bytes is None:
        return None
    return cost(Op(kind.bytes / 2, kind.flops, "fp32"), gpu)


def _in_fp32(call: CallNode) -> list[Change]:
    if call.name == "double" and isinstance(call.node.func, ast.Attribute):
        # The new text takes the place of the calls inside this one too.
        code = _DTYPE.sub("torch.float32", re.sub(r"\.double\(\)", ".float()", call.file.code(call.node)))
        return [ReplaceCall(call.file.path, call.end, code)]
    arguments = [("dtype", at, value) for at, value in enumerate(call.node.args)]
    return [
        SetArgument(call.file.path, call.end, name, "torch.float32", at)
        for name, at, value in (*arguments, *((one.arg, None, one.value) for one in call.node.keywords))
        if name and _DTYPE.fullmatch(ast.unparse(value))
    ]
