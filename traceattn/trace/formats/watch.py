"""The log that each rank of a watched run appends to: one JSON object to a line, the header first.

This is a stored format: add optional fields and new records freely, but never change the meaning of a field without a
new version. A `time_s` counts from the header's `launched_at`, and steps count from 1.
"""

from typing import Annotated, Literal

import msgspec

LOG_VERSION = 1

# Bounds far beyond any real run, so that no sum over a damaged log can overflow.
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]


class _Line(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="is", tag=str.lower):
    pass


class Header(_Line, frozen=True):
    """Written when the first step has ended."""

    version: int
    launched_at: Seconds  # when `traceattn watch` began, in seconds since 1970
    process_s: Seconds  # when this process had imported torch
    time_s: Seconds
    rank: Count = 0
    world_size: Count = 1
    device: str = "CPU"
    gpu_capacity_bytes: Count | None = None


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """A step that held more than the usual step does.

    Each `_at_s` is when the first such call was made, on the host, since the end of the step before.
    """

    step: Count
    host_s: Seconds = 0.0  # the whole step, on that clock
    eval_at_s: Seconds | None = None  # eval() on a module that was training
    no_grad_at_s: Seconds | None = None
    save_at_s: Seconds | None = None  # torch.save, or safetensors' save_file
    state_dict_at_s: Seconds | None = None
    epoch_at_s: Seconds | None = None  # the training loader began anew
    save_s: Seconds = 0.0  # inside the calls that save
    loader_s: Seconds = 0.0  # from `epoch_at_s` to the first batch
    workers: Count = 0  # of that loader
    persistent_workers: bool = False
    in_snap: bool = False  # a snap slowed it


class Steps(_Line, frozen=True):
    """Consecutive steps. A step lasts from the end of the one before to its own, on the GPU where there is one."""

    time_s: Seconds
    first: Count
    step_us: tuple[Count, ...]
    marks: tuple[Mark, ...] = ()
    data_wait_s: Seconds = 0.0  # the host's time in a DataLoader's `next()`, in those of the steps that have no mark
    save_s: Seconds = 0.0  # likewise in the calls that save, which there are only if the usual step makes them
    host_bytes: Count | None = None  # the process's own resident memory, at the end of a step
    gpu_bytes: Count | None = None  # allocated, at the end of a step


class Alive(_Line, frozen=True):
    """Written when there has been nothing else to write for a while, and in answer to a question."""

    time_s: Seconds
    step: Count  # the last that has ended
    idle_s: Seconds  # since then
    step_s: Seconds  # of the usual recent step
    question: str | None = None
    source: str | None = None  # the line that the main thread is in, as `train.py:42`


class Snap(_Line, frozen=True):
    """What became of a request for a trace."""

    time_s: Seconds
    request: str
    folder: str
    step: Count
    # late: the request came after its first step. evaluation: one began before any step was traced.
    outcome: Literal["begun", "written", "late", "evaluation", "failed"]
    problem: str | None = None
    slows_host: bool = False  # CUPTI stays attached to the process


class End(_Line, frozen=True):
    time_s: Seconds
    mark: Mark | None = None  # of what followed the last step
    problem: str | None = None  # the watching ended because of this, and the training went on


Record = Header | Steps | Alive | Snap | End


class Request(msgspec.Struct, frozen=True):
    """Asks the ranks for a trace. It is a file of its own, which lasts only as long as `traceattn snap` runs."""

    logs: tuple[str, ...]  # the names of the ranks' logs
    folder: Annotated[str, msgspec.Meta(pattern=r"\Asnap[0-9]+\Z")]
    steps: Annotated[int, msgspec.Meta(ge=1)]
    after_step: int | None = None  # the same on every rank; None for at once
    detach: bool = False  # shut CUPTI down afterwards
