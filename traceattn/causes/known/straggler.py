"""A rank that the others wait for."""

from dataclasses import replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.replay.editable import EditableStep
from traceattn.replay.job import Excess, Straggler
from traceattn.replay.study import Study
from traceattn.timeline.collective_names import POINT_TO_POINT
from traceattn.waits.stalls import largest_stall

MAX_NAMED = 4  # ranks or files in one sentence
_HOST_REMEDY = "Look for other processes on its cores, or work that only this rank does, such as logging."
_REMEDIES: dict[Excess, str] = {
    "stall": "That may be Python, I/O, a sleep or garbage collection. Record with stacks to see which.",
    "wait_host": _HOST_REMEDY,
    "wait_data": "Look at its share of the data, its storage and its loader's workers.",
    "wait_compile": "Look for shapes that make it recompile, with TORCH_LOGS=recompiles.",
    "wait_allocator": "Its memory may be running short.",
    "unknown": "It may only have started its recording late: record more steps.",
}
_WORK_REMEDY = "Give it less work, or check its GPU for throttling."
_COLLECTING_REMEDY = (
    "Pauses that move between ranks are often garbage collection: call gc.disable(), and gc.collect() on all ranks "
    "in the same step."
)
PACKING_REMEDY = (
    "Attention grows with the square of a length, so balance the sum of squared lengths between ranks, also where "
    "sequences are packed to equal numbers of tokens."
)
SENDING_REMEDY = (
    "These ranks send to one another. In a pipeline, move layers between the stages; in ring attention, give each "
    "rank an early and a late piece of the sequence."
)


class NoStraggler(Cause[Match]):
    """One rank is late for the collectives, and the others wait for it. The finding names the rank and what it spends
    more time on. The prediction lets no rank work longer than the median of the others."""

    name, code = "no-straggler", "straggler"
    is_fix, removes_waiting, needs_all_ranks = False, True, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        job = step.study.job
        # The waiting was measured, so it is advice also where the replay cannot say how much of it would go.
        return [Match(is_advised=bool(job and job.straggler), is_largest_wait=True)]

    def price(self, match: Match, step: EditableStep) -> None:
        step.edit = replace(step.edit, evens_ranks=True)

    def describe(self, match: Match, study: Study) -> Words:
        assert study.job and study.job.straggler
        late = study.job.straggler
        if late.rank is None:
            opening = f"The straggler changes from step to step (ranks {listed(list(late.ranks))})"
            title = "Even out the ranks, which take turns at being late"
        else:
            when = f" in {late.late_steps} of {late.steps} steps" if late.late_steps < late.steps else ""
            opening = f"Rank {late.rank} is the straggler{when}"
            title = f"Speed up {late.pacesetter}, which the other ranks wait for"
        if late.cause == "attention" and not ranks_send(study):
            title = "Balance the sequence lengths between ranks, which wait for the longest"
        evidence = f"{opening}: {late.evidence}. {_remedy(late, study)}"
        return Words(title=title, evidence=evidence, table="ranks")


def ranks_send(study: Study) -> bool:
    collectives = study.job.collectives if study.job else None
    return any(row.name in POINT_TO_POINT for row in collectives or ())


def listed(items: list[object], separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return separator.join(map(str, items[:MAX_NAMED])) + more


def _remedy(late: Straggler, study: Study) -> str:
    # The study is of the rank that is late most.
    if late.cause == "stall" and (stall := largest_stall(study)) and stall.name:
        return f"That is above all in {stall.name}."
    if late.cause == "stall" and late.rank is None:
        return _COLLECTING_REMEDY
    if late.cause in _REMEDIES:
        return _REMEDIES[late.cause]
    if ranks_send(study):
        return SENDING_REMEDY
    if late.cause == "attention":
        return PACKING_REMEDY
    return _WORK_REMEDY if late.rank is not None else "Give all ranks batches of the same size in each step."
