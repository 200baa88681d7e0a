"""What limits a step: the device, the host, the input, other ranks, or copies between the host and the device."""

from traceattn.results.terms import Bound, Budget, Part

DEVICE_BOUND_SHARE = 0.8  # of the step in which the device computes
WAITING_BOUND_SHARE = 0.6

CAUSES_OF_BOUND: dict[Bound, tuple[Part, ...]] = {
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
    waits_ms |= {bound: sum(budget_ms[cause] for cause in causes) for bound, causes in CAUSES_OF_BOUND.items()}
    return max(waits_ms, key=waits_ms.__getitem__)


def agreed_bound(as_traced: Bound, with_fastest_host: Bound | None) -> Bound:
    """Without a true step, a bound holds only if it does so however much the profiler slowed the host."""
    return as_traced if as_traced in ("device", with_fastest_host) else "unknown"
