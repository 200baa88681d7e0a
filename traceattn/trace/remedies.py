"""How to record what a trace lacks, in the terms of the profiler that made it."""

from collections.abc import Mapping
from typing import NamedTuple

from traceattn.trace.header import NSIGHT


class Remedies(NamedTuple):
    """Each is a sentence."""

    device_work: str
    launches: str
    shapes: str
    steps: str
    modules: str  # and lines
    memory: str


_TORCH_PROFILER = Remedies(
    device_work="If the model ran on a GPU, record with ProfilerActivity.CUDA.",
    launches="Record with the default activities.",
    shapes="Record with record_shapes=True and ProfilerActivity.CPU.",
    steps="Call step() on the profiler to mark them.",
    modules="`traceattn record` stores them, and with_stack=True gives modules by class and lines by function.",
    memory="Use `traceattn record --memory`, or record with profile_memory=True.",
)
_NSIGHT = Remedies(
    device_work="If the model ran on a GPU, give nsys `--trace=cuda,nvtx`.",
    launches="Give nsys `--trace=cuda,nvtx`, and export all tables.",
    shapes="Give nsys `--pytorch=autograd-shapes-nvtx`, or run the steps under emit_nvtx(record_shapes=True).",
    steps='Put torch.cuda.nvtx.range(f"step {number}") around each to mark them.',
    modules="Nsight Systems does not record them, and `traceattn record` does.",
    memory="Nsight Systems does not see tensors, and `traceattn record --memory` does.",
)


def remedies_for(versions: Mapping[str, str]) -> Remedies:
    return _NSIGHT if NSIGHT in versions else _TORCH_PROFILER
