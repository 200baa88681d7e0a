"""The way from the base step to the new one, part by part, for a table or a figure."""

from dataclasses import dataclass

from traceattn.comparison.records import RESIDUAL, ComparisonSummary, OpChange
from traceattn.quantities import label, share_of

LEAST_SHARE = 0.002  # of the step; device time repeats to about that, so a smaller change gets no row


@dataclass(frozen=True)
class Stage:
    name: str
    base_ms: float
    new_ms: float
    change_ms: float
    size: float  # the change as a share of the largest one, with its sign


@dataclass(frozen=True)
class Waterfall:
    parts: tuple[Stage, ...]  # they add up to the step
    step: Stage


def waterfall(result: ComparisonSummary, most_parts: int | None = None) -> Waterfall:
    """Attention, the parts that changed most, and the sum of all others."""
    base, new, change_ms = result.base, result.new, result.change_ms
    least_ms = LEAST_SHARE * max(base.step_ms, new.step_ms)
    moved = [part for part in change_ms if part != "attention" and abs(change_ms[part]) > least_ms]
    shown = {"attention", *sorted(moved, key=lambda part: -abs(change_ms[part]))[:most_parts]}

    def rest_ms() -> list[float]:
        return [sum(part_ms for part, part_ms in run.budget_ms.items() if part not in shown) for run in (base, new)]

    # The residual can be negative, and the rest must not be.
    if min(rest_ms()) < -least_ms:
        shown.add(RESIDUAL)
    rows = [(label(part), base.budget_ms[part], new.budget_ms[part]) for part in change_ms if part in shown]
    base_rest_ms, new_rest_ms = rest_ms()
    rows += [("the rest", base_rest_ms, new_rest_ms), ("step", base.step_ms, new.step_ms)]
    largest_ms = max(abs(new_ms - base_ms) for _, base_ms, new_ms in rows)
    *parts, step = (
        Stage(name, base_ms, new_ms, new_ms - base_ms, share_of(new_ms - base_ms, largest_ms))
        for name, base_ms, new_ms in rows
    )
    return Waterfall(tuple(parts), step)


def notable_ops(result: ComparisonSummary) -> list[OpChange]:
    return [op for op in result.ops if abs(op.change_ms) > LEAST_SHARE * result.base.step_ms]
