"""The costs of matmuls and convolutions. A multiplication with its addition is two FLOPs."""

import math
from itertools import pairwise

from traceattn.cost.operands import Cost, MatmulSize, Operands, Tensor, UnknownCostError, total_bytes
from traceattn.trace.inputs import ELEMENT_BYTES

_DEFAULT_OUTPUT = {"int8": "int32", "fp8": "bf16", "fp4": "bf16"}


def matmul(call: Operands, *, left_at: int = 0, out_dtype_at: int | None = None) -> Cost:
    """Matrices, batches of them, or vectors. An argument before `left_at` is added to the product."""
    left, right = call.tensor(left_at, min_rank=1), call.tensor(left_at + 1, min_rank=1)
    size = _matmul_size(left, right)
    out_dtype = call.dtype_argument(out_dtype_at) or _DEFAULT_OUTPUT.get(left.dtype, left.dtype)
    ignores_addend = left_at > 0 and call.inputs.number(left_at + 2) == 0  # beta=0
    read = [left, right] if ignores_addend else [left, right, *call.tensors(range(left_at))]
    outputs = size.m * size.n * (1 if call.name.startswith("aten::addbmm") else size.batch)  # addbmm sums the batch
    return Cost(left.dtype, 2 * math.prod(size), total_bytes(read), outputs * ELEMENT_BYTES[out_dtype], size)


def _matmul_size(left: Tensor, right: Tensor) -> MatmulSize:
    *batch, m, k = left.shape if len(left.shape) > 1 else (1, *left.shape)
    *_, right_k, n = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    if k != right_k:
        raise UnknownCostError
    values_per_element = 2 if left.dtype == "fp4" else 1
    return MatmulSize(math.prod(batch), m, n, k * values_per_element)


def grouped_matmul(call: Operands, *, offsets_at: int, out_dtype_at: int) -> Cost:
    """The offsets stay on the device, so this takes every row to be used and every expert to be read."""
    left, right = call.tensor(0, min_rank=2), call.tensor(1, min_rank=2)
    size = _matmul_size(left, right)
    outputs = size.batch * size.m * size.n
    if len(left.shape) == len(right.shape) == 2:  # the weights' gradient: the groups split k
        outputs *= call.tensor(offsets_at).elements
    elif len(right.shape) == 2:  # the groups split n
        size, outputs = size._replace(batch=1), size.m * size.n
    out_dtype = call.dtype_argument(out_dtype_at) or _DEFAULT_OUTPUT.get(left.dtype, left.dtype)
    written_bytes = outputs * ELEMENT_BYTES[out_dtype]
    return Cost(left.dtype, 2 * math.prod(size), left.bytes + right.bytes, written_bytes, size, is_estimate=True)


def matmul_template(call: Operands) -> Cost:
    """Inductor's own matmul kernel. A bias may come before the matrices; the output comes last."""
    tensors = call.tensors()
    for left, right in pairwise(tensors[:-1]):
        if len(left.shape) == len(right.shape) > 1 and left.shape[-1] == right.shape[-2]:
            size = _matmul_size(left, right)
            if size.batch * size.m * size.n == tensors[-1].elements:
                return Cost(left.dtype, 2 * math.prod(size), total_bytes(tensors[:-1]), tensors[-1].bytes, size)
    raise UnknownCostError


def convolution(call: Operands) -> Cost:
    image, weight = call.tensor(0, min_rank=3), call.tensor(1, min_rank=3)
    transposed, axes = call.inputs.flag(6), len(image.shape) - 2
    if transposed is None or len(weight.shape) != len(image.shape):
        raise UnknownCostError
    stride, padding, dilation = (call.per_axis(position, axes) for position in (3, 4, 5))
    spans = [spread * (size - 1) + 1 for size, spread in zip(weight.shape[2:], dilation, strict=True)]
    if transposed:
        sides = zip(image.shape[2:], spans, stride, padding, call.per_axis(7, axes), strict=True)
        positions = math.prod((size - 1) * step - 2 * pad + span + extra for size, span, step, pad, extra in sides)
        channels, weight_uses = weight.shape[1] * call.integer(8), math.prod(image.shape[2:])
    else:
        positions = window_positions(image.shape[2:], spans, stride, padding)
        channels, weight_uses = weight.shape[0], positions
    batch = image.shape[0]
    # A stride that is longer than the filter skips pixels.
    pixels_read = min(math.prod(image.shape[2:]), weight_uses * math.prod(weight.shape[2:]))
    read_bytes = min(image.bytes, batch * image.shape[1] * pixels_read * image.element_bytes) + weight.bytes
    written_bytes = batch * channels * positions * image.element_bytes
    return Cost(image.dtype, 2 * batch * weight_uses * weight.elements, read_bytes, written_bytes)


def convolution_backward(call: Operands) -> Cost:
    gradient, image, weight = (call.tensor(position, min_rank=3) for position in range(3))
    transposed, wanted = call.inputs.flag(7), call.inputs.flags(10)
    if transposed is None or len(wanted) != 3:
        raise UnknownCostError
    weight_uses = math.prod((image if transposed else gradient).shape[2:])
    # The gradient of each of the two needs the other, and costs as much as the forward pass.
    passes = [pair for pair, is_wanted in zip([(image, weight), (weight, image)], wanted, strict=False) if is_wanted]
    flops = 2 * image.shape[0] * weight_uses * weight.elements * len(passes)
    read_bytes = gradient.bytes + total_bytes(other for _, other in passes)
    return Cost(gradient.dtype, flops, read_bytes, sum(own.dense_bytes for own, _ in passes))


def window_positions(
    sides: tuple[int, ...], spans: list[int], stride: tuple[int, ...], padding: tuple[int, ...]
) -> int:
    """At how many places a sliding window stops."""
    if 0 in stride:
        raise UnknownCostError
    axes = zip(sides, spans, stride, padding, strict=True)
    return math.prod(max((size + 2 * pad - span) // step + 1, 0) for size, span, step, pad in axes)
