"""Finding the entries that agree in several columns, and adding them up."""

from collections.abc import Iterable, Iterator

import numpy as np

from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Indexes, Ints, Key, Nanoseconds, numbering

_MAX_COMBINED = 2**62


def number_alike(*keys: Ints) -> tuple[Indexes, Indexes]:
    """The first position of each distinct combination of keys, and each position's combination. Keys are -1 or more."""
    combined, combinations = np.zeros(len(keys[0]), np.int64), 1
    for key in keys:
        values = int(key.max(initial=0)) + 2
        if combinations * values > _MAX_COMBINED:
            distinct, combined = np.unique(combined, return_inverse=True)
            combinations = len(distinct)
        combined, combinations = combined * values + key + 1, combinations * values
    _, first, combination = np.unique(combined, return_index=True, return_inverse=True)
    return first, combination


def number_labels(labels: Iterable[Key]) -> tuple[list[Key], Indexes]:
    """The distinct labels, and where each of the given ones stands among them."""
    numbers = numbering()
    of_each = np.array([numbers[label] for label in labels], np.int64)
    return list(numbers), of_each


def label_with_most(group: Indexes, label: Indexes, time_ns: Nanoseconds, groups: int) -> Indexes:
    """For each group, the label whose entries have most of its time; -1 for a group with no entries."""
    first, pair = number_alike(group, label)
    order = np.lexsort((-total_by(pair, time_ns, len(first)), group[first]))
    found_groups, winner = np.unique(group[first[order]], return_index=True)
    main = np.full(groups, -1)
    main[found_groups] = label[first[order[winner]]]
    return main


MAX_ROWS = 15


def groups_by_total(amounts: Ints, *keys: Ints) -> Iterator[tuple[int, int, float]]:
    """For each distinct combination of keys, largest first: a position that has it, how many do, and their total."""
    first, group = number_alike(*keys)
    counts = np.bincount(group, minlength=len(first))
    totals = total_by(group, amounts, len(first))
    order = np.argsort(-totals, kind="stable")
    return zip(first[order].tolist(), counts[order].tolist(), totals[order].tolist(), strict=True)
