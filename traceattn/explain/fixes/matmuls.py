"""The precision that matmuls ran in, and what they would take in another dtype, or with aligned dimensions."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from traceattn.explain.fixes.work import StepWork
from traceattn.kineto.events import Floats, Mask
from traceattn.kineto.inputs import ELEMENT_BYTES
from traceattn.replay import constants
from traceattn.roofline.families import PRODUCTS
from traceattn.roofline.kernels import NamedDtype, dtype_in_name, ran_on_tf32, traits_of
from traceattn.roofline.kinds import OpKind
from traceattn.timeline.categories import Category

Precision = Literal["half", "tf32"]

HALF_DTYPES = ("bf16", "fp16")
ALIGNMENT_BYTES = 16  # what the fast tensor-core kernels need at the start of every row
AUTOCAST_ON_SHARE = 0.02  # of the FLOPs in 16 bits; above it, the model already has mixed precision
BLIND_AUTOCAST_ON_SHARE = 0.1  # the same, of the time
_ITEM_BYTES = {"half": 2, "tf32": 4}
_MATRIX_ARGUMENTS = 3


def _named_as(work: StepWork, dtype: NamedDtype) -> Mask:
    """Matmuls and convolutions whose kernel's name gives this dtype, where no op gives one, as in a CUDA graph."""
    has_dtype = work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype is not None)
    named = np.isin(work.own_category, (Category.MATMUL, Category.CONVOLUTION)) & ~has_dtype
    named[named] = work.timeline.events.map_names(work.work.row[named], lambda name: dtype_in_name(name) == dtype, bool)
    return named


def fp32_products(work: StepWork) -> Mask:
    """Matmuls and convolutions on fp32 tensors, with TF32 or without."""
    by_op = work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype == "fp32")
    return by_op | _named_as(work, "fp32") | without_tensor_cores(work)


def without_tensor_cores(work: StepWork) -> Mask:
    """fp32 matmuls that TF32 was not allowed for."""
    by_name = work.timeline.events.map_names(work.work.row, lambda name: ran_on_tf32(traits_of(name)) is False, bool)
    by_op = work.ops_where(lambda kind: kind.tf32 is False) & ~_named_as(work, "narrow") & ~_named_as(work, "fp64")
    return (work.own_category == Category.MATMUL) & (by_op | (by_name & _named_as(work, "fp32")))


def has_mixed_precision(work: StepWork, in_fp32: Mask) -> bool:
    """Whether part of the model is known to run in 16 bits. A kernel of unknown precision proves nothing.

    It goes by FLOPs, since 16-bit matmuls take little time, and by time for the work that has no shapes.
    """
    flops = work.of_ops(lambda kind: kind.flops if kind.family in PRODUCTS else None) * work.share_of_call
    fp32_flops = float(np.nansum(flops[in_fp32]))
    other_flops = float(np.nansum(flops[~in_fp32 & (work.category != Category.ATTENTION)]))
    has_all_flops = not np.isnan(flops[in_fp32]).any()
    if has_all_flops and other_flops > AUTOCAST_ON_SHARE * fp32_flops:
        return True
    narrow = _named_as(work, "narrow")
    if not (fp32_flops and has_all_flops):
        narrow |= work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype in HALF_DTYPES)
        narrow |= work.study.attention.work_where(lambda kind: kind.shape.dtype in HALF_DTYPES)[work.window]
    return work.ms(narrow) > BLIND_AUTOCAST_ON_SHARE * work.ms(in_fp32)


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


def matmul_ns(work: StepWork, precision: Precision, *, padded: bool) -> Floats:
    """For each piece of work, its part of its matmul's time in this precision; NaN where that cannot be worked out."""

    def call_ns(kind: OpKind) -> float | None:
        if kind.family != "matmul" or work.peak is None or kind.dtype not in ELEMENT_BYTES or kind.bytes is None:
            return None
        compute_ns = replace(kind, dtype="bf16" if precision == "half" else "fp32", tf32=True).compute_ns(work.peak)
        if compute_ns is None:
            return None
        compute_ns /= constants.MATMUL_SHARE_OF_PEAK[precision]
        if not padded and (size := misaligned_size(kind, _ITEM_BYTES[precision])):
            slowdown = constants.MISALIGNED_SLOWDOWN[precision][
                math.gcd(size * _ITEM_BYTES[precision], ALIGNMENT_BYTES)
            ]
            compute_ns *= slowdown if work.platform.is_hopper_or_blackwell else math.sqrt(slowdown)
        memory_ns = kind.memory_ns(work.peak)
        if memory_ns is not None:
            memory_ns *= _ITEM_BYTES[precision] / ELEMENT_BYTES[kind.dtype] / constants.STREAMING_SHARE_OF_BANDWIDTH
        return constants.LEAST_KERNEL_NS + (compute_ns if memory_ns is None else max(compute_ns, memory_ns))

    return work.of_ops(call_ns) * work.share_of_call
