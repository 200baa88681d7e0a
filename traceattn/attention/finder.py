"""Which work is attention, call by call."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from traceattn.attention.dispatch import with_recorded_mask
from traceattn.attention.implementations import Implementation
from traceattn.attention.kernel_names import Role, is_look_alike, role_of, shape_from_name
from traceattn.attention.regions import HostCall, Regions, find_regions, ops_for
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase, read_shape
from traceattn.errors import TraceError
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Ints, Kind, Mask, Rows, numbering

_CUSTOM = Implementation("custom")
_BACKWARD_WORD = re.compile(r"(?i)bwd|backward|bprop|grad")


@dataclass(frozen=True)
class UserRules:
    """What the user says is attention, beside what is known."""

    kernels: tuple[str, ...] = ()  # regular expressions
    ranges: tuple[str, ...] = ()  # names of record_function ranges

    def __post_init__(self) -> None:
        for pattern in self.kernels:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError, TypeError) as error:
                raise TraceError(f"the kernel pattern {pattern!r} is no regular expression: {error}.") from None

    def role_of(self, name: str) -> Role | None:
        if role := role_of(name):
            return role
        if any(re.search(pattern, name) for pattern in self.kernels):
            return Role(_CUSTOM, "backward" if _BACKWARD_WORD.search(name) else "forward", "main")
        return None


@dataclass(frozen=True)
class CallKind:
    """What like calls have in common."""

    backend: str
    phase: Phase
    shape: Shape
    evidence: str  # ops, chain, shapes, range or kernel-names
    recomputed: bool
    fused: bool


class Attention(msgspec.Struct, frozen=True):
    kinds: list[CallKind]
    call_kind: Indexes  # for each call
    call_step: Indexes
    call_main: Indexes  # index of its main piece of work, or -1
    work_call: Indexes  # for each piece of work, its call or -1
    host_rows: Rows  # the host spans of the calls; none for a call inside a graph
    host_call: Indexes

    @property
    def work_kind(self) -> Indexes:
        return pick(self.call_kind, self.work_call)

    def calls_where(self, test: Callable[[CallKind], bool]) -> Mask:
        return np.array([test(kind) for kind in self.kinds], bool)[self.call_kind]

    def work_where(self, test: Callable[[CallKind], bool]) -> Mask:
        return pick(self.calls_where(test), self.work_call, False)


def find_attention(timeline: Timeline, category: Ints, rules: UserRules) -> Attention:
    events, work = timeline.events, timeline.work
    regions = find_regions(timeline, rules.ranges)
    work_call = regions.call_at(timeline, work.place)
    inside = np.flatnonzero(work_call >= 0)
    if timeline.mode == "device":
        foreign = events.map_names(work.row[inside], is_look_alike, bool) & ~events.named(work.row[inside], "^triton_")
        work_call[inside[foreign | (category[inside] == Category.COMMUNICATION)]] = -1
    calls = list(regions.calls)
    roles = _roles(timeline, rules)
    _call_by_names(timeline, roles, work_call, calls)

    main = _main_work(timeline, roles, work_call, len(calls))
    host_rows, host_call = _host_spans(timeline, regions, work_call, len(regions.calls))
    step = pick(timeline.step, main)
    if timeline.mode == "lost":
        step[host_call] = timeline.host_steps.step_of(events.start_ns[host_rows])
    describer = _Describer(
        timeline, calls, [roles.get(name) for name in pick(events.name[work.row], main).tolist()], main
    )

    # A call that launched nothing in the steps was only traced, captured or run before them.
    kept = np.flatnonzero(step >= 0)
    new_number = np.full(len(calls), -1)
    new_number[kept] = np.arange(len(kept))
    kinds = numbering()
    call_kind = np.array([kinds[describer.kind(call)] for call in kept.tolist()], np.int64)
    host_call = new_number[host_call]
    return Attention(
        list(kinds), call_kind, step[kept], main[kept], pick(new_number, work_call),
        host_rows[host_call >= 0], host_call[host_call >= 0],
    )  # fmt: skip


def _roles(timeline: Timeline, rules: UserRules) -> dict[int, Role]:
    events, rows = timeline.events, timeline.work.row
    names = np.flatnonzero(np.bincount(events.name[rows[events.kind[rows] == Kind.KERNEL]])).tolist()
    return {name: role for name in names if (role := rules.role_of(events.names[name]))}


def _call_by_names(timeline: Timeline, roles: dict[int, Role], work_call: Indexes, calls: list[HostCall]) -> None:
    """Make a call of each main kernel that no op explains, with the helpers on either side of it."""
    names = timeline.events.name[timeline.work.row]
    loose = np.flatnonzero((work_call < 0) & np.isin(names, list(roles)))
    in_backward = timeline.autograd.is_backward(timeline.work.place[loose])
    waiting: dict[Phase, list[int]] = {"forward": [], "backward": []}
    latest: dict[Phase, int] = {}
    for index, name, inside in zip(loose.tolist(), names[loose].tolist(), in_backward.tolist(), strict=True):
        role = roles[name]
        phase = "backward" if inside and role.implementation is _CUSTOM else role.phase
        if role.part == "before":
            waiting[phase].append(index)
            continue
        if role.part == "main":
            latest[phase] = len(calls)
            calls.append(HostCall(phase, "kernel-names", recomputed=inside and phase == "forward"))
            work_call[waiting[phase]] = latest[phase]
            waiting[phase] = []
        work_call[index] = latest.get(phase, -1)


def _main_work(timeline: Timeline, roles: dict[int, Role], work_call: Indexes, calls: int) -> Indexes:
    """Each call's longest main kernel, or else its longest piece of work."""
    inside = np.flatnonzero(work_call >= 0)
    is_main = np.isin(
        timeline.events.name[timeline.work.row[inside]], [n for n, r in roles.items() if r.part == "main"]
    )
    ranked = inside[np.lexsort((timeline.work.duration_ns[inside], is_main))]
    main = np.full(calls, -1)
    main[work_call[ranked]] = ranked
    return main


def _host_spans(timeline: Timeline, regions: Regions, work_call: Indexes, first_by_name: int) -> tuple[Ints, Ints]:
    events, work = timeline.events, timeline.work
    forward, backward = regions.forward.row, regions.backward.row
    # The compiled region around a kernel is part of its cost, when the kernel is all that it launches.
    compiled = timeline.ops.named("^Torch-Compiled Region").outermost()
    if len(compiled):
        region, of_work = compiled.innermost(regions.forward.start), compiled.innermost(work.place)
        other_work = total_by(of_work[(of_work >= 0) & (work_call < 0)], None, len(compiled))
        alone = (np.bincount(region[region >= 0], minlength=len(compiled)) == 1) & (other_work == 0)
        forward = np.where(pick(alone, region, False), pick(compiled.row, region), forward)
    by_name = np.flatnonzero(work_call >= first_by_name)
    by_name = by_name[~events.named(work.launch[by_name], "GraphLaunch") & timeline.has_launches]
    return (
        np.concatenate([forward, backward, work.launch[by_name]]),
        np.concatenate([regions.forward_call, regions.backward_call, work_call[by_name]]),
    )


class _Describer:
    """Names each call's backend and shape from its kernel, its ops and its forward pass."""

    def __init__(self, timeline: Timeline, calls: list[HostCall], roles: list[Role | None], main: Indexes) -> None:
        self._timeline, self._calls, self._roles = timeline, calls, roles
        self._kernels = timeline.name_of(pick(timeline.work.row, main))
        self._known: dict[tuple, CallKind] = {}

    def kind(self, index: int) -> CallKind:
        call, events = self._calls[index], self._timeline.events
        forward = None if call.forward is None else self.kind(call.forward)
        ops = tuple((events.name[row], events.inputs[row]) for row in call.ops)
        key = (call.phase, call.evidence, call.recomputed, call.shape, forward, ops, self._kernels[index])
        if key not in self._known:
            self._known[key] = self._describe(call, forward, self._roles[index], self._kernels[index])
        return self._known[key]

    def _describe(self, call: HostCall, forward: CallKind | None, role: Role | None, kernel: str | None) -> CallKind:
        implementation = self._implementation(call, role)
        backend, fused = implementation.backend, implementation.fused
        if forward and (role is None or implementation.named_by_op):
            backend, fused = forward.backend, forward.fused
        shape = forward.shape if forward else call.shape or self._shape(call, role)
        if role and kernel and not (forward and shape.is_known):
            hints = shape_from_name(kernel)
            shape = shape.filled_from(msgspec.structs.replace(hints, sparse=hints.sparse and shape.window is None))
        shape = with_recorded_mask(shape, self._timeline.trace.header.recording)
        return CallKind(backend, call.phase, shape, call.evidence, call.recomputed, fused)

    def _implementation(self, call: HostCall, role: Role | None) -> Implementation:
        by_op = ops_for(self._timeline, call.ops[-1])[0][0] if call.ops else None
        if role and not (role.implementation.named_by_op and by_op and by_op.backend.startswith("sdpa-")):
            return role.implementation
        return by_op or call.implementation or _CUSTOM

    def _shape(self, call: HostCall, role: Role | None) -> Shape:
        """The sizes that the caller passed, with the dtype and padding that the kernel got."""
        shapes = [shape for row in call.ops if (shape := self._read(row, role))]
        if not shapes:
            return Shape()
        outer, inner = next((shape for shape in shapes if shape.kv_len), shapes[0]), shapes[-1]
        for shape in shapes:
            outer = outer.filled_from(shape)
        padded = inner.head_dim if inner.head_dim != outer.head_dim else None
        return msgspec.structs.replace(outer, dtype=inner.dtype, kernel_head_dim=padded)

    def _read(self, row: int, role: Role | None) -> Shape | None:
        candidates = ops_for(self._timeline, row)
        own = [pair for pair in candidates if role and pair[0] is role.implementation]
        inputs = self._timeline.events.inputs_of(row)
        return next((shape for _, op in own or candidates if (shape := read_shape(op, inputs))), None)
