"""Matching one run's ops with another's, by what they compute and not by which kernel ran."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise

import msgspec

from traceattn.comparison.records import OpChange
from traceattn.report.records import OTHER_SHAPES, OpTime, Summary

MAX_OP_CHANGES = 200
MAX_JOINED = 2  # shapes that a row of several lists
VARIOUS = "various"
UNLISTED = "(ops that a saved report does not list)"
LEAST_UNLISTED_MS = 0.001  # less is rounding
PAIRED_SHARE = 0.1  # two runs that share less of their matmul and convolution time are other models or batches

Sides = tuple[list[OpTime], list[OpTime]]  # rows of the base run, and of the new one

_BIAS_FIRST = ("addmm", "baddbmm", "addbmm", "_addmm_activation")


def pair_ops(base: Summary, new: Summary, *, by_shape: bool) -> tuple[OpChange, ...]:
    """Every change, the largest first. Shapes are set aside unless `by_shape`, or if either run has none."""
    sides = (list(base.ops), list(new.ops))
    changes: list[OpChange] = []
    if by_shape and all(any(op.shape for op in rows) for rows in sides):
        matched, sides = _match(sides, _exact_work)
        for group in matched:
            changes += _changes(group, lambda op: (op.op, op.shape), _common_shape)
        # What is left ran at other shapes. One row an op shows what it cost in all.
        changes += [_change(group, _joined_shapes(group)) for group in _grouped(sides, lambda op: (op.category, op.op))]
    else:
        for group in _grouped(sides, lambda op: (op.category, "" if op.category == "matmul" else op.op)):
            changes += _changes(group, lambda op: op.op, lambda _: "")
    changes += _unlisted(base, new)
    changes = _with_like_counts(changes, base, new)
    return tuple(sorted(changes, key=lambda change: (-abs(change.change_ms), change.op, change.shape, change.category)))


def unlisted_ms(summary: Summary) -> float:
    """Work outside attention that no row holds. Reports saved before there was a remainder end at 400 rows."""
    attention = summary.attention
    listed_ms = [op.device_ms for op in summary.ops]
    listed_ms += [phase_ms for phase_ms in (attention.forward_ms, attention.backward_ms) if phase_ms is not None]
    return 0.0 if summary.device_ms is None else max(summary.device_ms - sum(listed_ms), 0.0)


def _unlisted(base: Summary, new: Summary) -> list[OpChange]:
    before_ms, after_ms = unlisted_ms(base), unlisted_ms(new)
    if max(before_ms, after_ms) < LEAST_UNLISTED_MS:
        return []
    times_ms = {"base_ms": before_ms, "new_ms": after_ms, "change_ms": after_ms - before_ms}
    return [OpChange(op=UNLISTED, shape="", category="other", base_count=None, new_count=None, **times_ms)]


def _with_like_counts(changes: list[OpChange], base: Summary, new: Summary) -> list[OpChange]:
    """Reports saved before rows had a dtype counted kernels. Beside counts of calls, theirs are unknown."""
    base_counts_calls, new_counts_calls = (any(op.dtype for op in run.ops) for run in (base, new))
    older = new if base_counts_calls else base
    # Without shapes no report has a dtype, whatever its age.
    if base_counts_calls == new_counts_calls or not any(op.shape for op in older.ops):
        return changes
    unknown = {"new_count" if base_counts_calls else "base_count": None}
    return [msgspec.structs.replace(change, **unknown) for change in changes]


def main_matmul_dtype(summary: Summary) -> str | None:
    """The one in which the most time is spent."""
    by_dtype_ms: defaultdict[str, float] = defaultdict(float)
    for op in summary.ops:
        if op.category == "matmul" and op.dtype:
            by_dtype_ms[op.dtype] += op.device_ms
    return max(by_dtype_ms, key=by_dtype_ms.__getitem__, default=None)


def multiplications(summary: Summary) -> list[OpTime]:
    """The matmuls and convolutions whose shapes are known.

    A CUDA graph's kernels are listed under the op that replayed it, whose shapes are those of the graph's inputs.
    """
    return [op for op in summary.ops if op.shape and op.category in ("matmul", "convolution") and "::" in op.op]


def share_few_shapes(before: list[OpTime], after: list[OpTime]) -> bool:
    """Whether nearly all of the time of each is in shapes that the other lacks, or most of one's convolutions are."""

    def work(op: OpTime) -> Hashable:
        # Compiled code calls a convolution by another name.
        return _exact_work(op) if op.category == "matmul" else tuple(_tensors(op)[:2])

    _, unmatched = _match((before, after), work)
    # Padding or fusing gives a model's matmuls other shapes, but no tuning does that to most of its convolutions.
    convolutions = [[op for op in left if op.category == "convolution"] for left in unmatched]
    if all(convolutions) and any(
        2 * _total_ms(left) > _total_ms(rows) for left, rows in zip(convolutions, (before, after), strict=True)
    ):
        return True
    return all(
        _total_ms(left) >= (1 - PAIRED_SHARE) * _total_ms(rows)
        for left, rows in zip(unmatched, (before, after), strict=True)
    )


def _tensors(op: OpTime) -> list[tuple[int, ...]]:
    """The dimensions in `OpTime.shape`, whose stored form is `8x128, 128x4`."""
    tensors = [tensor.split("x") for tensor in op.shape.split(", ")]
    return [tuple(map(int, sizes)) for sizes in tensors if all(size.isdecimal() and len(size) < 20 for size in sizes)]


def _product(op: OpTime) -> tuple[int, int, int] | None:
    """A matmul's rows, inner size and columns, with any batch among the rows.

    Eager code calls `linear` on a batch, and compiled code `mm` or `addmm` on the flattened batch and an output.
    """
    name, tensors = op.op.removeprefix("aten::"), _tensors(op)
    if name == "linear" and len(tensors) > 1:
        tensors = [tensors[0], tensors[1][::-1]]
    for left, right in pairwise(tensors[1:] if name in _BIAS_FIRST else tensors):
        if len(right) > 1 and left[-1] == right[-2]:
            return math.prod(left[:-1]), left[-1], right[-1]
    return None


def _exact_work(op: OpTime) -> Hashable:
    """Not the dtype: the same op in another precision is a change to show."""
    product = _product(op) if op.category == "matmul" else None
    return product or (op.category, op.op, op.shape)


def _grouped(sides: Sides, key: Callable[[OpTime], Hashable]) -> list[Sides]:
    groups: defaultdict[Hashable, Sides] = defaultdict(lambda: ([], []))
    for side, rows in enumerate(sides):
        for op in rows:
            groups[key(op)][side].append(op)
    return list(groups.values())


def _match(sides: Sides, key: Callable[[OpTime], Hashable]) -> tuple[list[Sides], Sides]:
    """The groups that both runs have, and the rows of all others."""
    groups = _grouped(sides, key)
    lone = [group for group in groups if not _is_matched(group)]
    unmatched = ([op for before, _ in lone for op in before], [op for _, after in lone for op in after])
    return [group for group in groups if _is_matched(group)], unmatched


def _is_matched(group: Sides) -> bool:
    """Two remainders are no match, since each holds the shapes that were small in its own run."""
    return all(group) and group[0][0].shape != OTHER_SHAPES


def _changes(group: Sides, spelling: Callable[[OpTime], Hashable], shape: Callable[[Sides], str]) -> Iterator[OpChange]:
    """A row for each spelling of this work if both runs spell it alike, and else one row for all."""
    parts = _grouped(group, spelling)
    for part in parts if all(map(all, parts)) or not all(group) else [group]:
        yield _change(part, shape(part))


def _common_shape(group: Sides) -> str:
    rows = [*group[0], *group[1]]
    product = _product(rows[0])
    if product is None or len({op.shape for op in rows}) == 1:
        return rows[0].shape
    return "{0}x{1}, {1}x{2}".format(*product)


def _joined_shapes(group: Sides) -> str:
    shapes = sorted({op.shape for rows in group for op in rows})
    return " / ".join(filter(None, shapes)) if len(shapes) <= MAX_JOINED and OTHER_SHAPES not in shapes else VARIOUS


def _total_ms(rows: Iterable[OpTime]) -> float:
    return math.fsum(op.device_ms for op in rows)


def _change(group: Sides, shape: str) -> OpChange:
    before, after = group
    rows: Sequence[OpTime] = (*before, *after)
    return OpChange(
        op=" / ".join(sorted({op.op for op in rows})),
        shape=shape,
        category=rows[0].category,
        base_count=math.fsum(op.count for op in before),
        new_count=math.fsum(op.count for op in after),
        base_ms=_total_ms(before),
        new_ms=_total_ms(after),
        change_ms=_total_ms(after) - _total_ms(before),
    )
