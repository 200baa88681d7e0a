"""How each tensor and each op of a step grows with the batch and with the length.

A trace has shapes, but no names for their dimensions. So the weights are told first, by the ops that hold them as
such. All other tensors of some size are activations, which grow with the tokens however they are flattened. The
exceptions are what all sequences share, what has one row for each, and the scores, which have the length twice.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from traceattn.attention.finder import Attention
from traceattn.attention.shape import Shape
from traceattn.cost.families import family_of
from traceattn.cost.passes import Batch, Passes
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import pick
from traceattn.timeline.model import Timeline
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds, Rows
from traceattn.trace.inputs import ELEMENT_BYTES, Inputs

Dims = tuple[int, ...]

SHIFT = 1  # a length may be off by this much, as where targets are shifted against the logits
MOST_ROUNDING_BYTES = 2**20  # the CUDA allocator hands out a block whole if splitting it would leave no more than this
_ROUNDING_BYTES = 512
# The argument that holds the weight, or the shape of a new tensor.
_WEIGHT_AT = {"embedding": 0, "linear": 1, "convolution": 1, "mm": 1, "addmm": 2, "_grouped_mm": 1, "_scaled_mm": 1}
_SIZE_AT = {"aten::empty": 0, "aten::empty_strided": 0, "aten::resize_": 1}
_STORING = r"^torch::autograd::AccumulateGrad$"
_OVER_WEIGHTS = r"AccumulateGrad$|^torch(::|\.)distributed|^fsdp::|^aten::_(foreach|fused_adam|fused_sgd|amp)_?"
_SHARDING = r"^FSDP::|^FullyShardedDataParallel\._"
_COMPILED_CAST = re.compile(r"^triton_poi_fused(_+(to_copy|t|permute|transpose))+_\d+$")


class Growth(NamedTuple):
    """The powers of the batch and of the length to which a size is proportional."""

    batch: int = 0
    length: int = 0

    def factor(self, batch: float, length: float) -> float:
        return batch**self.batch * length**self.length


FIXED, PER_SAMPLE, PER_TOKEN = Growth(0, 0), Growth(1, 0), Growth(1, 1)


class Role(IntEnum):
    """Where an op runs, as far as that tells what its tensors are."""

    MODEL = 0
    OVER_WEIGHTS = 1  # the optimizer, storing gradients, sharding
    WEIGHT_CAST = 2  # or else what follows the backward pass: a tensor that may be a weight is one
    UNFUSED_ATTENTION = 3


class Context(NamedTuple):
    batch: Batch
    lengths: frozenset[int]  # an encoder and a decoder have one each
    role: Role = Role.MODEL
    is_backward: bool = False

    def is_length(self, size: int) -> bool:
        return any(abs(size - length) <= SHIFT < size for length in self.lengths)

    def is_tokens(self, size: int) -> bool:
        """Batch and length flattened into one."""
        return size % self.batch.samples == 0 and self.is_length(size // self.batch.samples)


def _most(growths: Iterable[Growth]) -> Growth:
    return Growth(*map(max, zip(FIXED, *growths, strict=True)))


def has_own_length(call: Shape, samples: int) -> bool:
    """False for attention within windows or blocks: a longer sequence has more of those, and not longer ones."""
    return call.is_varlen or call.heads is None or call.batch == samples


class Growths:
    """Needs the batch of every pass."""

    def __init__(self, timeline: Timeline, attention: Attention, passes: Passes) -> None:
        self._timeline, self._attention, self._passes = timeline, attention, passes
        self._weights = {tuple(sorted(shape)) for shape in _weight_shapes(timeline)}
        self._weight_elements = set(map(math.prod, self._weights))
        self._widths = {size for shape in self._weights if len(shape) > 1 for size in shape}
        self._head_dims = {kind.shape.head_dim for kind in attention.kinds}
        self._contexts, self._context_of_pass = self._pass_contexts()

    def is_weight(self, shape: Dims) -> bool:
        """Whether some weight has this shape, or its transpose."""
        return tuple(sorted(shape)) in self._weights

    def of_work(self, places: Ints, time_ns: Nanoseconds) -> list[Growth]:
        """Of the op that launched each piece of work."""
        return self._each(places, time_ns, np.zeros(len(places), np.int64))

    def of_allocations(self, places: Ints, time_ns: Nanoseconds, size_bytes: Ints) -> list[Growth]:
        return self._each(places, time_ns, size_bytes)

    def of_shapes(self, places: Ints, time_ns: Nanoseconds, tensors: Sequence[tuple[Dims, str]]) -> list[Growth]:
        """Of tensors that ops at these places work on."""
        role = self._roles(places, self._passes.at(time_ns)).tolist()
        context = self._context_of_pass[self._passes.latest_at(time_ns)].tolist()
        keys = list(zip(tensors, context, role, strict=True))
        known = {
            (tensor, context, role): self.of_tensor(*tensor, self._contexts[context]._replace(role=Role(role)))
            for tensor, context, role in set(keys)
        }
        return [known[key] for key in keys]

    def _each(self, places: Ints, time_ns: Nanoseconds, size_bytes: Ints) -> list[Growth]:
        timeline, ops = self._timeline, self._timeline.ops
        events, op = timeline.events, ops.innermost(places)
        in_pass = self._passes.at(time_ns)
        role, is_backward = self._roles(places, in_pass), timeline.autograd.is_backward(places)
        context = self._context_of_pass[self._passes.latest_at(time_ns)]
        row, parent_row = pick(ops.row, op), pick(ops.row, pick(ops.parent, op))
        of_ops = [pick(column, rows) for rows in (row, parent_row) for column in (events.name, events.inputs)]
        size = np.unique(size_bytes, return_inverse=True)[1]
        first, group = number_alike(*of_ops, context, role, is_backward.astype(int), size)
        growths = [
            self._of_op(
                int(op[at]),
                int(size_bytes[at]),
                self._contexts[context[at]]._replace(role=Role(role[at]), is_backward=bool(is_backward[at])),
            )
            for at in first.tolist()
        ]
        return [growths[number] for number in group.tolist()]

    def _pass_contexts(self) -> tuple[list[Context], Indexes]:
        attention, passes = self._attention, self._passes
        calls = np.flatnonzero(attention.call_main >= 0)
        in_pass = passes.at(self._timeline.work.launch_ns[attention.call_main[calls]])
        batches = [one.batch or passes.batches[0] for one in passes.each]
        lengths: list[set[int]] = [{round(batch.length)} if batch.length else set() for batch in batches]
        for number, kind in set(zip(in_pass.tolist(), attention.call_kind[calls].tolist(), strict=True)):
            shape = attention.kinds[kind].shape
            if number >= 0 and lengths[number] and has_own_length(shape, batches[number].samples):
                lengths[number] |= {size for size in (shape.q_len, shape.kv_len) if size}
        contexts = [Context(batch, frozenset(found)) for batch, found in zip(batches, lengths, strict=True)]
        numbers = {context: number for number, context in enumerate(dict.fromkeys(contexts))}
        return list(numbers), np.array([numbers[context] for context in contexts])

    def _roles(self, places: Ints, in_pass: Indexes) -> Ints:
        timeline, attention = self._timeline, self._attention
        over_weights = timeline.ops.named(_OVER_WEIGHTS).encloses(places)
        over_weights |= timeline.annotations.named(_SHARDING).encloses(places)
        # Lightning runs the passes inside `Optimizer.step`.
        over_weights |= timeline.annotations.named(OPTIMIZER_STEP).encloses(places) & (in_pass < 0)
        unfused_rows = attention.host_rows[attention.calls_where(lambda kind: not kind.fused)[attention.host_call]]
        return np.select(
            [over_weights, timeline.places.spans(unfused_rows).encloses(places), self._casts_weight(places)],
            [Role.OVER_WEIGHTS, Role.UNFUSED_ATTENTION, Role.WEIGHT_CAST],
            np.where(in_pass < 0, Role.WEIGHT_CAST, Role.MODEL),
        )

    def _casts_weight(self, places: Ints) -> Mask:
        """Inside a cast, or its backward op, of another tensor than the input of the linear layer around it."""
        timeline, events = self._timeline, self._timeline.events
        forward = timeline.autograd.forward_place(places)
        cast = timeline.ops.named("^aten::_to_copy$").row_at(forward)
        linear = timeline.ops.named("^aten::linear$").outermost().row_at(forward)
        first, pair = number_alike(pick(events.inputs, cast), pick(events.inputs, linear))
        is_of_weight = [
            min(cast[at], linear[at]) >= 0
            and events.inputs_of(cast[at]).shape(0) != events.inputs_of(linear[at]).shape(0)
            for at in first.tolist()
        ]
        return np.array(is_of_weight, bool)[pair]

    def _of_op(self, op: int, size_bytes: int, context: Context) -> Growth:
        """Of an op's work; or with `size_bytes`, of a tensor that it allocates."""
        if context.role == Role.OVER_WEIGHTS:
            return FIXED
        ops = self._timeline.ops
        while op >= 0:
            name, inputs = ops.name(op), self._timeline.events.inputs_of(ops.row[op])
            if _COMPILED_CAST.search(name):
                context = context._replace(role=Role.WEIGHT_CAST)
            if (growth := self._of_call(name, inputs, size_bytes, context)) is not None:
                return growth
            op = int(ops.parent[op])
        return FIXED if context.role == Role.WEIGHT_CAST else PER_TOKEN

    def _of_call(self, name: str, inputs: Inputs, size_bytes: int, context: Context) -> Growth | None:
        """None where the op around it must say."""
        if name in _SIZE_AT:
            shape = inputs.numbers(_SIZE_AT[name])
            is_workspace = len(shape) == 1 and not self.is_weight(shape) and not context.is_length(shape[0])
            return None if is_workspace else self.of_tensor(shape, None, context)
        tensors = list(_tensors(inputs))
        if not tensors:
            return None
        if family_of(name) == "matmul" and (result := self._of_product(name, inputs, context)) is not None:
            return result if size_bytes else _most([result, *(self.of_tensor(*one, context) for one in tensors)])
        if alike := [one for one in tensors if _has_bytes(*one, size_bytes)]:
            return _most(self.of_tensor(*one, context) for one in alike)
        if family_of(name) == "elementwise":
            with suppress(ValueError):  # the result of broadcasting may be larger than any argument
                tensors.append((np.broadcast_shapes(*(shape for shape, _ in tensors)), tensors[0][1]))
        growth = _most(self.of_tensor(*one, context) for one in tensors)
        is_fused_attention = "attention" in name and context.role != Role.UNFUSED_ATTENTION
        return growth._replace(length=min(growth.length, 1)) if size_bytes and is_fused_attention else growth

    def _of_product(self, name: str, inputs: Inputs, context: Context) -> Growth | None:
        """Of a matmul's result."""
        at = 1 if "add" in name else 0
        left, right = inputs.shape(at), inputs.shape(at + 1)
        if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
            return None
        result = (*left[:-1], right[-1])
        # A weight's gradient sums over the tokens, for which its left operand is transposed.
        if context.is_backward and self.is_weight(result) and inputs.stride(at)[-2:-1] == (1,):
            return FIXED
        return self.of_tensor(result, inputs.dtype(at), context)

    def of_tensor(self, shape: Dims, dtype: str | None, context: Context) -> Growth:
        samples, elements = context.batch.samples, math.prod(shape)
        if elements <= 1:
            return FIXED
        is_whole = dtype is not None and ("int" in dtype or dtype == "bool")
        has_tokens = any(map(context.is_tokens, shape))
        if len(shape) == 1:
            if self.is_weight(shape) and not is_whole:
                return FIXED
            if has_tokens or (is_whole and elements > samples and not context.is_length(elements)):
                return PER_TOKEN
            return Growth(elements == samples, context.is_length(elements))
        if self.is_weight(shape) and not is_whole:
            could_be_activation = has_tokens or (not context.lengths and shape[0] == samples and len(shape) == 2)
            if context.role == Role.WEIGHT_CAST or not could_be_activation:
                return FIXED
        if self._is_scores(shape, is_whole, context):
            leading = shape[:-2] if context.is_length(shape[-2]) else shape[:-1]
            return Growth(_holds_batch(leading, samples), 2)
        if has_tokens:
            return PER_TOKEN
        if (at := next((at for at, size in enumerate(shape) if context.is_length(size)), None)) is not None:
            others = (*shape[:at], *shape[at + 1 :])
            return Growth(_holds_batch(others[:-1] or others, samples), 1)
        if elements // shape[-1] == samples > 1:
            return PER_SAMPLE
        if context.batch.is_images and not _holds_batch(shape[:-1], samples):
            return FIXED
        is_reshaped_weight = elements in self._weight_elements and (shape[0] != samples or samples == 1)
        return FIXED if is_reshaped_weight and not context.batch.is_images else PER_TOKEN

    def _is_scores(self, shape: Dims, is_whole: bool, context: Context) -> bool:
        """Scores or a mask over them. A width or a head dim that equals the length makes other tensors look so."""
        rows, columns = shape[-2:]
        if not context.is_length(columns):
            return False
        is_width, is_head_dim = columns in self._widths or rows in self._widths, columns in self._head_dims
        if not context.is_length(rows):  # the rows of all heads may be flattened
            tokens = context.batch.samples * columns
            return len(shape) == 2 and rows > tokens and rows % tokens == 0 and not (is_width or is_head_dim)
        if context.batch.samples == rows and len(shape) == 2:
            return False
        if is_whole or context.role == Role.UNFUSED_ATTENTION:
            return True
        if len(shape) >= 4:
            return shape[-3] == 1 or not is_head_dim
        could_be_hidden_states = len(shape) == 2 or shape[0] in (1, context.batch.samples)
        return not (is_width if could_be_hidden_states else is_head_dim)


def _holds_batch(sizes: Dims, samples: int) -> bool:
    """What all sequences share has a first dimension of 1, or none that the batch could be folded into."""
    return samples == 1 or samples in sizes or (sizes[:1] != (1,) and any(size % samples == 0 for size in sizes))


def _tensors(inputs: Inputs) -> Iterator[tuple[Dims, str | None]]:
    for position in range(len(inputs.dims)):
        dtype = inputs.dtype(position)
        if dtype == "TensorList":
            yield from ((shape, None) for shape in inputs.shapes(position))
        elif inputs.has_dims(position) and (shape := inputs.shape(position)) and 0 not in shape:
            yield shape, dtype


def _has_bytes(shape: Dims, dtype: str | None, size_bytes: int) -> bool:
    dense_bytes = math.prod(shape) * ELEMENT_BYTES.get(dtype or "", 0)
    rounding_bytes = MOST_ROUNDING_BYTES if dense_bytes > MOST_ROUNDING_BYTES else _ROUNDING_BYTES
    return dense_bytes > 0 and 0 <= size_bytes - dense_bytes <= rounding_bytes


def _weight_shapes(timeline: Timeline) -> Iterator[Dims]:
    """Those that get a gradient, and the frozen ones, which only their layers show."""
    events, ops = timeline.events, timeline.ops
    for row in _distinct(timeline, ops.named(_STORING).row):
        yield events.inputs_of(row).shape(0)
    layers = ops.named(f"^aten::({'|'.join(_WEIGHT_AT)})$")
    for row in _distinct(timeline, layers.row[~timeline.autograd.is_backward(layers.start)]):
        yield events.inputs_of(row).shape(_WEIGHT_AT[events.name_of(row).removeprefix("aten::")])


def _distinct(timeline: Timeline, rows: Rows) -> list[int]:
    return rows[number_alike(timeline.events.name[rows], timeline.events.inputs[rows])[0]].tolist()
