"""The result of analysing a trace. These fields are the JSON report, so they are a promise: docs/json.md.

Times are means per step unless their name says otherwise. None is unknown. A new field needs a default, so that
reports saved earlier still open.
"""

from msgspec import Struct

from traceattn.attention.dispatch import Alternative
from traceattn.attention.shape import Shape

SCHEMA = 1
FINDING_KINDS = ("doubt", "advice", "note")  # in the order shown


class StepTimes(Struct, frozen=True, kw_only=True):
    traced: float
    true: float | None
    device_busy: float | None
    true_source: str | None  # recorded or given
    # Where the true time is unknown: the step if the profiler slowed the host threefold, or not at all.
    true_low: float | None
    true_high: float | None
    profiler_overhead: float | None
    traced_samples: tuple[float, ...]
    true_samples: tuple[float, ...]


class Call(Struct, frozen=True, kw_only=True):
    backend: str
    phase: str
    recomputed: bool
    fused: bool
    evidence: str
    kernel: str | None
    shape: Shape
    count: float
    launches_per_call: float
    device_ms: float | None
    host_ms: float | None
    device_us_per_call: float | None
    host_us_per_call: float | None
    true_host_us_per_call: float | None  # an estimate without the profiler
    launch_delay_us: float | None
    copies_ms: float
    tflops: float | None
    tflops_low: float | None
    tflops_high: float | None
    model_tflops: float | None
    peak_tflops: float | None
    share_of_peak: float | None
    gb_per_s: float | None  # for decoding
    share_of_bandwidth: float | None
    alternatives: tuple[Alternative, ...]


class AttentionSummary(Struct, frozen=True, kw_only=True):
    forward_ms: float | None
    backward_ms: float | None
    recomputed_ms: float | None  # part of forward_ms
    share_of_step: float | None  # of the true step, or of the traced one if that is unknown
    share_of_device: float | None
    samples_ms: tuple[float, ...]
    calls: tuple[Call, ...]


class Prediction(Struct, frozen=True, kw_only=True):
    """What a step would take after a change. `gain` is the speed-up minus one."""

    scenario: str
    step_ms: float | None
    step_low_ms: float | None
    step_high_ms: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    note: str | None = None


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    text: str
    kind: str  # doubt: undermines the verdict. advice: something to change. note: the rest
    scenario: str | None = None
    gain: float | None = None
    # The rows behind it: a DataFrame of the report, and the values that its columns must have.
    table: str | None = None
    where: dict[str, tuple[str | bool, ...]] = {}


class OpTime(Struct, frozen=True, kw_only=True):
    op: str
    shape: str
    category: str
    count: float  # pieces of device work
    device_ms: float


class KernelTime(Struct, frozen=True, kw_only=True):
    kernel: str
    category: str
    count: float
    device_ms: float


class LayerTime(Struct, frozen=True, kw_only=True):
    layer: str
    device_ms: float
    attention_ms: float


class Sync(Struct, frozen=True, kw_only=True):
    name: str
    source: str | None  # the Python function that made it, where the trace has stacks
    count: float
    blocked_ms: float  # the host waiting for the device
    wait_ms: float  # the device waiting for the host afterwards, in the trace


class HostWait(Struct, frozen=True, kw_only=True):
    op: str
    phase: str
    wait_ms: float


class Launches(Struct, frozen=True, kw_only=True):
    count: float
    graph_launches: float
    host_ms: float
    queue_full_ms: float  # part of host_ms, and no overhead
    median_delay_us: float
    median_queue_depth: float
    max_queue_depth: int


class Mfu(Struct, frozen=True, kw_only=True):
    """Model FLOPs of the whole step: matmuls, convolutions and attention."""

    tflops: float | None
    share_of_peak: float | None
    note: str | None


class Communication(Struct, frozen=True, kw_only=True):
    exposed_ms: float
    overlapped_ms: float


class Environment(Struct, frozen=True, kw_only=True):
    device: str
    peak_source: str | None
    rank: int | None
    world_size: int | None
    versions: dict[str, str]
    profiler_options: tuple[str, ...]


class Rank(Struct, frozen=True, kw_only=True):
    rank: int
    steps: int
    step_ms: float
    true_step_ms: float | None
    device_busy_ms: float | None
    attention_ms: float | None
    communication: Communication
    budget_ms: dict[str, float]
    bound: str
    backends: tuple[str, ...]
    complete: bool  # its trace is not cut off, and lacks no kernels


class Summary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    source: str
    verdict: str
    steps: int
    steps_from: str
    time_basis: str  # device, or op in a trace of the CPU alone
    step_ms: StepTimes
    device_ms: float | None
    bound: str
    busy_share: float | None  # of the true step, or of the traced one if that is unknown
    budget_ms: dict[str, float]
    true_budget_ms: dict[str, float] | None
    attention: AttentionSummary
    what_if: tuple[Prediction, ...]
    findings: tuple[Finding, ...]
    mfu: Mfu
    launches: Launches | None
    syncs: tuple[Sync, ...]
    host_waits: tuple[HostWait, ...]
    host_wait_by_phase_ms: dict[str, float]
    communication: Communication
    ops: tuple[OpTime, ...]
    kernels: tuple[KernelTime, ...]
    unclassified: tuple[KernelTime, ...]
    layers: tuple[LayerTime, ...]
    environment: Environment
    ranks: tuple[Rank, ...] = ()
    straggler: int | None = None
    straggler_cause: str | None = None

    @property
    def best_step_ms(self) -> float:
        return self.step_ms.traced if self.step_ms.true is None else self.step_ms.true
