"""The precision that matmuls ran in, and what they would take in another dtype, or with aligned dimensions."""

import numpy as np

from traceattn.causes.pricing.transfers import may_be_of_the_start
from traceattn.cost.families import PRODUCTS
from traceattn.cost.kernels import NamedDtype, dtype_in_name, ran_on_tf32, traits_of
from traceattn.cost.kinds import HALF_DTYPES, OpKind
from traceattn.cost.times import Precision, matmul_ns, misaligned_size
from traceattn.quantities import percent, share_of
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import Category
from traceattn.trace.events import Floats, Mask
from traceattn.trace.inputs import ELEMENT_BYTES

MATMUL_SPREAD = Spread(1, 0.85, 1.3)
# Where the trace has no shapes, or the GPU no known peak: the time left of an fp32 matmul. Measured on Hopper, and
# widened to the ratios of the data sheets of Ampere and Ada cards.
BLIND_MATMUL_SHARE = {"half": Spread(0.15, 0.07, 0.5), "tf32": Spread(0.3, 0.15, 0.8)}
AUTOCAST_ON_SHARE = 0.02  # of the FLOPs in 16 bits; above it, the model already has mixed precision
BLIND_AUTOCAST_ON_SHARE = 0.1  # the same, of the time
AMPERE, VOLTA = (8, 0), (7, 0)  # the first GPUs with TF32 and bf16, and the first with fp16 tensor cores


def named_as(work: StepWork, dtype: NamedDtype) -> Mask:
    """Matmuls and convolutions whose kernel's name gives this dtype, where no op gives one, as in a CUDA graph."""
    has_dtype = work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype is not None)
    named = np.isin(work.own_category, (Category.MATMUL, Category.CONVOLUTION)) & ~has_dtype
    named[named] = work.timeline.events.map_names(work.work.row[named], lambda name: dtype_in_name(name) == dtype, bool)
    return named


def fp32_products(work: StepWork) -> Mask:
    """Matmuls and convolutions on fp32 tensors, with TF32 or without."""
    by_op = work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype == "fp32")
    return by_op | named_as(work, "fp32") | without_tensor_cores(work)


def without_tensor_cores(work: StepWork) -> Mask:
    """fp32 matmuls that TF32 was not allowed for."""
    by_name = work.timeline.events.map_names(work.work.row, lambda name: ran_on_tf32(traits_of(name)) is False, bool)
    by_op = work.ops_where(lambda kind: kind.tf32 is False) & ~named_as(work, "narrow") & ~named_as(work, "fp64")
    return (work.own_category == Category.MATMUL) & (by_op | (by_name & named_as(work, "fp32")))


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
    narrow = named_as(work, "narrow")
    if not (fp32_flops and has_all_flops):
        narrow |= work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype in HALF_DTYPES)
        narrow |= work.study.attention.work_where(lambda kind: kind.shape.dtype in HALF_DTYPES)[work.window]
    return work.ms(narrow) > BLIND_AUTOCAST_ON_SHARE * work.ms(in_fp32)


def matmul_times_ns(work: StepWork, precision: Precision, *, padded: bool) -> Floats:
    """For each piece of work, its part of its matmul's time in this precision; NaN where that cannot be worked out."""
    peak = work.peak
    call_ns = work.of_ops(lambda kind: matmul_ns(kind, precision, peak, work.platform, padded=padded) if peak else None)
    return call_ns * work.share_of_call


def share_of_work_text(work: StepWork, which: Mask) -> str:
    """In a cold trace it is a share of the same work that the gain is of."""
    whole = work.traced_ns >= 0 if work.timeline.warmup.is_typical else ~may_be_of_the_start(work)
    return f"{percent(share_of(work.ms(which), work.ms(whole)))} of the GPU's work"


def needs_grad_scaler(work: StepWork) -> bool:
    """Whether the fix `bf16` means fp16 with a GradScaler, as this GPU has no bf16."""
    capability = work.timeline.device.compute_capability
    return capability is not None and capability < AMPERE


def size_in_half(kind: OpKind) -> int | None:
    return misaligned_size(kind, ELEMENT_BYTES["bf16"])


def _size_in_fp32(kind: OpKind) -> int | None:
    return misaligned_size(kind, ELEMENT_BYTES["fp32"])


def find_misaligned(step: EditableStep) -> dict[Precision, Mask]:
    work, half = step.work, step.is_half
    tf32 = (work.ops_where(lambda kind: kind.tf32 is True) | step.made_tf32) & ~half
    matmuls = (work.category == Category.MATMUL) & step.remains
    return {
        "half": matmuls & half & (work.of_ops(size_in_half) > 0),
        "tf32": matmuls & tf32 & (work.of_ops(_size_in_fp32) > 0),
    }


def pad_matmuls(step: EditableStep, misaligned: dict[Precision, Mask]) -> None:
    for precision, which in misaligned.items():
        if which.any():
            step.shorten(which, matmul_times_ns(step.work, precision, padded=True), MATMUL_SPREAD)
    step.is_padded = True
