"""Carrying a fix from the rank that it was worked out on to the other ranks, which run the same program."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from traceattn.replay.edits import Pieces
from traceattn.replay.plan import Plan
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.launches import lookup
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Indexes, Ints

# Three rows, with a column for each piece of work: hashes of its op, kernel and shapes; of its op and kernel; and of
# its op alone. They are the same in every process.
Signatures = Ints


def sign_work(timeline: Timeline, plan: Plan) -> Signatures:
    events, window = timeline.events, slice(plan.first_work, plan.first_work + len(plan.work))
    op_row = timeline.work_op[window]

    def hashes(index: Indexes, text_of: Callable[[int], bytes]) -> Ints:
        used, position = np.unique(index, return_inverse=True)
        return np.array([zlib.crc32(text_of(one)) if one >= 0 else 0 for one in used.tolist()], np.int64)[position]

    def name_text(name: int) -> bytes:
        return events.names[name].encode(errors="replace")

    kernel = hashes(events.name[timeline.work.row[window]], name_text)
    op = hashes(pick(events.name, op_row), name_text)
    shapes = hashes(pick(events.inputs, op_row), events.input_texts.__getitem__)
    op_and_kernel = (op << 31) ^ kernel
    return np.array([op_and_kernel ^ (shapes << 16), op_and_kernel, np.where(op_row >= 0, op, kernel)])


@dataclass(frozen=True)
class Carrier:
    """Knows which work of the focus plan each piece of another plan's work is like."""

    focus: Signatures
    focus_duration_ns: Ints

    @cached_property
    def _classes(self) -> list[tuple[Ints, Indexes]]:
        """For each row of the signatures: the distinct ones, and which of them each piece of the focus has."""
        return [np.unique(row, return_inverse=True) for row in self.focus]

    def sources_of(self, signatures: Signatures) -> Indexes:
        """For each piece of work, its place in what `widen` returns."""
        if np.array_equal(signatures[0], self.focus[0]):
            return np.arange(signatures.shape[1])
        source, offset = np.full(signatures.shape[1], -1), self.focus.shape[1]
        for own, (known, _) in zip(signatures, self._classes, strict=True):
            found = lookup(known, own)
            source = np.where((source < 0) & (found >= 0), offset + found, source)
            offset += len(known)
        return source

    def widen(self, pieces: Pieces) -> Pieces:
        """The edit of each piece of the focus, then that of each signature, and last that of unknown work: none."""
        return Pieces(
            device_share=self._shares(pieces.device_share),
            host_share=self._shares(pieces.host_share),
            pause_share=self._shares(pieces.pause_share),
            drops_sync=self._shares(np.where(pieces.drops_sync, 0.0, 1.0)) == 0,
        )

    def _shares(self, share: Floats) -> Floats:
        """Work that differs in its shapes or its kernel gains only what all of its like gain."""
        (known, exact), *looser = self._classes
        weight = np.maximum(self.focus_duration_ns, 1)
        parts = [share, total_by(exact, share * weight, len(known)) / total_by(exact, weight, len(known))]
        for known, like in looser:
            most = np.zeros(len(known))
            np.maximum.at(most, like, share)
            parts.append(most)
        return np.concatenate([*parts, [1.0]])


def pieces_at(widened: Pieces, sources: Indexes) -> Pieces:
    return Pieces(*(getattr(widened, column.name)[sources] for column in fields(widened)))
