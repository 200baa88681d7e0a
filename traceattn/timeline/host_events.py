"""The host's events of one process, as spans of each kind."""

from functools import cached_property

import numpy as np

from traceattn.timeline.autograd import Autograd, link_autograd
from traceattn.timeline.graphs import add_captured_ops
from traceattn.timeline.intervals import pick
from traceattn.timeline.spans import Places, Spans
from traceattn.trace.events import Kind, Rows
from traceattn.trace.reader import Trace


class HostEvents:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        recording = trace.header.recording
        self.events, self.captured = add_captured_ops(trace.events, recording.graphs if recording else ())
        self.places = Places(self.events)
        self.ops = self._spans_of(Kind.OP)
        self.annotations = self._spans_of(Kind.ANNOTATION)
        self.calls = self._spans_of(Kind.RUNTIME)
        self.overhead = self._spans_of(Kind.OVERHEAD)  # the driver's and the profiler's own work, on no thread

    @cached_property
    def frames(self) -> Spans:
        return self._spans_of(Kind.FRAME)

    @cached_property
    def autograd(self) -> Autograd:
        return link_autograd(self.ops)

    def name_of(self, rows: Rows) -> list[str | None]:
        names = self.events.names
        return [names[name] if name >= 0 else None for name in pick(self.events.name, rows).tolist()]

    def _spans_of(self, kind: Kind) -> Spans:
        return self.places.spans(np.flatnonzero(self.events.kind == kind))
