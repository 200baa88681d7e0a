"""`tf32` and `bf16`: running in fewer bits what runs in fp32."""

import re

import numpy as np

from traceattn.explain.fixes import fused_attention
from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.layout import depthwise_ns, is_batch_norm, is_depthwise, is_in_channels_last
from traceattn.explain.fixes.matmuls import fp32_products, has_mixed_precision, matmul_ns, without_tensor_cores
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.explain.fixes.work import StepWork
from traceattn.kineto.events import Floats, Mask
from traceattn.replay import constants
from traceattn.results.units import share_of
from traceattn.results.wording import ms, percent
from traceattn.roofline.kinds import OpKind
from traceattn.timeline.categories import Category
from traceattn.timeline.phases import OPTIMIZER

AMPERE, VOLTA = (8, 0), (7, 0)  # the first GPUs with TF32 and bf16, and the first with fp16 tensor cores
CAST_BYTES = 6  # one element, from fp32 to 16 bits or back
# Of a matmul's three calls, forward and backward, two cast its weight or the weight's gradient.
WEIGHT_CASTS_PER_MATMUL = 2 / 3

# The ops that autocast keeps in fp32, with their backward ops: torch.amp's list for CUDA.
_KEPT_IN_FP32 = re.compile(r"layer_norm|group_norm|softmax|nll_loss|cross_entropy|::(pow|exp|log|log1p|rsqrt|cumsum)$")
_GROUPED = r"^aten::_grouped_mm$"

CAST_PARAMETERS = "for p in model.parameters(): p.data = p.data.bfloat16()"


def needs_grad_scaler(work: StepWork) -> bool:
    """Whether the fix `bf16` means fp16 with a GradScaler, as this GPU has no bf16."""
    capability = work.timeline.device.compute_capability
    return capability is not None and capability < AMPERE


def _allow_tf32(draft: Draft) -> Outcome:
    work = draft.work
    capability = work.timeline.device.compute_capability
    if capability is None or capability < AMPERE:
        return NotApplicable("TF32 needs an NVIDIA GPU from Ampere on")
    slow = without_tensor_cores(work) & draft.remains & ~draft.made_half & ~draft.made_fused
    if not slow.any():
        return NotApplicable("no fp32 matmul runs without TF32")
    new_ns = matmul_ns(work, "tf32", padded=False)
    draft.shorten(slow, new_ns, constants.MATMUL_SPREAD, constants.BLIND_MATMUL_SHARE["tf32"])
    draft.made_tf32 |= slow
    evidence = f"fp32 matmuls take {ms(work.ms(slow))}{work.place_text(slow)}, and run without tensor cores."
    return Applied(
        evidence, f"Allow TF32, as fp32 matmuls are {_share_text(work, slow)}", where={"category": ("matmul",)}
    )


def _run_in_bf16(draft: Draft) -> Outcome:
    work = draft.work
    capability = work.timeline.device.compute_capability
    if work.platform.is_cpu or (capability and capability < VOLTA):
        return NotApplicable("it is predicted only for a GPU with tensor cores", effect_is_unknown=True)
    products = fp32_products(work) & work.in_model & (work.category != Category.ATTENTION)
    attention = work.study.attention.work_where(lambda kind: kind.shape.dtype == "fp32")[work.window]
    if not products.any() and not attention.any():
        return NotApplicable("no matmul, convolution or attention runs in fp32")

    _halve_products(draft, products & draft.remains)
    fused_attention.halve(draft, attention)
    if not has_mixed_precision(work, products):
        _add_autocast(draft, products)
        return _autocast_evidence(work, products | attention)
    if (grouped := products & work.under_op(_GROUPED)).any():
        return _halve_the_weights(draft, grouped)
    left_out = products | attention
    evidence = (
        f"Most of the model runs in 16 bits, but {ms(work.ms(left_out))} of it in fp32{work.place_text(left_out)}."
    )
    return Applied(
        f"{evidence} The longest is {_longest_op(work, left_out)}. Cast its inputs, or run it under autocast.",
        f"Run {_longest_op(work, left_out)} in bf16 too{work.place_text(left_out)}",
    )


def _halve_products(draft: Draft, products: Mask) -> None:
    work = draft.work
    matmuls = products & (work.own_category == Category.MATMUL)
    new_ns = matmul_ns(work, "half", padded=False)
    draft.shorten(matmuls, new_ns, constants.MATMUL_SPREAD, constants.BLIND_MATMUL_SHARE["half"])
    convolutions, depthwise = products & ~matmuls, work.ops_where(is_depthwise)
    on_tf32 = ~work.ops_where(lambda kind: kind.tf32 is False)
    draft.scale(convolutions & ~depthwise & on_tf32, constants.AUTOCAST_CONVOLUTION_SHARE)
    draft.scale(convolutions & ~depthwise & ~on_tf32, constants.BLIND_MATMUL_SHARE["tf32"])
    # cuDNN's fast depthwise kernels need both 16 bits and channels-last, and the others hardly gain.
    reaches_cudnn = convolutions & depthwise & work.ops_where(is_in_channels_last)
    draft.shorten(reaches_cudnn, depthwise_ns(work), constants.CHANNELS_LAST_NORM_SPREAD)
    draft.made_half |= products


def _add_autocast(draft: Draft, products: Mask) -> None:
    """A chain with an op that autocast keeps in fp32 stays in fp32 and gains casts. Any other becomes half as large."""
    work = draft.work
    streaming = work.is_streaming & draft.remains & (work.category != Category.ATTENTION)
    kept = work.ops_where(lambda kind: bool(_KEPT_IN_FP32.search(kind.name)))
    stays, batch_norms = streaming & work.in_chain_with(kept), is_batch_norm(work)
    draft.scale(streaming & ~stays & ~batch_norms, constants.HALVED_SHARE)
    draft.scale(batch_norms & ~work.ops_where(is_in_channels_last), constants.AUTOCAST_BATCH_NORM_SHARE)
    first_of_chain = np.zeros(len(work), bool)
    first_of_chain[np.flatnonzero(stays)[np.unique(work.chain[stays], return_index=True)[1]]] = True
    draft.lengthen(first_of_chain, work.streaming_ns(work.elements), constants.AUTOCAST_CAST_BYTES)
    draft.lengthen(products, _weight_casts_ns(work))
    draft.scale_host(work.in_model, constants.AUTOCAST_HOST_SHARE)
    draft.made_half |= streaming & ~stays


def _weight_casts_ns(work: StepWork) -> Floats:
    def weight_elements(kind: OpKind) -> float | None:
        """The smallest of a matmul's three matrices is taken for its weight."""
        size = kind.matmul
        return min(size.m * size.n, size.n * size.k, size.m * size.k) if size and size.batch == 1 else None

    return work.streaming_ns(work.of_ops(weight_elements) * CAST_BYTES * WEIGHT_CASTS_PER_MATMUL) * work.share_of_call


def _autocast_evidence(work: StepWork, in_fp32: Mask) -> Applied:
    evidence = f"Matmuls, convolutions and attention run in fp32, and take {ms(work.ms(in_fp32))}."
    if needs_grad_scaler(work):
        lines = ('with torch.autocast("cuda", torch.float16): ...  # and a torch.amp.GradScaler',)
        return Applied(f"{evidence} This GPU has no bf16, so use fp16.", "Run in fp16, as this GPU has no bf16", lines)
    return Applied(evidence, f"Run in bf16, as fp32 arithmetic is {_share_text(work, in_fp32)}")


def _halve_the_weights(draft: Draft, grouped: Mask) -> Applied:
    """Autocast does not cover `_grouped_mm`. In fp32 it is a loop of matmuls, with a sync to read its offsets."""
    work, syncs = draft.work, draft.work.study.host.syncs
    inside = work.under_op(_GROUPED)
    in_loop = work.timeline.ops.named(_GROUPED).outermost().encloses(syncs.place)
    draft.drop_syncs(in_loop)
    opens_call = inside & ~np.append(False, inside[:-1])
    draft.scale_host(inside & ~opens_call, 0)
    casts = work.ops_where(lambda kind: kind.family == "cast") & work.in_model
    draft.remove(casts | (inside & ~grouped))
    in_fp32 = work.ops_where(lambda kind: kind.dtype == "fp32") & work.is_streaming
    kept = work.in_chain_with(work.ops_where(lambda kind: bool(_KEPT_IN_FP32.search(kind.name))))
    draft.scale((in_fp32 & ~kept) | (work.phase == OPTIMIZER), constants.HALVED_SHARE)
    evidence = (
        f"Autocast does not cover aten::_grouped_mm, so it runs in fp32{work.place_text(grouped)}: a loop of matmuls "
        f"({ms(work.ms(grouped))}) that syncs {in_loop.sum() / work.timeline.steps:,.0f} times per step."
    )
    return Applied(
        f"{evidence} Cast only the parameters: model.to() would also round buffers, such as RoPE's frequencies.",
        "Keep the weights in bf16, as _grouped_mm loops and syncs in fp32",
        (CAST_PARAMETERS,),
    )


def _longest_op(work: StepWork, which: Mask) -> str:
    longest = work.longest(which)
    kind = work.kind_of(longest)
    return "attention" if work.category[longest] == Category.ATTENTION else kind.name if kind else "a matmul"


def _share_text(work: StepWork, which: Mask) -> str:
    return f"{percent(share_of(work.ms(which), work.ms(work.traced_ns >= 0)))} of the GPU's work"


TF32 = Fix(
    "tf32",
    "tf32-off",
    "Allow TF32 for fp32 matmuls",
    ('torch.set_float32_matmul_precision("high")',),
    _allow_tf32,
    cost="a little precision",
    alternatives=("bf16",),
)
BF16 = Fix(
    "bf16",
    "fp32-model",
    "Run in bf16",
    ('with torch.autocast("cuda", torch.bfloat16): loss = ...',),
    _run_in_bf16,
    cost="precision",
    alternatives=("tf32",),
)
