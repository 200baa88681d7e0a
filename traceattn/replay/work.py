"""The work of the replayed steps, with the shapes and dtypes of its ops."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from traceattn.attention.obstacles import Platform
from traceattn.cost.families import PRODUCTS
from traceattn.cost.kinds import OpKind
from traceattn.cost.times import STREAMING_SHARE_OF_BANDWIDTH
from traceattn.replay.lifetimes import Lifetimes, read_lifetimes, traced_peak_bytes
from traceattn.replay.modelled_memory import model_lifetimes
from traceattn.replay.study import Study
from traceattn.timeline.categories import OPTIMIZER, Category
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.modules import Location
from traceattn.trace.events import Floats, Indexes, Ints, Mask

_STREAMING = (Category.NORM, Category.ELEMENTWISE, Category.COPIES)
_ARGUMENTS_THAT_SIZE_AN_OP = 4


class StepWork:
    """Every array has one entry for each piece of work in the plan. On the CPU, which has no plan, that is all work."""

    def __init__(self, study: Study) -> None:
        self.study, self.timeline, self.peak = study, study.timeline, study.peak
        plan, timeline = study.plan, study.timeline
        self.window = slice(plan.first_work, plan.first_work + len(plan.work)) if plan else slice(0, len(timeline.work))
        self.steps = plan.steps if plan else timeline.steps
        self.work = timeline.work.take(np.arange(self.window.start, self.window.stop))
        self.traced_ns = self.work.duration_ns.astype(float)
        self.category, self.own_category = study.category[self.window], study.own_category[self.window]
        self.phase = study.work_phase[self.window]
        self.call = study.roofline.work_call[self.window]
        self._kind = pick(study.roofline.call_kind, self.call)
        self._kinds_used = np.unique(self._kind[self._kind >= 0]).tolist()
        self._figures: dict[Callable[[OpKind], float | None], Floats] = {}  # by kind; several fixes ask for the same
        self._under_ops: dict[str, Mask] = {}
        self.attention_call = study.attention.work_call[self.window]

    def __len__(self) -> int:
        return len(self.work)

    @cached_property
    def platform(self) -> Platform:
        training = bool(len(self.timeline.autograd.engine))
        return Platform.of(self.timeline.device, self.timeline.trace.header.versions, training=training)

    @property
    def in_model(self) -> Mask:
        """In the forward or the backward pass."""
        return (self.phase != OPTIMIZER) & (self.category != Category.COMMUNICATION)

    def kind_of(self, index: int) -> OpKind | None:
        return self.study.roofline.kinds[self._kind[index]] if self._kind[index] >= 0 else None

    def of_ops(self, figure: Callable[[OpKind], float | None]) -> Floats:
        """A figure of the op that launched each piece of work; NaN where there is none."""
        if figure not in self._figures:
            kinds = self.study.roofline.kinds
            table = np.full(len(kinds) + 1, math.nan)  # the extra entry is for work without an op
            for number in self._kinds_used:
                value = figure(kinds[number])
                table[number] = math.nan if value is None else value
            self._figures[figure] = table
        return self._figures[figure][self._kind]

    def ops_where(self, test: Callable[[OpKind], bool]) -> Mask:
        return self.of_ops(test) == 1

    def kernels_named(self, pattern: str) -> Mask:
        return self.timeline.events.named(self.work.row, pattern)

    def under_op(self, pattern: str) -> Mask:
        """Launched inside an op of such a name, at any depth."""
        if pattern not in self._under_ops:
            self._under_ops[pattern] = self.timeline.ops.named(pattern).outermost().encloses(self.work.place)
        return self._under_ops[pattern]

    @cached_property
    def share_of_call(self) -> Floats:
        """Spreads a time that is worked out for a whole op over the op's kernels."""
        call_ns = pick(self.study.roofline.call_ns, self.call, math.nan)
        return np.divide(self.traced_ns, call_ns, out=np.ones(len(self)), where=call_ns > 0)

    def streaming_ns(self, moved_bytes: Floats) -> Floats:
        """The time of a good memory-bound kernel; NaN on a GPU whose bandwidth is unknown."""
        bytes_per_ns = self.peak.bytes_per_ns if self.peak else None
        return moved_bytes / (bytes_per_ns * STREAMING_SHARE_OF_BANDWIDTH if bytes_per_ns else math.nan)

    @cached_property
    def is_streaming(self) -> Mask:
        """Memory-bound work of the model that stays on the device, also inside unfused attention."""
        in_fused_attention = self.study.attention.work_where(lambda kind: kind.fused)[self.window]
        stays = ~self.kernels_named("HtoD|DtoH|PtoP") & ~self.ops_where(lambda kind: kind.family in PRODUCTS)
        return np.isin(self.own_category, _STREAMING) & self.in_model & stays & ~in_fused_attention

    @cached_property
    def elements(self) -> Floats:
        """Of the largest tensor that the op was given."""
        return self.of_ops(_most_elements)

    @cached_property
    def chain(self) -> Indexes:
        """Numbers the streaming work that belongs together: between the same two other kernels, on tensors of one size.

        A trace does not say which op feeds which, and this stands in for that. Other work has -1.

        matmul | cast  pow  mean  mul | matmul
                 <-- one chain, for each size of tensor -->
        """
        stretch = np.cumsum(~self.is_streaming, dtype=np.int64)
        size = np.unique(np.nan_to_num(self.elements), return_inverse=True)[1]
        return np.where(self.is_streaming, number_alike(stretch, self.phase, size)[1], -1)

    def in_chain_with(self, which: Mask) -> Mask:
        return self.is_streaming & np.isin(self.chain, self.chain[which])

    @cached_property
    def growth(self) -> Ints:
        """For each piece of work, the powers of batch and of length by which it grows. Needs the study's `growths`."""
        assert self.study.growths is not None
        return np.array(self.study.growths.of_work(self.work.place, self.work.launch_ns), int).reshape(-1, 2)

    @cached_property
    def lifetimes(self) -> Lifetimes | None:
        """The blocks of memory of one step. None where the trace has no peak, or neither allocations nor shapes."""
        study, peak_bytes = self.study, traced_peak_bytes(self.study)
        if peak_bytes is None:
            return None
        if study.allocations is not None:
            return read_lifetimes(study.allocations, peak_bytes)
        return model_lifetimes(study, peak_bytes) if study.growths and not self.platform.is_cpu else None

    @cached_property
    def is_gradient(self) -> Mask:
        """For each block of `lifetimes`: a weight's gradient, which outlives the backward pass that makes it."""
        blocks, passes = self.lifetimes, self.study.passes
        assert blocks is not None
        end_ns = np.array([one.end_ns for one in passes.each])[passes.latest_at(blocks.time_ns)]
        return self.timeline.autograd.is_backward(blocks.place) & (blocks.freed_ns > end_ns)

    @cached_property
    def block_growth(self) -> Ints:
        """As `growth`, for each block of `lifetimes`."""
        blocks, growths = self.lifetimes, self.study.growths
        assert blocks is not None and growths is not None
        powers = blocks.growth or growths.of_allocations(
            blocks.place, blocks.time_ns, blocks.size_bytes.astype(np.int64)
        )
        return np.where(self.is_gradient[:, None], 0, np.array(powers, int).reshape(-1, 2))

    def attention_totals(self, amounts: Floats) -> Floats:
        """For each piece of work in an attention call, the sum over that call."""
        return total_by(self.attention_call + 1, amounts, 1)[self.attention_call + 1]

    def ms(self, which: Mask) -> float:
        """Per step, as traced."""
        return float(self.traced_ns[which].sum()) / self.steps / 1e6

    def longest(self, which: Mask) -> int:
        return int(np.argmax(np.where(which, self.traced_ns, -1)))

    def location(self, which: Mask) -> Location:
        return self.study.modules.of_work(np.flatnonzero(which) + self.window.start)


def _most_elements(kind: OpKind) -> float | None:
    shapes = [shape for shape in map(kind.inputs.shape, range(_ARGUMENTS_THAT_SIZE_AN_OP)) if shape]
    return float(max(map(math.prod, shapes))) if shapes else None
