"""The findings on the host waiting for the device: in syncs, or in every launch."""

import msgspec
import numpy as np

from traceattn.budget.syncs import KIND_BY_KEY, OTHER
from traceattn.explain.findings.advice import advise
from traceattn.explain.findings.wait_sizes import Wait, WaitSizes, wait_sizes
from traceattn.explain.study import Study
from traceattn.replay.scenarios import Scenario
from traceattn.results.advice import Finding
from traceattn.results.report import Summary
from traceattn.results.waits import Sync
from traceattn.results.wording import counted, ms, number

NO_SYNC = Scenario(switches=("no-sync",))
MANY_SYNCS = 10  # per step: worth a note, whatever they cost
MAX_LISTED = 3  # beyond that, syncs of one name are listed together
# Syncs whose own wait is below this share of some long host work only keep that work from hiding behind the device's.
BYSTANDER_SHARE = 0.25
_WITH_THEIR_OWN_CAUSE: tuple[Wait, ...] = ("stalls", "data", "compile", "allocator", "transfer")


def launches_block(study: Study) -> bool:
    return bool(study.host.blocks.is_blocking_launch.any())


def launch_blocking(study: Study, _: Summary) -> Finding | None:
    if not launches_block(study):
        return None
    count = np.count_nonzero(study.host.blocks.is_blocking_launch) / study.timeline.steps
    text = (
        f"{counted(count, 'launch', 'launches')} per step return only when their kernel has ended, so the host and "
        "the GPU never work at once. That is what CUDA_LAUNCH_BLOCKING=1 does; keep it for debugging."
    )
    return advise(
        study,
        "launch-blocking",
        text,
        scenario=Scenario(switches=("async-launch",)),
        change="Unsetting it",
        table="waits",
        where={"cause": ("wait_host",)},
        title="Unset CUDA_LAUNCH_BLOCKING, which makes every launch wait for its kernel",
        always=True,
    )


def host_sync(study: Study, summary: Summary) -> Finding | None:
    syncs, sizes = summary.syncs, wait_sizes(study)
    count = sum(sync.count for sync in syncs)
    if not syncs or launches_block(study):
        return None
    finding = advise(
        study,
        "host-sync",
        f"The GPU idles {ms(sizes.ms['syncs'])} per step for {_listed(syncs, count)}. {_remedy(syncs[0])}",
        scenario=NO_SYNC,
        change="No syncs",
        table="waits",
        where={"cause": ("wait_sync",)},
        title=_title(syncs, count),
        fix="no-sync",
        always=sizes.must_be_advised("syncs"),
    )
    if finding.kind == "advice" and not _are_bystanders(study, sizes):
        return finding
    is_worth_a_note = count >= MANY_SYNCS or sizes.exceeds("syncs")
    return msgspec.structs.replace(finding, kind="note") if is_worth_a_note else None


def _are_bystanders(study: Study, sizes: WaitSizes) -> bool:
    """Removing them would gain, but only by hiding a wait that has its own cause, or that is the profiler's."""
    profiler_ms = study.timeline.per_step_ms(study.idle.profiler_ns.sum())
    others_ms = max(profiler_ms, *(sizes.ms[wait] for wait in _WITH_THEIR_OWN_CAUSE))
    return sizes.ms["syncs"] < BYSTANDER_SHARE * others_ms


def _remedy(sync: Sync) -> str:
    return KIND_BY_KEY[sync.kind or OTHER.key].remedy


def _title(syncs: tuple[Sync, ...], count: float) -> str:
    worst = syncs[0]
    if len(syncs) == 1:
        return f"Remove the sync at {worst.name}" + (f", {worst.source}" if worst.source else "")
    every = "both" if number(count) == "2" else f"all {number(count)}"
    return f"Remove {every} syncs of the step, above all at {worst.name}"


def _listed(syncs: tuple[Sync, ...], count: float) -> str:
    if len(syncs) == 1:
        return _described(syncs[0])
    names = dict.fromkeys(sync.name for sync in syncs)
    # Without a source, a sync's whereabouts are worth their length only to tell it from another of its name.
    if len(syncs) <= MAX_LISTED and (len(names) < len(syncs) or syncs[0].source):
        return f"{number(count)} syncs, which all have to go: {'; '.join(map(_described, syncs))}"
    counts = {name: sum(sync.count for sync in syncs if sync.name == name) for name in names}
    listed = "; ".join(f"{name}{_times(times)}" for name, times in counts.items())
    return f"{number(count)} syncs, which all have to go (--details says where): {listed}"


def _described(sync: Sync) -> str:
    return " ".join(filter(None, (sync.name, sync.whereabouts))) + _times(sync.count)


def _times(count: float) -> str:
    return "" if number(count) == "1" else f" ({number(count)} times)"
