"""Runs a training script with nothing of traceattn in its process, prints its mean step in ms, and ends it.

python benchmarks/time_script.py SCRIPT
"""

import itertools
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WARM_STEPS, TIMED_STEPS = 10, 50  # more than `try` takes, so that a step that drifts would show

steps = itertools.count(1)
ends_s: list[float] = []


def count_step(*_: object) -> None:
    step = next(steps)
    if step in (WARM_STEPS, WARM_STEPS + TIMED_STEPS):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        ends_s.append(time.perf_counter())
    if len(ends_s) == 2:
        print(f"\n{(ends_s[1] - ends_s[0]) / TIMED_STEPS * 1e3}", flush=True)
        os._exit(0)


if __name__ == "__main__":
    script = Path(sys.argv[1]).absolute()
    sys.argv, sys.path[0] = sys.argv[1:], str(script.parent)
    register_optimizer_step_post_hook(count_step)
    runpy.run_path(str(script), run_name="__main__")
