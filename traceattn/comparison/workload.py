"""Whether two runs did the same work, so that their times can be compared."""

import math
import statistics
from typing import Literal

from traceattn.comparison.batches import Batches, batches_by_head_dim, lengths_vary
from traceattn.comparison.noise import student_t
from traceattn.comparison.ops import multiplications, share_few_shapes
from traceattn.comparison.sides import is_complete
from traceattn.report.records import Call, KernelTime, Summary

# same: equal shapes. repacked: the same sequences, padded in one run or packed otherwise. sampled: lengths drawn from
# one distribution. unknown: the shapes do not say, and the runs are taken to be alike. unverified: nor do the kernels.
Likeness = Literal["same", "repacked", "sampled", "unknown", "unverified", "different"]

SAME_AMOUNT_SHARE = 0.01  # counts of tokens or sequences that are this close are equal
SAME_CALLS_SHARE = 0.25  # leaves room for a layer whose attention is not recognised in one run
SAME_LENGTHS_CONFIDENCE = 0.995  # high, since a wrong "different" refuses the whole comparison
EVEN_RANKS_SHARE = 0.1  # ranks whose attention times are this close have like shapes
SAME_KERNEL_SPEED_SHARE = 0.1  # the same kernel on the same sizes moves this much with the GPU's clock and temperature
LEAST_RESIZED_KERNELS = 2  # one alone may just have been given other strides
CONFIRMING_SHARE = 0.25  # of the kernels' time; fusing replaces much of the rest, and less can match by chance
# The times of these follow the batch and the length, and no change of attention's backend.
_SIZED_BY_BATCH = ("matmul", "convolution", "norm", "elementwise")


def work_of(call: Call) -> tuple[int | None, ...]:
    """Hand-written attention may fold the heads into the batch, so only their product is compared."""
    shape = call.shape
    sequences = None if shape.batch is None else shape.batch * shape.heads_in_batch
    return sequences, shape.q_len, shape.kv_len, shape.head_dim


def likeness(base: Summary, new: Summary) -> Likeness:
    if not (has_sizes(base) and has_sizes(new)):
        return _likeness_without_sizes(base, new)
    heads = [{call.shape.heads for call in run.attention.calls} for run in (base, new)]
    if None not in heads[0] | heads[1] and heads[0] != heads[1]:
        return "different"
    if _shows_unlike_ranks(base, new):
        return "unknown"
    # A cut file has lost calls and steps, so only its shapes say anything.
    is_countable = is_complete(base) and is_complete(new)
    if is_countable and trains(base) != trains(new):
        return "different"
    is_sampled = lengths_vary(base) or lengths_vary(new)
    sizes = [{(work_of(call), call.shape.q_tokens) for call in run.attention.calls} for run in (base, new)]
    if sizes[0] == sizes[1] and not is_sampled:
        return "different" if is_countable and _calls_differ(base, new) else "same"

    before, after = batches_by_head_dim(base), batches_by_head_dim(new)
    if before.keys() != after.keys():
        return "different"
    pairs = [(before[head_dim], after[head_dim]) for head_dim in before]
    if is_sampled and all(_drawn_alike(*pair) for pair in pairs):
        return "sampled"
    if all(_pads(one, other) or _pads(other, one) or _packs(one, other) for one, other in pairs):
        return "repacked"
    return "different"


def trains(summary: Summary) -> bool:
    """Whether there is a backward pass. A frozen encoder's attention has none, so its ops are asked too."""
    return any(call.phase == "backward" for call in summary.attention.calls) or any(
        "backward" in op.op.lower() for op in summary.ops
    )


def has_sizes(summary: Summary) -> bool:
    return bool(summary.attention.calls) and all(call.shape.is_known for call in summary.attention.calls)


def _likeness_without_sizes(base: Summary, new: Summary) -> Likeness:
    if matmuls_differ(base, new):
        return "different"
    if multiplications(base) and multiplications(new):
        return "unknown"
    if not (is_complete(base) and is_complete(new) and base.kernels and new.kernels):
        return "unknown"
    if (base.attention.calls and new.attention.calls and _calls_differ(base, new)) or resizing(base, new):
        return "different"
    return "unknown" if _kernels_confirm_sizes(base, new) else "unverified"


def _model_kernels(summary: Summary) -> list[KernelTime]:
    return [one for one in summary.kernels if one.category in _SIZED_BY_BATCH and one.device_ms]


def _shared_kernels(base: Summary, new: Summary) -> list[tuple[float, float]]:
    """The times in both runs of each kernel of the model that one kind of GPU ran equally often in them."""
    if base.environment.device != new.environment.device:
        return []
    before = {(one.kernel, one.category): one for one in _model_kernels(base)}
    pairs = [(before.get((one.kernel, one.category)), one) for one in _model_kernels(new)]
    return [
        (first.device_ms, second.device_ms)
        for first, second in pairs
        if first and math.isclose(first.count, second.count, rel_tol=SAME_AMOUNT_SHARE)
    ]


def _kernels_confirm_sizes(base: Summary, new: Summary) -> bool:
    shared = _shared_kernels(base, new)
    steady_ms = sum(min(times_ms) for times_ms in shared if math.isclose(*times_ms, rel_tol=SAME_KERNEL_SPEED_SHARE))
    totals_ms = [sum(one.device_ms for one in _model_kernels(run)) for run in (base, new)]
    return steady_ms > CONFIRMING_SHARE * min(totals_ms)


def resizing(base: Summary, new: Summary) -> float | None:
    """How many times as long the same kernels take, if most of them changed, as they do with another batch."""
    ratios = [after_ms / before_ms for before_ms, after_ms in _shared_kernels(base, new)]
    most = 1 + SAME_KERNEL_SPEED_SHARE
    for moved in ([ratio for ratio in ratios if ratio > most], [ratio for ratio in ratios if ratio < 1 / most]):
        if len(moved) >= LEAST_RESIZED_KERNELS and 2 * len(moved) > len(ratios):
            return statistics.median(moved)
    return None


def matmuls_differ(base: Summary, new: Summary) -> bool:
    """Whether matmuls and convolutions show the runs to be other work, where attention's shapes cannot."""
    if not all(has_sizes(run) or any(op.shape for op in run.ops) for run in (base, new)):
        return False
    before, after = multiplications(base), multiplications(new)
    if not before and not after:
        return False
    # Attention may only have gone unrecognised in one run, but then the rest of the model is still the same.
    loses_attention = any(map(has_sizes, (base, new))) and any(run.attention.forward_ms == 0 for run in (base, new))
    is_fixed = all(math.isclose(op.count, round(op.count)) for op in (*before, *after))
    return (loses_attention or bool(before and after and is_fixed)) and share_few_shapes(before, after)


def _shows_unlike_ranks(base: Summary, new: Summary) -> bool:
    """A job's shapes are those of one rank, and the two jobs may be shown by ranks that hold other batches."""

    def is_uneven(job: Summary) -> bool:
        times_ms = [rank.attention_ms for rank in job.ranks if rank.attention_ms is not None]
        return bool(times_ms) and not math.isclose(min(times_ms), max(times_ms), rel_tol=EVEN_RANKS_SHARE)

    is_other_rank = bool(base.ranks and new.ranks) and base.environment.rank != new.environment.rank
    return is_other_rank and (is_uneven(base) or is_uneven(new))


def _calls_differ(base: Summary, new: Summary) -> bool:
    """As with more layers or micro-batches. Only fused calls can be counted surely."""
    if not all(call.fused for run in (base, new) for call in run.attention.calls):
        return False

    def differ(phase: str) -> bool:
        before, after = (
            sum(call.count for call in run.attention.calls if call.phase == phase and not call.recomputed)
            for run in (base, new)
        )
        return not math.isclose(before, after, rel_tol=SAME_CALLS_SHARE)

    # Checkpointing that is not recognised as such adds forward calls alone.
    has_backward = all(any(call.phase == "backward" for call in run.attention.calls) for run in (base, new))
    return differ("backward" if has_backward else "forward")


def _same_tokens(one: Batches, other: Batches) -> bool:
    return math.isclose(one.tokens, other.tokens, rel_tol=SAME_AMOUNT_SHARE)


def _packs(one: Batches, other: Batches) -> bool:
    """Packing sequences into fewer calls leaves the number of tokens as it was."""
    return (one.is_packed or other.is_packed) and _same_tokens(one, other)


def _pads(padded: Batches, ragged: Batches) -> bool:
    """Whether `padded` could be the sequences of `ragged`, filled up to a common length."""
    if padded.is_packed or not ragged.is_ragged or padded.sequences is None or padded.longest is None:
        return False
    if padded.is_ragged and not ragged.is_packed:
        return False  # both have several lengths, and neither is known to be without padding
    if not padded.can_hide_padding and ragged.longest != padded.longest:
        return False
    if ragged.sequences is not None and not math.isclose(padded.sequences, ragged.sequences, rel_tol=SAME_AMOUNT_SHARE):
        return False
    # A batch that is filled up to its own longest sequence sets no limit for the other run's.
    fits = ragged.longest is None or ragged.longest <= padded.longest or padded.token_variance > 0
    return fits and ragged.tokens <= padded.tokens


def _drawn_alike(one: Batches, other: Batches) -> bool:
    """Whether chance explains the difference between the tokens per step of two runs whose lengths vary."""
    if one.is_packed != other.is_packed or len({one.fixed_batch, other.fixed_batch} - {None}) > 1:
        return False
    if any(not side.tokens or (side.steps > 1 and not side.token_variance) for side in (one, other)):
        return _same_tokens(one, other)
    # If they come from one distribution they have one variance, so a run of one step borrows the other's. Lengths
    # scatter in proportion to their size, so the test is on logarithms.
    degrees = max(one.steps + other.steps - 2, 1)
    variance = sum(side.token_variance / side.tokens**2 * (side.steps - 1) for side in (one, other)) / degrees
    error = math.sqrt(variance * (1 / one.steps + 1 / other.steps))
    return abs(math.log(one.tokens / other.tokens)) <= student_t(degrees, SAME_LENGTHS_CONFIDENCE) * error
