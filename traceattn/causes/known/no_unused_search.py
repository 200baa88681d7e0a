"""DDP's search for parameters that got no gradient."""

from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import recorded_calls
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.host import drop_work, remove_host_time
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Mask

_SEARCH = r"reducer::search_unused_parameters$"


@dataclass(frozen=True, kw_only=True)
class Searching(WorkMatch):
    searches: Intervals


class NoUnusedSearch(Cause[Searching]):
    """With `find_unused_parameters=True`, DDP walks the autograd graph after each forward pass, and all-reduces a map
    of the parameters in use. Trainer turns it on unless checkpointing is on. A model that skips parameters in some
    later step fails without it, so `try` measures this fix only if you name it."""

    name, code = "no-unused-search", "unused-parameter-search"
    lines = ("DistributedDataParallel(model, find_unused_parameters=False)",)
    arguments = {"trainer": {"ddp_find_unused_parameters": "False"}, "lightning": {"strategy": '"ddp"'}}
    removes_waiting, may_be_the_profilers, rounds = True, True, "weights"

    def detect(self, step: EditableStep) -> list[Searching] | Absent:
        timeline, work = step.timeline, step.work
        searches = step.study.host.threads.labelled(_SEARCH)
        if not len(searches):
            return Absent("DDP does not search for unused parameters")
        if _skips_parameters(step.study):
            return Absent("some parameters get no gradient, so DDP needs the search")
        return [Searching(work=work, which=_map_reductions(timeline)[work.window], searches=searches)]

    def price(self, match: Searching, step: EditableStep) -> None:
        drop_work(step, match.which)
        remove_host_time(step, match.searches)

    def describe(self, match: Searching, study: Study) -> Words:
        own = [call.source for call in recorded_calls(study.timeline, "ddp") if call.source and not call.library]
        search_ms = study.timeline.per_step_ms(match.searches.total_ns)
        return Words(
            title="Switch off DDP's search for unused parameters" + (f", at {own[0]}" if own else ""),
            evidence=f"DDP searches the autograd graph for unused parameters ({ms(search_ms)} of the host's time per "
            "step), and all-reduces what it found. If every pass uses every parameter, pass "
            "find_unused_parameters=False; in Trainer, ddp_find_unused_parameters=False.",
            lines=self.lines,
            in_any_framework=bool(own),
            table="waits",
            where={"cause": ("wait_host",)},
        )

    def patch(self, match: Searching, sources: Sources) -> Patch:
        own = [sources.node_of(call) for call in sources.own("ddp") if call.values.get("find_unused_parameters")]
        changes = [one for call in own for one in sources.set_arguments(call, find_unused_parameters="False")]
        if not changes and sources.framework in self.arguments:
            changes = sources.set_in_framework(self.arguments[sources.framework])
        if not changes:
            raise UnpatchableError("a library wraps the model in DDP, so have it pass find_unused_parameters=False")
        return Patch(changes, "DDP would fail in any later step that skips a parameter")


def _skips_parameters(study: Study) -> bool:
    """Only a recording says how many there are."""
    timeline, recording = study.timeline, study.timeline.trace.header.recording
    tensors = sum(one.tensors for one in recording.parameters) if recording else 0
    rows = timeline.ops.named("^torch::autograd::AccumulateGrad$").row
    stored = np.count_nonzero(timeline.host_steps.step_of(timeline.events.start_ns[rows]) >= 0)
    return bool(stored < tensors * len(study.passes.main))


def _map_reductions(timeline: Timeline) -> Mask:
    """For each piece of work. The map is the only tensor of integers that DDP all-reduces."""
    events, calls = timeline.events, timeline.annotations.named("^(nccl|gloo):all_reduce$")
    is_of_map = np.array([events.inputs_of(row).dtype(0) == "int32" for row in calls.row.tolist()], bool)
    return calls.take(is_of_map).encloses(timeline.work.place) & timeline.autograd.is_backward(timeline.work.place)
