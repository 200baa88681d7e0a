"""The blocks of memory of a step whose trace has shapes and a recorded peak, but no allocations.

What a backward op reads besides its gradient, the forward pass must have saved. Those tensors and the gradients
make up the blocks, and the activations among them are then weighted so that their peak is the recorded one.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from traceattn.cost.growth import FIXED
from traceattn.replay.lifetimes import Lifetimes
from traceattn.replay.study import Study
from traceattn.timeline.categories import OPTIMIZER
from traceattn.timeline.intervals import pick
from traceattn.trace.inputs import ELEMENT_BYTES, Inputs
from traceattn.waits.memory import NEVER

_SAVES_ITS_RESULT = re.compile(r"Softmax|Relu|Sigmoid|Tanh|Exp|Attention")
_WRITES_ONLY = re.compile(r"^aten::(copy_|fill_|zero_)$")
_LEAST_WEIGHT, _MOST_WEIGHT, _BISECTIONS = 0.01, 100.0, 20


@dataclass(frozen=True)
class _Tensor:
    """Equal to its views."""

    elements: int
    dtype: str
    shape: tuple[int, ...] = field(compare=False)


class _Block(NamedTuple):
    tensor: _Tensor
    born_ns: float
    freed_ns: float
    place: int
    is_activation: bool = True


def model_lifetimes(study: Study, peak_bytes: float) -> Lifetimes | None:
    """None where the ops do not say enough."""
    recording, step = study.timeline.trace.header.recording, study.timeline.steps // 2
    parameters = recording.parameters if recording else ()
    trained_bytes = sum(one.elements * ELEMENT_BYTES.get(one.dtype, 0) for one in parameters)
    resident_bytes = max(trained_bytes, _layer_weight_bytes(study, step)) + sum(one.state_bytes for one in parameters)
    blocks = [*_of_backward(study, step), *_of_optimizer(study, step, trained_bytes)]
    if study.growths is None or not study.passes.per_step or not blocks or resident_bytes >= peak_bytes:
        return None
    born_ns, freed_ns, place, is_activation = map(np.array, zip(*(block[1:] for block in blocks), strict=True))
    tensors = [(block.tensor.shape, block.tensor.dtype) for block in blocks]
    growth = study.growths.of_shapes(place, born_ns, tensors)
    is_activation &= np.any(growth, axis=1)
    lifetimes = Lifetimes(
        resident_bytes,
        np.array([_bytes(block.tensor) for block in blocks], float),
        born_ns.astype(float),
        freed_ns.astype(float),
        place,
        born_ns.astype(np.int64),
        np.array([NEVER if block.freed_ns == math.inf else block.freed_ns for block in blocks], np.int64),
        [one if grows else FIXED for one, grows in zip(growth, is_activation, strict=True)],
    )
    # Where the peak lies in the optimizer, it says nothing of the activations.
    low, high = _LEAST_WEIGHT, _MOST_WEIGHT if is_activation[lifetimes.alive_at_peak].any() else 1.0
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high) if lifetimes.weighted(is_activation, middle).peak_bytes < peak_bytes else (low, middle)
        )
    if low == _LEAST_WEIGHT:
        low = 1.0
    lifetimes = lifetimes.weighted(is_activation, low)
    return replace(lifetimes, resident_bytes=resident_bytes + peak_bytes - lifetimes.peak_bytes)


def _tensors(inputs: Inputs) -> Iterator[_Tensor]:
    """Without those that are expanded, which hold little."""
    for at in range(len(inputs.dims)):
        if (dtype := inputs.dtype(at)) in ELEMENT_BYTES and (shape := inputs.shape(at)) and all(inputs.stride(at)):
            yield _Tensor(math.prod(shape), str(dtype), shape)


def _bytes(tensor: _Tensor) -> int:
    return tensor.elements * ELEMENT_BYTES[tensor.dtype]


def _layer_weight_bytes(study: Study, step: int) -> int:
    """Of the linear layers and embeddings of one pass. The recorder counts only those that are trained."""
    timeline, events = study.timeline, study.timeline.events
    first = next(one for one in study.passes.each if one.step == step)
    layers = timeline.ops.named("^aten::(linear|embedding)$").outermost()
    rows = layers.row[~timeline.autograd.is_backward(layers.start)]
    rows = rows[(events.start_ns[rows] >= first.start_ns) & (events.start_ns[rows] < first.end_ns)]
    total_bytes, tables = 0, set()
    for row in rows.tolist():
        at, inputs = int(events.name_of(row) == "aten::linear"), events.inputs_of(row)
        if inputs.shape(at) not in tables:  # the head often shares the embedding's
            total_bytes += math.prod(inputs.shape(at)) * ELEMENT_BYTES.get(inputs.dtype(at) or "", 0)
        tables |= set() if at else {inputs.shape(at)}
    return total_bytes


def _of_backward(study: Study, step: int) -> Iterator[_Block]:
    """Each node's saved tensors and incoming gradient, and the gradients of the weights."""
    timeline, events, nodes = study.timeline, study.timeline.events, study.timeline.autograd.nodes
    recording = timeline.trace.header.recording
    weight_dtypes = {one.dtype for one in recording.parameters} if recording else set()
    places = timeline.work.place[timeline.step == step]
    op = timeline.ops.innermost(places)
    node = timeline.autograd.node_at(places)
    op_rows: dict[int, set[int]] = {}
    for number, row in zip(node.tolist(), pick(timeline.ops.row, op).tolist(), strict=True):
        if number >= 0 and row >= 0 and not _WRITES_ONLY.search(events.name_of(row)):
            op_rows.setdefault(number, set()).add(row)
    origin_row = timeline.ops.row_at(timeline.autograd.origin)

    saved_before: Counter[_Tensor] = Counter()
    previous_start_ns = NEVER
    for number in dict.fromkeys(node[node >= 0].tolist()):
        row, origin = int(nodes.row[number]), int(timeline.autograd.origin[number])
        start_ns, end_ns = int(events.start_ns[row]), int(events.end_ns[row])
        gradients = Counter(_tensors(events.inputs_of(row)))
        place = origin if origin >= 0 else int(nodes.start[number])
        # The gradient of a node's input is that of the next node, which is born as this one runs.
        made_ns = min(previous_start_ns, start_ns)
        yield from (_Block(one, made_ns, end_ns, int(nodes.start[number])) for one in gradients.elements())
        previous_start_ns = start_ns
        saved: Counter[_Tensor] = Counter()
        for op_row in op_rows.get(number, ()):
            read = Counter(
                one
                for one in _tensors(events.inputs_of(op_row))
                if not (one.dtype in weight_dtypes and study.growths and study.growths.is_weight(one.shape))
            )
            saved |= read - gradients
        # The op after one that saves its result has often saved that same tensor as its input.
        new = saved - saved_before if _SAVES_ITS_RESULT.search(events.name_of(row)) else saved
        born_ns = int(events.start_ns[origin_row[number]]) if origin_row[number] >= 0 else start_ns
        yield from (_Block(one, born_ns, end_ns, place) for one in new.elements())
        yield from (_Block(one, start_ns, end_ns, place) for one in (saved - new).elements())
        saved_before = saved or saved_before

    first = next(one for one in study.passes.each if one.step == step)
    storing = timeline.ops.named("^torch::autograd::AccumulateGrad$")
    for row, place in zip(storing.row.tolist(), storing.start.tolist(), strict=True):
        if first.start_ns <= events.start_ns[row] <= first.end_ns:
            for gradient in _tensors(events.inputs_of(row)):
                yield _Block(gradient, int(events.start_ns[row]), math.inf, place, False)


def _of_optimizer(study: Study, step: int, trained_bytes: int) -> Iterator[_Block]:
    """An optimizer that works on lists takes the roots of all its second moments at once."""
    timeline = study.timeline
    takes_roots = timeline.ops.named("^aten::_foreach_sqrt$").encloses(timeline.work.place)
    for at in np.flatnonzero(takes_roots & (timeline.step == step) & (study.work_phase == OPTIMIZER))[:1].tolist():
        launch_ns = int(timeline.work.launch_ns[at])
        yield _Block(_Tensor(trained_bytes, "uint8", ()), launch_ns, launch_ns + 1, int(timeline.work.place[at]), False)
