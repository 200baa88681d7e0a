"""Long host work, whose culprit is named from whatever the trace has."""

from dataclasses import dataclass
from typing import NamedTuple

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.pricing.host import collections, stalls_after
from traceattn.causes.pricing.transfers import awaited_downloads
from traceattn.quantities import ms, number
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import MAX_LISTED, NEARLY_ALL, wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.stalls import Stall, StallKind, largest_stalls

# In warm steps on H100 and H200, stalls were at most 3% of the step, and each under 8 ms.
STALL_SHARE = 0.05
LONG_STALL_NS = 5_000_000
LEAST_CPU_STALL_MS = 5.0  # per step; less can be a single turn of another process on the core
SHORT_STALLS_SHARE = 0.15  # shorter ones may be Python that the profiler slowed, so they must add up to this


class _Wording(NamedTuple):
    title: str  # with the culprit's name for {}
    nameless_title: str
    what: str
    remedy: str


_SPEED_UP_OR_MOVE = "Speed it up, or move it to DataLoader workers or a thread."
_WORDINGS: dict[StallKind, _Wording] = {
    "cpu-optimizer": _Wording(
        "Move the optimizer ({}) to the GPU",
        "Run the optimizer on the GPU",
        "an optimizer that runs on the CPU",
        "If its state cannot fit on the GPU, use a fused CPU optimizer, or accumulate gradients over more batches.",
    ),
    "cuda-call": _Wording(
        "Find out why the driver holds up {}",
        "Find out why the driver holds up a CUDA call",
        "a CUDA call that is slow to return",
        "Look for another thread or process that uses the GPU, or for memory running short.",
    ),
    "cpu-ops": _Wording(
        "Move {} off the CPU, or out of the step",
        "Move the ops that run on the CPU to the GPU, or out of the step",
        "torch ops that run on the CPU",
        "Move their tensors to the GPU, or the work to DataLoader workers.",
    ),
    "op": _Wording(
        "Shorten the host's work inside {}",
        "Shorten the host's work inside an op",
        "host work inside an op",
        "Check whether it compiles, tunes or runs Python code in each call.",
    ),
    "python": _Wording(
        "Speed up {}, or move it out of the step",
        "Find the Python, I/O or sleep that the GPU waits for",
        "Python, I/O or a sleep",
        _SPEED_UP_OR_MOVE,
    ),
    "scattered": _Wording(
        "Give the training thread a core of its own, as it keeps pausing",
        "Give the training thread a core of its own, as it keeps pausing",
        "pauses of the host in many unrelated ops and calls, none of which is to blame",
        "Most likely other processes, or too many threads or loader workers, take its core. Check the CPU's load and "
        "a container's CPU limit.",
    ),
    "unseen": _Wording(
        "Speed up {}, or move it out of the step",
        "Find the long host work that the GPU waits for",
        "host work with no CUDA call",
        _SPEED_UP_OR_MOVE,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Stalling(Match):
    stalls: list[Stall]  # the largest first


class NoStall(Cause[Stalling]):
    """The GPU waits while the host does one thing for milliseconds: Python, I/O, a sleep, ops on the CPU, or an
    optimizer that runs there. The finding names the function or the line."""

    name, code = "no-stall", "host-stall"
    is_fix, removes_waiting = False, True

    def detect(self, step: EditableStep) -> list[Stalling] | Absent:
        study = step.study
        on_cpu = study.timeline.mode == "cpu"
        can_tell = (study.timeline.has_launches or on_cpu) and not study.is_incomplete
        stalls = largest_stalls(study, MAX_LISTED) if can_tell and _is_stalled(study) else []
        is_advised = bool(stalls) and (not on_cpu or _is_pause_at_a_line(stalls[0])) and not _has_its_own_fix(study)
        is_largest = wait_sizes(study).must_be_advised(Wait.STALL)
        return [Stalling(stalls=stalls, is_advised=is_advised, is_largest_wait=is_largest)]

    def price(self, match: Stalling, step: EditableStep) -> None:
        step.edit = step.edit.without_host(HostPart.STALL)

    def describe(self, match: Stalling, study: Study) -> Words:
        stall = match.stalls[0]
        stands_for_all = stall.wait_ms >= NEARLY_ALL * study.timeline.per_step_ms(study.idle.stalled_ns.sum())
        what = _described(stall)
        if not stands_for_all:
            parts = "; ".join(f"{ms(one.wait_ms)} for {_described(one)}" for one in match.stalls)
            what = f"long host work in several places. In the trace it waits {parts}"
        waiter, waiting_ms = "step" if study.timeline.mode == "cpu" else "GPU", wait_sizes(study).ms[Wait.STALL]
        return Words(
            title=_title(stall, stands_for_all),
            evidence=f"The {waiter} waits {ms(waiting_ms)} per step for {what}. {_remedy(study, stall)}",
            table="waits",
            where={"cause": ("wait_host",)},
        )


def _has_its_own_fix(study: Study) -> bool:
    """Whether `no-gc` or `no-download` removes nearly all of the long host work."""
    stalls = study.host.stalls
    cured = (stalls & collections(study.timeline).intervals()) | stalls_after(study, awaited_downloads(study))
    return cured.total_ns >= NEARLY_ALL * stalls.total_ns


def _is_pause_at_a_line(stall: Stall) -> bool:
    """Without a device, long ops are the work, and a pause at no known line may be the wait for an unseen GPU."""
    return stall.kind == "python" and bool(stall.location.source) and stall.wait_ms > LEAST_CPU_STALL_MS


def _is_stalled(study: Study) -> bool:
    sizes = wait_sizes(study)
    has_long_stall = bool((study.idle.stalled_ns > LONG_STALL_NS).any())
    return sizes.exceeds(Wait.STALL, STALL_SHARE if has_long_stall else SHORT_STALLS_SHARE)


def _title(stall: Stall, stands_for_all: bool) -> str:
    wording, culprit = _WORDINGS[stall.kind], stall.name or stall.location.text
    if not stands_for_all:
        where = f", above all {'in' if stall.name else 'at'} {culprit}" if culprit else ""
        return f"Shorten the host's stalls{where}"
    if stall.launches_kernels and stall.kind in ("python", "unseen", "cpu-ops"):
        return f"Shorten the host's work inside {culprit}"
    return wording.title.format(culprit) if culprit else wording.nameless_title


def _described(stall: Stall) -> str:
    """As in "Python, I/O or a sleep, in augment (data.py:53), mostly in sort()"."""
    location, parts = stall.location, [_WORDINGS[stall.kind].what]
    if stall.name:
        parts.append(f"in {number(stall.calls)} calls of {stall.name}" if stall.calls > 1 else f"in {stall.name}")
    if stall.inner:
        parts.append(f"mostly in {stall.inner}")
    if stall.caller:
        parts.append(f"called from {stall.caller}")
    elif location.source and not stall.is_function:
        parts.append(f"{'at' if stall.has_one_line else 'mostly at'} {location.source}")
    if location.module:
        parts.append(f"in the module {location.module}")
    if len(parts) == 1 and stall.before:
        parts.append(f"before {stall.before}")
    return ", ".join(parts)


def _remedy(study: Study, stall: Stall) -> str:
    remedy = _WORDINGS[stall.kind].remedy
    if stall.kind not in ("python", "unseen") or stall.location.source or len(study.timeline.frames):
        return remedy
    return f"{remedy} Record with stacks to see the function."
