"""The stretches of host time that are attention: known ops, chains and ranges, and the nodes that they created."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from msgspec import Struct

from traceattn.attention.compiled import find_compiled
from traceattn.attention.handwritten import find_chains
from traceattn.attention.implementations import HAND_WRITTEN, IMPLEMENTATIONS, Implementation
from traceattn.attention.kernel_names import may_match
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Op, Phase, flex_phase
from traceattn.timeline.intervals import pick
from traceattn.timeline.launches import lookup
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Ints

ByPhase = dict[Phase, list[int]]

MAX_OP_NAME_CHARS = 400  # longer than any real one, and keeps the patterns' backtracking short

_OPS = [(implementation, op) for implementation in IMPLEMENTATIONS for op in implementation.ops]
_MATH = next(implementation for implementation in IMPLEMENTATIONS if implementation.backend == "sdpa-math")
_FLEX = next(implementation for implementation in IMPLEMENTATIONS if implementation.backend == "flex")


@dataclass
class HostCall:
    phase: Phase
    evidence: str
    ops: list[int] = field(default_factory=list)  # rows of the known ops in it, outermost first
    shape: Shape | None = None  # where no op gives it
    implementation: Implementation | None = None  # likewise
    forward: int | None = None  # the call whose gradient this one computes
    recomputed: bool = False


class Regions(Struct, frozen=True):
    calls: list[HostCall]
    forward: Spans
    forward_call: Ints  # for each span
    backward: Spans
    backward_call: Ints

    def call_at(self, timeline: Timeline, places: Ints) -> Ints:
        backward = pick(self.backward_call, self.backward.innermost(places))
        backward[timeline.autograd.recomputed.encloses(places) | timeline.autograd.accumulation.encloses(places)] = -1
        forward = pick(self.forward_call, self.forward.innermost(places))
        return np.where(forward >= 0, forward, backward)


@lru_cache(maxsize=4096)
def known_ops(name: str) -> tuple[tuple[Implementation, Op], ...]:
    """The rows that describe an op. Several versions of a package can use one name."""
    if len(name) > MAX_OP_NAME_CHARS:
        return ()
    return tuple((row, op) for row, op in _OPS if may_match(op.name, name) and re.fullmatch(op.name, name))


def ops_for(timeline: Timeline, row: int) -> tuple[tuple[Implementation, Op], ...]:
    """As `known_ops`, for an op that was already found to be attention, if only by its arguments."""
    return known_ops(timeline.events.name_of(row)) or ((_FLEX, _FLEX.ops[-1]),)


def find_regions(timeline: Timeline, range_names: tuple[str, ...]) -> Regions:
    events, autograd = timeline.events, timeline.autograd
    forward_ops, backward_ops = _known_spans(timeline)
    ranges = timeline.annotations.row[events.map_names(timeline.annotations.row, range_names.__contains__, bool)]
    in_backward = autograd.node_at(timeline.places.on_lane_of(ranges, events.start_ns[ranges])) >= 0
    roots = timeline.places.spans(np.append(forward_ops.row, ranges[~in_backward])).outermost()
    calls = [HostCall("forward", "range" if by_user else "ops") for by_user in np.isin(roots.row, ranges).tolist()]
    rows, owners = roots.row.tolist(), list(range(len(roots)))
    compiled_rows, compiled_owners = _add_compiled(timeline, roots, calls)
    rows, owners = rows + compiled_rows["forward"], owners + compiled_owners["forward"]
    taken = timeline.places.spans(np.array(rows + compiled_rows["backward"], np.int64))
    for chain in find_chains(timeline, taken):
        rows += chain.rows
        owners += [len(calls)] * len(chain.rows)
        calls.append(HostCall("forward", "chain", shape=chain.shape, implementation=HAND_WRITTEN))
    forward, forward_call = _owned(timeline, rows, owners)
    for call in forward_call[autograd.is_backward(forward.start)].tolist():
        calls[call].recomputed = True

    creator = pick(forward_call, forward.innermost(autograd.origin))
    nodes = autograd.engine_rows(autograd.nodes.take(creator >= 0))
    creators, nth = np.unique(creator[creator >= 0], return_inverse=True)
    rows, owners = nodes.tolist(), (len(calls) + nth).tolist()
    calls += [HostCall("backward", calls[call].evidence, forward=call) for call in creators.tolist()]
    # Compiled graphs, and calls whose forward pass came before the recording.
    unlinked = timeline.places.spans(np.append(backward_ops.row, ranges[in_backward])).outermost()
    for row in unlinked.row[~timeline.places.spans(nodes).encloses(unlinked.start)].tolist():
        rows.append(row)
        owners.append(len(calls))
        calls.append(HostCall("backward", "range" if row in ranges else "ops"))
    backward, backward_call = _owned(timeline, rows + compiled_rows["backward"], owners + compiled_owners["backward"])

    for known, spans, owner in ((forward_ops, forward, forward_call), (backward_ops, backward, backward_call)):
        for row, call in zip(known.row.tolist(), pick(owner, spans.innermost(known.start)).tolist(), strict=True):
            if call >= 0:
                calls[call].ops.append(row)
    return Regions(calls, forward, forward_call, backward, backward_call)


def _add_compiled(timeline: Timeline, taken: Spans, calls: list[HostCall]) -> tuple[ByPhase, ByPhase]:
    """Appends the unfused calls of compiled graphs. Returns their ops, and the call of each."""
    rows: ByPhase = {"forward": [], "backward": []}
    owners: ByPhase = {"forward": [], "backward": []}
    first = len(calls)
    for call in find_compiled(timeline, taken):
        rows[call.phase] += call.rows
        owners[call.phase] += [len(calls)] * len(call.rows)
        implementation = _MATH if call.is_math else HAND_WRITTEN
        forward = None if call.forward is None else first + call.forward
        calls.append(HostCall(call.phase, "shapes", shape=call.shape, implementation=implementation, forward=forward))
    return rows, owners


def _owned(timeline: Timeline, rows: list[int], owners: list[int]) -> tuple[Spans, Ints]:
    row = np.array(rows, np.int64)
    spans = timeline.places.spans(np.unique(row))
    return spans, np.array(owners, np.int64)[lookup(row, spans.row)]


def _known_spans(timeline: Timeline) -> tuple[Spans, Spans]:
    events, ops = timeline.events, timeline.ops
    code = {None: 0, "forward": 1, "backward": 2}
    phase = events.map_names(ops.row, lambda name: code[next((op.phase for _, op in known_ops(name)), None)], np.int8)
    for index in np.flatnonzero((phase == 0) & events.named(ops.row, "^triton_tem_")).tolist():
        phase[index] = code[flex_phase(events.inputs_of(ops.row[index]))]
    return ops.take(phase == 1), ops.take(phase == 2)
