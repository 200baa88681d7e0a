"""Reads the ops that Python and autograd called out of a finished profile."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._C._profiler import RecordScope, _EventType
from torch.autograd import DeviceType

from traceattn.recorder.attribution.lines import MARKER

OUR_OWN_WORK = "traceattn: listening"  # the name of a range whose ops and memory are not the step's
STEP = "ProfilerStep#"
# The tracer itself takes a few microseconds for each line, so a shorter pause says little about the step.
LEAST_PAUSE_NS = 300_000


@dataclass
class Op:
    name: str
    id: int  # `External id` in the trace
    start_ns: int
    parent: "Op | None"
    spot: int | None = None  # the number in the last marker before it on its thread
    pause_ns: Counter[int] = field(default_factory=Counter)  # the time at each spot since the op before it


@dataclass
class _Thread:
    spot: int | None = None
    since_ns: int = 0
    pause_ns: Counter[int] = field(default_factory=Counter)

    def pass_time(self, until_ns: int) -> None:
        if self.spot is not None and until_ns > self.since_ns:
            self.pause_ns[self.spot] += until_ns - self.since_ns
        self.since_ns = max(self.since_ns, until_ns)


def roots_of(profile: Any) -> list[Any]:
    return sorted(profile.profiler.kineto_results.experimental_event_tree(), key=lambda event: event.start_time_ns)


def is_op(event: Any) -> bool:
    return event.tag == _EventType.TorchOp and event.extra_fields.scope != RecordScope.USER_SCOPE


def walk(events: Iterable[Any]) -> Iterator[Any]:
    """Each event and all inside it, without our own work."""
    pending = list(events)[::-1]
    while pending:
        event = pending.pop()
        if event.name != OUR_OWN_WORK:
            yield event
            pending += event.children[::-1]


def called_ops(roots: list[Any]) -> list[Op]:
    """In order of start. What an ATen op calls in turn is left out, since it varies with shapes and strides."""
    ops: list[Op] = []
    threads: dict[int, _Thread] = {}
    pending: list[tuple[Any, Op | None]] = [(root, None) for root in reversed(roots)]
    while pending:
        event, parent = pending.pop()
        name, thread = event.name, threads.setdefault(event.start_tid, _Thread())
        if name.startswith(MARKER):
            thread.pass_time(event.start_time_ns)
            thread.spot = int(name.removeprefix(MARKER))
            continue
        if name == OUR_OWN_WORK:
            continue
        if is_op(event):
            op = Op(name, event.correlation_id, event.start_time_ns, parent, thread.spot)
            if parent is None:
                thread.pass_time(op.start_ns)
                op.pause_ns, thread.pause_ns, thread.since_ns = thread.pause_ns, Counter(), event.end_time_ns
            ops.append(parent := op)
            if name.startswith("aten::"):
                continue
        pending += [(child, parent) for child in reversed(event.children)]
    if ops:  # What follows a step's last op comes before the next step's first.
        first_thread = next(iter(threads.values()))
        first_thread.pass_time(max(root.end_time_ns for root in roots))
        ops[0].pause_ns += first_thread.pause_ns
    return sorted(ops, key=lambda op: op.start_ns)


def profiled_steps(profile: Any, known_names: Collection[str]) -> list[list[Op]]:
    """The called ops of each step, as `called_ops` gives them.

    Once CUDA is traced, torch's tree of events can lose whole steps, so this nests its flat list anew. That list does
    not tell ops from the driver's calls or from Python's frames, but the names do.
    """
    spans, step_starts_ns = [], []
    for event in profile.profiler.kineto_results.events():
        if event.device_type() != DeviceType.CPU:
            continue
        name, start_ns = event.name(), event.start_ns()
        if name.startswith(STEP):
            step_starts_ns.append(start_ns)
        elif name in known_names or name.startswith("aten::"):
            spans.append((start_ns, -event.duration_ns(), event.correlation_id(), event.start_thread_id(), name))
    step_starts_ns.sort()

    steps: list[list[Op]] = [[] for _ in step_starts_ns]
    open_ops: defaultdict[int, list[tuple[int, Op]]] = defaultdict(list)  # on each thread, with their ends
    for start_ns, negative_duration_ns, op_id, thread, name in sorted(spans):
        around = open_ops[thread]
        while around and around[-1][0] <= start_ns:
            around.pop()
        parent = around[-1][1] if around else None
        if parent is None or not parent.name.startswith("aten::"):
            op = Op(name, op_id, start_ns, parent)
            around.append((start_ns - negative_duration_ns, op))
            if step := bisect_right(step_starts_ns, start_ns):
                steps[step - 1].append(op)
    return steps
