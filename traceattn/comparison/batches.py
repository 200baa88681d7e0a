"""How many sequences and tokens a run's attention gets in a step, and how much that varies."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from traceattn.attention.shape import Shape, SizeRange
from traceattn.quantities import share_of
from traceattn.report.records import Call, Summary


@dataclass(frozen=True)
class Batches:
    """What a run's forward attention calls of one head dim hold in a step. Each head counts as a sequence."""

    sequences: float | None
    tokens: float  # queries and keys together
    token_variance: float  # from step to step
    steps: int
    longest: int | None
    fixed_batch: int | None  # the batch of every call, if they are not packed and all have one
    is_packed: bool
    is_ragged: bool  # its sequences differ in length
    can_hide_padding: bool  # by a mask, or by being causal


def forward_calls(summary: Summary) -> list[Call]:
    return [call for call in summary.attention.calls if call.phase == "forward" and not call.recomputed]


def lengths_vary(summary: Summary) -> bool:
    """Whether the lengths change from step to step."""
    calls = forward_calls(summary)
    if any(call.shape.ranges for call in calls):
        return True
    # Reports saved before there were ranges have a row for each length, which runs a broken number of times a step.
    counts = [call.count for call in calls] + [op.count for op in summary.ops if op.category == "matmul"]
    has_several_lengths = len({(call.shape.q_len, call.shape.kv_len, call.shape.q_tokens) for call in calls}) > 1
    return has_several_lengths and any(not math.isclose(count, round(count)) for count in counts)


def is_packed(summary: Summary) -> bool:
    return any(call.shape.is_varlen for call in summary.attention.calls)


def batches_by_head_dim(summary: Summary) -> dict[int | None, Batches]:
    groups: defaultdict[int | None, list[Call]] = defaultdict(list)
    for call in forward_calls(summary):
        groups[call.shape.head_dim].append(call)
    return {head_dim: _batches(calls, summary) for head_dim, calls in groups.items()}


def _batches(calls: Sequence[Call], summary: Summary) -> Batches:
    shapes = [call.shape for call in calls]
    batches = [shape.range_of("batch") for shape in shapes]
    sequences = [
        call.count * batch.mean * call.shape.heads_in_batch for call, batch in zip(calls, batches, strict=True) if batch
    ]
    lengths = [shape.range_of(size) for shape in shapes for size in ("q_len", "kv_len")]
    packed = any(shape.is_varlen for shape in shapes)
    batch_sizes = {
        size * shape.heads_in_batch
        for shape, batch in zip(shapes, batches, strict=True)
        if batch
        for size in (batch.low, batch.high)
    }
    return Batches(
        sequences=sum(sequences) if len(sequences) == len(calls) else None,
        tokens=sum(call.count * _tokens(call.shape) for call in calls),
        token_variance=_token_variance(calls, summary.steps) if lengths_vary(summary) else 0.0,
        steps=summary.steps,
        longest=max((length.high for length in lengths if length), default=None),
        fixed_batch=batch_sizes.pop() if len(batch_sizes) == 1 and not packed else None,
        is_packed=packed,
        is_ragged=len({(shape.q_len, shape.kv_len) for shape in shapes}) > 1 or any(map(_is_ragged, shapes)),
        can_hide_padding=all(shape.masked is not False or shape.causal or shape.sparse for shape in shapes),
    )


def _is_ragged(shape: Shape) -> bool:
    if shape.is_varlen:
        return shape.batch is None or shape.q_len is None or shape.q_tokens != shape.batch * shape.q_len
    return any(one.size != "batch" for one in shape.ranges)


def _token_factors(shape: Shape) -> list[list[SizeRange]]:
    """The sizes whose product is one head's queries in a call, and the same for its keys."""
    queries, keys = (("q_tokens",), ("kv_tokens",)) if shape.is_varlen else (("batch", "q_len"), ("batch", "kv_len"))
    keys = keys if shape.range_of(keys[-1]) else queries
    return [list(filter(None, map(shape.range_of, sizes))) for sizes in (queries, keys)]


def _tokens(shape: Shape) -> float:
    """In a mean call."""
    return shape.heads_in_batch * sum(math.prod(size.mean for size in sizes) for sizes in _token_factors(shape))


def _token_variance(calls: Sequence[Call], steps: int) -> float:
    """Of a step's tokens. All layers see one batch, so their deviations add up."""
    if steps < 2:
        return 0.0
    if not any(call.shape.ranges for call in calls):
        # A row for each length: had all calls of a step been like that row's, the step would have held so many.
        counts = [call.count for call in calls]
        if_all_alike = [_tokens(call.shape) * sum(counts) for call in calls]
        return float(np.cov(if_all_alike, aweights=counts, ddof=0)) * steps / (steps - 1)
    # How many standard deviations the range of so many draws spans, by Blom's approximation.
    deviations = 2 * statistics.NormalDist().inv_cdf((steps - 0.375) / (steps + 0.25))
    spread = sum(
        call.count * call.shape.heads_in_batch * _spread_of_product(sizes)
        for call in calls
        for sizes in _token_factors(call.shape)
    )
    return (spread / deviations) ** 2


def _spread_of_product(sizes: Sequence[SizeRange]) -> float:
    shares = [share_of(size.high - size.low, size.mean) for size in sizes]
    return math.prod(size.mean for size in sizes) * math.hypot(*shares)
