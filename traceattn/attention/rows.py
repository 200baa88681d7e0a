"""Which calls share a row of the attention table.

Sizes that change from step to step, as with dynamic padding or a growing cache, make one row with a range. Sizes that
differ within a step, as an encoder's and a decoder's do, keep a row each.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

import msgspec
import numpy as np

from traceattn.attention.finder import Attention, CallKind
from traceattn.attention.flops import DECODE_MAX_QUERIES
from traceattn.attention.shape import Shape, SizeRange
from traceattn.trace.events import Indexes, numbering

VARYING_SIZES = ("batch", "q_len", "kv_len", "q_tokens", "kv_tokens")


class Row(msgspec.Struct, frozen=True):
    calls: Indexes
    kinds: dict[CallKind, int]  # how many calls are of each; their shapes are exact, so FLOPs are counted from these
    kind: CallKind  # the largest of them, with the ranges of the sizes that vary


def attention_rows(attention: Attention) -> list[Row]:
    # What each distinct (step, kind) is, in the order in which the steps first make such a call.
    pair = attention.call_step.astype(np.int64) * len(attention.kinds) + attention.call_kind
    pairs, first_call, pair_of_call = np.unique(pair, return_index=True, return_inverse=True)
    order = np.argsort(first_call)
    steps, kinds = np.divmod(pairs[order], max(len(attention.kinds), 1))
    row_of_pair = np.empty(len(pairs), np.int64)
    row_of_pair[order] = _row_numbers(steps.tolist(), [attention.kinds[kind] for kind in kinds.tolist()])
    row_of_call = row_of_pair[pair_of_call]
    return [_row(attention, np.flatnonzero(row_of_call == row)) for row in np.unique(row_of_pair).tolist()]


def _row_numbers(steps: list[int], kinds: list[CallKind]) -> list[int]:
    """Sizes that every step has get their own row. Of the others, each step's first shares a row, then its second."""
    entries = [(step, _family(kind), _sizes(kind.shape)) for step, kind in zip(steps, kinds, strict=True)]
    steps_with: defaultdict[Hashable, set[int]] = defaultdict(set)
    for step, family, sizes in entries:
        steps_with[family].add(step)
        steps_with[family, sizes].add(step)
    turns: defaultdict[Hashable, defaultdict] = defaultdict(numbering)
    rows = numbering()
    return [
        rows[family, sizes if steps_with[family, sizes] == steps_with[family] else turns[step, family][sizes]]
        for step, family, sizes in entries
    ]


def _sizes(shape: Shape) -> tuple[int | None, ...]:
    return tuple(getattr(shape, size) for size in VARYING_SIZES)


def _family(kind: CallKind) -> Hashable:
    """All that must agree within a row: not the sizes, nor strides and scales, which cost nothing as such."""
    shape, mask = kind.shape, kind.shape.mask
    without_sizes = msgspec.structs.replace(shape, **dict.fromkeys(VARYING_SIZES), strides=None, scale=None, mask=None)
    is_decoding = shape.q_len is not None and shape.q_len <= DECODE_MAX_QUERIES
    known_sizes = tuple(size is not None for size in _sizes(shape))
    mask_traits = mask and (mask.kind, mask.last_dim_contiguous, mask.is_bias_per_head, mask.is_same_for_all_queries)
    return replace(kind, shape=without_sizes), is_decoding, known_sizes, mask_traits


def _row(attention: Attention, calls: Indexes) -> Row:
    kinds = {attention.kinds[kind]: count for kind, count in Counter(attention.call_kind[calls].tolist()).items()}
    largest = max(kinds, key=lambda kind: math.prod(filter(None, _sizes(kind.shape))))
    ranges = []
    for size in VARYING_SIZES:
        values = [getattr(kind.shape, size) for kind in kinds]
        if len(set(values)) > 1:
            mean = float(np.average(values, weights=list(kinds.values())))
            ranges.append(SizeRange(size, min(values), mean, max(values)))
    return Row(calls, kinds, replace(largest, shape=msgspec.structs.replace(largest.shape, ranges=tuple(ranges))))
