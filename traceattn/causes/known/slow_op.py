"""Ops that are known to be slow, and fallbacks that torch or a library takes without a word."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.trace.events import Mask
from traceattn.trace.inputs import Inputs

NOTABLE_SHARE = 0.05  # of the GPU's work
MANY_SELECTS = 16  # of one tensor; splitting one into queries, keys and values takes three


class SlowOp(NamedTuple):
    find: Callable[[StepWork], Mask]
    what: str  # the subject of "... takes 9 ms"
    title: str
    why_and_remedy: str
    line: str
    left: Spread  # of its time, on the GPU and on the host. Chosen, not measured


def _indexing_backward(work: StepWork) -> Mask:
    return work.under_op("^IndexBackward0$") & work.under_op("^aten::_index_put_impl_$")


def _selects_in_a_loop(work: StepWork) -> Mask:
    """With the engine's additions of their gradients. A loop over attention's heads is cured by `sdpa`."""
    timeline, engine = work.timeline, work.timeline.autograd.engine
    selects = timeline.ops.named("^aten::select_backward$")
    if len(selects) < MANY_SELECTS * timeline.steps or not all(kind.fused for kind in work.study.attention.kinds):
        return np.zeros(len(work), bool)
    is_of_many = np.array([_parts(timeline.events.inputs_of(row)) >= MANY_SELECTS for row in selects.row.tolist()])
    return engine.around(selects.start[is_of_many]).encloses(work.work.place)


def _parts(select_backward: Inputs) -> int:
    """The length of the dimension that was indexed."""
    sizes, dimension = select_backward.numbers(1), int(select_backward.number(2) or 0)
    return sizes[dimension] if -len(sizes) <= dimension < len(sizes) else 0


def _unfolded_convolutions(work: StepWork) -> Mask:
    """With all else that such a call launches, such as a fill of the bias for each sample and channel."""
    calls = work.timeline.ops.named("^aten::convolution").outermost()
    unfolds = work.kernels_named(r"\b(im2col|col2im|vol2col|vol2im)_kernel")
    return calls.around(work.work.place[unfolds]).encloses(work.work.place)


def _delta_rule_in_torch(work: StepWork) -> Mask:
    """The module's own small ops, and not those of the linear layers and the convolution inside it."""
    modules = work.study.modules
    types = [number for number, name in enumerate(modules.types) if name.endswith("GatedDeltaNet")]
    if not types or work.kernels_named("chunk_(gated_delta|fwd|bwd)|fused_recurrent").any():
        return np.zeros(len(work), bool)
    return np.isin(modules.work.type[work.window], types)


SLOW_OPS = (
    SlowOp(
        _indexing_backward,
        "The backward pass of x[index]",
        "Use index_select in place of x[index]",
        "It sorts the indices, and adds up the repeats of each one after another. That of index_select or gather "
        "adds atomically, so its sums vary in their last bits.",
        "x.index_select(0, index.flatten()).unflatten(0, index.shape)  # in place of x[index]",
        Spread(0.3, 0.03, 1),
    ),
    SlowOp(
        _selects_in_a_loop,
        "The backward pass of x[i] in a loop",
        "Use one unbind in place of x[i] in a loop",
        "Each turn makes and adds a gradient of the whole tensor's size. That of unbind stacks the parts once.",
        "for part in x.unbind(dim): ...  # in place of x[i] or x[:, i]",
        Spread(0.1, 0.01, 0.5),
    ),
    SlowOp(
        _unfolded_convolutions,
        "torch's fallback for convolutions",
        "Get cuDNN back for the convolutions",
        "It unfolds each sample in turn, because cuDNN is switched off or was passed over. torch 2.9 does that for "
        "3-D convolutions in 16 bits, where some versions of cuDNN gave wrong results: take a newer torch.",
        "# look for torch.backends.cudnn.enabled = False, or upgrade from torch 2.9",
        Spread(0.2, 0.05, 0.7),
    ),
    SlowOp(
        _delta_rule_in_torch,
        "The gated delta rule in plain torch",
        "Install the kernels for the gated delta rule",
        "transformers falls back to a loop over chunks where the package with the kernels is missing.",
        "pip install flash-linear-attention",
        Spread(0.3, 0.1, 0.8),
    ),
)


@dataclass(frozen=True, kw_only=True)
class SlowWork(WorkMatch):
    op: SlowOp


class SlowOps(Cause[SlowWork]):
    """An op has a faster equivalent, or a library has fallen back to a slow path. Those that are known: the backward
    pass of `x[index]`, that of `x[i]` in a loop, convolutions that unfold their input because cuDNN was passed over,
    and transformers' gated delta rule without its kernels. The finding is about the largest. Its gain is a typical
    share of the op's time, and so has a wide range."""

    name = code = "slow-op"
    is_fix = False

    def detect(self, step: EditableStep) -> list[SlowWork] | Absent:
        work = step.work
        found = [
            SlowWork(work=work, which=which, op=op, is_worth_a_note=False)
            for op in (() if work.platform.is_cpu else SLOW_OPS)
            if (which := op.find(work) & step.remains).any()
            and work.traced_ns[which].sum() >= NOTABLE_SHARE * work.traced_ns.sum()
        ]
        return [max(found, key=lambda one: one.time_ms)] if found else Absent("no known slow op takes long")

    def price(self, match: SlowWork, step: EditableStep) -> None:
        step.scale(match.which, match.op.left)
        step.scale_host(match.which, Spread(match.op.left.likeliest, match.op.left.best, 1))

    def describe(self, match: SlowWork, study: Study) -> Words:
        op, source = match.op, match.location.source
        return Words(
            title=op.title + (f", at {source}" if source else f", which takes {ms(match.time_ms)}"),
            evidence=f"{op.what} takes {match.time_text}{match.place}. {op.why_and_remedy}",
            lines=(op.line,),
            table="ops",
        )
