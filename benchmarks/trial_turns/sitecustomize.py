"""Lets many runs share one GPU by turns, so that one can import and compile while another is being timed.

benchmarks/trials.py puts this folder on the scripts' path, so that they need no edit. A turn begins when the optimizer
is made, pauses while torch.compile works, and ends with the profile. With TIME_ALONE, it prints the step and exits.
"""

import atexit
import fcntl
import os
import sys
import time
from types import SimpleNamespace

from traceattn.recorder.importing import after_import

WARM_STEPS, TIMED_STEPS = 6, 20
state = SimpleNamespace(lock=None, waited_s=0.0, steps=0, began_s=0.0)


def acquire():
    began_s = time.monotonic()
    fcntl.lockf(state.lock, fcntl.LOCK_EX)
    state.waited_s += time.monotonic() - began_s


def drain():
    if (cuda := sys.modules["torch"].cuda).is_initialized():
        cuda.synchronize()


def release():
    drain()
    fcntl.lockf(state.lock, fcntl.LOCK_UN)


def unless_on_gpu(action):
    """The compiler also calls back when it tunes a kernel or records a CUDA graph, which need the GPU."""
    return lambda event: action() if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD") else None


def take_turn(torch):
    from torch._dynamo import callback_handler

    state.lock = os.open(os.environ["TURNS_FILE"], os.O_RDWR | os.O_CREAT)
    callback_handler.register_start_callback(unless_on_gpu(release))
    callback_handler.register_end_callback(unless_on_gpu(acquire))
    export = torch.profiler.profile.export_chrome_trace

    def release_and_export(profile, path):
        if path.endswith("trace.json"):  # The recorder also exports the capture of a CUDA graph.
            release()
        return export(profile, path)

    torch.profiler.profile.export_chrome_trace = release_and_export
    if observer := sys.modules.get("traceattn.recorder.trial.observer"):
        # Waiting for a turn is no part of a fix's one-off cost.
        observer.time = SimpleNamespace(monotonic=lambda: time.monotonic() - state.waited_s)
    atexit.register(release)  # A run that is only timed has no profile.
    acquire()


def time_step(*_):
    state.steps += 1
    if state.steps == WARM_STEPS:
        drain()
        state.began_s = time.perf_counter()
    elif state.steps == WARM_STEPS + TIMED_STEPS:
        drain()
        print(f"\nSTEP_MS {(time.perf_counter() - state.began_s) / TIMED_STEPS * 1e3}", flush=True)
        os._exit(0)


def install():
    torch = sys.modules["torch"]
    add_group = torch.optim.Optimizer.add_param_group

    def add_group_in_turn(optimizer, group):
        add_group(optimizer, group)
        if state.lock is None:
            take_turn(torch)

    torch.optim.Optimizer.add_param_group = add_group_in_turn
    if "TIME_ALONE" in os.environ:
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(time_step)


after_import("torch", install)
