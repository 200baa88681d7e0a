"""The result of analysing a trace. These fields are the JSON report, so they are a promise: docs/json.md.

Times are means per step unless their name says otherwise. None is unknown. A new field needs a default, so that
reports saved earlier still open.
"""

from msgspec import Struct

from traceattn.attention.dispatch import Alternative
from traceattn.attention.shape import Shape
from traceattn.causes.finding import Finding
from traceattn.replay.job import Collective, Communication, Rank
from traceattn.replay.prediction import Prediction
from traceattn.waits.parts import Bound, Budget
from traceattn.waits.step_time import StepTime
from traceattn.waits.summary import HostWait, Launches, Sync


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


class LayerTime(Struct, frozen=True, kw_only=True):
    layer: str
    device_ms: float
    attention_ms: float


class ModuleType(Struct, frozen=True, kw_only=True):
    """All the modules of one class."""

    type: str
    count: int
    device_ms: float  # with its children, forward and backward
    own_ms: float  # without its children


class ModuleTime(Struct, frozen=True, kw_only=True):
    """A row of the module tree, which lists each module before those that it calls. Times include the children."""

    module: str  # repeated layers share a row, such as `layers.*.mlp`
    type: str
    depth: int
    count: int
    device_ms: float
    own_ms: float  # without its children
    forward_ms: float
    backward_ms: float
    attention_ms: float
    source: str | None  # the line on which most of its own time was spent


class MemoryHolder(Struct, frozen=True, kw_only=True):
    """The tensors that one module allocated in one phase, and that are alive at the peak."""

    module: str | None  # None outside all modules, and where modules are unknown
    phase: str  # forward, backward or optimizer
    size_mb: float
    attention_mb: float | None
    op: str | None  # the op that allocated the most of it
    source: str | None


class Memory(Struct, frozen=True, kw_only=True):
    """Sizes are of allocated tensors, in 10^6 bytes. All but the peak need a trace with memory events."""

    peak_mb: float | None = None
    attention_mb: float | None = None  # allocated within attention, and alive at the peak
    peak_without_attention_mb: float | None = None  # the peak may move when those tensors go
    peak_is_partial: bool = False  # it lacks the tensors that are older than the trace, as on the CPU
    peak_at_ms: float | None = None  # since the start of its step, on the host's clock
    peak_phase: str | None = None
    peak_op: str | None = None
    peak_module: str | None = None
    peak_source: str | None = None
    by_phase_mb: dict[str, float] = {}  # alive at the peak; `earlier` is what is older than the trace
    holders: tuple[MemoryHolder, ...] = ()  # the largest
    capacity_mb: float | None = None  # of the GPU


class Throughput(Struct, frozen=True, kw_only=True):
    """Of one rank. The rates are by the true step, or by the traced one if that is unknown."""

    samples_per_step: float | None = None
    tokens_per_step: float | None = None  # with padding
    passes_per_step: float | None = None  # forward and backward
    samples_per_s: float | None = None
    tokens_per_s: float | None = None


OTHER_SHAPES = "other shapes"  # the shape of a row that sums an op's many small rows


class OpTime(Struct, frozen=True, kw_only=True):
    op: str
    shape: str
    category: str
    count: float  # calls of the op; pieces of device work where no op launched them
    device_ms: float
    dtype: str | None = None
    flops: float | None = None  # of the row's calls together, as are the bytes and the headroom
    bytes: float | None = None
    limit: str | None = None  # compute, memory or latency
    share_of_peak: float | None = None  # of that limit
    headroom_ms: float | None = None  # the time beyond the least that the hardware needs
    caveat: str | None = None  # cached, beside-collective, above-peak or estimate
    source: str | None = None  # file.py:LINE


class KernelTime(Struct, frozen=True, kw_only=True):
    kernel: str
    category: str
    count: float
    device_ms: float


class Mfu(Struct, frozen=True, kw_only=True):
    """Model FLOPs of the whole step: matmuls, convolutions and attention."""

    tflops: float | None
    share_of_peak: float | None
    note: str | None
    visible_share_of_peak: float | None = None  # without the scores that causal and windowed calls skip


SCHEMA = 1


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


class Environment(Struct, frozen=True, kw_only=True):
    device: str
    peak_source: str | None
    rank: int | None
    world_size: int | None
    versions: dict[str, str]
    profiler_options: tuple[str, ...]


class Summary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    source: str
    verdict: str
    steps: int
    steps_from: str
    time_basis: str  # device, or op in a trace of the CPU alone
    step_ms: StepTimes
    device_ms: float | None
    bound: Bound
    busy_share: float | None  # of the true step, or of the traced one if that is unknown
    budget_ms: Budget
    true_budget_ms: Budget | None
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
    roofline_coverage: float | None = None
    collectives: tuple[Collective, ...] = ()
    ranks: tuple[Rank, ...] = ()
    straggler: int | None = None
    straggler_cause: str | None = None
    module_types: tuple[ModuleType, ...] = ()
    modules: tuple[ModuleTime, ...] = ()
    module_coverage: float | None = None  # the share of forward and backward time that lies in a known module
    memory: Memory = Memory()
    what_ifs_asked: int = 0  # so many of the first predictions are the user's own
    exposed_transfer_ms: float | None = None  # copies between host and GPU that no kernel hides
    throughput: Throughput = Throughput()

    @property
    def step(self) -> StepTime:
        times = self.step_ms
        if times.true is None:
            return StepTime(times.traced, "traced", times.traced_samples)
        return StepTime(times.true, "recorded" if times.true_samples else "given", times.true_samples)
