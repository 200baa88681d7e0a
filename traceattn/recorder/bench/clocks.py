"""Times one callable: on the host and between CUDA events without the profiler, and on the device with it."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity

from traceattn.recorder.bench.backends import CannotRun
from traceattn.recorder.profiling import check_device_events, device_events, quiet_profile
from traceattn.trace.formats.benchmark import PhaseTiming

WARMUP_MS = 25.0
POWER_WARMUP_MS = 250.0
MOST_POWER_WARMUP_CALLS = 500
SAMPLE_MS = 10.0
MOST_CALLS_PER_SAMPLE = 10  # few enough never to fill the launch queue, where the host would wait for the device
MOST_PROFILES = 3
CLOCK_SKEW_S = 0.005  # keeps kernels clear of the profile's edges, which Kineto cuts by the host's clock


def _warm_up(call: Callable[[], object], on_gpu: bool) -> tuple[int, int]:
    """Run until the clocks have settled. Returns how many calls that took, and how many make one sample."""
    spent_ms, made = 0.0, 0
    # Long kernels run into the GPU's power limit, which then lowers its clock. Short ones never do.
    while spent_ms < WARMUP_MS or (on_gpu and spent_ms < POWER_WARMUP_MS and made < MOST_POWER_WARMUP_CALLS):
        start_ns = time.perf_counter_ns()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        call_ms = (time.perf_counter_ns() - start_ns) / 1e6
        spent_ms, made = spent_ms + call_ms, made + 1
    return made, max(1, min(MOST_CALLS_PER_SAMPLE, round(SAMPLE_MS / call_ms)))


def time_unprofiled(call: Callable[[], object], repeats: int, on_gpu: bool) -> PhaseTiming:
    """On a GPU, the result lacks what `add_device_time` adds."""
    call()  # may compile
    _, calls = _warm_up(call, on_gpu)
    host_ms, event_ms = [], []
    for _ in range(repeats):
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()  # Keeps the device busy, so that the events do not time the first launch.
            start.record()
        start_ns = time.perf_counter_ns()
        for _ in range(calls):
            call()
        host_ms.append((time.perf_counter_ns() - start_ns) / 1e6 / calls)
        if on_gpu:
            end.record()
            end.synchronize()
            event_ms.append(start.elapsed_time(end) / calls)
    return PhaseTiming(() if on_gpu else tuple(host_ms), tuple(host_ms), tuple(event_ms), kernel=None, launches=0)


def add_device_time(timing: PhaseTiming, call: Callable[[], object]) -> PhaseTiming:
    repeats = len(timing.host_ms)
    call()
    for _ in range(MOST_PROFILES):
        work, warm_up_calls, calls = _profiled(call, repeats)
        launches, left_over = divmod(len(work), warm_up_calls + repeats * calls)
        passes = [work[start : start + launches] for start in range(0, len(work), max(launches, 1))]
        # Every call launches the same work, so a difference means that the profiler has lost some.
        if not left_over and len({tuple(sorted(name for name, _ in one)) for one in passes}) == 1:
            break
    else:
        raise CannotRun("Its calls did not all show the same kernels, so the profiler may have lost some.")
    work, size = work[launches * warm_up_calls :], launches * calls
    by_name: Counter[str] = Counter()
    for name, duration_ns in work:
        by_name[name] += duration_ns
    return replace(
        timing,
        device_ms=tuple(sum(ns for _, ns in work[i : i + size]) / 1e6 / calls for i in range(0, len(work), size)),
        kernel=by_name.most_common(1)[0][0],
        launches=launches,
    )


def check_profiler() -> None:
    """Raise if the profiler cannot see kernels, before that is blamed on each backend."""
    x = torch.zeros(1, device="cuda")
    with quiet_profile(activities=[ProfilerActivity.CUDA]) as profile:
        time.sleep(CLOCK_SKEW_S)
        x.add_(1)
        time.sleep(CLOCK_SKEW_S)
    check_device_events(profile)


def _profiled(call: Callable[[], object], repeats: int) -> tuple[list[tuple[str, int]], int, int]:
    """The name and duration of all device work in launch order, the calls to warm up, and the calls per repeat."""
    profile = quiet_profile(activities=[ProfilerActivity.CUDA])
    profile.prepare_trace()
    try:
        call()
        torch.cuda.synchronize()
        time.sleep(CLOCK_SKEW_S)
    finally:
        profile.start_trace()
    try:
        time.sleep(CLOCK_SKEW_S)
        # Inside the profile, so that no pause lets the GPU cool before the measured calls.
        warm_up_calls, calls = _warm_up(call, on_gpu=True)
        for _ in range(repeats * calls):
            call()
        torch.cuda.synchronize()
        time.sleep(CLOCK_SKEW_S)
    finally:
        profile.stop_trace()
    events = sorted(device_events(profile), key=lambda event: event.correlation_id())
    return [(event.name(), event.duration_ns()) for event in events], warm_up_calls, calls
