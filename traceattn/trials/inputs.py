"""Whether a fix leaves the model's inputs alone: the same batches, and no mask dropped but a causal one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from traceattn.quantities import counted
from traceattn.trace.formats.trial import Epoch, Fingerprint, Observed
from traceattn.trials.records import LossCheck

# A worker has one thread, and so may sum in another order. Unrelated samples differ by some thousand times as much.
SAME_SUM_SHARE = 1e-5

NOT_ALL_CAUSAL = "the masks are not all causal: they also hide padding, add a bias or have another pattern"
_OWN_GENERATOR = "the dataset draws from a generator of its own, which each worker copies"


@dataclass(frozen=True)
class Check:
    check: LossCheck
    note: str = ""


def judge_batches(base: Observed, rerun: Observed | None, new: Observed) -> Check:
    """Of one rank."""
    if difference := _first_difference(base, new):
        return Check("differ", _how_batches_differ(base, rerun, new, *difference))
    compared = [
        old for old, value in zip(base.epochs, new.epochs, strict=False) if any(old.batches[: len(value.batches)])
    ]
    if not compared:
        return Check("unknown", "its batches hold nothing that could be compared with the baseline's")
    if not _crosses_a_border(compared):
        return Check(
            "unknown",
            "its batches are the baseline's, but no epoch ended in the run; "
            "workers forget what the dataset changed in itself, so check that the next epoch is no repeat",
        )
    return Check("agree")


def _pairs(base: Observed, new: Observed) -> Iterator[tuple[int, int, Fingerprint | None, Fingerprint | None]]:
    """With the numbers of their epoch and batch. A run may stop within an epoch, but not end one sooner."""
    epochs: Counter[str] = Counter()
    for place, (old, other) in enumerate(zip(base.epochs, new.epochs, strict=False)):
        epochs[old.dataset] += 1
        for batch, pair in enumerate(zip(old.batches, other.batches, strict=False), 1):
            yield epochs[old.dataset], batch, *pair
        shorter = base if len(old.batches) < len(other.batches) else new
        if len(old.batches) != len(other.batches) and _has_ended(shorter.epochs, place):
            yield epochs[old.dataset], min(len(old.batches), len(other.batches)) + 1, None, Fingerprint(0, ())


def _first_difference(base: Observed, new: Observed) -> tuple[int, int] | None:
    return next(((epoch, batch) for epoch, batch, old, other in _pairs(base, new) if not _is_same(old, other)), None)


def _is_same(old: Fingerprint | None, new: Fingerprint | None) -> bool:
    if old is None or new is None:
        return old is new
    return (old.checksum, len(old.sums)) == (new.checksum, len(new.sums)) and all(
        abs(total - other) <= SAME_SUM_SHARE * size
        for (total, size), (other, _) in zip(old.sums, new.sums, strict=True)
    )


def _crosses_a_border(epochs: Sequence[Epoch]) -> bool:
    if all(epoch.steps == 1 for epoch in epochs):  # Each step reads a whole epoch.
        return len({epoch.first_step for epoch in epochs}) > 1
    return any(_has_ended(epochs, place) for place in range(len(epochs)))


def _has_ended(epochs: Sequence[Epoch], place: int) -> bool:
    """Whether the next epoch of training followed. An evaluation lasts for one step, and so is none."""
    epoch = epochs[place]
    last_step = epoch.first_step + epoch.steps - 1
    return epoch.steps > 1 and any(
        later.dataset == epoch.dataset and later.steps > 1 and later.first_step >= last_step
        for later in epochs[place + 1 :]
    )


def _how_batches_differ(base: Observed, rerun: Observed | None, new: Observed, epoch: int, batch: int) -> str:
    text = f"its batches differ from the baseline's, from batch {batch} of epoch {epoch} on"
    pairs = [(old, other) for _, _, old, other in _pairs(base, new) if old and other]
    distinct_before, distinct = len({old for old, _ in pairs}), len({other for _, other in pairs})
    if distinct < distinct_before:
        return f"{text}, and only {distinct} of {len(pairs)} are distinct, where the baseline has {distinct_before}"
    if rerun and _first_difference(base, rerun):
        return f"{text}; so do the rerun's, as when {_OWN_GENERATOR}, so give that a seed"
    return f"{text}, as when {_OWN_GENERATOR}, or keeps other state"


def judge_masks(ranks: Sequence[Observed]) -> Check:
    """Whether `is_causal=True` would do what the masks do. One may go only from a call where all were causal."""
    calls = [call for rank in ranks for call in rank.masks]
    if mixed := [call for call in calls if call.causal and call.other]:
        call = min(mixed, key=lambda call: call.first_other_step or 0)
        return Check(
            "differ",
            f"a mask is causal in some batches, but in {call.other} of {call.causal + call.other} it also hides "
            f"padding or has another pattern, first in step {call.first_other_step}",
        )
    if not calls:
        return Check(
            "unknown",
            "no mask could be read: none reached F.scaled_dot_product_attention, or the model is compiled, "
            "and reading its masks needs torch 2.6",
        )
    # The ranks of a job run one script, so an edit drops a mask from all of them.
    if len({any(call.other for call in rank.masks) for rank in ranks}) > 1 or not any(call.causal for call in calls):
        return Check("differ", NOT_ALL_CAUSAL)
    checked = f"every mask that it drops was causal in the {counted(ranks[0].steps, 'step')} that were read"
    has_others = any(call.other for call in calls)
    return Check("agree", checked + (", but other calls have other masks, and must keep them" if has_others else ""))
