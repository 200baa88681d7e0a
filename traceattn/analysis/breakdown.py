"""Device time by op, kernel and layer; launches, syncs and the ops that kept the device waiting."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from traceattn.analysis.idle import HOST, SYNC
from traceattn.analysis.results import Communication, HostWait, KernelTime, Launches, LayerTime, OpTime, Sync
from traceattn.analysis.study import PHASES, Study
from traceattn.attention.kernel_names import short_name
from traceattn.kineto.events import Ints, Mask
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import Intervals, pick, total_by
from traceattn.timeline.spans import Spans

MAX_OPS = 400  # enough for `compare` to pair nearly all of the time
MAX_ROWS = 15
MAX_LAYERS = 200
NO_OP = "(outside any op)"

MODULE = "nn.Module: "
_BUILT_IN_RANGE = (
    r"^(ProfilerStep#|Optimizer\.|nccl:|gloo:|## Call Compiled|Distributed\w+\.|enumerate\(|FSDP::|FullySharded)"
)


def _groups(amounts: Ints, *keys: Ints) -> Iterator[tuple[int, int, float]]:
    """For each distinct combination of keys, largest first: a position that has it, how many do, and their total."""
    combined = np.zeros(len(amounts), np.int64)
    for key in keys:
        combined = combined * (int(key.max(initial=0)) + 2) + key + 1
    _, first, group, counts = np.unique(combined, return_index=True, return_inverse=True, return_counts=True)
    totals = total_by(group, amounts, len(first))
    order = np.argsort(-totals, kind="stable")
    return zip(first[order].tolist(), counts[order].tolist(), totals[order].tolist(), strict=True)


def top_ops(study: Study) -> tuple[OpTime, ...]:
    """Outside attention. Work that no op launched goes by its kernel's short name."""
    timeline, events = study.timeline, study.timeline.events
    outside = np.flatnonzero(study.category != Category.ATTENTION)
    op, category = timeline.work_op[outside], study.category[outside]
    row = np.where(op >= 0, op, timeline.work.row[outside])
    totals: defaultdict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0, 0])
    for at, count, total_ns in _groups(
        timeline.work.duration_ns[outside], events.name[row], events.inputs[row], category
    ):
        name = events.name_of(row[at])
        # Inductor numbers its kernels afresh in every compilation.
        name = re.sub(r"^(triton_.*)_\d+$", r"\1", name if op[at] >= 0 else short_name(name))
        entry = totals[name, events.inputs_of(row[at]).describe(), Category(category[at]).label]
        entry[0] += count
        entry[1] += total_ns
    largest = sorted(totals.items(), key=lambda item: -item[1][1])[:MAX_OPS]
    return tuple(
        OpTime(
            op=name, shape=shape, category=label, count=count / timeline.steps, device_ms=timeline.per_step_ms(total_ns)
        )
        for (name, shape, label), (count, total_ns) in largest
    )


def top_kernels(study: Study, which: Mask) -> tuple[KernelTime, ...]:
    timeline = study.timeline
    if timeline.mode != "device":
        return ()
    rows, category = timeline.work.row[which], study.category[which]
    groups = list(_groups(timeline.work.duration_ns[which], timeline.events.name[rows], category))[:MAX_ROWS]
    return tuple(
        KernelTime(
            kernel=timeline.events.name_of(rows[at]),
            category=Category(category[at]).label,
            count=count / timeline.steps,
            device_ms=timeline.per_step_ms(total_ns),
        )
        for at, count, total_ns in groups
    )


def _layer_spans(study: Study) -> Spans:
    """The outermost modules of which there are several of a class, such as a transformer's blocks, and the modules
    beside them. Without modules, the user's ranges."""
    timeline = study.timeline
    modules = timeline.frames.named(f"^{MODULE}")
    if not len(modules):
        return timeline.annotations.take(~timeline.events.named(timeline.annotations.row, _BUILT_IN_RANGE))
    names = [timeline.events.names[name] for name in np.unique(timeline.events.name[modules.row]).tolist()]
    instances = Counter(name.rpartition("_")[0] for name in names)
    parent_of_any = np.zeros(len(modules), bool)
    parent_of_any[modules.parent[modules.parent >= 0]] = True
    repeated = timeline.events.map_names(
        modules.row,
        lambda name: instances[name.rpartition("_")[0]] > 1 and not name.startswith(f"{MODULE}Sequential"),
        bool,
    )
    return modules.take(repeated | ~parent_of_any).outermost()


def work_layers(study: Study) -> Ints:
    """Row of the layer of each piece of work, or -1. Backward belongs to the layer of its forward op."""
    timeline = study.timeline
    layers = _layer_spans(study)
    if not len(layers):
        return np.full(len(timeline.work), -1)
    return layers.row_at(timeline.autograd.forward_place(timeline.work.place))


def layer_name(name: str | None) -> str | None:
    return name and name.removeprefix(MODULE)


def layers(study: Study) -> tuple[LayerTime, ...]:
    timeline = study.timeline
    row = work_layers(study)
    name, duration_ns = timeline.events.name[row[row >= 0]], timeline.work.duration_ns[row >= 0]
    attention_ns = np.bincount(name, duration_ns * (study.category[row >= 0] == Category.ATTENTION))
    # In the order in which they first ran.
    groups = sorted(list(_groups(duration_ns, name))[:MAX_LAYERS])
    return tuple(
        LayerTime(
            layer=timeline.events.names[name[at]].removeprefix(MODULE),
            device_ms=timeline.per_step_ms(total_ns),
            attention_ms=timeline.per_step_ms(attention_ns[name[at]]),
        )
        for at, _, total_ns in groups
    )


def launch_statistics(study: Study) -> Launches | None:
    timeline, host = study.timeline, study.host
    if not timeline.has_launches or not len(timeline.work):
        return None
    first = timeline.work.take(host.first_of_launch)
    depth = host.queue_depth[host.first_of_launch]
    return Launches(
        count=len(first) / timeline.steps,
        graph_launches=int(timeline.events.named(first.launch, "GraphLaunch").sum()) / timeline.steps,
        host_ms=timeline.per_step_ms((timeline.events.end_ns[first.launch] - first.launch_ns).sum()),
        queue_full_ms=timeline.per_step_ms(host.blocks.intervals(~host.blocks.is_sync).total_ns),
        median_delay_us=float(np.median(host.launch_delay_ns[host.first_of_launch])) / 1e3,
        median_queue_depth=float(np.median(depth)),
        max_queue_depth=int(depth.max()),
    )


def without_folders(frame: str) -> str:
    """Reports get shared, and a frame's folders can name the user."""
    return re.split(r"[/\\]", frame)[-1]


def syncs(study: Study) -> tuple[Sync, ...]:
    timeline, blocks, idle = study.timeline, study.host.blocks, study.idle
    if not timeline.has_launches:
        return ()
    points, names, frames = study.host.sync_points()
    sources = [name and without_folders(name) for name in timeline.name_of(frames)]
    # The blocks of one sync come one after another, and the last stands for them.
    every = np.flatnonzero(blocks.is_sync)
    blocked_ns = total_by(np.searchsorted(points, every), (blocks.free_ns - blocks.start_ns)[every], len(points))
    after = idle.after_sync >= 0
    wait_ns = total_by(np.searchsorted(points, idle.after_sync[after]), idle.cause_ns[SYNC][after], len(points))
    totals: defaultdict[tuple[str, str | None], np.ndarray] = defaultdict(lambda: np.zeros(3))
    for key, *amounts in zip(zip(names, sources, strict=True), np.ones(len(points)), blocked_ns, wait_ns, strict=True):
        totals[key] += amounts
    found = [
        Sync(
            name=name,
            source=source,
            count=float(count) / timeline.steps,
            blocked_ms=timeline.per_step_ms(blocked),
            wait_ms=timeline.per_step_ms(wait),
        )
        for (name, source), (count, blocked, wait) in totals.items()
    ]
    return tuple(sorted(found, key=lambda sync: -sync.wait_ms)[:MAX_ROWS])


def host_waits(study: Study) -> tuple[tuple[HostWait, ...], dict[str, float]]:
    """The waiting for the host, by the op and phase of the work that was being prepared, and by phase alone."""
    timeline, idle = study.timeline, study.idle
    waited = (idle.cause_ns[HOST] > 0) & (idle.next_work >= 0)
    next_work, wait_ns = idle.next_work[waited], idle.cause_ns[HOST][waited]
    op, phase = timeline.work_op[next_work], study.work_phase[next_work]
    names = pick(timeline.events.name, op)
    by_op = tuple(
        HostWait(
            op=timeline.events.names[names[at]] if names[at] >= 0 else NO_OP,
            phase=PHASES[phase[at]],
            wait_ms=timeline.per_step_ms(total_ns),
        )
        for at, _, total_ns in list(_groups(wait_ns, names, phase))[:MAX_ROWS]
    )
    return by_op, dict(zip(PHASES, map(timeline.per_step_ms, total_by(phase, wait_ns, len(PHASES))), strict=True))


def communication(study: Study) -> Communication:
    """Exposed is what the step waits for: collectives with nothing beside them, and the device idle for other ranks."""
    timeline = study.timeline
    kernels = timeline.work.take(study.category == Category.COMMUNICATION)
    active = Intervals.union(kernels.start_ns, kernels.end_ns) | study.host.collectives
    active_ms = timeline.per_step_ms(active.overlap(timeline.step_start_ns, timeline.step_end_ns).sum())
    exposed_ms = study.budget_ms["communication"] + study.budget_ms["wait_communication"]
    return Communication(exposed_ms=exposed_ms, overlapped_ms=max(active_ms - exposed_ms, 0.0))
