"""How long an op of a given shape and dtype takes on a GPU: `cost(op, gpu)`.

The shares of the peaks were measured on the fix set, which benchmarks/README.md describes.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from traceattn.attention.flops import count_flops
from traceattn.attention.obstacles import CUDNN, Platform
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase
from traceattn.cost.gpus import Peak, peak_of
from traceattn.cost.kinds import OpKind
from traceattn.trace.header import Device
from traceattn.trace.inputs import ELEMENT_BYTES

Precision = Literal["fp8", "half", "tf32", "fp32"]

# What kernels reach, as shares of the data sheet's peaks. From the large calls of the fix set.
STREAMING_SHARE_OF_BANDWIDTH = 0.85  # elementwise kernels and casts
# 650 to 850 TFLOP/s in bf16, 200 to 410 in TF32 and about 50 in fp32. That of fp8 is not measured. Narrowest first.
MATMUL_SHARE_OF_PEAK: dict[Precision, float] = {"fp8": 0.6, "half": 0.72, "tf32": 0.6, "fp32": 0.75}
LEAST_KERNEL_NS = 3_000  # the shortest matmuls and attention kernels took about this long
MATMUL_START_NS = 6_000  # at most this much of a matmul's time goes to a first and a last wave that are partly empty
# Two limits of one kernel overlap, but not wholly: its time is their norm of this order.
BLEND = 3
# A matmul whose rows do not begin at multiples of 16 bytes, by the bytes that they do begin at: how many times slower
# it ran on Hopper. Older GPUs have no tensor memory accelerator to lose, and are given the square root, unmeasured.
MISALIGNED_SLOWDOWN = {"half": {2: 5.7, 4: 2.9, 8: 2.0}, "tf32": {4: 2.7, 8: 2.3}}
# Fused attention. Its time is that of its FLOPs at this share of the peak, plus that of its bytes.
ATTENTION_TILE = 128  # lengths are computed in whole tiles
ATTENTION_SHARE_OF_PEAK = {64: 0.45, 128: 0.6}  # cuDNN on Hopper, by head dim
OLDER_ATTENTION_SHARE_OF_PEAK = 0.6  # the FlashAttention-2 paper reports 50 to 73% on A100
FP32_ATTENTION_SHARE_OF_PEAK = 0.45  # efficient attention, against the fp32 peak: 20 to 35 TFLOP/s
# Times as long as cuDNN: flash took 1.35 to 1.85, efficient 2.3 to 3.8. Elsewhere, from the FlashAttention-2 paper.
HOPPER_BACKEND_SLOWDOWN = {"sdpa-cudnn": 1.0, "sdpa-flash": 1.45, "sdpa-efficient": 3.0}
OLDER_BACKEND_SLOWDOWN = {"sdpa-cudnn": 1.0, "sdpa-flash": 1.0, "sdpa-efficient": 1.8}
MASK_SLOWDOWN, DROPOUT_SLOWDOWN = 1.45, 1.7  # in cuDNN, against the same scores without

ALIGNMENT_BYTES = 16  # what the fast tensor-core kernels need at the start of every row
_ITEM_BYTES = {"half": 2, "tf32": 4}
_MATRIX_ARGUMENTS = 3
# Passes over a tensor of the query's size: q, k, v and the output; backward reads those and writes their gradients,
# the query's through an fp32 buffer.
_PASSES = {"forward": 4, "backward": 12}


def misaligned_size(kind: OpKind, item_bytes: int) -> int | None:
    """The length of a row, of an operand or of the result, that is no multiple of 16 bytes."""
    if kind.matmul is None or min(kind.matmul.m, kind.matmul.n, kind.matmul.k) == 1:
        return None  # a product with a vector runs in other kernels, which do not mind
    lengths = [kind.matmul.n]
    for position in range(_MATRIX_ARGUMENTS):
        shape, strides = kind.inputs.shape(position), kind.inputs.stride(position)
        if len(shape) >= 2:
            lengths.append(max(strides[-2:]) if len(strides) == len(shape) else shape[-1])
    return next((length for length in lengths if length * item_bytes % ALIGNMENT_BYTES), None)


@dataclass(frozen=True)
class Gpu:
    peak: Peak | None  # None for a CPU, and for a GPU that is not in the table
    platform: Platform

    def replaced_by(self, device: Device) -> "Gpu":
        """With the same software."""
        return Gpu(peak_of(device.name), msgspec.structs.replace(self.platform, device=device))

    def is_same_chip(self, other: "Gpu") -> bool:
        """They differ at most in their memory, and so run the same kernels."""
        has_same_design = self.platform.device.compute_capability == other.platform.device.compute_capability
        return has_same_design and self.flops_per_ns("half") == other.flops_per_ns("half")

    def flops_per_ns(self, precision: Precision) -> float | None:
        """What a good matmul reaches. Where the GPU lacks a precision, the next wider one runs."""
        if self.peak is None:
            return None
        peak, wider = self.peak, list(MATMUL_SHARE_OF_PEAK)
        tflops = {"fp8": peak.fp8_tflops, "half": peak.half_tflops, "tf32": peak.tf32_tflops, "fp32": peak.fp32_tflops}
        runs_in = next((one for one in wider[wider.index(precision) :] if tflops[one]), None)
        return None if runs_in is None else (tflops[runs_in] or 0) * 1e3 * MATMUL_SHARE_OF_PEAK[runs_in]

    @property
    def bytes_per_ns(self) -> float | None:
        """What a good memory-bound kernel reaches."""
        return self.peak.bytes_per_ns * STREAMING_SHARE_OF_BANDWIDTH if self.peak and self.peak.bytes_per_ns else None

    @property
    def cycles_per_ns(self) -> float:
        """Of all its multiprocessors together. Only the ratio between two GPUs matters, so an unknown one has 1."""
        capability = self.platform.device.compute_capability
        lanes = 64 if capability and capability <= (8, 0) else 128  # for fp32, in each multiprocessor
        if self.peak is None or not self.peak.fp32_tflops:
            return 1.0
        return self.peak.fp32_tflops * 1e3 / (2 * lanes)


@dataclass(frozen=True)
class Op:
    """What one call asks of a GPU."""

    moved_bytes: float = 0.0
    flops: float = 0.0  # of a matmul or a convolution
    precision: Precision = "half"
    slowdown: float = 1.0  # of its arithmetic, against that of a good matmul
    cycles: float = 0.0  # of work that neither peak limits: indexing, atomics, waiting for single loads
    start_ns: float = LEAST_KERNEL_NS  # to fill the GPU and to drain it, whatever the size


@dataclass(frozen=True)
class FusedAttention:
    shape: Shape
    phase: Phase
    backend: str


def cost(op: Op | FusedAttention, gpu: Gpu) -> float | None:
    """One call, in nanoseconds. An edited op takes its traced time times cost(new) / cost(old)."""
    if isinstance(op, FusedAttention):
        return _attention_cost(op, gpu)
    compute_ns, memory_ns = _limits_ns(op, gpu)
    if compute_ns is None:
        return None
    return op.start_ns + (max(compute_ns, memory_ns) ** BLEND + (op.cycles / gpu.cycles_per_ns) ** BLEND) ** (1 / BLEND)


def _limits_ns(op: Op, gpu: Gpu) -> tuple[float | None, float]:
    flops_per_ns = gpu.flops_per_ns(op.precision)
    compute_ns = op.flops * op.slowdown / flops_per_ns if flops_per_ns else None if op.flops else 0.0
    return compute_ns, op.moved_bytes / gpu.bytes_per_ns if gpu.bytes_per_ns else 0.0


def as_measured(op: Op, measured_ns: float, kernels: float, gpu: Gpu) -> Op:
    """The op with what its FLOPs and bytes leave unexplained of its time, which grows and moves in its own way."""
    compute_ns, memory_ns = _limits_ns(op, gpu)
    if compute_ns is None:
        op, compute_ns = replace(op, flops=0.0), 0.0
    limit_ns = max(compute_ns, memory_ns)
    most_start_ns = kernels * (MATMUL_START_NS if op.flops else LEAST_KERNEL_NS)
    # Of a call whose size is unknown, no more than half is taken for its start.
    start_ns = min(max(measured_ns - limit_ns, 0), most_start_ns, measured_ns if limit_ns else measured_ns / 2)
    op, working_ns = replace(op, start_ns=start_ns), measured_ns - start_ns
    if working_ns <= limit_ns:
        return op
    if compute_ns > memory_ns:
        return replace(op, slowdown=op.slowdown * working_ns / compute_ns)
    return replace(op, cycles=(working_ns**BLEND - limit_ns**BLEND) ** (1 / BLEND) * gpu.cycles_per_ns)


def matmul_ns(kind: OpKind, precision: Precision, peak: Peak, platform: Platform, *, padded: bool) -> float | None:
    """One call, if it ran in this precision."""
    if kind.family != "matmul" or kind.dtype not in ELEMENT_BYTES or kind.bytes is None or kind.flops is None:
        return None
    if not peak.flops_per_ns("bf16" if precision == "half" else "fp32", tf32=True):
        return None
    slowdown = 1.0
    if not padded and (size := misaligned_size(kind, _ITEM_BYTES[precision])):
        slowdown = MISALIGNED_SLOWDOWN[precision][math.gcd(size * _ITEM_BYTES[precision], ALIGNMENT_BYTES)]
        slowdown = slowdown if platform.is_hopper_or_blackwell else math.sqrt(slowdown)
    moved_bytes = kind.bytes * _ITEM_BYTES[precision] / ELEMENT_BYTES[kind.dtype]
    return cost(Op(moved_bytes, kind.flops, precision, slowdown), Gpu(peak, platform))


def attention_ns(shape: Shape, phase: Phase, backend: str, peak: Peak | None, platform: Platform) -> float | None:
    return cost(FusedAttention(shape, phase, backend), Gpu(peak, platform))


def _attention_cost(call: FusedAttention, gpu: Gpu) -> float | None:
    shape, phase, backend, peak, platform = call.shape, call.phase, call.backend, gpu.peak, gpu.platform
    if peak is None or shape.is_varlen or not (shape.q_len and shape.kv_len and shape.head_dim and shape.batch):
        return None
    tiled = msgspec.structs.replace(shape, q_len=_whole_tiles(shape.q_len), kv_len=_whole_tiles(shape.kv_len))
    flops = count_flops(tiled, phase)
    flops_per_ns = peak.flops_per_ns("fp32" if shape.dtype == "fp32" else "bf16")
    if flops is None or flops_per_ns is None:
        return None
    compute_ns = flops.kernel.high / flops_per_ns / _share_of_peak(platform, shape, backend)
    if shape.causal:  # the tiles on the diagonal are computed whole
        compute_ns *= 1 + ATTENTION_TILE / _whole_tiles(shape.q_len)
    elements = shape.batch * shape.heads_in_batch * (shape.q_len + shape.kv_len) / 2 * shape.head_dim
    moved_bytes = elements * _PASSES[phase] * ELEMENT_BYTES["fp32" if shape.dtype == "fp32" else "bf16"]
    memory_ns = moved_bytes / peak.bytes_per_ns if peak.bytes_per_ns else 0.0
    return LEAST_KERNEL_NS + compute_ns + memory_ns


def _whole_tiles(length: int) -> int:
    return math.ceil(length / ATTENTION_TILE) * ATTENTION_TILE if length > 1 else length


def _share_of_peak(platform: Platform, shape: Shape, backend: str) -> float:
    if shape.dtype == "fp32":
        return FP32_ATTENTION_SHARE_OF_PEAK
    share = OLDER_ATTENTION_SHARE_OF_PEAK
    if platform.is_hopper_or_blackwell:
        share = ATTENTION_SHARE_OF_PEAK[128 if shape.head_dim and shape.head_dim > 64 else 64]
    share /= backend_slowdown(platform, backend) * (MASK_SLOWDOWN if shape.masked else 1)
    # Only cuDNN is fast enough for dropout's random numbers to show.
    return share / DROPOUT_SLOWDOWN if shape.dropout and backend == CUDNN else share


def backend_slowdown(platform: Platform, backend: str) -> float:
    hopper = platform.is_hopper_or_blackwell
    return (HOPPER_BACKEND_SLOWDOWN if hopper else OLDER_BACKEND_SLOWDOWN).get(backend, 1.0)
