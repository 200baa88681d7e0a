"""What the attention benchmark is asked to run, and what it measures."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Problem:
    """One attention problem, whatever the layout that a backend wants."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str  # fp16, bf16, fp32
    causal: bool = False
    mask: bool = False  # pass the mask (the causal one, or one that hides nothing) as a tensor
    lengths: tuple[int, ...] = ()  # self-attention over mixed lengths: then batch is their count, q_len the longest
    dropout: float = 0.0


@dataclass(frozen=True)
class PhaseTiming:
    """One phase of one pass over the whole problem; one entry per repeat."""

    device_ms: tuple[float, ...]  # sum of the device work; wall time on the CPU
    host_ms: tuple[float, ...]  # time to issue the call, with no profiler and no full launch queue
    event_ms: tuple[float, ...]  # between CUDA events, with no profiler; empty on the CPU
    kernel: str | None  # full name of the longest kernel
    launches: int


@dataclass(frozen=True)
class Measurement:
    problem: Problem
    backend: str
    skipped: str | None = None  # why it could not run
    forward: PhaseTiming | None = None
    backward: PhaseTiming | None = None
    backward_skipped: str | None = None  # why only the forward pass ran, though backward was asked for
    peak_memory_bytes: int | None = None  # above the inputs
    relative_error: float | None = None  # norm of the difference from a float32 reference, over that one's norm
    correct: bool | None = None  # the error is within what the dtype explains


@dataclass(frozen=True)
class BenchRun:
    device: str  # the GPU's name, or "CPU"
    compute_capability: tuple[int, int] | None
    measurements: tuple[Measurement, ...]
    versions: dict[str, str] = field(default_factory=dict)
    custom: tuple[str, ...] = ()  # the backends that are the caller's own functions
