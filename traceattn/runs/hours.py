"""Divides a run's wall time into its parts.

Every step counts as training for as long as the usual step around it takes. What it took beyond that goes to the other
work that it held.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from traceattn.runs.history import Floats, History
from traceattn.runs.records import Parts
from traceattn.trace.formats.watch import Mark

EVALUATION, CHECKPOINTS, EPOCH_STARTS = "evaluation", "checkpoints", "epoch_starts"

NEIGHBOURS = 100  # the steps that say what is usual around one
WARM_UP_STEPS = 10  # compiling, tuning and capturing graphs are over by then, unless shapes change
SLOW_WARM_UP = 2.0  # times the usual step
# A pause is far longer than even the slow steps around it. A slow loader with 32 workers holds up every 32nd step,
# and that is still part of training.
SLOW_STEP_QUANTILE, PAUSE_FACTOR, LEAST_PAUSE_S = 0.98, 5.0, 1.0


@dataclass(frozen=True)
class Hours:
    parts: Parts
    is_plain: NDArray[np.bool_]  # for each row of the history: the step held nothing but training
    counts: Counter[str]  # of each kind of other work, between the first step and the last
    between_steps_s: dict[str, float]  # and its seconds
    loader_s: float  # the part of the epoch starts that went on waiting for the loader's first batch
    pauses: dict[int, float]  # unexplained: by step, the seconds that it added
    snaps_s: float


def divide_hours(history: History, began_s: float) -> Hours:
    """`began_s` is when this start of the job began."""
    step_s = history.step_s
    is_marked = np.zeros(len(step_s), bool)
    is_marked[list(history.marks)] = True
    is_warm_up = _warm_up(history, is_marked)
    is_pause = _pauses(step_s, ~is_marked & ~is_warm_up)
    is_plain = ~is_marked & ~is_warm_up & ~is_pause
    usual_s = _usual(step_s, is_plain)
    extra_s = np.where(is_plain, 0.0, np.maximum(step_s - usual_s, 0.0))

    counts: Counter[str] = Counter()
    between_s = dict.fromkeys((EVALUATION, CHECKPOINTS, EPOCH_STARTS), 0.0)
    loader_s = snaps_s = 0.0
    for row, mark in history.marks.items():
        shares = _shares(mark, float(extra_s[row]), float(usual_s[row]))
        counts.update(shares.keys())
        for kind, share_s in shares.items():
            between_s[kind] += share_s
        loader_s += min(mark.loader_s, shares.get(EPOCH_STARTS, 0.0))
        snaps_s += float(extra_s[row]) - sum(shares.values())

    startup_s = max(0.0, history.header.time_s - began_s) + float(extra_s[is_warm_up].sum())
    training_s = float((step_s - extra_s).sum())
    last_evaluation_s, last_checkpoint_s = _after_last_step(history)
    named_s = startup_s + training_s + sum(between_s.values()) + last_evaluation_s + last_checkpoint_s
    parts = Parts(
        startup=startup_s,
        training=training_s,
        evaluation=between_s[EVALUATION] + last_evaluation_s,
        checkpoints=between_s[CHECKPOINTS] + last_checkpoint_s,
        epoch_starts=between_s[EPOCH_STARTS],
        other=max(0.0, history.last_s - began_s - named_s),
    )
    pauses = dict(zip(history.step[is_pause].tolist(), extra_s[is_pause].tolist(), strict=True))
    return Hours(parts, is_plain, counts, between_s, loader_s, pauses, snaps_s)


def _warm_up(history: History, is_marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    first_s = history.step_s[~is_marked][:NEIGHBOURS]
    if not len(first_s):
        return np.zeros_like(is_marked)
    usual_s = max(np.median(first_s), np.mean(first_s[WARM_UP_STEPS:]) if len(first_s) > WARM_UP_STEPS else 0.0)
    return ~is_marked & (history.step <= WARM_UP_STEPS) & (history.step_s > SLOW_WARM_UP * usual_s)


def _pauses(step_s: Floats, is_candidate: NDArray[np.bool_]) -> NDArray[np.bool_]:
    rows = np.flatnonzero(is_candidate)
    is_pause = np.zeros(len(step_s), bool)
    for place in np.flatnonzero(step_s[rows] > LEAST_PAUSE_S + PAUSE_FACTOR * _block_medians(step_s[rows])):
        around_s = step_s[rows[max(0, place - NEIGHBOURS) : place + NEIGHBOURS]]
        slow_s = np.quantile(around_s, SLOW_STEP_QUANTILE, method="lower")
        is_pause[rows[place]] = step_s[rows[place]] > LEAST_PAUSE_S + PAUSE_FACTOR * slow_s
    return is_pause


def _block_medians(values: Floats) -> Floats:
    """For each value, the median of its block. It only spares most steps the slower test."""
    blocks = np.array_split(values, max(1, len(values) // NEIGHBOURS))
    return np.concatenate([np.full(len(block), np.median(block) if len(block) else 0.0) for block in blocks])


def _usual(step_s: Floats, is_plain: NDArray[np.bool_]) -> Floats:
    """For each step, the mean of the plain steps nearest to it. With none at all, the shortest step stands in."""
    plain_s = step_s[is_plain]
    if not len(plain_s):
        return np.full(len(step_s), step_s.min() if len(step_s) else 0.0)
    sums_s = np.concatenate([[0.0], np.cumsum(plain_s)])
    place = np.cumsum(is_plain)
    low, high = np.maximum(place - NEIGHBOURS // 2, 0), np.minimum(place + NEIGHBOURS // 2, len(plain_s))
    return (sums_s[high] - sums_s[low]) / (high - low)


def _beginnings(mark: Mark) -> list[tuple[float, str]]:
    """The work in a step, each kind with the time at which it began, in that order."""
    evaluation_s, checkpoint_s = mark.eval_at_s, mark.save_at_s
    # These two also serve other ends, such as swapping in averaged weights, so they count only where nothing else does.
    if evaluation_s is None and checkpoint_s is None and not mark.in_snap:
        checkpoint_s = mark.state_dict_at_s
    if evaluation_s is None and (checkpoint_s is None or mark.save_at_s is not None) and not mark.in_snap:
        evaluation_s = mark.no_grad_at_s
    found = [(evaluation_s, EVALUATION), (checkpoint_s, CHECKPOINTS), (mark.epoch_at_s, EPOCH_STARTS)]
    return sorted((at_s, kind) for at_s, kind in found if at_s is not None)


def _shares(mark: Mark, extra_s: float, usual_s: float) -> dict[str, float]:
    """Each kind of work lasts until the next begins, and the last until the step's own training does.

    The first gets what is left over. On the host it also holds the wait for the device to finish the steps before.
    """
    beginnings = _beginnings(mark)
    shares: dict[str, float] = {}
    until_s, left_s = mark.host_s - usual_s, extra_s
    for place, (at_s, kind) in reversed(list(enumerate(beginnings))):
        if kind == EPOCH_STARTS:
            own_s = mark.loader_s
        else:
            own_s = max(until_s - at_s, mark.save_s if kind == CHECKPOINTS else 0.0)
        if mark.in_snap and kind == CHECKPOINTS:  # The rest of such a step is the snap's own work.
            own_s = mark.save_s
        shares[kind] = left_s if place == 0 and not mark.in_snap else min(own_s, left_s)
        until_s, left_s = at_s, left_s - shares[kind]
    # Without eval(), work under no_grad beside a checkpoint is an evaluation only if it takes some time.
    if mark.eval_at_s is None and len(shares) > 1 and shares.get(EVALUATION, np.inf) < usual_s:
        stray_s = shares.pop(EVALUATION)
        shares[next(reversed(shares))] += stray_s
    return shares


def _after_last_step(history: History) -> tuple[float, float]:
    """A last evaluation and checkpoint. A script may do anything after saving, so only the saving itself counts."""
    mark = history.end.mark if history.end else None
    if mark is None:
        return 0.0, 0.0
    evaluation_s = 0.0
    if mark.eval_at_s is not None:
        until_s = mark.save_at_s if mark.save_at_s is not None and mark.save_at_s > mark.eval_at_s else mark.host_s
        evaluation_s = max(0.0, until_s - mark.eval_at_s)
    # The host had a lead on the device, and that time is in the last steps already.
    room_s = max(0.0, history.last_s - history.header.time_s - float(history.step_s.sum()))
    save_s = min(mark.save_s, room_s)
    return min(evaluation_s, room_s - save_s), save_s
