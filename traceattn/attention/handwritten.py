"""Attention written out as a batched matmul, a softmax and another batched matmul."""

import math
import re
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from traceattn.attention.shape import Shape
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.trace.inputs import Inputs

REACH_OPS = 96  # how far from the softmax its matmuls may lie; T5 builds its position bias in between

_SOFTMAX = r"^aten::(_safe_|_masked_|_|special_)?softmax$|^(Scaled\w*|X)Softmax$"
_COMPILED_SOFTMAX = r"^(triton_(per|red)|cpp)_fused(?!\w*log_softmax)\w*_softmax"
_MATMUL = re.compile(r"aten::(matmul|bmm|baddbmm_?|einsum)$")
_SCALING = re.compile(r"aten::(mul|div|true_divide)_?$")
_VIEW = re.compile(
    r"aten::(view|_unsafe_view|view_as|transpose|permute|t|mT|swapaxes|expand|unsqueeze|squeeze|slice|select|narrow"
    r"|flatten|unflatten|as_strided|detach_?|alias|empty\w*|lift_fresh|result_type)$"
)
# Scaling, masking, soft-capping, dropout, and the casts and copies between them.
_GLUE = re.compile(
    r"aten::(mul|div|true_divide|add|sub|rsub|masked_fill|where|tanh|clamp\w*|max|amax|maximum|nan_to_num|dropout"
    r"|native_dropout|to|type_as|_to_copy|contiguous|clone|reshape|cat|tri[lu]|eq|logical_not|bitwise_not)_?$|triton_poi"
)
# Without shapes to follow the scores by, any of these ends the search.
_UNRELATED = re.compile(
    r"aten::(linear|addmm|mm|topk|sort|argmax|\w*norm|conv\w+|gelu|relu_?|silu_?|\w*softmax|\w+_loss)$"
)


class Chain(Struct, frozen=True):
    rows: list[int]  # its ops
    shape: Shape


def find_chains(timeline: Timeline, taken: Spans) -> Iterator[Chain]:
    """`taken` is what is already known to be attention."""
    events, autograd, ops = timeline.events, timeline.autograd, timeline.top_ops
    is_softmax = events.named(ops.row, _SOFTMAX)
    # Without shapes, names still show a compiled forward pass. For training, that would be half an answer.
    if not len(autograd.nodes):
        is_softmax |= events.named(ops.row, _COMPILED_SOFTMAX)
    softmaxes = np.flatnonzero(is_softmax)
    softmaxes = softmaxes[~taken.encloses(ops.start[softmaxes])]
    if len(softmaxes):
        search = _Search(ops, timeline.ops.named(r"^aten::(bmm|baddbmm_?)$"))
        yield from filter(None, map(search.around, softmaxes.tolist()))


class _Search:
    def __init__(self, ops: Spans, products: Spans) -> None:
        self._ops, self._products, self._events = ops, products, ops.events

    def around(self, softmax: int) -> Chain | None:
        scores = self._inputs(softmax).shape(0)
        if 0 < len(scores) < 3 and self._ops.name(softmax).startswith("aten::"):
            return None  # a router's or a classifier's
        before, after = self._walk(softmax, -1, scores), self._walk(softmax, +1, scores)
        if not before or not after:
            return None
        members = [*self._query_scaling(before[-1]), *before, softmax, *after]
        return Chain(self._ops.row[members].tolist(), self._shape(before[-1], after[-1], scores))

    def _inputs(self, index: int) -> Inputs:
        return self._events.inputs_of(self._ops.row[index])

    def _neighbours(self, index: int, direction: int) -> Iterator[tuple[int, str]]:
        lane = self._events.lane[self._ops.row[index]]
        for other in range(index + direction, index + direction * REACH_OPS, direction):
            if not 0 <= other < len(self._ops) or self._events.lane[self._ops.row[other]] != lane:
                return
            yield other, self._ops.name(other)

    def _product(self, index: int) -> tuple[tuple[int, ...], tuple[int, ...], str | None] | None:
        """The operands and dtype of the batched product inside an op. A matmul with a weight folds into a plain mm."""
        inside = int(np.searchsorted(self._products.start, self._ops.start[index]))
        if inside == len(self._products) or self._products.start[inside] >= self._ops.end[index]:
            return None
        # The last of them, as autocast enters the op once more with the cast operands.
        last = int(np.searchsorted(self._products.start, self._ops.end[index])) - 1
        inputs = self._events.inputs_of(self._products.row[last])
        first = 1 if "baddbmm" in self._products.name(last) else 0
        return inputs.shape(first), inputs.shape(first + 1), inputs.dtype(first)

    def _walk(self, softmax: int, direction: int, scores: tuple[int, ...]) -> list[int] | None:
        """The ops that handle the scores, up to the matmul that makes (-1) or consumes (+1) them."""
        members: list[int] = []
        size = math.prod(scores)
        for index, name in self._neighbours(softmax, direction):
            product = self._product(index) if _MATMUL.match(name) else None
            if product and (not scores or _carries(product[0], product[1], direction, size)):
                return [*members, index]
            if re.match(_SOFTMAX, name) or (not scores and (_UNRELATED.match(name) or _MATMUL.match(name))):
                return None
            if _VIEW.match(name) or (_GLUE.match(name) and (not scores or self._touches(index, size))):
                members.append(index)
        return None

    def _touches(self, index: int, size: int) -> bool:
        inputs = self._inputs(index)
        return any(math.prod(inputs.shape(position)) == size for position in range(3))

    def _query_scaling(self, first_matmul: int) -> list[int]:
        for index, name in self._neighbours(first_matmul, -1):
            if not _VIEW.match(name):
                return [index] if _SCALING.match(name) and not self._inputs(index).shape(1) else []
        return []

    def _shape(self, first_matmul: int, second_matmul: int, scores: tuple[int, ...]) -> Shape:
        (q, k, dtype), (probabilities, v, _) = (
            self._product(i) or ((), (), None) for i in (first_matmul, second_matmul)
        )
        if not scores or {len(q), len(k), len(v)} != {3} or 0 in (*q, *k):
            return Shape()
        size = q[0] * q[1] * k[2]
        heads = scores[-3] if len(scores) == 4 and scores[-2:] == (q[1], k[2]) else None
        return Shape(
            batch=q[0] // heads if heads else q[0], heads=heads, q_len=q[1], kv_len=k[2], head_dim=q[2],
            v_head_dim=v[2] if math.prod(probabilities) == size else probabilities[1], dtype=dtype, rank=4,
        )  # fmt: skip


def _carries(left: tuple[int, ...], right: tuple[int, ...], direction: int, size: int) -> bool:
    """Whether a product's result (-1), or one of its operands (+1), is as large as the scores."""
    if len(left) != 3 or len(right) != 3:
        return False
    if direction < 0:
        # An attention sink adds a column to the scores before the softmax.
        return size in (left[0] * left[1] * right[2], left[0] * left[1] * (right[2] + 1))
    return size in (math.prod(left), math.prod(right), left[0] * left[1] * (left[2] + 1))
