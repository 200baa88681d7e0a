"""Unfused attention inside torch.compile, found by the shape of its scores.

Inductor keeps the batched matmuls as ops and fuses all between them into Triton kernels, whose inputs include their
outputs. A call is a matmul whose result a softmax kernel takes, and every op that reads or writes a tensor of that
shape belongs to it:

    forward   bmm (makes the scores)   softmax kernel   bmm (uses them)
    backward  bmm (dV, uses)   bmm (dP, makes)   softmax_backward kernel   bmm (dQ, uses)   bmm (dK, uses)
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Indexes, Mask

Dims = tuple[int, ...]

MOST_PADDING = 7  # Inductor pads a matmul's sizes up to a multiple of 8, and an attention sink adds one key

_SOFTMAX = r"^triton_\w*(?<!log_)softmax"
_PRODUCT = r"^aten::(bmm|baddbmm)$|^triton_tem_\w*bmm"
_GRAPH_OP = rf"{_PRODUCT}|^triton_|^aten::(native_dropout|bernoulli_)"
# Inductor names a kernel after its ops. This one has `arange(keys) <= arange(queries)`, and no `>` of a window.
_COMPARES_POSITIONS = r"^triton_poi_(?=\w*_arange_)(?!\w*_gt_)\w*_le_"
_PROJECTION = r"^aten::(add)?mm$"


class Scores(NamedTuple):
    batch: int  # with the heads
    q_len: int
    kv_len: int

    def has_dims(self, dims: Dims) -> bool:
        """Whether a tensor has this shape, perhaps padded or transposed."""
        if len(dims) < 3 or math.prod(dims[:-2]) != self.batch:
            return False
        return any(
            abs(rows - self.q_len) <= MOST_PADDING and abs(columns - self.kv_len) <= MOST_PADDING
            for rows, columns in (dims[-2:], dims[:-3:-1])
        )

    def has_elements(self, dims: Dims) -> bool:
        """As `has_dims`, or regrouped, as with grouped heads. Other tensors can be so by chance."""
        regrouped = len(dims) >= 2 and dims[-1] == self.kv_len and math.prod(dims) == math.prod(self)
        return regrouped or self.has_dims(dims)


@dataclass(frozen=True, eq=False)
class GraphOp:
    """What the ops of one name and one set of inputs do."""

    name: str
    tensors: tuple[Dims, ...]
    dtype: str | None  # of the first operand
    is_softmax: bool
    operands: tuple[Dims, ...] = ()  # of a product
    result: Scores | None = None  # of a product

    def uses(self, scores: Scores) -> bool:
        return any(map(scores.has_elements, self.operands))

    def touches(self, scores: Scores) -> bool:
        return any(map(scores.has_elements, self.tensors))


@dataclass
class CompiledCall:
    phase: Phase
    is_math: bool  # SDPA's math backend, and not the model's own code
    shape: Shape
    rows: list[int] = field(default_factory=list)  # its ops
    forward: int | None = None  # among the compiled calls, one of the same shape whose gradient it computes


@dataclass(frozen=True)
class _Core:
    """A product that makes scores, their softmax, and the first product that uses them. Positions are in the ops."""

    scores: Scores
    maker: int
    softmax: int
    user: int
    phase: Phase


def find_compiled(timeline: Timeline, taken: Spans) -> list[CompiledCall]:
    """`taken` is what is already known to be attention."""
    events, top_ops = timeline.events, timeline.top_ops
    if not events.named(top_ops.row, _SOFTMAX).any():
        return []
    ops = top_ops.take(events.named(top_ops.row, _GRAPH_OP) & ~taken.encloses(top_ops.start))
    graph = _Graph(timeline, ops)
    cores = list(graph.cores())
    calls = [graph.call_of(core) for core in cores]
    owner = graph.owners(cores)
    for position in np.flatnonzero(owner >= 0).tolist():
        calls[owner[position]].rows.append(int(ops.row[position]))
    _link_to_forward(cores, calls)
    return calls


def _link_to_forward(cores: list[_Core], calls: list[CompiledCall]) -> None:
    """One node runs a graph's whole backward pass, so only the sizes can pair it with the forward pass."""
    forwards = {core.scores: number for number, core in enumerate(cores) if core.phase == "forward"}
    for core, call in zip(cores, calls, strict=True):
        if core.phase == "backward":
            padded_otherwise = (number for scores, number in forwards.items() if scores.has_dims(core.scores))
            call.forward = forwards[core.scores] if core.scores in forwards else next(padded_otherwise, None)


class _Graph:
    """The ops that compiled graphs ran, thread by thread and in order."""

    def __init__(self, timeline: Timeline, ops: Spans) -> None:
        self._timeline, self._ops, events = timeline, ops, timeline.events
        pair = events.name[ops.row].astype(np.int64) * len(events.input_texts) + events.inputs[ops.row]
        _, first, self._kind = np.unique(pair, return_index=True, return_inverse=True)
        self._kinds = [self._read(row) for row in ops.row[first].tolist()]
        # Each step's forward pass is a stretch of its own, and so is its backward pass.
        step = timeline.host_steps.step_of(events.start_ns[ops.row])
        self._in_backward = timeline.autograd.is_backward(ops.start)
        columns = np.array([step, events.lane[ops.row], self._in_backward])
        self._stretch = np.cumsum(np.diff(columns, prepend=columns[:, :1]).any(axis=0))
        self._projections = timeline.top_ops.named(_PROJECTION)

    def _read(self, row: int) -> GraphOp:
        name, inputs = self._timeline.events.name_of(row), self._timeline.events.inputs_of(row)
        slots = [slot for slot in range(len(inputs.dims)) if inputs.shape(slot) and 0 not in inputs.shape(slot)]
        tensors, is_softmax = tuple(map(inputs.shape, slots)), re.search(_SOFTMAX, name) is not None
        if not re.search(_PRODUCT, name):
            return GraphOp(name, tensors, None, is_softmax)
        # Only compiled code passes the result as an argument. baddbmm's first is what it adds.
        first = 1 if name == "aten::baddbmm" else 0
        if len(tensors) < first + 3 or len(tensors[-1]) < 3:
            return GraphOp(name, (), None, is_softmax=False)
        result = Scores(math.prod(tensors[-1][:-2]), *tensors[-1][-2:])
        return GraphOp(name, tensors, inputs.dtype(slots[first]), False, tensors[first : first + 2], result)

    def _op(self, position: int) -> GraphOp:
        return self._kinds[self._kind[position]]

    def cores(self) -> Iterator[_Core]:
        relevant = np.array([op.is_softmax or op.result is not None for op in self._kinds], bool)[self._kind]
        for stretch in np.unique(self._stretch[relevant]).tolist():
            cores = list(self._cores_among(np.flatnonzero(relevant & (self._stretch == stretch)).tolist()))
            differentiated = [core.scores for core in cores if core.phase == "backward"]
            for core in cores:
                # A backward pass may redo just the softmax. That is no second forward call, which has a gradient.
                is_gradient = self._in_backward[core.maker] and not any(map(core.scores.has_dims, differentiated))
                yield replace(core, phase="backward") if is_gradient else core

    def _cores_among(self, positions: list[int]) -> Iterator[_Core]:
        made: dict[Scores, int] = {}  # results that no softmax has taken yet, by the latest product to make one
        normalised: list[tuple[Scores, int, int]] = []  # scores, maker and softmax, until a product uses them
        for position in positions:
            op = self._op(position)
            if op.result is None:
                if scores := next((one for one in reversed(made) if _touches(op, one)), None):
                    normalised.append((scores, made.pop(scores), position))
            elif waiting := next((entry for entry in normalised if _uses(op, entry[0])), None):
                normalised.remove(waiting)
                scores, _, softmax = waiting
                yield _Core(
                    *waiting, position, "backward" if "softmax_backward" in self._op(softmax).name else "forward"
                )
                made = {scores: made[scores]} if scores in made else {}
            else:
                made.pop(op.result, None)
                made[op.result] = position

    def owners(self, cores: list[_Core]) -> Indexes:
        """For each op, the core to which it belongs, or -1."""
        owner = np.full(len(self._ops), -1)
        groups = defaultdict(list)
        for number, core in enumerate(cores):
            between = range(core.maker, core.user + 1)
            owner[[one for one in between if owner[one] < 0 and _touches(self._op(one), core.scores)]] = number
            groups[self._stretch[core.maker], core.scores].append(number)
        for number, core in enumerate(cores):  # two calls of one shape can be interleaved
            owner[[core.maker, core.softmax, core.user]] = number
        for (stretch, scores), numbers in groups.items():
            # What is left in a backward pass is gradients, and not the work of a recomputed forward call.
            numbers = [number for number in numbers if cores[number].phase == "backward"] or numbers
            outliers = self._outliers(stretch, scores, [cores[number] for number in numbers], owner < 0)
            softmaxes = np.array([cores[number].softmax for number in numbers])
            owner[outliers] = np.array(numbers)[np.abs(outliers[:, None] - softmaxes).argmin(axis=1)]
        return owner

    def _outliers(self, stretch: int, scores: Scores, cores: list[_Core], free: Mask) -> Indexes:
        """Ops outside the cores that handle the scores: the other gradients, dropout's mask, a bias's gradient."""
        positions = np.flatnonzero(free & (self._stretch == stretch))
        # With as many keys as the head dim, q, k and v have the shape of the scores too.
        maker = self._op(cores[0].maker)
        is_ambiguous = any(map(scores.has_dims, maker.operands))
        is_backward = cores[0].phase == "backward"

        def belongs(op: GraphOp) -> bool:
            if op.result is not None:
                return is_backward and (_uses(op, scores) or scores.has_dims(op.result))
            return _touches(op, scores) if op.is_softmax else not is_ambiguous and any(map(scores.has_dims, op.tensors))

        kinds = np.unique(self._kind[positions]).tolist()
        return positions[np.isin(self._kind[positions], [kind for kind in kinds if belongs(self._kinds[kind])])]

    def call_of(self, core: _Core) -> CompiledCall:
        maker, softmax, user = map(self._op, (core.maker, core.softmax, core.user))
        is_math = "safe_softmax" in softmax.name
        dtype = maker.dtype
        if is_math and dtype == "fp32":  # the math backend casts up whatever the projections gave it
            dtype = self._projected_dtype(core.maker) or dtype
        return CompiledCall(core.phase, is_math, _shape(core.scores, maker, softmax, user, dtype))

    def _projected_dtype(self, position: int) -> str | None:
        latest = int(np.searchsorted(self._projections.start, self._ops.start[position])) - 1
        return self._timeline.events.inputs_of(self._projections.row[latest]).dtype(1) if latest >= 0 else None


_touches = lru_cache(maxsize=4096)(GraphOp.touches)
_uses = lru_cache(maxsize=4096)(GraphOp.uses)


@lru_cache(maxsize=1024)
def _shape(scores: Scores, maker: GraphOp, softmax: GraphOp, user: GraphOp, dtype: str | None) -> Shape:
    """The products give the sizes after padding and with the heads in the batch. The softmax has the model's own."""
    held = [dims for dims in softmax.tensors if scores.has_elements(dims) and len(dims) >= 3]
    row_sums = [dims for dims in softmax.tensors if dims[-1] == 1 and scores.has_dims((*dims[:-1], scores.kv_len))]
    *leading, q_len, kv_len = min(held, key=lambda dims: (math.prod(dims), len(dims) < 4), default=scores)
    if row_sums and row_sums[0][-2] < q_len:
        q_len, kv_len = row_sums[0][-2], row_sums[0][-2] if kv_len == q_len else kv_len
    batch = math.prod(leading)
    heads = next((dims[-3] for dims in held + row_sums if len(dims) >= 4 and math.prod(dims[:-2]) == batch), None)
    values = user.operands[1] if scores.has_elements(user.operands[0]) else user.operands[0]
    return Shape(
        batch=batch // heads if heads else batch, heads=heads, q_len=q_len, kv_len=kv_len,
        head_dim=_head_dim(maker.operands[0], scores.q_len), v_head_dim=_head_dim(values, scores.kv_len),
        dtype=dtype, rank=4,
    )  # fmt: skip


def _head_dim(operand: Dims, length: int) -> int | None:
    """Of the last two sizes, the one that is not the length. Backward multiplies some operands transposed."""
    return max(reversed(operand[-2:]), key=lambda size: abs(size - length)) if len(operand) >= 3 else None


def builds_causal_mask(timeline: Timeline, mask: Dims) -> bool:
    """Whether a compiled kernel fills a tensor of these dims by comparing positions, as a causal mask is made."""
    rows = timeline.top_ops.named(_COMPARES_POSITIONS).row
    _, distinct = np.unique(timeline.events.inputs[rows], return_index=True)
    for inputs in map(timeline.events.inputs_of, rows[distinct].tolist()):
        if any(
            inputs.shape(slot)[-2:] == mask[-2:] and len(inputs.shape(slot)) == 4 for slot in range(len(inputs.dims))
        ):
            return True
    return False
