"""Every kernel and every op by name. Only the page lists them all, so that its search can find any of them."""

import numpy as np
from msgspec import Struct

from traceattn.replay.study import Study
from traceattn.timeline.categories import Category
from traceattn.timeline.grouping import label_with_most, number_alike
from traceattn.timeline.intervals import pick, total_by
from traceattn.trace.events import Indexes, Rows


class NameTime(Struct, frozen=True):
    """Per step. The category, op and source are those with the largest part of its time; None if that is unknown."""

    name: str
    category: str | None
    count: float
    device_ms: float
    attention_ms: float  # the part of that time that lies in attention
    op: str | None
    source: str | None


class Catalogue(Struct, frozen=True):
    """A row for each name, longest first."""

    kernels: list[NameTime]  # none in a trace without a device
    ops: list[NameTime]  # those inside attention too


def catalogue_of(study: Study) -> Catalogue:
    timeline = study.timeline
    kernels = _by_name(study, timeline.work.row) if timeline.mode == "device" else []
    return Catalogue(kernels, _by_name(study, timeline.work_op))


def _by_name(study: Study, owner: Rows) -> list[NameTime]:
    """`owner` is the event that each piece of work counts for, or -1."""
    timeline, events = study.timeline, study.timeline.events
    work = np.flatnonzero(owner >= 0)
    owner, duration_ns = owner[work], timeline.work.duration_ns[work]
    first, group = number_alike(events.name[owner])
    total_ns = total_by(group, duration_ns, len(first))
    attention_ns = total_by(group, duration_ns * (study.category[work] == Category.ATTENTION), len(first))
    counts = total_by(group[number_alike(group, owner)[0]], None, len(first))

    def main_labels(names: list[str], label: Indexes) -> list[str | None]:
        main = label_with_most(group, label[work], duration_ns, len(first))
        return [names[at] if at >= 0 else None for at in main.tolist()]

    categories = main_labels([category.label for category in Category], study.category)
    ops = main_labels(events.names, pick(events.name, timeline.work_op))
    sources = main_labels(study.modules.sources, study.modules.work.source)
    return [
        NameTime(
            name=events.name_of(owner[first[at]]),
            category=categories[at],
            count=float(counts[at]) / timeline.steps,
            device_ms=timeline.per_step_ms(total_ns[at]),
            attention_ms=timeline.per_step_ms(attention_ns[at]),
            op=ops[at],
            source=sources[at],
        )
        for at in np.argsort(-total_ns, kind="stable").tolist()
    ]
