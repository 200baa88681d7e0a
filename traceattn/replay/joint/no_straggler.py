"""The scenario `no-straggler`: in each step, no rank works longer than the median of the other ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from traceattn.replay.plan import HostPart, Plan
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Floats, Indexes

# Time that depends on the other ranks or on the device is no work of the rank's own.
_OWN_HOST_PARTS = [part not in (HostPart.BLOCKED, HostPart.COMMUNICATION) for part in HostPart]
_OWN_CATEGORIES = [category != Category.COMMUNICATION for category in Category]


def median_of_others(values: Floats) -> Floats:
    """For each entry along the first axis, the median of the other entries there. There must be two or more."""
    others = len(values) - 1
    ordered, position = np.sort(values, axis=0), values.argsort(axis=0).argsort(axis=0)
    low, high = (np.where(position > nth, ordered[nth], ordered[nth + 1]) for nth in ((others - 1) // 2, others // 2))
    return (low + high) / 2


def without_stragglers(plans: Sequence[Plan]) -> list[Plan]:
    """The plans are of the same steps."""
    host_shares = _shares_left(np.array([np.diff(plan.step_edges.host_elapsed_ns) for plan in plans]), _OWN_HOST_PARTS)
    device_shares = _shares_left(np.array([_device_ns(plan) for plan in plans]), _OWN_CATEGORIES)
    return [_scaled(*each) for each in zip(plans, host_shares, device_shares, strict=True)]


def _step_of_work(plan: Plan) -> Indexes:
    return np.repeat(np.arange(plan.steps), np.diff(plan.step_edges.launched_before))


def _device_ns(plan: Plan) -> Floats:
    """A row for each category and a column for each step."""
    cell = plan.work.category.astype(np.int64) * plan.steps + _step_of_work(plan)
    return total_by(cell, plan.work.duration_ns, len(Category) * plan.steps).reshape(len(Category), plan.steps)


def _shares_left(time_ns: Floats, is_own: list[bool]) -> Floats:
    """Both are by rank, part and step.

    A rank loses what its total exceeds the others' by, and loses it from the parts in which it exceeds them. So a
    rank that only divides the same time differently loses nothing.
    """
    own_ns = time_ns * np.array(is_own)[:, None]
    total_ns = own_ns.sum(axis=1, keepdims=True)
    total_excess_ns = np.maximum(total_ns - median_of_others(total_ns), 0)
    excess_ns = np.maximum(own_ns - median_of_others(own_ns), 0)
    lost_share = np.minimum(total_excess_ns / np.maximum(excess_ns.sum(axis=1, keepdims=True), 1), 1)
    return 1 - excess_ns * lost_share / np.maximum(time_ns, 1)


def _scaled(plan: Plan, host_share: Floats, device_share: Floats) -> Plan:
    edges_ns = plan.step_edges.host_elapsed_ns
    new_edges_ns = np.hstack([edges_ns[:, :1], np.cumsum(np.diff(edges_ns) * host_share, axis=1)])

    def on_new_clock(record: Any) -> Any:
        rows = [np.interp(*part) for part in zip(record.host_elapsed_ns, edges_ns, new_edges_ns, strict=True)]
        return replace(record, host_elapsed_ns=np.array(rows))

    duration_ns = plan.work.duration_ns * device_share[plan.work.category, _step_of_work(plan)]
    return replace(
        plan,
        work=replace(on_new_clock(plan.work), duration_ns=duration_ns),
        blocks=on_new_clock(plan.blocks),
        step_edges=on_new_clock(plan.step_edges),
        host_total_ns=new_edges_ns[:, -1],
    )
