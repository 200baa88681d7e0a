"""Findings about collectives and about the other ranks of a job."""

import statistics
from collections import defaultdict

from traceattn.causes.finding import Finding
from traceattn.causes.known.straggler import PACKING_REMEDY, SENDING_REMEDY, listed, ranks_send
from traceattn.quantities import counted, figure, ms, percent
from traceattn.replay.job import Collective, CollectiveLimit
from traceattn.replay.study import Study
from traceattn.report.collectives import SLOW_LINK_GB_PER_S
from traceattn.report.records import Summary

IMBALANCE_SHARE = 0.1  # of the mean attention time
NOTABLE_SHARE = 0.05  # of the step


def attention_imbalance(study: Study, summary: Summary) -> Finding | None:
    timed = sorted(
        (one.attention_ms, one.rank) for one in summary.ranks if one.attention_ms is not None and one.complete
    )
    if not timed:
        return None
    (least_ms, least), (most_ms, most) = timed[0], timed[-1]
    mean_ms = statistics.fmean(time_ms for time_ms, _ in timed)
    if most_ms - least_ms <= IMBALANCE_SHARE * mean_ms:
        return None
    text = (
        f"Attention takes {ms(most_ms)} on rank {most} and {ms(least_ms)} on rank {least}, "
        f"{percent(most_ms / mean_ms - 1)} above the mean at worst. "
        f"{SENDING_REMEDY if ranks_send(study) else PACKING_REMEDY}"
    )
    return Finding(code="attention-imbalance", text=text, kind="note", table="ranks")


def collective_limit(study: Study, summary: Summary) -> Finding | None:
    """What most of the time in collectives comes from."""
    if summary.communication.exposed_ms <= NOTABLE_SHARE * summary.step_ms.traced:
        return None
    rows: defaultdict[CollectiveLimit | None, list[Collective]] = defaultdict(list)
    times_ms: defaultdict[CollectiveLimit | None, float] = defaultdict(float)
    for row in summary.collectives:
        rows[row.limit].append(row)
        times_ms[row.limit] += row.transfer_ms + (row.waiting_ms if row.waiting_ms is not None else 0)
    limit = max(times_ms, key=times_ms.__getitem__, default=None)
    if limit is None or limit == "bandwidth":
        return None
    text = _describe_limit(limit, rows[limit])
    return Finding(code="collective-limit", text=text, kind="note", table="collectives", where={"limit": (limit,)})


def _describe_limit(limit: CollectiveLimit, rows: list[Collective]) -> str:
    longest, transfer_ms = rows[0], sum(row.transfer_ms for row in rows)
    if limit == "waiting":
        waiting_ms = sum(row.waiting_ms for row in rows if row.waiting_ms is not None)
        return (
            f"The time in collectives, above all in {longest.name}, is mostly waiting for other ranks: "
            f"{ms(waiting_ms)} per step, against {ms(transfer_ms)} of transfer. A faster link would not shorten it."
        )
    if limit == "small-messages":
        return (
            f"{ms(transfer_ms)} per step goes to {counted(sum(row.count for row in rows), 'collective')} under 1 MiB, "
            f"above all {longest.name}. Such messages are too small to fill a link: send fewer and larger ones."
        )
    rate = "" if longest.bus_gb_per_s is None else f" at {figure(longest.bus_gb_per_s)} GB/s"
    return (
        f"The link is slow: {longest.name} sends large messages{rate}, where a 100 Gb/s network or PCIe gives over "
        f"{SLOW_LINK_GB_PER_S}. Check which transport is in use, with NCCL_DEBUG=INFO."
    )


def ranks_missing(study: Study, summary: Summary) -> Finding | None:
    world_size, here = summary.environment.world_size, max(len(summary.ranks), 1)
    if world_size is None or world_size <= here + (len(study.job.unreadable) if study.job else 0):
        return None
    if not summary.ranks and not summary.collectives:
        return None
    text = (
        f"The job has {world_size} ranks and only {counted(here, 'is', 'are')} here, so the real straggler may be "
        "among the others. The transfer of a collective is an upper bound, as it includes the waiting for them. That "
        "waiting may shrink or grow with a change, so the ranges of predictions are wider. Give all ranks' traces."
    )
    return Finding(code="ranks-missing", text=text, kind="note", table="ranks")


def collectives_unmatched(study: Study, summary: Summary) -> Finding | None:
    job = study.job
    if job and job.mismatch:
        text = (
            f"The ranks' collectives do not match: {job.mismatch}. So no straggler is named, transfer is an upper "
            f"bound, and predictions are those of rank {summary.environment.rank} alone. Record the same steps of one "
            "run on all ranks."
        )
    elif job and job.unmatched:
        text = (
            f"Some collectives do not say which ranks take part, and could not be matched: {job.unmatched[0]}. "
            "Their transfer is an upper bound, and predictions keep their time fixed."
        )
    elif job and job.collectives and not job.is_replayed:
        text = (
            "The ranks could not be replayed together, as their traces lack launches or share no collective. "
            f"Predictions are those of rank {summary.environment.rank} alone."
        )
    else:
        return None
    return Finding(code="collectives-unmatched", text=text, kind="note", table="collectives")


def replay_off(study: Study, summary: Summary) -> Finding | None:
    if not study.job or (misfit := study.job.replay_misfit) is None:
        return None
    text = (
        f"Replayed together, the ranks take {percent(abs(misfit))} {'more' if misfit > 0 else 'less'} time than in "
        "their traces. They may not finish their collectives together, as when they share a GPU. The split into "
        "transfer and waiting is then rough, and the ranges of predictions are wider."
    )
    return Finding(code="job-replay-off", text=text, kind="note", table="collectives")


def unreadable_rank(study: Study, summary: Summary) -> Finding | None:
    if not study.job or not study.job.unreadable:
        return None
    return Finding(code="unreadable-rank", text=f"Left out: {listed(list(study.job.unreadable), ' ')}", kind="doubt")


def incomplete_rank(study: Study, summary: Summary) -> Finding | None:
    if not (incomplete := [rank.rank for rank in summary.ranks if not rank.complete]):
        return None
    text = f"Incomplete, and not considered as the straggler: rank {listed(list(incomplete))}."
    return Finding(code="incomplete-rank", text=text, kind="doubt", table="ranks")


def front_end(study: Study, summary: Summary) -> Finding | None:
    if not study.job or not study.job.front_ends:
        return None
    text = f"No rank, as it has no GPU work, and so left out: {listed(list(study.job.front_ends))}."
    return Finding(code="not-a-rank", text=text, kind="note")


RULES = (
    unreadable_rank,
    incomplete_rank,
    collectives_unmatched,
    replay_off,
    collective_limit,
    ranks_missing,
    attention_imbalance,
    front_end,
)
