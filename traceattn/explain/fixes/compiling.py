"""`compile`: Inductor fuses the memory-bound ops, pads matmuls and picks the convolutions' layout."""

from itertools import islice

import numpy as np

from traceattn.attention.kernel_names import short_name
from traceattn.budget.syncs import ITEM
from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.layout import image_and_weight, to_channels_last
from traceattn.explain.fixes.matmuls import HALF_DTYPES
from traceattn.explain.fixes.padding import pad_matmuls
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.explain.fixes.work import StepWork
from traceattn.explain.sections.grouping import groups_by_total
from traceattn.kineto.events import Mask
from traceattn.replay import constants
from traceattn.results.units import share_of
from traceattn.results.wording import counted, ms
from traceattn.roofline.kinds import OpKind
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import total_by

ALREADY_ON_SHARE = 0.2  # of the model's memory-bound time; less is a compiled loss or FlexAttention in an eager model
LEADERS = 3
LEAST_CONVOLUTION_SHARE = 1 / 300  # of the ops. With fewer, Inductor leaves the layout alone

_COMPILED_KERNEL = r"^triton_(poi|per|red|spl|tem|\d|$)"
_COMPILED_REGION = r"^Torch-Compiled Region|^Compiled(Function|FxGraph)"


def _why_not(work: StepWork) -> str | None:
    if work.timeline.host_steps.source == "serving":
        return "an inference engine compiles its own model"
    model_ms = work.ms(work.in_model)
    in_regions = share_of(work.ms(work.under_op(_COMPILED_REGION) & (work.category != Category.ATTENTION)), model_ms)
    in_kernels = share_of(work.ms(work.kernels_named(_COMPILED_KERNEL) & work.is_streaming), work.ms(work.is_streaming))
    if max(in_regions, in_kernels) > ALREADY_ON_SHARE:
        return "the model is compiled already"
    if share_of(work.ms(work.in_model & (work.call < 0)), model_ms) > 1 - ALREADY_ON_SHARE and len(work.timeline.ops):
        return "the kernels come from a CUDA graph or a library, and not from torch's ops"
    return None if work.is_streaming.any() else "there are no memory-bound ops to fuse"


def _compile(draft: Draft) -> Outcome:
    work = draft.work
    if work.platform.is_cpu:
        return NotApplicable("it is predicted only for a GPU", effect_is_unknown=True)
    if reason := _why_not(work):
        return NotApplicable(reason)
    if work.platform.is_nvidia and not draft.is_padded:
        _pad_by_copying(draft)
    if work.platform.is_nvidia and not draft.is_channels_last and _inductor_picks_channels_last(work):
        to_channels_last(draft)
    # A library's own kernel is opaque to the compiler.
    is_torchs = work.ops_where(lambda kind: kind.name.startswith("aten::")) | (work.call < 0)
    fusable = work.is_streaming & is_torchs & draft.remains & ~draft.made_fused & ~work.kernels_named(_COMPILED_KERNEL)
    fused_away = _fuse_chains(draft, fusable)
    draft.scale_host(fused_away, constants.FUSED_AWAY_HOST_SHARE)
    draft.scale_host(work.in_model & ~fused_away & ~_in_ops_that_sync(work), constants.COMPILED_HOST_SHARE)
    gets_masks = _pass_masks(draft)

    evidence = (
        f"Elementwise ops, norms and casts take {ms(work.ms(fusable))} in "
        f"{counted(fusable.sum() / work.steps, 'launch', 'launches')} per step, led by {_leaders(work, fusable)}"
        f"{_classes(work, fusable)}. Each reads and writes memory, which fused kernels do once."
    )
    evidence += " A model of torch's own class, such as nn.Sequential, needs torch.compile(model) instead."
    if gets_masks:
        evidence += " Compiled, transformers gives attention a mask, which slows it. The prediction allows for that."
    title = f"Compile the model, to fuse {ms(work.ms(fusable))} of memory-bound ops"
    return Applied(evidence, title, where={"category": ("elementwise", "norm", "copies")})


def _pad_by_copying(draft: Draft) -> None:
    """Inductor copies the operands into padded buffers, and only where that wins a benchmark of its own."""
    work, unpadded_ns = draft.work, draft.device_ns.copy()
    padded = pad_matmuls(draft)
    copied_bytes = work.of_ops(lambda kind: kind.bytes) * work.share_of_call * np.where(draft.made_half, 0.5, 1)
    draft.lengthen(padded, work.streaming_ns(copied_bytes), constants.PADDING_COPY_PASSES)
    draft.device_ns[:, padded] = np.minimum(draft.device_ns, unpadded_ns)[:, padded]


def _fuse_chains(draft: Draft, fusable: Mask) -> Mask:
    """Each chain becomes one kernel, which takes the place of its first op. Returns the work that goes."""
    work = draft.work
    fusable = fusable & ~work.ops_where(lambda kind: "dropout" in kind.name)  # its random numbers cost as much, fused
    element_bytes = 2 if "bf16" in draft.applied or work.ops_where(lambda kind: kind.dtype in HALF_DTYPES).any() else 4
    pass_ns = work.streaming_ns(work.elements * element_bytes)
    known = fusable & ~np.isnan(pass_ns)
    draft.scale(fusable & ~known, constants.BLIND_FUSED_WORK_SHARE)

    present_ns = draft.device_ns[0]
    norm_bytes = work.of_ops(lambda kind: kind.bytes if kind.family == "norm" else None) * work.share_of_call
    norm_ns = np.nan_to_num(work.streaming_ns(np.where(draft.made_half, norm_bytes / 2, norm_bytes)))
    own_ns = constants.FUSED_OWN_SHARE * present_ns + constants.FUSED_NORM_SHARE * norm_ns
    members = np.flatnonzero(known)
    chains, first, chain_of = np.unique(work.chain[members], return_index=True, return_inverse=True)
    kernels = members[first]
    fused_ns = constants.FUSED_PASSES * pass_ns[kernels] + total_by(chain_of, own_ns[members], len(chains))
    unfused_ns = total_by(chain_of, present_ns[members], len(chains))
    new_ns = np.zeros(len(work))
    new_ns[kernels] = np.minimum(np.maximum(fused_ns, constants.LEAST_KERNEL_NS), unfused_ns)
    draft.set(known, new_ns, constants.FUSED_SPREAD)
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
        is_grouped = 1 < weight[1] < image[1]
        narrows = 2 * weight[0] <= weight[1] and weight[2] > 1
        return is_grouped or narrows

    convolutions = np.unique(work.call[work.category == Category.CONVOLUTION])
    return len(convolutions) > LEAST_CONVOLUTION_SHARE * len(work) and not work.ops_where(keeps_nchw).any()


def _pass_masks(draft: Draft) -> bool:
    """Eager transformers reads its inputs back before the first layer, to see whether attention needs a mask at all.

    Compiled code cannot branch on that, so the sync goes and attention is always given a mask. Returns whether that is
    to be expected here.
    """
    work, syncs = draft.work, draft.work.study.host.syncs
    timeline, attention = work.timeline, work.study.attention
    checks = syncs.are(ITEM) & (syncs.op >= 0) & timeline.events.named(syncs.op, "^aten::is_nonzero$")
    unmasked = attention.work_where(lambda kind: kind.fused and not kind.shape.masked)[work.window]
    causal = unmasked & attention.work_where(lambda kind: bool(kind.shape.causal))[work.window]
    if checks.any() and work.under_op("^aten::embedding$").any() and len(timeline.ops.named("^aten::(diff|all)$")):
        draft.drop_syncs(checks)
        draft.scale(causal, constants.COMPILED_CAUSAL_MASK_SHARE)
        draft.scale(unmasked & ~causal, constants.COMPILED_PADDING_MASK_SHARE)
        return bool(unmasked.any())
    # A text encoder that is given no padding mask checks nothing, and may or may not come from that library.
    is_text_encoder = unmasked.any() and not causal.any() and work.under_op("^aten::embedding$").any()
    if is_text_encoder:
        draft.scale(unmasked, constants.COMPILED_ENCODER_SHARE)
    return bool(is_text_encoder)


def _leaders(work: StepWork, which: Mask) -> str:
    timeline = work.timeline
    op = timeline.work_op[work.window][which]
    names = timeline.events.name[np.where(op >= 0, op, work.work.row[which])]
    longest = islice(groups_by_total(work.work.duration_ns[which], names), LEADERS)
    return ", ".join(short_name(timeline.events.names[names[at]]) for at, _, _ in longest)


def _classes(work: StepWork, which: Mask) -> str:
    """The classes of module that hold most of it, which a user could also compile alone."""
    modules = work.study.modules
    types = modules.work.type[work.window]
    known = which & (types >= 0)
    if not known.any():
        return ""
    types = types[known]
    longest = islice(groups_by_total(work.work.duration_ns[known], types), LEADERS)
    return ", and mostly in " + ", ".join(
        f"{modules.types[types[at]]} ({ms(total_ns / work.steps / 1e6)})" for at, _, total_ns in longest
    )


COMPILE = Fix(
    "compile",
    "not-compiled",
    "Compile the model",
    # torch.compile(model) returns a wrapper, whose signature and checkpoint keys are not the model's.
    ("model.compile()",),
    _compile,
    cost="a minute or so of compiling at the start",
    alternatives=("pad-dims", "channels-last"),
)
