"""Joining backward nodes to the forward ops that created them."""

import re

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import pick
from traceattn.timeline.launches import lookup
from traceattn.timeline.spans import Spans
from traceattn.trace.events import ENGINE_PREFIX, Indexes, Ints, Mask, Rows


class Autograd(Struct, frozen=True):
    engine: Spans  # each node with the engine's own work around it
    nodes: Spans
    origin: Ints  # for each node, the place of its forward op, or -1
    recomputed: Spans  # forward ops that checkpointing runs again inside the backward pass
    accumulation: Spans  # the engine adding two nodes' gradients, or checking one for NaN, which is no node's work

    def engine_rows(self, nodes: Spans) -> Rows:
        """The rows that span each node along with the casts and sums that fit its gradients to their inputs."""
        rows = self.engine.row_at(nodes.start)
        return np.where(
            (rows >= 0) & (nodes.events.sequence[rows] == nodes.events.sequence[nodes.row]), rows, nodes.row
        )

    def is_backward(self, places: Ints) -> Mask:
        return self.engine.encloses(places) | self.nodes.encloses(places)

    def node_at(self, places: Ints) -> Indexes:
        """The node whose gradient is computed at each place. Recomputation belongs to none."""
        return np.where(self.recomputed.encloses(places), -1, self.nodes.innermost(places))

    def forward_place(self, places: Ints) -> Ints:
        """Each place, or that of the forward op for which it computes a gradient."""
        origin = pick(self.origin, self.node_at(places))
        return np.where(origin >= 0, origin, places)

    def origin_at(self, places: Ints) -> Ints:
        """The place of the forward op that brought about each place in the backward pass, or -1.

        Unlike `forward_place`, this includes the engine's work around a node, and the storing of its gradients.
        """
        # The engine starts a node at once, so the first that starts in its span is its own. `AccumulateGrad` has no
        # number and is no node here. It runs straight after the node that made its gradient.
        following = np.searchsorted(self.nodes.start, self.engine.start)
        has_node = np.append(self.nodes.start, np.iinfo(np.int64).max)[following] < self.engine.end
        is_storing = self.engine.events.named(self.engine.row, "AccumulateGrad$")
        node_of_engine = np.where(has_node, following, np.where(is_storing, following - 1, -1))
        node = self.nodes.innermost(places)
        engine = self.engine.innermost(places)
        # Reentrant checkpointing runs a whole backward pass inside one node.
        in_engine_only = pick(self.engine.start, engine) > pick(self.nodes.start, node)
        return pick(self.origin, np.where(in_engine_only, pick(node_of_engine, engine), node))


def link_autograd(ops: Spans) -> Autograd:
    events = ops.events
    in_engine = events.named(ops.row, f"^{ENGINE_PREFIX}")
    numbered = events.sequence[ops.row] >= 0
    is_node = numbered & ~in_engine & (events.forward_thread[ops.row] > 0)
    nodes, forward = ops.take(is_node), ops.take(numbered & ~in_engine & ~is_node)
    additions = np.flatnonzero(events.named(ops.row, "^aten::(add_?|isnan|_is_any_true|item)$"))
    accumulation = ops.take(additions[pick(in_engine, ops.parent[additions], False)])
    return Autograd(ops.take(in_engine), nodes, _origins(nodes, forward), _recomputed(nodes, forward), accumulation)


def _recomputed(nodes: Spans, forward: Spans) -> Spans:
    """Only an op that runs with gradients on gets a sequence number, and inside backward that means recomputation."""
    inside = forward.take(nodes.encloses(forward.start))
    # Except under create_graph=True, where the backward ops themselves are numbered.
    if inside.events.named(inside.row, r"^aten::.*_backward").any():
        return inside.take(np.zeros(len(inside), bool))
    return inside.outermost()


def _origins(nodes: Spans, forward: Spans) -> Ints:
    """Sequence numbers count per thread, and `Fwd thread id` is no trace tid: each is matched to its best thread."""
    events = nodes.events
    origin = np.full(len(nodes), -1)
    thread_of_node, lane_of_op = events.forward_thread[nodes.row], events.lane[forward.row]
    # Reversed, because of the ops that share a number the last to start created the node.
    threads = [
        forward.take(np.flatnonzero(lane_of_op == lane)[::-1]) for lane in np.flatnonzero(np.bincount(lane_of_op))
    ]
    for thread in np.unique(thread_of_node):
        which = np.flatnonzero(thread_of_node == thread)
        rows, best_score = nodes.row[which], 0.0
        for candidates in threads:
            found = lookup(events.sequence[candidates.row], events.sequence[rows])
            found[pick(events.start_ns[candidates.row], found) > events.start_ns[rows]] = -1
            pairs = zip(rows[found >= 0][:64].tolist(), candidates.row[found[found >= 0][:64]].tolist(), strict=True)
            agreement = [_stem(events.name_of(node)) == _stem(events.name_of(op)) for node, op in pairs]
            score = np.count_nonzero(found >= 0) * (0.1 + sum(agreement) / max(len(agreement), 1))
            if score > best_score:
                best_score, origin[which] = score, pick(candidates.start, found)
    return origin


def _stem(name: str) -> str:
    """What `aten::_safe_softmax` and `SafeSoftmaxBackward0` have in common."""
    return re.sub(r"^aten::|backward\d*$|_", "", name.lower())
