"""The schedule and settings of a recording."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict

from traceattn.errors import TraceError

Progress = Callable[[str], object]
# What a step is used for. "first" is a script's first step, which is over before its recording begins.
Phase = Literal["first", "skip", "timed", "host", "probe", "wait", "warmup", "active"]

DEMO_BACKENDS = ("default", "flash", "cudnn", "efficient", "math", "eager")

LEAD_IN_STEPS = 1  # refills the device's queue before the clock starts
HOST_ISSUE_STEPS = 8
PROBE_STEPS = 1

_LEAST = {"skip": 0, "timed": 0, "wait": 0, "warmup": 0, "active": 1, "repeat": 1}


@dataclass(frozen=True)
class Options:
    """Steps run in order: `skip`, `timed`, a few for side measurements, `repeat` × (`wait`, `warmup`, `active`)."""

    skip: int = 5  # run before anything is timed; more follow while torch.compile is still at work
    timed: int = 20  # unprofiled; their mean is the true step time, which 0 leaves unknown
    wait: int = 0  # unprofiled, before each cycle
    warmup: int = 2  # the profiler is on, but keeps nothing
    active: int = 3  # in the trace
    repeat: int = 1  # cycles, with a file each
    shapes: bool = True
    stacks: bool = False
    memory: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise TraceError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        for name in ("shapes", "stacks", "memory", "overwrite"):
            if not isinstance(getattr(self, name), bool):
                raise TraceError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    @property
    def total_steps(self) -> int:
        """The steps that a whole recording takes, if none has to be repeated."""
        timing = LEAD_IN_STEPS + self.timed + HOST_ISSUE_STEPS if self.timed else 0
        return self.skip + timing + PROBE_STEPS + self.repeat * (self.wait + self.warmup + self.active)


class OptionValues(TypedDict, total=False):
    """The fields of `Options`, as the type of keyword arguments."""

    skip: int
    timed: int
    wait: int
    warmup: int
    active: int
    repeat: int
    shapes: bool
    stacks: bool
    memory: bool
    overwrite: bool


def silent(*_: object) -> None:
    """The progress callback for callers that pass none."""
