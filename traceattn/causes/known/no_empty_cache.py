"""The allocator's cache being emptied in every step."""

from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.frameworks import calls_in_steps, recorded_calls
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.study import Study
from traceattn.timeline.spans import Spans
from traceattn.waits.syncs import FREE

# The second of each is that of expandable segments.
_FREES, _MALLOCS = r"^(cuda|hip)Free$|^cuMemUnmap", r"^(cuda|hip)Malloc$|^cuMemMap"


@dataclass(frozen=True, kw_only=True)
class Emptying(Match):
    frees: Spans
    mallocs: Spans


class NoEmptyCache(Cause[Emptying]):
    """`torch.cuda.empty_cache()` gives the allocator's free blocks back to the driver, and the next step has to ask
    for them again. It frees nothing that torch itself could not reuse. Without it the reserved memory is higher,
    which matters only to other processes on the GPU."""

    name, code = "no-empty-cache", "empty-cache"
    lines = ("# delete torch.cuda.empty_cache()",)
    arguments = {"trainer": {"torch_empty_cache_steps": "None"}}
    removes_waiting, rounds = True, "nothing"
    explains = ("allocator-stall",)

    def detect(self, step: EditableStep) -> list[Emptying] | Absent:
        timeline, calls = step.timeline, step.study.host.calls
        ops = timeline.ops.named("^aten::").outermost()
        frees, mallocs = calls.named(_FREES), calls.named(_MALLOCS)
        # When memory runs short, the allocator frees inside the op that asked. Other libraries allocate outside ops.
        frees, mallocs = frees.take(~ops.encloses(frees.start)), mallocs.take(ops.encloses(mallocs.start))
        steps_with = [
            np.unique(step[step >= 0])
            for step in (timeline.host_steps.step_of(timeline.events.start_ns[one.row]) for one in (frees, mallocs))
        ]
        if 2 * min(map(len, steps_with)) < timeline.steps:
            return Absent("the steps do not give memory back to the driver and ask for it again")
        return [Emptying(frees=frees, mallocs=mallocs)]

    def price(self, match: Emptying, step: EditableStep) -> None:
        step.edit = step.edit.without_host(HostPart.ALLOCATOR)
        host = step.study.host
        is_free, target = host.syncs.are(FREE), host.blocks.target[host.syncs.block]
        # A sync that stays, such as `.item()` just before, may wait for the same work.
        step.drop_syncs(is_free & ~np.isin(target, target[~is_free]))

    def describe(self, match: Emptying, study: Study) -> Words:
        timeline = study.timeline
        asker = next(iter(calls_in_steps(recorded_calls(timeline, "empty-cache"))), None)
        source = asker.source if asker else study.modules.of_places(match.frees.start).source
        where = f" in {asker.library}" if asker and asker.library else f" at {source}" if source else ""
        frees, mallocs = (
            f"{counted(len(one) / timeline.steps, 'call')} of {one.name(0)}" for one in (match.frees, match.mallocs)
        )
        time_ms = timeline.per_step_ms((match.frees.intervals() | match.mallocs.intervals()).total_ns)
        return Words(
            title=f"Stop calling torch.cuda.empty_cache(){where} in each step",
            evidence=f"Each step gives its cached memory back in {frees} outside any op, as empty_cache() does{where}, "
            f"and gets it again in {mallocs}. They take {ms(time_ms)} in the trace.",
            lines=self.lines,
            in_any_framework=not (asker and asker.library),
            table="waits",
            where={"cause": ("wait_allocator",)},
        )

    def patch(self, match: Emptying, sources: Sources) -> Patch:
        changes = sources.delete_calls(calls_in_steps(sources.own("empty-cache")))
        if sources.framework_values.get("torch_empty_cache_steps"):
            changes += sources.set_in_framework(self.arguments["trainer"])
        if not changes:
            raise UnpatchableError("no line of the script makes the call, so look for a library's option or callback")
        return Patch(changes)
