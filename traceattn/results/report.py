"""The result of analysing a trace. These fields are the JSON report, so they are a promise: docs/json.md.

Times are means per step unless their name says otherwise. None is unknown. A new field needs a default, so that
reports saved earlier still open.
"""

from msgspec import Struct

from traceattn.results.advice import Finding, Prediction
from traceattn.results.attention import AttentionSummary
from traceattn.results.job import Collective, Communication, Rank
from traceattn.results.modules import LayerTime, Memory, ModuleTime, ModuleType
from traceattn.results.ops import KernelTime, Mfu, OpTime
from traceattn.results.step_time import StepTime
from traceattn.results.terms import Bound, Budget
from traceattn.results.waits import HostWait, Launches, Sync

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

    @property
    def step(self) -> StepTime:
        times = self.step_ms
        if times.true is None:
            return StepTime(times.traced, "traced", times.traced_samples)
        return StepTime(times.true, "recorded" if times.true_samples else "given", times.true_samples)
