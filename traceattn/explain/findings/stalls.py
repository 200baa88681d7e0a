"""The finding on long host work, which names its culprit from whatever the trace has."""

from typing import NamedTuple

from traceattn.explain.findings.advice import advise
from traceattn.explain.findings.wait_sizes import MAX_LISTED, NEARLY_ALL, wait_sizes
from traceattn.explain.sections.stalls import Stall, StallKind, largest_stalls
from traceattn.explain.study import Study
from traceattn.replay.scenarios import Scenario
from traceattn.results.advice import Finding
from traceattn.results.report import Summary
from traceattn.results.wording import ms, number

NO_STALL = Scenario(switches=("no-stall",))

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


def is_stalled(study: Study) -> bool:
    sizes = wait_sizes(study)
    has_long_stall = bool((study.idle.stalled_ns > LONG_STALL_NS).any())
    return sizes.exceeds("stalls", STALL_SHARE if has_long_stall else SHORT_STALLS_SHARE)


def host_stall(study: Study, _: Summary) -> Finding | None:
    on_cpu = study.timeline.mode == "cpu"
    if not (study.timeline.has_launches or on_cpu) or study.is_incomplete or not is_stalled(study):
        return None
    if not (stalls := largest_stalls(study, MAX_LISTED)):
        return None
    stall = stalls[0]
    # Without a device, long ops are the work itself, and a pause at no known line may be the wait for an unseen GPU.
    if on_cpu and not (stall.kind == "python" and stall.location.source and stall.wait_ms > LEAST_CPU_STALL_MS):
        return None
    sizes, all_ms = wait_sizes(study), study.timeline.per_step_ms(study.idle.stalled_ns.sum())
    stands_for_all = stall.wait_ms >= NEARLY_ALL * all_ms
    what = _described(stall)
    if not stands_for_all:
        parts = "; ".join(f"{ms(one.wait_ms)} for {_described(one)}" for one in stalls)
        what = f"long host work in several places. In the trace it waits {parts}"
    waiter = "step" if on_cpu else "GPU"
    return advise(
        study,
        "host-stall",
        f"The {waiter} waits {ms(sizes.ms['stalls'])} per step for {what}. {_remedy(study, stall)}",
        scenario=NO_STALL,
        change="No such wait" if stands_for_all else "No stall at all",
        table="waits",
        where={"cause": ("wait_host",)},
        title=_title(stall, stands_for_all),
        always=sizes.must_be_advised("stalls"),
    )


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
