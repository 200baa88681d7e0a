"""Garbage collections that the script asks for in its steps."""

from dataclasses import dataclass

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.frameworks import calls_in_steps, recorded_calls
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.host import collections, remove_host_time
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import NOTABLE_SHARE
from traceattn.timeline.intervals import Intervals
from traceattn.trace.formats.recording import ScriptCall


@dataclass(frozen=True, kw_only=True)
class Collecting(Match):
    traced: Intervals
    time_ms: float  # per step
    calls: float  # per step
    askers: list[ScriptCall]


class NoGc(Cause[Collecting]):
    """`gc.collect()` visits every Python object, which takes tenths of a second once torch is imported. Python still
    collects by itself without the call. A plain trace has no event for it and shows only a stall, so this needs a
    recording or stacks."""

    name, code = "no-gc", "garbage-collection"
    lines = ("# delete gc.collect(), or call it only every few hundred steps",)
    removes_waiting, rounds = True, "nothing"

    def detect(self, step: EditableStep) -> list[Collecting] | Absent:
        timeline = step.timeline
        steps = Intervals.union(timeline.host_steps.start_ns, timeline.host_steps.end_ns)
        traced, askers = collections(timeline).intervals() & steps, calls_in_steps(recorded_calls(timeline, "gc"))
        if len(traced):
            time_ms, calls = timeline.per_step_ms(traced.total_ns), len(traced) / timeline.steps
        elif askers:
            time_ms, calls = (sum(_per_step(one, name) for one in askers) for name in ("total_ms", "calls"))
        else:
            return Absent("no step is seen to call gc.collect()")
        is_advised = time_ms > NOTABLE_SHARE * step.study.step.ms
        return [Collecting(traced=traced, time_ms=time_ms, calls=calls, askers=askers, is_advised=is_advised)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        found = self.detect(step)
        return None if isinstance(found, Absent) or len(found[0].traced) else "none of the profiled steps calls it"

    def price(self, match: Collecting, step: EditableStep) -> None:
        remove_host_time(step, match.traced)

    def describe(self, match: Collecting, study: Study) -> Words:
        where = ""
        if match.askers:
            asker = match.askers[0]
            where = f" in {asker.library}" if asker.library else f" at {asker.source}" if asker.source else ""
        elif source := study.modules.of_places(collections(study.timeline).start).source:
            where = f" at {source}"
        often = counted(match.calls, "call") if match.calls >= 1 else f"one call in {counted(1 / match.calls, 'step')}"
        return Words(
            title=f"Stop calling gc.collect(){where}, which takes {ms(match.time_ms)} per step",
            evidence=f"gc.collect(){where} takes {ms(match.time_ms)} per step, in {often}. Python collects by itself "
            "without it. If tensors are held in reference cycles, break those, or call it every few hundred steps.",
            lines=self.lines,
            table="waits",
            where={"cause": ("wait_host",)},
        )

    def patch_plain(self, match: Collecting, sources: Sources) -> Patch:
        if not (own := calls_in_steps(sources.own("gc"))):
            library = match.askers[0].library if match.askers else None
            raise UnpatchableError(f"{library or 'a library'} makes the call, so look for its option")
        is_manual = sources.settings.get("automatic_gc") is False
        risk = "automatic collection is off, so that garbage would pile up" if is_manual else None
        return Patch(sources.delete_calls(own), risk)


def _per_step(call: ScriptCall, name: str) -> float:
    return call.number(name) / max(call.number("steps"), 1)
