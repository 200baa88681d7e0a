"""How the step and the memory change over a run: jumps, drift and growth."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from traceattn.runs.history import Floats

MOST_WINDOWS, LEAST_STEPS_PER_WINDOW = 200, 4
LASTING_WINDOWS = 5  # a change must last for most of these, and the step must have been steady for as long before
LEAST_JUMP, LEAST_DRIFT = 0.10, 0.05  # of the step
NOISE_FACTOR = 6.0  # times the usual difference between neighbouring windows, which is about one standard deviation
LEAST_DRIFT_CORRELATION = 0.8  # between the order of the windows and that of their times

SETTLING_SHARE = 0.2  # of a run, in which caches fill and memory may well grow
GROWTH_PERIODS = 4
LEAST_GROWTH, LEAST_GROWTH_MB = 0.02, 20.0
LEAST_SHARE_IN_EACH_PERIOD = 0.1  # of the growth, so that one large allocation is not taken for a leak


class Change(NamedTuple):
    """Between two windows that are typical of before and after."""

    at: int  # the place, among the plain steps, of the first that is changed
    before: slice  # of the windows
    after: slice
    before_s: float
    after_s: float


def window_starts(steps: int) -> np.ndarray:
    """Windows of equal size. The last takes the steps that are left over."""
    size = max(LEAST_STEPS_PER_WINDOW, -(-steps // MOST_WINDOWS))
    return np.arange(max(1, steps // size) if steps else 0) * size


def window_means(values: Floats, starts: np.ndarray) -> Floats:
    return np.add.reduceat(values, starts) / np.diff([*starts, len(values)]) if len(starts) else np.zeros(0)


def find_jumps(step_s: Floats, starts: np.ndarray) -> list[Change]:
    """Sudden, lasting changes in either direction, the earliest first."""
    means_s, span = window_means(step_s, starts), LASTING_WINDOWS
    if len(means_s) < 2 * span:
        return []
    slope_s = float(np.median(np.diff(means_s)))
    noise_s = float(np.median(np.abs(np.diff(means_s) - slope_s)))
    candidates: list[tuple[float, int, Change]] = []
    for edge in range(span, len(means_s) - span + 1):
        before, after = slice(edge - span, edge), slice(edge, edge + span)
        before_s, after_s = float(np.median(means_s[before])), float(np.median(means_s[after]))
        sudden_s = abs(after_s - before_s - span * slope_s)
        if min(sudden_s, abs(after_s - before_s)) > max(LEAST_JUMP * min(before_s, after_s), NOISE_FACTOR * noise_s):
            # A median cannot tell the edge from its neighbours, and a mean can.
            sharpness_s = abs(float(means_s[after].mean() - means_s[before].mean()))
            candidates.append((sharpness_s, edge, Change(0, before, after, before_s, after_s)))
    jumps: dict[int, Change] = {}
    for _, edge, change in sorted(candidates, key=lambda one: -one[0]):
        if all(abs(edge - other) >= span for other in jumps):
            first, last = int(starts[edge - 2]), int(starts[edge + 2])
            jumps[edge] = change._replace(at=first + _turning_point(step_s[first:last], change))
    return [jumps[edge] for edge in sorted(jumps)]


def _turning_point(step_s: Floats, change: Change) -> int:
    """The split that leaves the steps before it nearest to the old level, and those after it to the new."""
    towards_new_s = (step_s - (change.before_s + change.after_s) / 2) * np.sign(change.after_s - change.before_s)
    return int(np.argmin(np.concatenate([[0.0], np.cumsum(towards_new_s)])[:-1]))


def find_drift(step_s: Floats, starts: np.ndarray, jumps: Sequence[Change]) -> Change | None:
    """A steady rise, beyond what the jumps explain. `after_s` is the step as the drift alone would have left it."""
    steady_s = step_s.copy()
    for jump in jumps:
        steady_s[jump.at :] -= jump.after_s - jump.before_s
    means_s, span = window_means(steady_s, starts), LASTING_WINDOWS
    if len(means_s) < 2 * span:
        return None
    before, after = slice(0, span), slice(len(means_s) - span, len(means_s))
    before_s, after_s = float(np.median(means_s[before])), float(np.median(means_s[after]))
    if after_s - before_s <= LEAST_DRIFT * before_s:
        return None
    ranks = np.argsort(np.argsort(means_s, kind="stable"))
    is_steady = np.corrcoef(np.arange(len(ranks)), ranks)[0, 1] >= LEAST_DRIFT_CORRELATION
    return Change(0, before, after, before_s, after_s) if is_steady else None


class Growth(NamedTuple):
    from_mb: float
    to_mb: float
    mb_per_step: float


def find_growth(steps: Sequence[int], sizes_mb: Sequence[float], snap_steps: Sequence[int] = ()) -> Growth | None:
    """Memory that rises in every period of the run, once it has had time to settle."""
    step, size_mb = np.array(steps, float), np.array(sizes_mb, float)
    if not len(step):
        return None
    edges = np.linspace(SETTLING_SHARE * step[-1], step[-1], GROWTH_PERIODS + 1)
    periods = [(low < step) & (step <= high) for low, high in pairwise(edges)]
    if not all(period.any() for period in periods):
        return None
    # The profiler keeps some memory after each snap, which is no leak of the script's.
    rises_mb = np.diff(size_mb, prepend=size_mb[0])
    for place in np.searchsorted(step, snap_steps):
        rises_mb[place : place + 2] = 0.0
    own_mb = size_mb[0] + np.cumsum(rises_mb)
    levels_mb = np.array([np.median(own_mb[period]) for period in periods])
    growth_mb = float(levels_mb[-1] - levels_mb[0])
    if growth_mb < max(LEAST_GROWTH * levels_mb[0], LEAST_GROWTH_MB):
        return None
    if np.diff(levels_mb).min() < LEAST_SHARE_IN_EACH_PERIOD * growth_mb:
        return None
    steps_between = float(np.median(step[periods[-1]]) - np.median(step[periods[0]]))
    return Growth(float(size_mb[periods[0]][0]), float(size_mb[-1]), growth_mb / steps_between)
