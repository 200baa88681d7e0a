"""A budget as rows to show: its largest parts with their shares, and the rest in one."""

from msgspec import Struct

from traceattn.quantities import share_of
from traceattn.report.records import Summary
from traceattn.waits.parts import Part

LEAST_SHARE = 0.002  # smaller parts always go into the rest


class BudgetRow(Struct, frozen=True):
    part: Part | None  # None for the rest
    best_ms: float  # without the profiler, where that is known
    traced_ms: float
    share_of_step: float
    share_of_longest: float


def budget_rows(summary: Summary, most_parts: int | None = None) -> list[BudgetRow]:
    """In the budget's own order. Attention has a row wherever its time is known, and so has the largest traced part."""
    traced_ms = summary.budget_ms
    best_ms = summary.true_budget_ms or traced_ms
    whole_ms, traced_whole_ms = sum(best_ms.values()), sum(traced_ms.values())
    has_attention = bool(summary.attention.calls) and summary.attention.forward_ms is not None
    large: list[Part] = [
        part
        for part in best_ms
        if best_ms[part] > LEAST_SHARE * whole_ms
        or traced_ms[part] > LEAST_SHARE * traced_whole_ms
        or (part == "attention" and has_attention)
    ]
    shown = sorted(large, key=lambda part: (part != "attention", -best_ms[part]))[:most_parts]
    # The profiler's waiting for the host is often small in the true step, and the largest part of the traced one.
    largest_traced = max(large, key=traced_ms.__getitem__, default=None)
    shown += [largest_traced] if largest_traced else []
    groups: dict[Part | None, list[Part]] = {part: [part] for part in best_ms if part in shown}
    if rest := [part for part in best_ms if part not in shown and (best_ms[part] or traced_ms[part])]:
        groups[None] = rest
    group_ms = {name: sum(best_ms[part] for part in parts) for name, parts in groups.items()}
    return [
        BudgetRow(
            name,
            group_ms[name],
            sum(traced_ms[part] for part in parts),
            share_of(group_ms[name], whole_ms),
            share_of(group_ms[name], max(group_ms.values())),
        )
        for name, parts in groups.items()
    ]
