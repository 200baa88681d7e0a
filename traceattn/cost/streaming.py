"""The costs of ops that pass over their tensors once: elementwise ops, copies, reductions, norms and pooling.

Their FLOPs are nominal, one for each arithmetic step on an element. Memory limits them long before arithmetic does.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest

from traceattn.cost.operands import INDEX_BYTES, Cost, Operands, Tensor, UnknownCostError, total_bytes
from traceattn.cost.products import window_positions
from traceattn.trace.inputs import ELEMENT_BYTES

_PROMOTION_ORDER = (
    "bool", "uint8", "int8", "int16", "int32", "int64", "fp8", "fp16", "bf16", "fp32", "fp64", "complex64", "complex128"
)  # fmt: skip
_PROMOTION_RANK = {dtype: rank for rank, dtype in enumerate(_PROMOTION_ORDER)}


def _promoted(tensors: Sequence[Tensor]) -> str:
    """The dtype of a result. A tensor without dimensions does not widen one that has some."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.shape} or {tensors[0].dtype}
    if {"fp16", "bf16"} <= dtypes:
        dtypes.add("fp32")
    return max(sorted(dtypes), key=lambda dtype: _PROMOTION_RANK.get(dtype, 0))


def _broadcast_elements(tensors: Sequence[Tensor]) -> int:
    axes = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(0 if 0 in sizes else max(sizes) for sizes in axes)


def pointwise(call: Operands, *, operands: int, result: str | None = None, outputs: int = 1) -> Cost:
    """Only the first `operands` arguments are read: a tensor after them is the `out=` argument."""
    tensors = call.tensors(range(operands))
    if not tensors:
        raise UnknownCostError
    dtype, elements = _promoted(tensors), _broadcast_elements(tensors)
    written_dtype = tensors[0].dtype if call.in_place else result or dtype
    return Cost(dtype, elements, total_bytes(tensors), outputs * elements * ELEMENT_BYTES[written_dtype])


def masked_fill(call: Operands) -> Cost:
    """In place, only the masked elements must be written. Torch's kernel passes over them all."""
    target = call.tensor(0)
    return Cost(target.dtype, 0, target.bytes + call.tensor(1).bytes, target.dense_bytes)


def fill(call: Operands) -> Cost:
    target = call.tensor(0)
    return Cost(target.dtype, 0, 0, target.bytes)


def arange(call: Operands) -> Cost:
    """Its output is recorded before it is given a size."""
    start, stop, step = (call.inputs.number(position) for position in range(3))
    if start is None or stop is None or not step:
        raise UnknownCostError
    output = call.tensor(3)
    return Cost(output.dtype, 0, 0, max((stop - start) / step, 0) * output.element_bytes)


def dropout(call: Operands) -> Cost:
    source = call.tensor(0)
    return Cost(source.dtype, source.elements, source.bytes, source.dense_bytes + source.elements)  # and a bool mask


def gated(call: Operands) -> Cost:
    source = call.tensor(0)
    return Cost(source.dtype, source.elements, source.bytes, source.dense_bytes / 2)


def copy(call: Operands) -> Cost:
    target = call.tensor(0)
    return Cost(target.dtype, 0, call.tensor(1).bytes, target.bytes)


def rearrange(call: Operands) -> Cost:
    """The output holds the same elements as the input, or a border more."""
    source = call.tensor(0)
    return Cost(source.dtype, 0, source.bytes, source.dense_bytes)


def concatenate(call: Operands) -> Cost:
    shapes = call.inputs.shapes(0)
    if not shapes or call.kernels.list_dtype is None:
        raise UnknownCostError
    size_bytes = sum(map(math.prod, shapes)) * ELEMENT_BYTES[call.kernels.list_dtype]
    strides = call.inputs.list_strides(0)
    has_expanded = any(0 in stride for stride in strides)
    return Cost(call.kernels.list_dtype, 0, size_bytes, size_bytes, is_estimate=has_expanded)


def reduction(call: Operands, *, axes_at: int = 1, values: int = 1, indexes: int = 0) -> Cost:
    """Each output position gets `values` numbers and `indexes` positions. With no axes named, there is one."""
    source = call.tensor(0)
    rank = len(source.shape)
    axes = {axis % rank for axis in call.inputs.signed_numbers(axes_at) if -rank <= axis < rank}
    outputs = math.prod(size for axis, size in enumerate(source.shape) if axis not in axes) if axes else 1
    written_bytes = outputs * (values * source.element_bytes + indexes * INDEX_BYTES)
    return Cost(source.dtype, source.elements, source.bytes, written_bytes)


def sort(call: Operands) -> Cost:
    source = call.tensor(0)
    return Cost(source.dtype, None, source.bytes, source.dense_bytes + source.elements * INDEX_BYTES)


def top_k(call: Operands) -> Cost:
    source = call.tensor(0, min_rank=1)
    rows = source.elements // max(source.shape[call.axis(2, source)], 1)
    return Cost(source.dtype, None, source.bytes, rows * call.integer(1) * (source.element_bytes + INDEX_BYTES))


def summarise(call: Operands, *, reads: tuple[int, ...]) -> Cost:
    """The output is small, or its size depends on the data, so only the reading is counted."""
    source = call.tensor(0)
    return Cost(source.dtype, source.elements, total_bytes(call.tensors(reads)), 0, is_estimate=True)


def like(call: Operands, *, output_at: int, reads: tuple[int, ...], flops_per_element: int = 1) -> Cost:
    """Reads the arguments at `reads`, and writes one tensor like the argument at `output_at`."""
    output = call.tensor(output_at)
    read_bytes = total_bytes(call.tensors(reads))
    return Cost(output.dtype, flops_per_element * output.elements, read_bytes, output.dense_bytes)


def softmax(call: Operands) -> Cost:
    source = call.tensor(0)
    out_dtype = "fp32" if call.inputs.flag(2) else source.dtype  # half_to_float
    return Cost(source.dtype, 5 * source.elements, source.bytes, source.elements * ELEMENT_BYTES[out_dtype])


def softmax_backward(call: Operands) -> Cost:
    gradient, output = call.tensor(0), call.tensor(1)
    written_bytes = output.elements * ELEMENT_BYTES[call.dtype_argument(3) or output.dtype]
    return Cost(output.dtype, 4 * output.elements, gradient.bytes + output.bytes, written_bytes)


def picked_loss(call: Operands, *, scores_at: int) -> Cost:
    """`nll_loss` touches one score for each target. Backward's zeros are written by an op of their own."""
    scores, targets = call.tensor(scores_at), call.tensor(scores_at + 1)
    picked_bytes = targets.elements * scores.element_bytes
    if scores_at == 0:
        return Cost(scores.dtype, targets.elements, targets.bytes + picked_bytes, scores.element_bytes)
    return Cost(scores.dtype, targets.elements, targets.bytes, picked_bytes)


def pool(call: Operands, *, axes: int, keeps_indexes: bool) -> Cost:
    source = call.tensor(0, min_rank=axes)
    window = call.per_axis(1, axes)
    stride = call.per_axis(2, axes) if call.inputs.numbers(2) else window
    positions = window_positions(source.shape[-axes:], list(window), stride, call.per_axis(3, axes))
    outputs = math.prod(source.shape[:-axes]) * positions
    written_bytes = outputs * (source.element_bytes + (INDEX_BYTES if keeps_indexes else 0))
    return Cost(source.dtype, outputs * math.prod(window), source.bytes, written_bytes)


def resize(call: Operands) -> Cost:
    """Upsampling and adaptive pooling, which are told the sides of their output."""
    source, sides = call.tensor(0), call.inputs.numbers(1)
    if not 0 < len(sides) <= len(source.shape):
        raise UnknownCostError
    outputs = math.prod(source.shape[: -len(sides)]) * math.prod(sides)
    return Cost(source.dtype, max(outputs, source.elements), source.bytes, outputs * source.element_bytes)


def resize_backward(call: Operands) -> Cost:
    gradient, input_shape = call.tensor(0), call.inputs.numbers(2)
    if not input_shape:
        raise UnknownCostError
    return Cost(gradient.dtype, gradient.elements, gradient.bytes, math.prod(input_shape) * gradient.element_bytes)
