"""Starts and stops torch's profiler."""

import ctypes
import functools
import os
import sys
import warnings
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from traceattn.errors import TraceError
from traceattn.recorder.device import gpus_in_use
from traceattn.recorder.options import Options


def refuse_running_profiler() -> None:
    # The first flag covers all threads; the second also covers emit_nvtx and the legacy profiler.
    if getattr(torch.autograd.profiler, "_is_profiler_enabled", False) or torch.autograd._profiler_enabled():
        raise TraceError(
            "Another torch profiler is already running in this process, and only one can run at a time. "
            "Switch it off for this run, or give its trace to `traceattn report`."
        )


def quiet_profile(**arguments: Any) -> Any:
    # torch 2.13 logs every start and stop above the level of errors, so that only silence hides it.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # torch 2.11 gives this advice for every profile. It is about an option that our users do not have.
    warnings.filterwarnings("ignore", message=".*Profiler clears events at the end of each cycle")
    _let_forked_children_exit()
    return torch.profiler.profile(**arguments)


@functools.cache
def _let_forked_children_exit() -> None:
    """Once torch has profiled, a forked child that calls sys.exit() hangs for ever in the C++ destructors.

    So the child gets a last exit handler, which runs first: after Python has shut down, and before those destructors.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is not None and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=functools.partial(libc.on_exit, libc["_exit"], None))


def new_profile(options: Options) -> Any:
    refuse_running_profiler()
    return quiet_profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpus_in_use() else [])],
        record_shapes=options.shapes,
        with_stack=options.stacks,
        profile_memory=options.memory,
    )


def device_events(profile: Any) -> list[Any]:
    """The kernels, copies and memsets of a finished profile, and any annotations on the device's rows."""
    return [e for e in profile.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]


def check_device_events(profile: Any) -> None:
    """For a profile in which kernels are known to have run."""
    if not device_events(profile):
        raise TraceError(
            "Kernels ran, but the profiler saw none: CUPTI, NVIDIA's tracing library, gave no device events. "
            "Stop any other tool that holds it (Nsight, DCGM profiling), and check that the driver supports "
            f"this torch's CUDA {torch.version.cuda} and that libcupti is installed. "
            "KINETO_LOG_LEVEL=2 shows the profiler's own errors."
        )
