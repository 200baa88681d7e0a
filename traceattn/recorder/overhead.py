"""Measures what the profiler costs on this host, and whether it works at all."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from traceattn.recorder.device import drain, gpus_in_use
from traceattn.recorder.options import Options
from traceattn.recorder.profiling import check_device_events, new_profile

CALLS = 200  # few enough never to fill the launch queue
REPEATS = 7
# torch numbers a process's profiled ops from 1, and gives each new profile a fresh block of this many numbers.
IDS_PER_BLOCK = 512


@dataclass(frozen=True)
class Overhead:
    op_ns: float
    launch_ns: float | None
    profiled_before: bool


def measure_overhead(options: Options) -> Overhead:
    """Time two tiny loops without and with the profiler. That slows the process for good, so time the steps first."""
    gpus = gpus_in_use()
    x = torch.zeros(2, 2, 2, device=f"cuda:{gpus[0]}" if gpus else "cpu")
    y = torch.zeros_like(x)

    def op() -> None:
        x.view(4, 2)

    def launch() -> None:
        x.add_(y)

    calls = [op, launch] if gpus else [op]
    plain_ns = [_call_ns(call) for call in calls]
    with new_profile(options) as profile:
        added_ns = [max(0.0, _call_ns(call) - plain) for call, plain in zip(calls, plain_ns, strict=True)]
        drain()
    if gpus:
        check_device_events(profile)
    return Overhead(
        op_ns=added_ns[0],
        launch_ns=max(0.0, added_ns[1] - added_ns[0]) if gpus else None,
        profiled_before=_first_op_id(profile) > IDS_PER_BLOCK,
    )


def _call_ns(call: Callable[[], None]) -> float:
    times_ns = []
    for _ in range(REPEATS):
        drain()
        start_ns = time.perf_counter_ns()
        for _ in range(CALLS):
            call()
        times_ns.append((time.perf_counter_ns() - start_ns) / CALLS)
    return statistics.median(times_ns)


def _first_op_id(profile: Any) -> int:
    events = profile.profiler.kineto_results.events()
    return min((event.correlation_id() for event in events if event.name() == "aten::view"), default=0)
