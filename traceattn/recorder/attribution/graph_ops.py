"""The ops of a captured CUDA graph, and which of them made each kernel of its replays."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec
import torch

from traceattn.recorder.attribution.lines import MARKER
from traceattn.recorder.attribution.observer import Observed
from traceattn.recorder.profiling import device_events
from traceattn.trace.formats.recording import CapturedOp, Graph

NODES_MARKER = "traceattn: nodes "
UNKNOWN_OP = "(one of several ops)"
# These have code for CUDA, but only to allocate or to look at a tensor anew.
_LAUNCHES_NOTHING = re.compile(r"aten::(empty\w*|resize_|set_|view\w*|as_strided|_reshape_alias|unfold|record_stream)")
_PREPARES_THE_NEXT = re.compile(r"(?i)^memset")
_FINISHES_THE_LAST = re.compile(r"splitKreduce|GammaBeta|reduce_1Block")


@dataclass
class _Stretch:
    """The ops between two counts of the graph's nodes."""

    nodes: int = 0
    launchers: list[int] = field(default_factory=list)
    spot: int = -1


@dataclass(eq=False)
class Capture:
    ops: list[CapturedOp]  # with the number of a spot in the place of each site
    stretches: list[_Stretch]

    @property
    def nodes(self) -> int:
        return sum(stretch.nodes for stretch in self.stretches)


def read_capture(observed: list[Observed]) -> Capture:
    ops: list[CapturedOp] = []
    index_of_id: dict[int, int] = {}
    in_launcher: set[int] = set()
    spot_of_thread: dict[int, int] = {}
    stretches, counted = [_Stretch()], 0
    for one in observed:
        spot = spot_of_thread.get(one.thread, -1)
        if one.name.startswith(MARKER):
            spot_of_thread[one.thread] = int(one.name.removeprefix(MARKER))
        elif one.name.startswith(NODES_MARKER):
            count = int(one.name.removeprefix(NODES_MARKER))
            stretches[-1].nodes, stretches[-1].spot = count - counted, spot
            stretches.append(_Stretch())
            counted = count
        elif len(stretches) > 1:  # The first count comes when the capture has begun.
            parent = index_of_id.get(one.parent_id, -1)
            index_of_id[one.id] = len(ops)
            if parent in in_launcher:
                in_launcher.add(len(ops))
            elif _launches(one.name):
                in_launcher.add(len(ops))
                stretches[-1].launchers.append(len(ops))
            ops.append(CapturedOp(one.name, parent, spot, one.is_range, one.sequence, one.forward_thread, one.inputs))
    return Capture(ops, [stretch for stretch in stretches if stretch.nodes])


@cache
def _launches(name: str) -> bool:
    """Whether an op has a kernel of its own, rather than only calling other ops."""
    if name == "aten::copy_" or name.startswith("triton_"):
        return True
    namespace, _, op = name.partition("::")
    if _LAUNCHES_NOTHING.fullmatch(name) or not op.isidentifier():
        return False
    packet = getattr(getattr(torch.ops, namespace, None), op, None)
    names = [getattr(packet, overload).name() for overload in packet.overloads()] if packet else []
    return any(torch._C._dispatch_has_kernel(one) and _has_own_code(one) for one in names)


def _has_own_code(op: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for key in ("CUDA", "CPU"))


def graphs_of(profile: Any, replayed: Sequence[Capture | None], site_of_spot: Callable[[int], int]) -> list[Graph]:
    """`replayed` are the graphs that one step launches, in order."""
    work = defaultdict(list)
    for event in sorted(device_events(profile), key=lambda event: event.start_ns()):
        if not event.is_user_annotation():
            work[event.correlation_id()].append(event)
    calls = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    launches = [event.correlation_id() for event in calls if re.match(r"cu(da)?GraphLaunch", event.name())]
    if not replayed or len(launches) % len(replayed):
        return []
    launches_of = defaultdict(list)
    for nth, launch in enumerate(launches):
        capture, pieces = replayed[nth % len(replayed)], work[launch]
        # Branches of a graph run on streams of their own, and so in no known order.
        if capture and len(pieces) == capture.nodes and len({piece.device_resource_id() for piece in pieces}) == 1:
            launches_of[capture].append(launch)
    return [
        stored_graph(capture, [piece.name() for piece in work[ids[0]]], ids, site_of_spot)
        for capture, ids in launches_of.items()
    ]


def stored_graph(
    capture: Capture, kernels: list[str], launch_ids: list[int], site_of_spot: Callable[[int], int]
) -> Graph:
    ops = list(capture.ops)
    work_ops: list[int] = []
    for stretch in capture.stretches:
        owners = _owners(stretch.launchers, kernels[len(work_ops) : len(work_ops) + stretch.nodes])
        if owners is None:
            around = _op_around_all(ops, stretch.launchers)
            if around < 0 or ops[around].is_range:
                ops.append(CapturedOp(UNKNOWN_OP, around, stretch.spot))
                around = len(ops) - 1
            owners = [around] * stretch.nodes
        work_ops += owners
    ops = [msgspec.structs.replace(op, site=site_of_spot(op.site) if op.site >= 0 else -1) for op in ops]
    return Graph(tuple(ops), tuple(work_ops), tuple(launch_ids))


def _owners(launchers: list[int], kernels: list[str]) -> list[int] | None:
    """An op for each kernel, or None if their numbers do not settle it."""
    if len(launchers) == 1:
        return launchers * len(kernels)
    nth, nths = -1, []
    for before, kernel in zip(["", *kernels], kernels, strict=False):
        goes_on = nth >= 0 and (_PREPARES_THE_NEXT.search(before) or _FINISHES_THE_LAST.search(kernel))
        nth += 0 if goes_on else 1
        nths.append(nth)
    if nth + 1 == len(launchers):
        return [launchers[nth] for nth in nths]
    return launchers if len(launchers) == len(kernels) else None


def _op_around_all(ops: list[CapturedOp], members: list[int]) -> int:
    lineages = []
    for member in members:
        lineages.append([member])
        while (parent := ops[lineages[-1][-1]].parent) >= 0:
            lineages[-1].append(parent)
    return next((op for op in lineages[0] if all(op in other for other in lineages)), -1) if lineages else -1
