"""What a report says of a watched run. These fields are `run` in the JSON, so they are a promise: docs/watching.md."""

from msgspec import Struct

from traceattn.causes.finding import Finding


class Parts(Struct, frozen=True, kw_only=True):
    """Seconds, which add up to the run's wall time."""

    startup: float
    training: float
    evaluation: float
    checkpoints: float
    epoch_starts: float
    other: float


class Window(Struct, frozen=True, kw_only=True):
    """Consecutive training steps, without those that held anything else."""

    step: int  # the first
    time_s: float  # at which that one began
    step_ms: float  # their mean
    data_wait_ms: float  # of that, the host's time in a DataLoader


class MemorySample(Struct, frozen=True, kw_only=True):
    step: int
    host_mb: float | None
    gpu_mb: float | None


class TakenSnap(Struct, frozen=True, kw_only=True):
    folder: str
    step: int
    step_before_ms: float | None
    step_after_ms: float | None


class Run(Struct, frozen=True, kw_only=True):
    source: str  # the folder's name
    verdict: str
    steps: int
    wall_s: float
    parts_s: Parts
    step_ms: float | None  # the mean of the steps that held only training
    evaluations: int
    checkpoints: int
    epoch_starts: int
    ended: bool
    silent_s: float | None  # if it has not ended: how long before this report it was last heard from
    device: str
    rank: int  # whose log this is
    world_size: int
    findings: tuple[Finding, ...]
    windows: tuple[Window, ...]
    memory: tuple[MemorySample, ...]
    snaps: tuple[TakenSnap, ...]
