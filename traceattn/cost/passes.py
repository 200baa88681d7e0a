"""The forward and backward passes of each step, with the batch and the length that each works on."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from traceattn.attention.finder import Attention
from traceattn.attention.shape import Shape
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Mask, Nanoseconds, Rows
from traceattn.trace.inputs import ELEMENT_BYTES, Inputs

RECURRENT = r"^aten::(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn|miopen_rnn)"
# The ops through which a batch can enter a model.
_ENTRY = r"^aten::(embedding|conv\dd|convolution|linear|lstm|gru|rnn_tanh|rnn_relu)$|^CompiledFunction$"
_ENTRIES_READ = 3  # an embedding of positions or of a time step may come before that of the batch
ALIKE_NODES_SHARE = 0.25  # chosen: passes over one model differ in their autograd nodes only by the experts in use


class Batch(NamedTuple):
    """What one pass works on."""

    samples: int
    length: float | None = None  # of a mean sequence, with its padding; for images, the patches that attention sees
    is_images: bool = False
    input_bytes: int = 0


class Pass(NamedTuple):
    step: int
    start_ns: int  # on the host: the end of the pass before, or the start of the step
    end_ns: int
    nodes: int  # of autograd; 0 in a step without a backward pass
    batch: Batch | None


@dataclass(frozen=True)
class Passes:
    """Figures are means over the traced steps, and None where the trace has no shapes."""

    each: Sequence[Pass]
    steps: int

    @cached_property
    def main(self) -> list[Pass]:
        """Those through the whole model. A discriminator's pass or a gradient penalty sees no further samples."""
        most_nodes = max((one.nodes for one in self.each), default=0)
        return [one for one in self.each if one.nodes >= (1 - ALIKE_NODES_SHARE) * most_nodes]

    @cached_property
    def batches(self) -> list[Batch]:
        batches = [one.batch for one in self.main if one.batch]
        return batches if len(batches) == len(self.main) else []

    @property
    def per_step(self) -> float | None:
        return sum(one.nodes > 0 for one in self.each) / self.steps or None

    @cached_property
    def accumulated(self) -> int | None:
        """How many passes through the whole model each step has, if all have as many."""
        counts = set(np.bincount([one.step for one in self.main], minlength=self.steps).tolist())
        return counts.pop() if len(counts) == 1 else None

    @property
    def merges(self) -> list[int]:
        """The factors by which a step's passes can merge evenly."""
        count = self.accumulated or 1
        return [factor for factor in range(2, count + 1) if count % factor == 0]

    def go_when_merged(self, time_ns: Nanoseconds, merged: float) -> Mask:
        """Whether each moment lies in one of the later passes of its step, whose samples the first ones take over."""
        count, number = self.accumulated or 1, self.at(time_ns)
        return (number >= 0) & (number % count >= round(count / merged))

    @cached_property
    def samples(self) -> float | None:
        """In one pass."""
        return statistics.fmean(batch.samples for batch in self.batches) if self.batches else None

    @cached_property
    def length(self) -> float | None:
        lengths = [batch.length for batch in self.batches if batch.length]
        return statistics.fmean(lengths) if lengths and len(lengths) == len(self.batches) else None

    @property
    def samples_per_step(self) -> float | None:
        return sum(batch.samples for batch in self.batches) / self.steps or None

    @property
    def tokens_per_step(self) -> float | None:
        if self.length is None or self.batches[0].is_images:
            return None
        return round(sum(batch.samples * (batch.length or 0) for batch in self.batches)) / self.steps

    def at(self, time_ns: Nanoseconds) -> Indexes:
        """The pass that runs at each moment, or -1."""
        found = self.latest_at(time_ns)
        return np.where(time_ns <= np.array([one.end_ns for one in self.each], np.int64)[found], found, -1)

    def latest_at(self, time_ns: Nanoseconds) -> Indexes:
        """The pass that began last, or else the first."""
        return np.searchsorted(np.array([one.start_ns for one in self.each[1:]], np.int64), time_ns, "right")


def find_passes(timeline: Timeline, attention: Attention) -> Passes:
    events = timeline.events
    entry_rows = _in_order(timeline, timeline.ops.named(_ENTRY).row)
    entry_ns = events.start_ns[entry_rows]
    calls = np.flatnonzero(attention.calls_where(lambda kind: kind.phase == "forward") & (attention.call_main >= 0))
    calls = calls[np.argsort(attention.call_main[calls])]
    call_ns = timeline.work.launch_ns[attention.call_main[calls]]
    has_one_length = len({(kind.shape.q_len, kind.shape.kv_len) for kind in attention.kinds}) == 1
    generates = any(kind.shape.q_len == 1 for kind in attention.kinds)

    passes: list[Pass] = []
    known: dict[tuple[int, ...], Batch | None] = {}
    for step, start_ns, end_ns, nodes in _stretches(timeline):
        first, stop = np.searchsorted(entry_ns, [start_ns, end_ns])
        rows = entry_rows[first:stop][:_ENTRIES_READ]
        call = int(np.searchsorted(call_ns, start_ns))
        kind = int(attention.call_kind[calls[call]]) if call < len(calls) and call_ns[call] <= end_ns else -1
        if (key := (kind, *events.inputs[rows].tolist())) not in known:
            entries = [(events.name_of(row), events.inputs_of(row)) for row in rows.tolist()]
            known[key] = _batch(entries, attention.kinds[kind].shape if kind >= 0 else None, has_one_length)
        # A pipeline runs several backward passes in a row, whose forward passes came earlier.
        inherited = passes[-1].batch if passes and passes[-1].step == step else None
        batch = known[key] or inherited
        if batch and generates and not nodes:
            batch = batch._replace(length=None)  # it grows with every token
        passes.append(Pass(step, start_ns, end_ns, nodes, batch))
    return Passes(passes, timeline.steps)


def _in_order(timeline: Timeline, rows: Rows) -> Rows:
    return rows[np.argsort(timeline.events.start_ns[rows], kind="stable")]


def _stretches(timeline: Timeline) -> list[tuple[int, int, int, int]]:
    """Each pass's step, start, end and nodes.

    Autograd numbers its nodes as the forward pass makes them, and runs them from the highest number down. So a node
    with a higher number than all before it opens another backward pass.
    """
    events, steps = timeline.events, timeline.host_steps
    rows = _in_order(timeline, timeline.autograd.engine.outermost().row)
    edges = np.searchsorted(events.start_ns[rows], np.column_stack([steps.start_ns, steps.end_ns])).tolist()
    stretches = []
    for step, (first, stop) in enumerate(edges):
        start_ns, in_step = int(steps.start_ns[step]), rows[first:stop]
        if not len(in_step):
            stretches.append((step, start_ns, int(steps.end_ns[step]), 0))
            continue
        highest = np.maximum.accumulate(events.sequence[in_step])
        opening = np.flatnonzero((highest[1:] > highest[:-1]) & (highest[:-1] >= 0)) + 1
        for first_node, stop_node in pairwise([0, *opening.tolist(), len(in_step)]):
            end_ns = int(events.end_ns[in_step[stop_node - 1]])
            stretches.append((step, start_ns, end_ns, stop_node - first_node))
            start_ns = end_ns
    return stretches


def _batch(entries: Sequence[tuple[str, Inputs]], first_call: Shape | None, has_one_length: bool) -> Batch | None:
    """From the model's input, and from its first attention call where the input leaves a doubt."""
    seen = _seen_by_attention(first_call)
    found = [batch for name, inputs in entries if (batch := _entering(name, inputs))]
    if not found:
        return seen
    batch = found[0]
    if batch.samples == 1 or batch.length is None:  # it may be the positions, which all sequences share
        length = batch.length or batch.samples
        batch = next((one for one in found if one.length == length and one.samples > 1), batch)
    if first_call is None or not first_call.q_len:
        return batch
    if batch.is_images:
        sees_whole_images = has_one_length and (seen is None or seen.samples == batch.samples)
        return batch._replace(length=first_call.q_len) if sees_whole_images else batch
    if seen and seen.length and (first_call.is_varlen or batch.length is None):
        return seen._replace(input_bytes=batch.input_bytes)
    if first_call.q_len == batch.samples != batch.length and batch.length:  # the length comes first
        return batch._replace(samples=int(batch.length), length=batch.samples)
    return batch


def _seen_by_attention(call: Shape | None) -> Batch | None:
    if call is None or not call.batch or call.heads is None:
        return None
    return Batch(call.batch, call.q_tokens / call.batch if call.q_tokens else call.q_len)


def _entering(name: str, inputs: Inputs) -> Batch | None:
    position = 1 if name == "aten::embedding" else 0
    if name == "CompiledFunction":  # its arguments are weights too, but only tokens are integers
        position = next((at for at in range(len(inputs.types)) if inputs.dtype(at) in ("int64", "int32")), -1)
        if position < 0 or len(inputs.shape(position)) != 2:
            return None
    shape = inputs.shape(position)
    if not shape or 0 in shape:
        return None
    input_bytes = math.prod(shape) * ELEMENT_BYTES.get(inputs.dtype(position) or "", 0)
    if "conv" in name:
        is_sequence = len(shape) == 3
        return Batch(shape[0], shape[2] if is_sequence else None, not is_sequence, input_bytes)
    sizes = shape if name in ("aten::embedding", "CompiledFunction") else shape[:-1]
    if name not in ("aten::embedding", "aten::linear", "CompiledFunction") and inputs.flag(8) is False:
        sizes = sizes[::-1]  # a recurrent layer without batch_first
    return Batch(sizes[0], sizes[-1] if len(sizes) > 1 else None, False, input_bytes) if sizes else None
