"""The layout of convolutions and batch norms, and what they would take in channels-last."""

from typing import Literal, NamedTuple

import numpy as np

from traceattn.cost.kinds import OpKind
from traceattn.cost.times import STREAMING_SHARE_OF_BANDWIDTH
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.work import StepWork
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Mask
from traceattn.trace.inputs import ELEMENT_BYTES

# Channels-last. From four convolutional networks of the fix set.
CHANNELS_LAST_NORM_SHARE_OF_BANDWIDTH = 0.3  # batch norm reads its input twice, which its least bytes leave out
CHANNELS_LAST_NORM_SPREAD = Spread(1, 0.8, 1.7)
BLIND_CHANNELS_LAST_SHARE = Spread(0.45, 0.25, 0.7)  # of batch norms and depthwise convolutions, without shapes
DEPTHWISE_SHARE_OF_PEAK = 0.25  # of the bandwidth or of the fp32 peak, whichever limits it, in cuDNN

_TRANSPOSE = r"(?i)nchwToNhwc|nhwcToNchw|ncdhwToNdhwc|ndhwcToNcdhw"
_CHANNELS_LAST_KERNEL = r"(?i)nhwc|channels_last|batchnorm_(fwtr|bwtr|fwinf)"
_FLAG_POSITIONS = {"benchmark": 6, "deterministic": 7}
IMAGE_RANK = 4  # batch, channels, height and width


def cudnn_flag(timeline: Timeline, name: Literal["benchmark", "deterministic"]) -> bool | None:
    """A switch of `torch.backends.cudnn`, which its ops get as an argument. None if none ran, or without shapes."""
    rows = timeline.ops.named("^aten::cudnn_convolution$").row
    return timeline.events.inputs_of(rows[-1]).flag(_FLAG_POSITIONS[name]) if len(rows) else None


def image_and_weight(kind: OpKind) -> tuple[int, int]:
    """Their positions among a convolution's arguments."""
    return (1, 2) if kind.name.endswith("backward") else (0, 1)


def is_depthwise(kind: OpKind) -> bool:
    image, weight = (kind.inputs.shape(position) for position in image_and_weight(kind))
    return kind.family == "convolution" and len(weight) == len(image) >= IMAGE_RANK and weight[1] == 1 < image[1]


def is_in_channels_last(kind: OpKind) -> bool:
    strides = kind.inputs.stride(image_and_weight(kind)[0])
    return len(strides) >= IMAGE_RANK and strides[1] == 1


def is_batch_norm(work: StepWork) -> Mask:
    return work.ops_where(lambda kind: kind.family == "norm" and "batch_norm" in kind.name) & ~_has_no_image(work)


def _has_no_image(work: StepWork) -> Mask:
    """Sequences have no channels-last format."""
    return work.ops_where(lambda kind: 0 < len(kind.inputs.shape(0)) < IMAGE_RANK)


def _bytes_in_half(kind: OpKind) -> float | None:
    return None if kind.bytes is None or kind.dtype not in ELEMENT_BYTES else kind.bytes * 2 / ELEMENT_BYTES[kind.dtype]


def _at_bandwidth_ns(work: StepWork, moved_bytes: Floats) -> Floats:
    return work.streaming_ns(moved_bytes) * STREAMING_SHARE_OF_BANDWIDTH


def depthwise_ns(work: StepWork) -> Floats:
    """In cuDNN's kernels for 16 bits and channels-last, which use no tensor cores."""
    flops_per_ns = work.peak.flops_per_ns("fp32") if work.peak else None
    compute_ns = work.of_ops(lambda kind: kind.flops) / (flops_per_ns if flops_per_ns else np.nan)
    least_ns = np.fmax(compute_ns, _at_bandwidth_ns(work, work.of_ops(_bytes_in_half)))
    return least_ns / DEPTHWISE_SHARE_OF_PEAK * work.share_of_call


class InNchw(NamedTuple):
    transposes: Mask  # cuDNN's, to channels-last and back
    depthwise: Mask
    batch_norms: Mask


def find_nchw(step: EditableStep) -> InNchw | None:
    """The work that channels-last would remove or speed up; None if no convolution would gain."""
    work = step.work
    transposes = work.kernels_named(_TRANSPOSE) & ~_has_no_image(work)
    in_nchw = ~work.ops_where(is_in_channels_last)
    depthwise = work.ops_where(is_depthwise) & step.is_half & in_nchw & ~transposes
    if not transposes.any() and not depthwise.any():
        return None
    return InNchw(transposes, depthwise, is_batch_norm(work) & in_nchw & ~work.kernels_named(_CHANNELS_LAST_KERNEL))


def to_channels_last(step: EditableStep, nchw: InNchw) -> None:
    work = step.work
    step.remove(nchw.transposes)
    step.shorten(nchw.depthwise, depthwise_ns(work), CHANNELS_LAST_NORM_SPREAD, BLIND_CHANNELS_LAST_SHARE)
    # fp32 moves twice the bytes, but its kernel took no longer than that for 16 bits.
    norm_ns = _at_bandwidth_ns(work, work.of_ops(_bytes_in_half)) / CHANNELS_LAST_NORM_SHARE_OF_BANDWIDTH
    step.shorten(nchw.batch_norms, norm_ns * work.share_of_call, CHANNELS_LAST_NORM_SPREAD, BLIND_CHANNELS_LAST_SHARE)
    step.is_channels_last = True
