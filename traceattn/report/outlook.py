"""The step over a range of batches and lengths, and the sizes at which something changes.

It takes dozens of replays, so it is worked out only where it is shown.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from traceattn.causes.advisor import Advisor
from traceattn.causes.pricing.memory import predict_memory
from traceattn.causes.sizing import why_no_length
from traceattn.replay.costs import busy_ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.scenarios import MOST_FACTOR, Amount, Scenario, Size
from traceattn.timeline.categories import Category
from traceattn.waits.parts import DEVICE_BOUND_SHARE

PLOTTED_FACTORS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
MOST_SEARCHED_FACTOR = 1024
REFINEMENTS = 4  # of a size between two powers of two, which leaves it within 4%
HALF = 0.5


class Point(NamedTuple):
    """The step at one batch or length."""

    size: int
    step_ms: float
    gain: float  # per token
    attention_share: float | None
    busy_share: float
    peak_memory_mb: float | None
    fits: bool | None


@dataclass(frozen=True)
class Outlook:
    """A point is None where the search found none."""

    why_not: str | None = None  # there are no other sizes at all
    why_no_length: str | None = None
    traced: Point | None = None  # by its batch
    passes: int = 1  # in a step, each of one batch
    length: int | None = None
    length_unit: str = "tokens"
    capacity_mb: float | None = None
    by_batch: tuple[Point, ...] = ()
    by_length: tuple[Point, ...] = ()
    largest_batch: Point | None = None  # that is known to fit
    device_bound_from: Point | None = None  # the least batch at which the GPU is the limit
    half_attention_from: Point | None = None  # the least length at which attention is half the step
    step_is_true: bool = True
    waits_for: str | None = None  # `input` or `communication`, if that is the limit now


def outlook_of(advisor: Advisor) -> Outlook:
    study, passes = advisor.study, advisor.study.passes
    why_not = advisor.why_unpredictable(Scenario(amounts={"batch": Amount(2)}))
    if why_not or study.predictor is None or passes.samples is None:
        return Outlook(why_not or "they are predicted only from warm steps on a GPU")
    samples, length = round(passes.samples), passes.length and round(passes.length)

    def at_batch(size: int) -> Point:
        return _point(advisor, "batch", size)

    def at_length(size: int) -> Point:
        return _point(advisor, "length", size)

    largest = _largest_batch(advisor, samples)
    has_attention = at_batch(samples).attention_share
    capacity_bytes = study.timeline.device.memory_bytes
    return Outlook(
        why_no_length=None if length else why_no_length(study),
        traced=at_batch(samples),
        passes=passes.accumulated or 1,
        length=round(length) if length else None,
        length_unit="patches" if passes.batches[0].is_images else "tokens",
        capacity_mb=capacity_bytes / 1e6 if capacity_bytes else None,
        by_batch=tuple(map(at_batch, _plotted(samples))),
        by_length=tuple(map(at_length, _plotted(length))) if length else (),
        largest_batch=at_batch(largest) if largest else None,
        device_bound_from=_least(at_batch, samples, lambda point: point.busy_share >= DEVICE_BOUND_SHARE),
        half_attention_from=_least(at_length, round(length), lambda point: (point.attention_share or 0) >= HALF)
        if length and has_attention
        else None,
        step_is_true=study.step.is_true,
        waits_for=study.bound if study.bound in ("input", "communication") else None,
    )


def _plotted(traced: float) -> list[int]:
    return sorted({max(round(traced * factor), 1) for factor in PLOTTED_FACTORS})


def _point(advisor: Advisor, name: str, size: int) -> Point:
    study, work, predictor = advisor.study, advisor.work, advisor.study.predictor
    assert predictor is not None
    applied = advisor.apply(Scenario(amounts={name: Amount(size, is_factor=False)}))
    edit, factors = applied.edits.likeliest, applied.step.size
    traced_ms, step_ms = predictor.rough_ms(edit)
    if study.bound == "input":  # the loader's pace stays
        step_ms = max(step_ms, traced_ms * factors.batch)
    step_ms = max(step_ms, 1e-9)

    def share(category: Category) -> float:
        return float(applied.step.device_ns[0, work.category == category].sum()) / work.steps / 1e6 / step_ms

    peak_bytes, fits = applied.memory
    return Point(
        size=size,
        step_ms=step_ms,
        gain=traced_ms * factors.batch * factors.length / step_ms - 1,
        attention_share=None if study.unresolved.any() else min(share(Category.ATTENTION), 1),
        busy_share=busy_ms(predictor.plan, edit) / step_ms,
        peak_memory_mb=None if peak_bytes is None else peak_bytes / 1e6,
        fits=fits,
    )


def _least(at: Callable[[int], Point], traced: int, holds: Callable[[Point], bool]) -> Point | None:
    """The least size, from the traced one on, at which a test holds."""
    high = traced
    while not holds(at(high)):
        high *= 2
        if high > traced * MOST_SEARCHED_FACTOR:
            return None
    low = max(high // 2, traced)
    for _ in range(REFINEMENTS):
        middle = _round_size(math.sqrt(low * high))
        if low < middle < high:
            low, high = (low, middle) if holds(at(middle)) else (middle, high)
    return at(high)


def _round_size(size: float) -> int:
    """To two digits, as the search is no finer."""
    return int(float(f"{round(size):.2g}"))


def _largest_batch(advisor: Advisor, samples: int) -> int | None:
    """None where the memory is unknown. It needs no replay, so it is found to the sample."""
    step, traced = EditableStep(advisor.work), advisor.study.passes.samples or samples
    if predict_memory(step.with_size(Size(batch=2))).peak_bytes is None or not step.timeline.device.memory_bytes:
        return None
    low, high = samples, int(traced * MOST_FACTOR)
    while high - low > 1:
        middle = (low + high) // 2
        fits = predict_memory(step.with_size(Size(batch=middle / traced))).fits
        low, high = (middle, high) if fits else (low, middle)
    return low
