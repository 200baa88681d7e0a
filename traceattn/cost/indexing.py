"""The costs of gathers, scatters and embeddings, which touch only the elements that they index.

The indexes stay on the device. They are taken to differ until they cover the table, so the bytes are estimates.
"""

from traceattn.cost.kernels import Trait
from traceattn.cost.operands import Cost, Operands, Tensor, UnknownCostError

ELEMENTS_PER_BLOCK = 128 * 4  # the threads, and the elements for each, in the name of `index_elementwise_kernel`


def _picked_from(table: Tensor, index: Tensor, elements: int) -> Cost:
    picked_bytes = elements * table.element_bytes
    return Cost(table.dtype, 0, index.bytes + min(picked_bytes, table.bytes), picked_bytes, is_estimate=True)


def _slice_elements(table: Tensor, axis: int) -> int:
    return table.elements // table.shape[axis] if table.elements else 0


def gather(call: Operands) -> Cost:
    index = call.tensor(2)
    return _picked_from(call.tensor(0), index, index.elements)


def index_select(call: Operands) -> Cost:
    table, index = call.tensor(0), call.tensor(2)
    return _picked_from(table, index, index.elements * _slice_elements(table, call.axis(1, table)))


def index_by_tensors(call: Operands) -> Cost:
    """`x[index]`. The list of indexes is not recorded, so the kernel's grid tells how much is picked."""
    table, kernels = call.tensor(0, min_rank=1), call.kernels
    if not kernels.blocks:
        raise UnknownCostError
    per_block = _slice_elements(table, 0) if Trait.PICKS_ROWS in kernels.traits else ELEMENTS_PER_BLOCK
    picked_bytes = kernels.blocks * per_block * table.element_bytes
    return Cost(table.dtype, 0, min(picked_bytes, table.bytes), picked_bytes, is_estimate=True)


def embedding_bag(call: Operands) -> Cost:
    table, index, offsets = call.tensor(0, min_rank=2), call.tensor(1), call.tensor(2)
    row = _slice_elements(table, 0)
    cost = _picked_from(table, index, index.elements * row)
    return cost._replace(flops=index.elements * row, written_bytes=offsets.elements * row * table.element_bytes)


def embedding_backward(call: Operands, *, rows_at: int) -> Cost:
    """The zeros of the rows that were not looked up are written by an op of their own."""
    gradient, index = call.tensor(0, min_rank=1), call.tensor(1)
    row = gradient.shape[-1]
    written_bytes = min(index.elements, call.integer(rows_at)) * row * gradient.element_bytes
    return Cost(gradient.dtype, index.elements * row, gradient.bytes + index.bytes, written_bytes, is_estimate=True)


def scatter(call: Operands, *, accumulates: bool) -> Cost:
    """`scatter` has an index for each element, and `index_add` one for each slice of its source."""
    target, index, source = call.tensor(0), call.tensor(2), call.optional(3)
    if "scatter" in call.name:
        elements = index.elements
    else:
        elements = index.elements * _slice_elements(target, call.axis(1, target))
    source_bytes = min(source.bytes, elements * source.element_bytes) if source else 0
    return _put_into(target, elements, index.bytes + source_bytes, accumulates=accumulates)


def index_put(call: Operands) -> Cost:
    """The list of indexes is not recorded, so only values that are not broadcast show how much is written."""
    values = call.tensor(2, min_rank=1)
    return _put_into(call.tensor(0), values.elements, values.bytes, accumulates=call.inputs.flag(3) is True)


def _put_into(target: Tensor, elements: int, read_bytes: int, *, accumulates: bool) -> Cost:
    touched_bytes = min(elements * target.element_bytes, target.bytes)
    if accumulates:
        return Cost(target.dtype, elements, read_bytes + touched_bytes, touched_bytes, is_estimate=True)
    return Cost(target.dtype, 0, read_bytes, touched_bytes, is_estimate=True)
