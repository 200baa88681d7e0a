"""Whether a run's losses are the baseline's.

Each loss is judged by what the runs had shown up to it. So a late spike or late scatter excuses nothing before it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from traceattn.trace.events import Floats
from traceattn.trace.formats.trial import Observed
from traceattn.trials.records import LossCheck

# How far rounding moves a loss, as a share of it. bf16 keeps 8 bits and fp16 and TF32 keep 11, so a single value is off
# by up to 0.4% and 0.05%. These allow for several such roundings in a row, and fp32's for sums in another order.
ROUNDING = {"bf16": 0.02, "fp16": 0.005, "tf32": 0.005, "fp32": 0.001}
EXACT = 1e-5  # for a fix that leaves the arithmetic alone: a hundred of fp32's last bits
# Rounding also bends each update, so two runs part further the more they have learnt.
ROUNDING_PER_SHARE_LEARNT = 5
# The rerun is one sample of the script's own scatter. Of two largest among five normal values, one is four times the
# other in under 1% of cases. So the first five losses are judged together.
RERUN_FACTOR, FIRST_LOSSES = 4, 5
# Where the script's own scatter explains more than this, it could also hide a real change.
MOST_TELLING_TOLERANCE = 0.25
# The losses of two unrelated batches differ by up to three quarters of the range of all. A run shows that it follows
# the baseline only if it stays well within that.
MOST_TELLING_SHARE_OF_RANGE = 0.25
# A sensitive training multiplies a difference of rounding from step to step, where a fault appears all at once.
MOST_GRADUAL_GROWTH = 10

Cause = Literal["no-losses", "not-finite", "baseline-not-finite", "too-far", "gradual", "scatter", "flat"]


@dataclass(frozen=True)
class Drift:
    check: LossCheck
    cause: Cause | None = None  # why they do not agree
    share: float | None = None
    tolerance: float | None = None
    at: int | None = None  # the number of the first loss that is off, from 1


def drift_between(base: Observed, new: Observed) -> float | None:
    """The largest difference, as a share of the baseline's values. Infinite if a new one is not finite."""
    old = _series(base)
    shares = _shares(old, _series(new), _window(base))
    return float(shares.max()) if len(shares) and (np.nan_to_num(old).any() or shares.any()) else None


def judge_drift(
    base: Observed,
    rerun: Observed | None,
    new: Observed,
    precisions: Collection[str | None],
    *,
    keeps_dropout: bool = False,
    on_gpu: bool = False,
) -> Drift:
    """
    Args:
        precisions: The dtypes whose rounding the fix may change, of which the coarsest counts. An exact fix has none.
        keeps_dropout: The fix has no reason to draw other random numbers.
    """
    old, values, window = _series(base), _series(new), _window(base)
    if drift_between(base, new) is None:
        return Drift("unknown", "no-losses")
    shares = _shares(old, values, window)
    growth = 1 + ROUNDING_PER_SHARE_LEARNT * _share_learnt(base)[: len(shares)]
    from_rounding = _rounding(precisions, len(shares), repeats=not on_gpu or _repeats(base, rerun)) * growth
    from_chance = RERUN_FACTOR * _scatter(base, rerun, len(shares), keeps_dropout or _begins_alike(base, new))
    tolerances = from_rounding + from_chance

    is_base_finite = not np.isnan(old).any()
    # The fix's run may be the longer one, and its further losses count too.
    broken = np.flatnonzero(np.isnan(values) if is_base_finite else np.isinf(shares))
    if len(broken) or np.isinf(shares).any():
        at = int(broken[0]) if len(broken) else int(shares.argmax())
        return Drift("differ", "not-finite", None, float(tolerances[min(at, len(shares) - 1)]), at + 1)

    is_off = shares > tolerances
    is_gradual = (shares <= MOST_GRADUAL_GROWTH * np.append(0, np.maximum.accumulate(shares)[:-1])) & (
        shares <= ROUNDING["bf16"] * growth
    )
    is_gradual[:window] = False
    is_wrong = is_off & ~is_gradual
    worst = int(np.argmax(shares * is_wrong if is_wrong.any() else shares))
    share, tolerance = float(shares[worst]), float(tolerances[worst])
    if is_wrong.any():
        return Drift("differ", "too-far", share, tolerance, int(is_wrong.argmax()) + 1)
    if is_off.any():
        return Drift("unknown", "gradual", share, tolerance, int(is_off.argmax()) + 1)
    if not is_base_finite:
        return Drift("unknown", "baseline-not-finite", share, tolerance)
    if ((shares > from_rounding) & (from_chance > MOST_TELLING_TOLERANCE)).any():
        return Drift("unknown", "scatter", share, tolerance)
    compared = old[: len(shares)]
    if np.abs(values[: len(shares)] - compared).max() >= MOST_TELLING_SHARE_OF_RANGE * np.ptp(compared):
        return Drift("unknown", "flat", share, tolerance)
    return Drift("agree", None, share, tolerance)


def _rounding(precisions: Collection[str | None], count: int, *, repeats: bool) -> Floats:
    if precisions:
        return np.full(count, max(share for name, share in ROUNDING.items() if name in precisions or name == "fp32"))
    # A GPU sums gradients in an order that may vary from run to run, which cannot reach the first loss.
    return np.append(EXACT, np.full(count - 1, EXACT if repeats else ROUNDING["fp32"]))


def _scatter(base: Observed, rerun: Observed | None, count: int, has_same_dropout: bool) -> Floats:
    """The drift that chance explains. Without a usable rerun that is none, which errs on the side of refusing.

    The rerun keeps the baseline's dropout for its first loss, which thus shows whether the script repeats itself.
    """
    if rerun is None or (has_same_dropout and base.model_draws and _begins_alike(base, rerun)):
        return np.zeros(count)  # The rerun shows only what other dropout does.
    shares = _shares(_series(base), _series(rerun), _window(base))
    if not len(shares) or np.isinf(shares).any():
        return np.zeros(count)
    return np.pad(_largest_so_far(shares, _window(base)), (0, count), mode="edge")[:count]


def _shares(old: Floats, new: Floats, window: int) -> Floats:
    """Each difference, as a share of the baseline's largest value so far. Zero where the baseline's is not finite."""
    count = min(len(old), len(new))
    differences = np.where(np.isnan(old[:count]), 0, np.nan_to_num(np.abs(new[:count] - old[:count]), nan=math.inf))
    sizes = _largest_so_far(np.nan_to_num(np.abs(old)), window)[:count]
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(differences, sizes, out=np.zeros(count), where=differences > 0)


def _share_learnt(base: Observed) -> Floats:
    losses = _series(base)
    if not base.losses:
        return np.zeros(len(losses))
    ranges = _largest_so_far(losses, FIRST_LOSSES) + _largest_so_far(-losses, FIRST_LOSSES)
    sizes = _largest_so_far(np.abs(losses), FIRST_LOSSES)
    return np.divide(ranges, sizes, out=np.zeros(len(losses)), where=sizes > 0)


def _largest_so_far(values: Floats, window: int) -> Floats:
    """The first `window` values count as one."""
    largest = np.fmax.accumulate(values)
    largest[:window] = largest[:window][-1:]
    return largest


def _window(base: Observed) -> int:
    """A model's outputs have no order in time."""
    return FIRST_LOSSES if base.losses else len(base.outputs)


def _begins_alike(base: Observed, other: Observed) -> bool:
    return bool(base.losses) and base.losses[:1] == other.losses[:1]


def _repeats(base: Observed, rerun: Observed | None) -> bool:
    return rerun is not None and drift_between(base, rerun) == 0


def _series(observed: Observed) -> Floats:
    values: Sequence[float | None] = observed.losses or observed.outputs
    return np.array([math.nan if value is None else value for value in values], float)
