"""How long a good kernel takes for an op of a given shape and dtype on a GPU.

The shares of the peaks were measured on the fix set, which benchmarks/README.md describes.
"""

import math
from dataclasses import replace
from typing import Literal

import msgspec

from traceattn.attention.flops import count_flops
from traceattn.attention.obstacles import CUDNN, Platform
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase
from traceattn.cost.gpus import Peak
from traceattn.cost.kinds import OpKind
from traceattn.trace.inputs import ELEMENT_BYTES

Precision = Literal["half", "tf32"]

# What kernels reach, as shares of the data sheet's peaks. From the large calls of the fix set.
STREAMING_SHARE_OF_BANDWIDTH = 0.85  # elementwise kernels and casts
MATMUL_SHARE_OF_PEAK = {"half": 0.72, "tf32": 0.6}  # 650 to 850 TFLOP/s in bf16, and 200 to 410 in TF32
LEAST_KERNEL_NS = 3_000  # the shortest matmuls and attention kernels took about this long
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


def matmul_ns(kind: OpKind, precision: Precision, peak: Peak, platform: Platform, *, padded: bool) -> float | None:
    """One call, if it ran in this precision."""
    if kind.family != "matmul" or kind.dtype not in ELEMENT_BYTES or kind.bytes is None:
        return None
    compute_ns = replace(kind, dtype="bf16" if precision == "half" else "fp32", tf32=True).compute_ns(peak)
    if compute_ns is None:
        return None
    compute_ns /= MATMUL_SHARE_OF_PEAK[precision]
    if not padded and (size := misaligned_size(kind, _ITEM_BYTES[precision])):
        slowdown = MISALIGNED_SLOWDOWN[precision][math.gcd(size * _ITEM_BYTES[precision], ALIGNMENT_BYTES)]
        compute_ns *= slowdown if platform.is_hopper_or_blackwell else math.sqrt(slowdown)
    memory_ns = kind.memory_ns(peak)
    if memory_ns is not None:
        memory_ns *= _ITEM_BYTES[precision] / ELEMENT_BYTES[kind.dtype] / STREAMING_SHARE_OF_BANDWIDTH
    return LEAST_KERNEL_NS + (compute_ns if memory_ns is None else max(compute_ns, memory_ns))


def attention_ns(shape: Shape, phase: Phase, backend: str, peak: Peak | None, platform: Platform) -> float | None:
    """One fused call, from its shape and the GPU's peaks."""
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
