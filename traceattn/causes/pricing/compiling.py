"""What Inductor makes of a model: it fuses the memory-bound ops, pads matmuls and picks the convolutions' layout."""

from typing import NamedTuple

import numpy as np

from traceattn.causes.pricing.convolutions import IMAGE_RANK, find_nchw, image_and_weight, to_channels_last
from traceattn.causes.pricing.matmuls import find_misaligned, pad_matmuls
from traceattn.cost.kinds import HALF_DTYPES, OpKind
from traceattn.cost.times import LEAST_KERNEL_NS, MASK_SLOWDOWN
from traceattn.quantities import share_of
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Mask
from traceattn.waits.syncs import ITEM

# torch.compile. Of the memory-bound ops between two matmuls, those on tensors of one size become one kernel. Its time
# is that of some passes over such a tensor, and more over a norm's, and a share of the ops' own time. Fitted to 14
# models of the fix set, where a model left out of the fit had its fused time missed by about a fifth.
FUSED_PASSES, FUSED_NORM_SHARE, FUSED_OWN_SHARE = 1.4, 1.25, 0.19
FUSED_SPREAD = Spread(1, 0.75, 1.25)
BLIND_FUSED_WORK_SHARE = Spread(0.38, 0.22, 0.6)  # without shapes: what was left of all memory-bound work
PADDING_COPY_PASSES = Spread(2, 0, 8)  # over the operands of a matmul that it pads; at worst it gives up on that
COMPILED_HOST_SHARE = Spread(0.65, 0.55, 0.9)  # of the host's time for a launch that stays
FUSED_AWAY_HOST_SHARE = Spread(0.1, 0.07, 0.2)  # and for one that is fused into another
# Attention's time where compiling makes transformers pass a mask. Causal calls took 2.0 to 2.1 times as long. A BERT
# without a padding mask fell back to the math backend and took 3.8 times, where an encoder in plain torch stays at 1.
COMPILED_CAUSAL_MASK_SHARE = Spread(2.0, 1.0, 2.9)
COMPILED_PADDING_MASK_SHARE = Spread(MASK_SLOWDOWN, 1.0, 2.0)
COMPILED_ENCODER_SHARE = Spread(2.4, 1.0, 3.8)
UNKNOWN_OP_SPREAD = Spread(1, 0.7, 1.5)  # chosen
ALREADY_ON_SHARE = 0.2  # of the model's memory-bound time; less is a compiled loss or FlexAttention in an eager model
LEAST_CONVOLUTION_SHARE = 1 / 300  # of the ops. With fewer, Inductor leaves the layout alone

# Inductor calls torch's own kernels for these, as its lowering.py lists them.
_NOT_LOWERED = r"^aten::(_?embedding_bag\w*|_cudnn_rnn\w*|sort|topk|_?unique\w*|nonzero|grid_sampler_\w+_backward)$"
_COMPILED_KERNEL = r"^triton_(poi|per|red|spl|tem|\d|$)"
COMPILED_REGION = r"^Torch-Compiled Region|^Compiled(Function|FxGraph)"


def why_not_compilable(work: StepWork) -> str | None:
    if work.timeline.host_steps.source == "serving":
        return "an inference engine compiles its own model"
    model_ms = work.ms(work.in_model)
    in_regions = share_of(work.ms(work.under_op(COMPILED_REGION) & (work.category != Category.ATTENTION)), model_ms)
    in_kernels = share_of(work.ms(work.kernels_named(_COMPILED_KERNEL) & work.is_streaming), work.ms(work.is_streaming))
    if max(in_regions, in_kernels) > ALREADY_ON_SHARE:
        return "the model is compiled already"
    without_op = share_of(work.ms(work.in_model & (work.call < 0)), model_ms)
    if without_op > 1 - ALREADY_ON_SHARE and len(work.timeline.ops) and not work.platform.is_cpu:
        return "the kernels come from a CUDA graph or a library, and not from torch's ops"
    return None if work.is_streaming.any() else "there are no memory-bound ops to fuse"


def fusable_work(step: EditableStep) -> Mask:
    """A library's own kernel is opaque to the compiler."""
    work = step.work
    is_torchs = work.ops_where(lambda kind: kind.name.startswith("aten::")) | (work.call < 0)
    is_torchs &= ~work.under_op(_NOT_LOWERED)
    return work.is_streaming & is_torchs & step.remains & ~step.made_fused & ~work.kernels_named(_COMPILED_KERNEL)


def compile_model(step: EditableStep) -> None:
    work = step.work
    if work.platform.is_nvidia and not step.is_padded:
        _pad_by_copying(step)
    picks_layout = work.platform.is_nvidia and not step.is_channels_last and _inductor_picks_channels_last(work)
    if picks_layout and (nchw := find_nchw(step)):
        to_channels_last(step, nchw)
    fused_away = _fuse_chains(step, fusable_work(step))
    # With no cost model, an op may be fused or not, and its chain's time is a guess.
    unknown = (
        step.remains
        & work.is_streaming
        & work.ops_where(lambda kind: kind.family == "none" and kind.name.startswith("aten::"))
    )
    step.scale(unknown, UNKNOWN_OP_SPREAD)
    step.scale_host(fused_away, FUSED_AWAY_HOST_SHARE)
    step.scale_host(work.in_model & ~fused_away & ~_in_ops_that_sync(work), COMPILED_HOST_SHARE)
    if masks := new_masks(work):
        step.drop_syncs(masks.checks)
        for which, share in masks.slowed:
            step.scale(which, share)


def _pad_by_copying(step: EditableStep) -> None:
    """Inductor copies the operands into padded buffers, and only where that wins a benchmark of its own."""
    work, unpadded_ns = step.work, step.device_ns.copy()
    misaligned = find_misaligned(step)
    pad_matmuls(step, misaligned)
    padded = misaligned["half"] | misaligned["tf32"]
    copied_bytes = work.of_ops(lambda kind: kind.bytes) * work.share_of_call * np.where(step.made_half, 0.5, 1)
    step.lengthen(padded, work.streaming_ns(copied_bytes), PADDING_COPY_PASSES)
    step.device_ns[:, padded] = np.minimum(step.device_ns, unpadded_ns)[:, padded]


def _fuse_chains(step: EditableStep, fusable: Mask) -> Mask:
    """Each chain becomes one kernel, which takes the place of its first op. Returns the work that goes."""
    work = step.work
    fusable = fusable & ~work.ops_where(lambda kind: "dropout" in kind.name)  # its random numbers cost as much, fused
    element_bytes = 2 if "bf16" in step.applied or work.ops_where(lambda kind: kind.dtype in HALF_DTYPES).any() else 4
    pass_ns = work.streaming_ns(work.elements * element_bytes)
    known = fusable & ~np.isnan(pass_ns)
    step.scale(fusable & ~known, BLIND_FUSED_WORK_SHARE)

    present_ns = step.device_ns[0]
    norm_bytes = work.of_ops(lambda kind: kind.bytes if kind.family == "norm" else None) * work.share_of_call
    norm_ns = np.nan_to_num(work.streaming_ns(np.where(step.made_half, norm_bytes / 2, norm_bytes)))
    own_ns = FUSED_OWN_SHARE * present_ns + FUSED_NORM_SHARE * norm_ns
    members = np.flatnonzero(known)
    chains, first, chain_of = np.unique(work.chain[members], return_index=True, return_inverse=True)
    kernels = members[first]
    fused_ns = FUSED_PASSES * pass_ns[kernels] + total_by(chain_of, own_ns[members], len(chains))
    unfused_ns = total_by(chain_of, present_ns[members], len(chains))
    new_ns = np.zeros(len(work))
    new_ns[kernels] = np.minimum(np.maximum(fused_ns, LEAST_KERNEL_NS), unfused_ns)
    step.set(known, new_ns, FUSED_SPREAD)
    # Without shapes, every launch but the first of a chain is taken to go.
    follows_in_chain = np.append(False, np.diff(work.chain) == 0)
    return (known & (new_ns == 0)) | (fusable & ~known & follows_in_chain)


def _in_ops_that_sync(work: StepWork) -> Mask:
    """Such an op runs its own loop on the host, which compiling leaves as it is."""
    ops = work.study.host.syncs.op
    return np.isin(work.timeline.work_op[work.window], ops[ops >= 0])


def _inductor_picks_channels_last(work: StepWork) -> bool:
    """After Inductor's `decide_layout_opt`, which keeps NCHW for the kinds of convolution that would get slower."""

    def keeps_nchw(kind: OpKind) -> bool:
        image, weight = (kind.inputs.shape(position) for position in image_and_weight(kind))
        if kind.family != "convolution" or min(len(image), len(weight)) < 3:
            return False
        if len(image) != IMAGE_RANK:  # it lays out only 2-D convolutions
            return True
        is_grouped = 1 < weight[1] < image[1]
        narrows = 2 * weight[0] <= weight[1] and weight[2] > 1
        return is_grouped or narrows

    convolutions = np.unique(work.call[work.category == Category.CONVOLUTION])
    return len(convolutions) > LEAST_CONVOLUTION_SHARE * len(work) and not work.ops_where(keeps_nchw).any()


class NewMasks(NamedTuple):
    checks: Mask  # the syncs that go
    slowed: list[tuple[Mask, Spread]]  # attention that is then given a mask


def new_masks(work: StepWork) -> NewMasks | None:
    """Eager transformers reads its inputs back before the first layer, to see whether attention needs a mask at all.

    Compiled code cannot branch on that, so the sync goes and attention is always given a mask.
    """
    syncs = work.study.host.syncs
    timeline, attention = work.timeline, work.study.attention
    checks = syncs.are(ITEM) & (syncs.op >= 0) & timeline.events.named(syncs.op, "^aten::is_nonzero$")
    unmasked = attention.work_where(lambda kind: kind.fused and not kind.shape.masked)[work.window]
    causal = unmasked & attention.work_where(lambda kind: bool(kind.shape.causal))[work.window]
    if checks.any() and work.under_op("^aten::embedding$").any() and len(timeline.ops.named("^aten::(diff|all)$")):
        return NewMasks(
            checks, [(causal, COMPILED_CAUSAL_MASK_SHARE), (unmasked & ~causal, COMPILED_PADDING_MASK_SHARE)]
        )
    # A text encoder that is given no padding mask checks nothing, and may or may not come from that library.
    is_text_encoder = unmasked.any() and not causal.any() and work.under_op("^aten::embedding$").any()
    return NewMasks(np.zeros_like(checks), [(unmasked, COMPILED_ENCODER_SHARE)]) if is_text_encoder else None
