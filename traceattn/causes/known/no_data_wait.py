"""A loader that does not keep up."""

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.frameworks import framework_of, loader_workers, recorded_calls, recorded_setting
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms, percent
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import MAX_LISTED, wait_sizes
from traceattn.trace.formats.recording import ScriptCall, as_number
from traceattn.waits.parts import Wait
from traceattn.waits.summary import idle_during_ns

LEAST_WORKERS, MOST_WORKERS = 4, 8  # workers that wait for a disk need no core of their own


class NoDataWait(Cause[Match]):
    """The GPU waits for batches. More workers help, but each has a copy of the dataset. So an iterable dataset must
    shard by worker, or each yields all of it, and a generator that the dataset holds needs a seed for each worker.
    `persistent_workers` is never advised: such workers miss what the loop changes in the dataset between epochs.
    The recorder samples the workers, and the finding names the dataset's slowest lines."""

    name, code = "no-data-wait", "data-wait"
    lines = ("DataLoader(..., num_workers=8, pin_memory=True)  # an iterable dataset must shard by worker",)
    arguments = {"trainer": {"dataloader_num_workers": str(LEAST_WORKERS)}}
    removes_waiting, changes_loading, rounds = True, True, "nothing"

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        sizes = wait_sizes(step.study)
        return [Match(is_advised=sizes.exceeds(Wait.DATA), is_largest_wait=sizes.must_be_advised(Wait.DATA))]

    def price(self, match: Match, step: EditableStep) -> None:
        step.edit = step.edit.without_host(HostPart.DATA).unblocking("upload")

    def describe(self, match: Match, study: Study) -> Words:
        host = study.host
        if idle_during_ns(study, Wait.DATA, host.staging) > idle_during_ns(study, Wait.DATA, host.loading):
            title = "Upload from pinned memory, as the GPU waits while pageable memory is staged"
            remedy = "Most of it is copying from pageable memory. Use pin_memory=True, and copy with non_blocking=True."
        else:
            title, remedy = _more_workers(study)
            title, remedy = _with_recorded_facts(study, title, remedy)
        return Words(
            title=title,
            evidence=f"The step waits {ms(wait_sizes(study).ms[Wait.DATA])} for data. {remedy}",
            lines=self.lines,
            table="waits",
            where={"cause": ("wait_data",)},
        )

    def patch(self, match: Match, sources: Sources) -> Patch:
        read = {call.name for call in sources.noted("batch")}
        loaders = [call for call in sources.noted("loader") if not read or call.values.get("dataset") in read]
        changes: list[Change] = []
        for loader in (one for one in loaders if one.stack and not one.library):
            pinning = {"pin_memory": "True"} if sources.on_gpu and not loader.values.get("pin_memory") else {}
            changes += sources.set_arguments(sources.node_of(loader), num_workers=_workers(loader, sources), **pinning)
        if not changes and loaders and sources.framework == "trainer":
            changes = sources.set_in_framework({"dataloader_num_workers": _workers(loaders[0], sources)})
        if not changes:
            raise UnpatchableError("the script makes no DataLoader itself, so load its batches ahead by hand")
        return Patch(changes)


def _workers(loader: ScriptCall, sources: Sources) -> str:
    present = int(loader.values.get("num_workers") or 0)
    if loader.values.get("iterable"):
        return str(max(present, 1))  # each further worker might yield the same data again
    cores = int(sources.settings.get("cores") or 1) // int(sources.settings.get("local_ranks") or 1)
    return str(max(present, LEAST_WORKERS, min(cores, MOST_WORKERS)))


def _with_recorded_facts(study: Study, title: str, remedy: str) -> tuple[str, str]:
    """With workers already, the dataset's slowest line is the first thing to change."""
    timeline, facts = study.timeline, []
    workers, cores = loader_workers(timeline), as_number(recorded_setting(timeline, "cores"))
    if workers == 0:
        is_default = framework_of(timeline) == "trainer"
        facts.append(f"The loader has no workers{', which is the default of Trainer' if is_default else ''}.")
    elif workers and cores:
        facts.append(f"The loader has {counted(workers, 'worker')}, on {counted(cores, 'usable core')}.")
    if slowest := [call for call in recorded_calls(timeline, "dataset-line") if call.source][:MAX_LISTED]:
        facts.append(f"Fetching a batch spends {', and '.join(map(_share_at_line, slowest))}.")
        if workers:
            title = f"Speed up {slowest[0].name} at {slowest[0].source}, which the loader's workers spend most time in"
    return title, " ".join([*facts, remedy])


def _share_at_line(call: ScriptCall) -> str:
    inside = f", inside {call.library}" if call.library else ""
    return f"{percent(call.number('share'))} of its time in {call.name} ({call.source}{inside})"


def _more_workers(study: Study) -> tuple[str, str]:
    """The title and the remedy. Each worker has a copy of the dataset, so more of them can repeat its data."""
    recording = study.timeline.trace.header.recording
    is_iterable = recording.iterable_dataset if recording else None
    workers = "Give the DataLoader more workers and pin_memory=True, and copy with non_blocking=True."
    sharding = "must first shard its data by get_worker_info(), or each worker yields all of it."
    generator = "A random generator that the dataset holds needs a seed for each worker and epoch."
    if is_iterable:
        title = "Shard the iterable dataset by worker, and then give the DataLoader more workers"
        return title, f"{workers} The dataset is iterable, so it {sharding} {generator}"
    if_iterable = f" An iterable dataset {sharding}" if is_iterable is None else ""
    return "Make the DataLoader keep up with the step", f"{workers}{if_iterable} {generator}"
