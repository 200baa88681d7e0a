"""The host waiting for the device in the middle of a step."""

from dataclasses import dataclass, replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.quantities import ms, number
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import WaitSizes, wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.summary import Sync, syncs
from traceattn.waits.syncs import KIND_BY_KEY, OTHER

MANY_SYNCS = 10  # per step: worth a note, whatever they cost
MAX_LISTED = 3  # beyond that, syncs of one name are listed together
# Syncs whose own wait is below this share of some long host work only keep that work from hiding behind the device's.
BYSTANDER_SHARE = 0.25
_WITH_THEIR_OWN_CAUSE: tuple[Wait, ...] = (Wait.STALL, Wait.DATA, Wait.COMPILE, Wait.ALLOCATOR, Wait.TRANSFER)


@dataclass(frozen=True, kw_only=True)
class Syncing(Match):
    syncs: tuple[Sync, ...]  # the costliest first


class NoSync(Cause[Syncing]):
    """After a sync the GPU has nothing queued, and idles until the host has caught up. The gain is for removing
    every sync of the step, since any one that stays keeps the host from running ahead."""

    name, code = "no-sync", "host-sync"
    lines = ("total += loss.detach()  # and call .item() only when you log",)
    removes_waiting, may_be_the_profilers = True, True

    def detect(self, step: EditableStep) -> list[Syncing] | Absent:
        study = step.study
        rows, sizes = syncs(study), wait_sizes(study)
        return [
            Syncing(
                syncs=rows,
                is_advised=bool(rows),
                is_only_a_note=_are_bystanders(study, sizes),
                is_worth_a_note=sum(sync.count for sync in rows) >= MANY_SYNCS or sizes.exceeds(Wait.SYNC),
                is_largest_wait=sizes.must_be_advised(Wait.SYNC),
            )
        ]

    def price(self, match: Syncing, step: EditableStep) -> None:
        step.edit = replace(step.edit.without_host(HostPart.SYNC).unblocking("sync"), drops_downloads=True)

    def describe(self, match: Syncing, study: Study) -> Words:
        count, idle_ms = sum(sync.count for sync in match.syncs), wait_sizes(study).ms[Wait.SYNC]
        return Words(
            title=_title(match.syncs, count),
            evidence=f"The GPU idles {ms(idle_ms)} per step for {_listed(match.syncs, count)}. "
            + _remedy(match.syncs[0]),
            table="waits",
            where={"cause": ("wait_sync",)},
        )

    def follows(self, other: Cause, edited: EditableStep) -> bool:
        """A fix that removes most of the syncs names their real cause."""
        if edited.study.plan is None:
            return False
        blocks = edited.study.plan.blocks
        return bool(2 * edited.drops_sync[blocks.target[blocks.is_sync]].sum() > blocks.is_sync.sum())


def _are_bystanders(study: Study, sizes: WaitSizes) -> bool:
    """Removing them would gain, but only by hiding a wait that has its own cause, or that is the profiler's."""
    profiler_ms = study.timeline.per_step_ms(study.idle.profiler_ns.sum())
    others_ms = max(profiler_ms, *(sizes.ms[wait] for wait in _WITH_THEIR_OWN_CAUSE))
    return sizes.ms[Wait.SYNC] < BYSTANDER_SHARE * others_ms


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
