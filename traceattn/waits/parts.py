"""The parts of a step, and its bound. Each name is a promise, so add to them but never rename one."""

from enum import IntEnum
from typing import Literal, get_args

Bound = Literal["device", "mixed", "host", "input", "communication", "transfer", "unknown"]

# The parts of a step. Work comes in the order of `timeline.categories.Category`.
WorkPart = Literal[
    "attention", "matmul", "convolution", "norm", "elementwise", "optimizer", "other", "copies", "communication"
]
WaitPart = Literal[
    "wait_host",
    "wait_sync",
    "wait_data",
    "wait_compile",
    "wait_allocator",
    "wait_communication",
    "kernel_gaps",
    "unknown",
]
Part = Literal[WorkPart, WaitPart]
WORK_PARTS: tuple[Part, ...] = get_args(WorkPart)
WAIT_PARTS: tuple[Part, ...] = get_args(WaitPart)
PARTS = (*WORK_PARTS, *WAIT_PARTS)


class Wait(IntEnum):
    """What the GPU waits for. The first are WAIT_PARTS, in their order."""

    HOST = 0
    SYNC = 1
    DATA = 2
    COMPILE = 3
    ALLOCATOR = 4
    COMMUNICATION = 5
    GAPS = 6
    UNKNOWN = 7
    STALL = 8  # long host work; the budget has it in `wait_host`
    TRANSFER = 9  # a copy that no kernel hides; the budget has it in `copies`


Budget = dict[Part, float]  # milliseconds per step


DEVICE_BOUND_SHARE = 0.8  # of the step in which the device computes
WAITING_BOUND_SHARE = 0.6

WAITS_OF_BOUND: dict[Bound, tuple[Part, ...]] = {
    "host": ("wait_host", "wait_sync", "wait_compile", "wait_allocator", "kernel_gaps"),
    "input": ("wait_data",),
    "communication": ("communication", "wait_communication"),
}


def bound_of(busy_ms: float, step_ms: float, budget_ms: Budget, exposed_transfer_ms: float) -> Bound:
    """A collective or a transfer that no computation hides is waiting, though it keeps the device busy."""
    computing_ms = busy_ms - budget_ms["communication"] - exposed_transfer_ms
    if computing_ms >= DEVICE_BOUND_SHARE * step_ms:
        return "device"
    if computing_ms > WAITING_BOUND_SHARE * step_ms:
        return "mixed"
    waits_ms: dict[Bound, float] = {"unknown": budget_ms["unknown"], "transfer": exposed_transfer_ms}
    waits_ms |= {bound: sum(budget_ms[cause] for cause in causes) for bound, causes in WAITS_OF_BOUND.items()}
    return max(waits_ms, key=waits_ms.__getitem__)


def agreed_bound(as_traced: Bound, with_fastest_host: Bound | None) -> Bound:
    """Without a true step, a bound holds only if it does so however much the profiler slowed the host."""
    return as_traced if as_traced in ("device", with_fastest_host) else "unknown"
