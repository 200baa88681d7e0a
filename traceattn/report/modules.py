"""Device time by module."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from traceattn.quantities import share_of
from traceattn.replay.study import Study
from traceattn.report.records import LayerTime, ModuleTime, ModuleType
from traceattn.timeline.categories import BACKWARD, FORWARD, OPTIMIZER, Category
from traceattn.timeline.grouping import groups_by_total
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.spans import Spans
from traceattn.timeline.stacks import MODULE_PREFIX as MODULE
from traceattn.trace.events import Floats, Mask, Rows

MAX_LAYERS = 200
_BUILT_IN_RANGE = (
    r"^(ProfilerStep#|Optimizer\.|nccl:|gloo:|## Call Compiled|Distributed\w+\.|enumerate\(|FSDP::|FullySharded)"
)


class OwnTimes(NamedTuple):
    """For each module, its time per step without that of its children."""

    device: Floats
    forward: Floats
    backward: Floats
    attention: Floats


def _is_computation(study: Study) -> Mask:
    """A collective moves the gradients of many modules, and is launched from whichever finishes last."""
    return (study.category != Category.COMMUNICATION) & (study.work_phase != OPTIMIZER)


def own_times_ms(study: Study) -> OwnTimes:
    timeline, module = study.timeline, study.modules.work.module
    counted = (module >= 0) & _is_computation(study)

    def time_ms(which: Mask) -> Floats:
        total_ns = total_by(module[which], timeline.work.duration_ns[which], len(study.modules.tree))
        return total_ns / timeline.steps / 1e6

    return OwnTimes(
        device=time_ms(counted),
        forward=time_ms(counted & (study.work_phase == FORWARD)),
        backward=time_ms(counted & (study.work_phase == BACKWARD)),
        attention=time_ms(counted & (study.category == Category.ATTENTION)),
    )


def module_coverage(study: Study) -> float | None:
    """The share of the forward and backward time that lies in a module."""
    if not len(study.modules.tree):
        return None
    counted, duration_ns = _is_computation(study), study.timeline.work.duration_ns
    in_module = counted & (study.modules.work.module >= 0)
    return share_of(float(duration_ns[in_module].sum()), float(duration_ns[counted].sum()))


def module_types(study: Study) -> tuple[ModuleType, ...]:
    """Longest first."""
    tree = study.modules.tree
    if not len(tree):
        return ()
    own_ms = own_times_ms(study).device
    columns = (np.bincount(tree.type), tree.by_type(own_ms), np.bincount(tree.type, own_ms))
    rows = [
        ModuleType(type=name, count=count, device_ms=device_ms, own_ms=type_own_ms)
        for name, count, device_ms, type_own_ms in zip(tree.types, *(one.tolist() for one in columns), strict=True)
        if device_ms
    ]
    return tuple(sorted(rows, key=lambda row: -row.device_ms))


def module_tree(study: Study) -> tuple[ModuleTime, ...]:
    """With repeated layers folded, and without the modules that launch nothing."""
    if not len(study.modules.tree):
        return ()
    tree, entry = study.modules.tree.folded
    own = OwnTimes(*(total_by(entry, times_ms, len(tree)) for times_ms in own_times_ms(study)))
    total = OwnTimes(*map(tree.with_children, own))
    count, source = np.bincount(entry), _longest_sources(study)
    return tuple(
        ModuleTime(
            module=tree.paths[at],
            type=tree.types[tree.type[at]],
            depth=int(tree.depth[at]),
            count=int(count[at]),
            device_ms=float(total.device[at]),
            own_ms=float(own.device[at]),
            forward_ms=float(total.forward[at]),
            backward_ms=float(total.backward[at]),
            attention_ms=float(total.attention[at]),
            source=source.get(at),
        )
        for at in tree.reading_order.tolist()
        if total.device[at]
    )


def _longest_sources(study: Study) -> dict[int, str]:
    """For each entry of the folded tree, the line with the most of its own time."""
    modules = study.modules
    entry, source = pick(modules.tree.folded[1], modules.work.module), modules.work.source
    longest: dict[int, str] = {}
    for at, _, _ in groups_by_total(study.timeline.work.duration_ns, entry, source):
        if source[at] >= 0:
            longest.setdefault(int(entry[at]), modules.sources[source[at]])
    return longest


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


def work_layers(study: Study) -> Rows:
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
    groups = sorted(list(groups_by_total(duration_ns, name))[:MAX_LAYERS])
    return tuple(
        LayerTime(
            layer=timeline.events.names[name[at]].removeprefix(MODULE),
            device_ms=timeline.per_step_ms(total_ns),
            attention_ms=timeline.per_step_ms(attention_ns[name[at]]),
        )
        for at, _, total_ns in groups
    )
