"""One run as a side of a comparison. A job is the mean of its ranks."""

import statistics
from collections.abc import Iterable, Sequence

from traceattn.comparison.noise import spread_ms
from traceattn.comparison.records import RESIDUAL, Basis, Run
from traceattn.quantities import share_of
from traceattn.replay.job import Rank
from traceattn.report.records import Summary
from traceattn.waits.parts import PARTS, WAIT_PARTS, WORK_PARTS, Budget, Part

OWN_WORK: tuple[Part, ...] = tuple(part for part in WORK_PARTS if part != "communication")
# The doubts which say that events are lost.
LOSS_CODES = ("truncated", "kernels-missing", "unreadable-events", "unreadable-rank", "incomplete-rank")
# The doubts which say that some traced steps are not those of steady training.
UNSTEADY_CODES = ("cold-start", "graph-capture")


def common_basis(summaries: Iterable[Summary]) -> Basis:
    return "true" if all(summary.step_ms.true for summary in summaries) else "traced"


def is_complete(summary: Summary) -> bool:
    lost_events = any(finding.kind == "doubt" and finding.code in LOSS_CODES for finding in summary.findings)
    return not lost_events and has_whole_times(summary) and all(rank.complete for rank in summary.ranks)


def has_whole_times(summary: Summary) -> bool:
    """False where the trace that is shown has lost so much that its device times are only lower bounds."""
    return summary.time_basis == "op" or summary.busy_share is not None


def is_steady(summary: Summary) -> bool:
    """A report leaves such steps out where it can, and it replays the others only if they are typical."""
    was_replayed = summary.step_ms.true_low is not None or summary.true_budget_ms is not None
    return was_replayed or not any(finding.code in UNSTEADY_CODES for finding in summary.findings)


def backends_of(summary: Summary) -> set[str]:
    """On all ranks."""
    return {call.backend for call in summary.attention.calls}.union(*(rank.backends for rank in summary.ranks))


def step_samples_ms(summary: Summary, basis: Basis) -> tuple[float, ...]:
    return summary.step_ms.true_samples if basis == "true" else summary.step_ms.traced_samples


def side(summary: Summary, basis: Basis) -> Run:
    ranks = [rank for rank in summary.ranks if rank.complete]
    step_ms, budget_ms, attention_ms = _of_job(summary, ranks, basis) if ranks else _of_trace(summary, basis)
    every_part_ms: dict[str, float] = {part: budget_ms.get(part, 0.0) for part in PARTS}
    samples_ms = step_samples_ms(summary, basis)
    is_work_known = summary.time_basis == "device" and has_whole_times(summary)
    return Run(
        source=summary.source,
        step_ms=step_ms,
        steps=len(samples_ms),
        spread_ms=spread_ms(samples_ms),
        attention_ms=attention_ms,
        bound=summary.bound,
        budget_ms=every_part_ms | {RESIDUAL: step_ms - sum(every_part_ms.values())},
        work_ms=sum(every_part_ms[part] for part in OWN_WORK) if is_work_known else None,
        complete=is_complete(summary),
        steady=is_steady(summary),
        peak_memory_mb=summary.memory.peak_mb,
        transfer_ms=summary.communication.transfer_ms,
        waiting_ms=summary.communication.waiting_ms,
        true_low_ms=summary.step_ms.true or summary.step_ms.true_low,
        true_high_ms=summary.step_ms.true or summary.step_ms.true_high,
        launches=None if summary.launches is None else summary.launches.count,
    )


def shown_budget(summary: Summary, basis: Basis) -> tuple[float, Budget]:
    """The step and its parts, on the one rank that a report shows in full."""
    if basis == "traced":
        return summary.step_ms.traced, summary.budget_ms
    return summary.step.ms, summary.true_budget_ms or _with_waits_cut(summary.budget_ms, summary.step.ms, WAIT_PARTS)


def _of_trace(summary: Summary, basis: Basis) -> tuple[float, Budget, float | None]:
    attention = summary.attention
    attention_ms = attention.forward_ms
    if attention_ms is not None and attention.backward_ms is not None:
        attention_ms += attention.backward_ms
    return *shown_budget(summary, basis), attention_ms


def _of_job(summary: Summary, ranks: Sequence[Rank], basis: Basis) -> tuple[float, Budget, float | None]:
    step_ms = statistics.fmean(rank.step_ms for rank in ranks)
    budget_ms = {part: statistics.fmean(rank.budget_ms.get(part, 0.0) for rank in ranks) for part in PARTS}
    if basis == "true":
        true_ms = [rank.true_step_ms for rank in ranks if rank.true_step_ms is not None]
        step_ms = statistics.fmean(true_ms) if true_ms else summary.step.ms
        # What the profiler adds to a late rank's waits, it also adds to the other ranks' collectives.
        waits: Sequence[Part] = WAIT_PARTS if summary.straggler is None else (*WAIT_PARTS, "communication")
        budget_ms = _with_waits_cut(budget_ms, step_ms, waits)
    attention_ms = [rank.attention_ms for rank in ranks if rank.attention_ms is not None]
    return step_ms, budget_ms, statistics.fmean(attention_ms) if len(attention_ms) == len(ranks) else None


def _with_waits_cut(traced_ms: Budget, step_ms: float, waits: Sequence[Part]) -> Budget:
    """Without a replay: the work as traced, and as much of the traced waiting as the true step has room for."""
    waiting_ms = sum(part_ms for part, part_ms in traced_ms.items() if part in waits)
    work_ms = sum(traced_ms.values()) - waiting_ms
    kept = min(share_of(max(step_ms - work_ms, 0), waiting_ms), 1)
    return {part: part_ms * (kept if part in waits else 1) for part, part_ms in traced_ms.items()}
