"""The host waiting for the device in the middle of a step."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms, number
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import WaitSizes, wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.summary import Sync, syncs
from traceattn.waits.syncs import ITEM, KIND_BY_KEY, OTHER

MANY_SYNCS = 10  # per step: worth a note, whatever they cost
MAX_LISTED = 3  # beyond that, syncs of one name are listed together
# Syncs whose own wait is below this share of some long host work only keep that work from hiding behind the device's.
BYSTANDER_SHARE = 0.25
_WITH_THEIR_OWN_CAUSE: tuple[Wait, ...] = (Wait.STALL, Wait.DATA, Wait.COMPILE, Wait.ALLOCATOR, Wait.TRANSFER)


class LibrarySync(NamedTuple):
    """A sync that no line of the user's makes, and the way round it."""

    library: str
    what: str
    file: str  # a pattern, as are the next two
    after: str  # the op that launched last before it
    ops: tuple[str, ...]  # that tell it in a trace without lines
    remedy: str
    line: str


LIBRARY_SYNCS = (
    LibrarySync(
        "transformers",
        "the test for packed sequences",
        r"masking_utils\.py",
        r"^aten::(eq|all)$",
        ("^aten::diff$", "^aten::cumsum$", "^aten::embedding$"),
        "Given no mask and no cache, transformers reads the positions back to test for packed sequences. If none are "
        "packed, use_cache=True skips the test, unless checkpointing is on. So does compiling.",
        "model(input_ids, use_cache=True)  # only if no sequences are packed",
    ),
    LibrarySync(
        "transformers",
        "the test for padding",
        r"masking_utils\.py|modeling_attn_mask_utils\.py",
        "",
        (),
        "transformers reads the attention mask back to test whether it hides anything. Pass none where no batch has "
        "padding, or compile the model.",
        "model(input_ids, attention_mask=None, use_cache=True)  # only without padding or packing",
    ),
    LibrarySync(
        "Trainer",
        "the test of the loss for NaN",
        r"(transformers/|^)trainer\.py",
        r"^aten::(isnan|isinf)$",
        (),
        "Trainer tests each loss for NaN, only to keep it out of the logged mean. logging_nan_inf_filter=False stops "
        "that, and the weights are the same.",
        "TrainingArguments(..., logging_nan_inf_filter=False)",
    ),
    LibrarySync(
        "Lightning",
        "the logging of a metric",
        r"lightning\w*/.*apply_func\.py",
        "",
        (),
        "Lightning reads each metric back that it shows or logs. Keep them out of the progress bar, and raise "
        "log_every_n_steps.",
        'self.log("loss", loss, prog_bar=False)',
    ),
)


@dataclass(frozen=True, kw_only=True)
class Syncing(Match):
    syncs: tuple[Sync, ...]  # the costliest first


class NoSync(Cause[Syncing]):
    """After a sync the GPU has nothing queued, and idles until the host has caught up. The gain is for removing
    every sync of the step, since any one that stays keeps the host from running ahead. Some lie inside
    a library, and the finding gives the way round those that are known: transformers' tests for padding and for packed
    sequences, Trainer's test of the loss for NaN, and Lightning's logging. `try` patches only Trainer's."""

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
        known = [one for sync in match.syncs if (one := _library_sync(sync, study))]
        worst = _library_sync(match.syncs[0], study)
        remedies = [*([] if worst else [_remedy(match.syncs[0])]), *(one.remedy for one in known)]
        own_lines = self.lines if any(sync.name == ".item()" for sync in match.syncs) else ()
        lines = [*(one.line for one in known), *own_lines] if worst else [*own_lines, *(one.line for one in known)]
        if not worst and match.syncs[0].name != ".item()":
            # The gain needs the worst sync gone, and the lines so far cure only others.
            lines = [f"# {match.syncs[0].name}: {remedies[0]}", *lines]
        return Words(
            title=_title(match.syncs, count, worst),
            evidence=f"The GPU idles {ms(idle_ms)} per step for {_listed(match.syncs, count)}. "
            + " ".join(dict.fromkeys(remedies)),
            lines=tuple(dict.fromkeys(lines)),
            table="waits",
            where={"cause": ("wait_sync",)},
        )

    def patch_plain(self, match: Syncing, sources: Sources) -> Patch:
        if sources.framework_values.get("logging_nan_inf_filter"):
            return Patch(sources.set_in_framework({"logging_nan_inf_filter": "False"}))
        places = ", ".join(dict.fromkeys(sync.source for sync in match.syncs[:MAX_LISTED] if sync.source))
        raise UnpatchableError("it needs an edit" + (f" in {places}" if places else ""))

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


def _library_sync(sync: Sync, study: Study) -> LibrarySync | None:
    lines = " ".join(filter(None, (sync.source, sync.library_source)))

    def fits(known: LibrarySync) -> bool:
        # Without a line, only a test that has ops of its own can be told from one of the user's.
        is_there = re.search(known.file, lines) if lines else known.ops and sync.name != ".item()"
        return bool(is_there and re.search(known.after, sync.after or "")) and all(
            len(study.timeline.ops.named(op)) for op in known.ops
        )

    return next(filter(fits, LIBRARY_SYNCS), None) if sync.kind == ITEM.key else None


def _title(syncs: tuple[Sync, ...], count: float, library_sync: LibrarySync | None) -> str:
    worst, others = syncs[0], count - syncs[0].count
    library = library_sync.library if library_sync else (worst.library_source or "").partition("/")[0]
    if library_sync:
        what = f"the sync in {library_sync.what}"
    elif number(worst.count) == "1":
        what = f"the sync at {worst.name}"
    else:
        what = f"{number(worst.count)} {'reads of' if worst.name == '.item()' else 'syncs at'} {worst.name}"
    if library:
        what += f" inside {library}"
    elif worst.source:
        what += f"{',' if number(worst.count) == '1' else ' at'} {worst.source}"
    return f"Remove {what}" + (f", and {counted(others, 'other sync')}" if len(syncs) > 1 else "")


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
