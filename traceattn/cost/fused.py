"""The costs of kernels that stand for many ops: Inductor's Triton kernels, and ops on lists of tensors.

The profiler drops the sizes of the long lists that optimizers work on. Torch cuts each tensor into chunks and launches
one block for each, so a kernel's grid counts the chunks. How full a chunk is on average follows from the parameters.
"""

import math

import numpy as np

from traceattn.cost.operands import Cost, Operands, UnknownCostError
from traceattn.timeline.intervals import total_by
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Events, Floats, Ints, Rows
from traceattn.trace.inputs import ELEMENT_BYTES

CHUNK_ELEMENTS = 65536  # kChunkSize in ATen/native/cuda/MultiTensorApply.cuh
_MAX_BLOCKS = 2**31  # CUDA's limit on a grid's first dimension


def blocks_of(events: Events, kernel_rows: Rows) -> Floats:
    """NaN where the trace has no grid."""
    _, first, alike = np.unique(events.extras[kernel_rows], return_index=True, return_inverse=True)
    grids = [events.extras_of(row).get("grid") for row in kernel_rows[first].tolist()]
    return np.array([_first_extent(grid) for grid in grids], float)[alike]


def _first_extent(grid: object) -> float:
    blocks = grid[0] if isinstance(grid, list) and grid else None
    return blocks if isinstance(blocks, int) and 0 < blocks < _MAX_BLOCKS else math.nan


def elements_per_block(timeline: Timeline, call_row: Rows, call_blocks: Ints) -> float | None:
    """None if the sizes of the parameters are unknown."""
    return _from_recording(timeline, call_row, call_blocks) or _from_gradients(timeline)


def _from_recording(timeline: Timeline, call_row: Rows, call_blocks: Ints) -> float | None:
    """The recorder counts elements and tensors. An op that passes over each parameter once shows the chunks."""
    recording = timeline.trace.header.recording
    parameters = recording.parameters if recording else ()
    elements, tensors = sum(one.elements for one in parameters), sum(one.tensors for one in parameters)
    if not 0 < tensors <= elements < _MAX_BLOCKS * CHUNK_ELEMENTS:
        return None
    full_chunks = elements / CHUNK_ELEMENTS
    per_step = total_by(timeline.events.name[call_row], call_blocks, 0) / timeline.steps
    single_passes = per_step[(per_step >= max(full_chunks, tensors)) & (per_step <= full_chunks + tensors)]
    return elements / float(single_passes.min()) if len(single_passes) else None


def _from_gradients(timeline: Timeline) -> float | None:
    """Backward hands each parameter's gradient to an op that does record its shape."""
    events = timeline.events
    rows = timeline.ops.named(r"^torch::autograd::AccumulateGrad$").row
    _, first, counts = np.unique(events.inputs[rows], return_index=True, return_counts=True)
    shapes = [events.inputs_of(row).shape(0) for row in rows[first].tolist()]
    sizes = [(math.prod(shape), count) for shape, count in zip(shapes, counts.tolist(), strict=True) if shape]
    chunks = sum(-(-elements // CHUNK_ELEMENTS) * count for elements, count in sizes)
    return sum(elements * count for elements, count in sizes) / chunks if chunks else None


def triton(call: Operands) -> Cost:
    """The arguments are the buffers, outputs last, and then the extents of the kernel's loops.

    A buffer that is updated in place is listed only once, so the true bytes can be more.
    """
    tensors = call.tensors()
    if not tensors:
        raise UnknownCostError
    extents = [number for number in map(call.inputs.number, range(len(call.inputs.types))) if number and number > 1]
    # Of a larger buffer, such as an embedding table, the kernel touches only a part.
    loop_steps = math.prod(extents) if extents else math.inf
    sizes_bytes = [min(tensor.distinct, loop_steps) * tensor.element_bytes for tensor in tensors]
    largest = tensors[sizes_bytes.index(max(sizes_bytes))]
    return Cost(largest.dtype, None, sum(sizes_bytes[:-1]), sizes_bytes[-1], is_estimate=True)


def _list_size(call: Operands) -> tuple[str, float, bool]:
    """The dtype and the elements of the first list, and whether the elements are an estimate."""
    shapes = call.inputs.shapes(0)
    elements = sum(map(math.prod, shapes)) if shapes else call.kernels.list_elements
    if elements is None or call.kernels.list_dtype is None:
        raise UnknownCostError
    return call.kernels.list_dtype, elements, not shapes


def over_lists(call: Operands, *, reads: int | None = None, writes: int = 1, flops_per_element: int = 1) -> Cost:
    """Reads and writes so many lists like its first. Unless told otherwise, it reads every list that it is given."""
    dtype, elements, is_estimate = _list_size(call)
    lists_read = call.inputs.types.count("TensorList") if reads is None else reads
    list_bytes = elements * ELEMENT_BYTES[dtype]
    return Cost(dtype, flops_per_element * elements, lists_read * list_bytes, writes * list_bytes, None, is_estimate)


def fused_adam(call: Operands) -> Cost:
    """Reads the gradient, and updates the parameter and its two moments, or three with AMSGrad."""
    updated = 4 if call.inputs.flag(11) else 3
    return over_lists(call, reads=updated + 1, writes=updated, flops_per_element=12)


def fused_sgd(call: Operands) -> Cost:
    updated = 2 if call.inputs.number(4) else 1  # with momentum or without
    return over_lists(call, reads=updated + 1, writes=updated, flops_per_element=2 * updated)
