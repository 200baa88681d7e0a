"""Arithmetic in fp32."""

import re
from dataclasses import dataclass

import numpy as np

from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import obstacles_to
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.known.fp16 import use_fp16
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.attention import default_backend, fuse, in_half, switch
from traceattn.causes.pricing.convolutions import (
    CHANNELS_LAST_NORM_SPREAD,
    depthwise_ns,
    is_batch_norm,
    is_depthwise,
    is_in_channels_last,
)
from traceattn.causes.pricing.matmuls import (
    BLIND_MATMUL_SHARE,
    MATMUL_SPREAD,
    VOLTA,
    fp32_products,
    has_mixed_precision,
    matmul_times_ns,
    needs_grad_scaler,
    share_of_work_text,
    without_tensor_cores,
)
from traceattn.causes.pricing.memory import halve_activations
from traceattn.causes.sources import Sources
from traceattn.cost.kinds import OpKind
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import OPTIMIZER, Category
from traceattn.trace.events import Floats, Mask

# bf16 autocast, as shares of the time in fp32. From six models of the fix set that ran both ways.
HALVED_SHARE = Spread(0.6, 0.5, 0.8)  # of memory-bound work whose tensors become half as large
AUTOCAST_CONVOLUTION_SHARE = Spread(0.57, 0.48, 0.7)  # against TF32, which convolutions use by default
AUTOCAST_BATCH_NORM_SHARE = Spread(1.45, 0.8, 1.6)  # in NCHW, bf16 has a slower kernel than fp32
AUTOCAST_CAST_BYTES = Spread(11, 6, 18)  # for each element of a tensor that stays in fp32 between two matmuls
AUTOCAST_HOST_SHARE = Spread(1.2, 1.0, 1.35)  # the casts are further launches
CAST_BYTES = 6  # one element, from fp32 to 16 bits or back
# Of a matmul's three calls, forward and backward, two cast its weight or the weight's gradient.
WEIGHT_CASTS_PER_MATMUL = 2 / 3

# The ops that autocast keeps in fp32, with their backward ops: torch.amp's list for CUDA.
_KEPT_IN_FP32 = re.compile(
    r"layer_norm|group_norm|softmax|nll_loss|cross_entropy|upsample|::(pow|exp|log|log1p|rsqrt|cumsum)$"
    r"|::(scatter_add|index_add|index_put)_?$"  # they promote to the fp32 buffer that they accumulate into
)
_RNN = r"^aten::(_cudnn_rnn|miopen_rnn)"
_GROUPED = r"^aten::_grouped_mm$"

CAST_PARAMETERS = "for p in model.parameters(): p.data = p.data.bfloat16()"


@dataclass(frozen=True, kw_only=True)
class InFp32(WorkMatch):
    products: Mask
    attention: Mask
    has_autocast: bool  # the rest of the model runs in 16 bits
    grouped: Mask  # the products of `_grouped_mm`


class Bf16(Cause[InFp32]):
    """Matmuls, convolutions or attention run in fp32. Autocast runs them in bf16 and keeps the weights in fp32.
    Before Ampere it means fp16 with a GradScaler. Autocast does not cover `_grouped_mm`, which mixtures of experts
    use, so there it means keeping the weights in bf16. Cast the parameters alone: `model.to(torch.bfloat16)` also
    rounds buffers, such as RoPE's frequencies."""

    name, code, cost = "bf16", "fp32-model", "precision"
    lines = ('with torch.autocast("cuda", torch.bfloat16): loss = ...',)
    after = ("no-recompute",)
    arguments = {
        "trainer": {"bf16": "True"},
        "lightning": {"precision": '"bf16-mixed"'},
        "accelerate": {"mixed_precision": '"bf16"'},
    }

    def detect(self, step: EditableStep) -> list[InFp32] | Absent:
        work = step.work
        products = fp32_products(work) & work.in_model & (work.category != Category.ATTENTION)
        attention = work.study.attention.work_where(lambda kind: kind.shape.dtype == "fp32")[work.window]
        if not products.any() and not attention.any():
            return Absent("no matmul, convolution or attention runs in fp32")
        has_autocast = has_mixed_precision(work, products)
        grouped = products & work.under_op(_GROUPED) & has_autocast
        which = grouped if grouped.any() else products | attention
        return [
            InFp32(
                work=work,
                which=which,
                products=products,
                attention=attention,
                has_autocast=has_autocast,
                grouped=grouped,
            )
        ]

    def why_unpriced(self, step: EditableStep) -> str | None:
        capability = step.timeline.device.compute_capability
        lacks_tensor_cores = step.work.platform.is_cpu or (capability and capability < VOLTA)
        return "it is predicted only for a GPU with tensor cores" if lacks_tensor_cores else None

    def price(self, match: InFp32, step: EditableStep) -> None:
        _halve_products(step, match.products & step.remains)
        _halve_attention(step, match.attention)
        if not match.has_autocast:
            _add_autocast(step, match.products)
            halve_activations(step, match.products)
        elif match.grouped.any():
            _halve_the_weights(step, match.grouped)

    def describe(self, match: InFp32, study: Study) -> Words:
        work = match.work
        lines = self.lines if work.platform.training else (self.lines[0].replace("loss =", "output ="),)
        if match.grouped.any():
            syncs = _syncs_in_grouped_matmuls(study).sum() / study.timeline.steps
            return Words(
                title="Keep the weights in bf16, as _grouped_mm loops and syncs in fp32",
                evidence=f"Autocast does not cover aten::_grouped_mm, so it runs in fp32{match.place}: a loop of "
                f"matmuls ({ms(match.time_ms)}) that syncs {syncs:,.0f} times per step. Cast only the parameters: "
                "model.to() would also round buffers, such as RoPE's frequencies.",
                lines=(CAST_PARAMETERS,),
                in_any_framework=True,
            )
        if match.has_autocast:
            longest = _longest_op(work, match.which)
            return Words(
                title=f"Run {longest} in bf16 too{match.place}",
                evidence=f"Most of the model runs in 16 bits, but {ms(match.time_ms)} of it in fp32{match.place}. "
                f"The longest is {longest}. Cast its inputs, or run it under autocast.",
                lines=lines,
                in_any_framework=True,
            )
        evidence = f"Matmuls, convolutions and attention run in fp32, and take {ms(match.time_ms)}."
        if needs_grad_scaler(work):
            return Words(
                title="Run in fp16, as this GPU has no bf16",
                evidence=f"{evidence} This GPU has no bf16, so use fp16.",
                lines=('with torch.autocast("cuda", torch.float16): ...  # and a torch.amp.GradScaler',),
                in_any_framework=True,
            )
        title = f"Run in bf16, as fp32 arithmetic is {share_of_work_text(work, match.which)}"
        return Words(title=title, evidence=evidence, lines=lines)

    def patch(self, match: InFp32, sources: Sources) -> Patch:
        if match.grouped.any():
            cast = CAST_PARAMETERS.replace("model", "{model}").replace(": ", ":\n    ")
            return Patch(sources.after_models(cast), "weights in bf16 lose small updates, which a long run may show")
        if needs_grad_scaler(match.work):
            return Patch(use_fp16(sources))
        if match.has_autocast:
            raise UnpatchableError(f"autocast is on already, so cast the inputs by hand{match.place}")
        return super().patch(match, sources)

    def patch_plain(self, match: InFp32, sources: Sources) -> Patch:
        context = f'torch.autocast("{"cuda" if sources.on_gpu else "cpu"}", dtype=torch.bfloat16)'
        if own := sources.contexts_around_model("autocast"):  # which is switched off, and would switch ours off too
            return Patch([change for call in own for change in sources.replace(call, context)])
        return Patch(sources.around_pass(context, with_backward=False))


def _halve_attention(step: EditableStep, in_fp32: Mask) -> None:
    """fp32 attention in bf16. SDPA then has more kernels to choose from, and hand-written attention moves less."""
    work, attention = step.work, step.work.study.attention

    def rewrite(kind: CallKind) -> tuple[Shape, str]:
        return in_half(kind.shape), default_backend(work, in_half(kind.shape))

    def could_be_fused(kind: CallKind) -> bool:
        backend = rewrite(kind)[1]
        return kind.backend == "sdpa-math" and not obstacles_to(backend, in_half(kind.shape), work.platform)

    fused = attention.work_where(lambda kind: kind.fused)[work.window]
    switch(step, in_fp32 & fused, rewrite)
    fuse(step, in_fp32 & attention.work_where(could_be_fused)[work.window], rewrite)
    by_hand = in_fp32 & attention.work_where(lambda kind: kind.backend == "hand-written")[work.window]
    # Softmax stays in fp32, and its casts cost what the other passes save.
    step.scale(by_hand & ~work.is_streaming, BLIND_MATMUL_SHARE["tf32"])
    step.made_half |= in_fp32


def _halve_products(step: EditableStep, products: Mask) -> None:
    work = step.work
    # cuDNN's RNNs have no shapes for their matmuls, and use TF32 like its convolutions.
    in_rnn = products & work.under_op(_RNN) & ~without_tensor_cores(work)
    step.scale(in_rnn, AUTOCAST_CONVOLUTION_SHARE)
    step.scale(work.under_op(_RNN) & (work.category == Category.OTHER) & in_rnn.any(), HALVED_SHARE)  # its cells
    step.made_half |= in_rnn
    products = products & ~in_rnn
    matmuls = products & (work.own_category == Category.MATMUL)
    new_ns = matmul_times_ns(work, "half", padded=False)
    step.shorten(matmuls, new_ns, MATMUL_SPREAD, BLIND_MATMUL_SHARE["half"])
    convolutions, depthwise = products & ~matmuls, work.ops_where(is_depthwise)
    on_tf32 = ~work.ops_where(lambda kind: kind.tf32 is False)
    step.scale(convolutions & ~depthwise & on_tf32, AUTOCAST_CONVOLUTION_SHARE)
    step.scale(convolutions & ~depthwise & ~on_tf32, BLIND_MATMUL_SHARE["tf32"])
    # cuDNN's fast depthwise kernels need both 16 bits and channels-last, and the others hardly gain.
    reaches_cudnn = convolutions & depthwise & work.ops_where(is_in_channels_last)
    step.shorten(reaches_cudnn, depthwise_ns(work), CHANNELS_LAST_NORM_SPREAD)
    step.made_half |= products


def _add_autocast(step: EditableStep, products: Mask) -> None:
    """A chain with an op that autocast keeps in fp32 stays in fp32 and gains casts. Any other becomes half as large."""
    work = step.work
    streaming = work.is_streaming & step.remains & (work.category != Category.ATTENTION)
    kept = work.ops_where(lambda kind: bool(_KEPT_IN_FP32.search(kind.name)))
    stays, batch_norms = streaming & work.in_chain_with(kept), is_batch_norm(work)
    # Gathers and scatters are limited by their indexes and atomics, and not by the width of the values.
    indexing = work.ops_where(lambda kind: kind.family == "index")
    step.scale(streaming & ~stays & ~batch_norms & ~indexing, HALVED_SHARE)
    step.scale(batch_norms & ~work.ops_where(is_in_channels_last), AUTOCAST_BATCH_NORM_SHARE)
    first_of_chain = np.zeros(len(work), bool)
    first_of_chain[np.flatnonzero(stays)[np.unique(work.chain[stays], return_index=True)[1]]] = True
    step.lengthen(first_of_chain, work.streaming_ns(work.elements), AUTOCAST_CAST_BYTES)
    step.lengthen(products, _weight_casts_ns(work))
    _add_launches_of_casts(step, products & ~work.under_op(_RNN))
    step.made_half |= streaming & ~stays


def _add_launches_of_casts(step: EditableStep, products: Mask) -> None:
    """The casts are those of the products' operands, so they stay where a compiler fuses the ops between."""
    work = step.work
    if products.any():
        in_model = work.in_model & ~work.under_op(_RNN)
        launches_per_product = in_model.sum() / products.sum()
        step.scale_host(products, Spread(*(1 + (share - 1) * launches_per_product for share in AUTOCAST_HOST_SHARE)))


def _weight_casts_ns(work: StepWork) -> Floats:
    def weight_elements(kind: OpKind) -> float | None:
        """The smallest of a matmul's three matrices is taken for its weight."""
        size = kind.matmul
        return min(size.m * size.n, size.n * size.k, size.m * size.k) if size and size.batch == 1 else None

    return work.streaming_ns(work.of_ops(weight_elements) * CAST_BYTES * WEIGHT_CASTS_PER_MATMUL) * work.share_of_call


def _syncs_in_grouped_matmuls(study: Study) -> Mask:
    return study.timeline.ops.named(_GROUPED).outermost().encloses(study.host.syncs.place)


def _halve_the_weights(step: EditableStep, grouped: Mask) -> None:
    """Autocast does not cover `_grouped_mm`. In fp32 it is a loop of matmuls, with a sync to read its offsets."""
    work = step.work
    inside = work.under_op(_GROUPED)
    step.drop_syncs(_syncs_in_grouped_matmuls(step.study))
    opens_call = inside & ~np.append(False, inside[:-1])
    step.scale_host(inside & ~opens_call, 0)
    casts = work.ops_where(lambda kind: kind.family == "cast") & work.in_model
    step.remove(casts | (inside & ~grouped))
    in_fp32 = work.ops_where(lambda kind: kind.dtype == "fp32") & work.is_streaming
    kept = work.in_chain_with(work.ops_where(lambda kind: bool(_KEPT_IN_FP32.search(kind.name))))
    step.scale((in_fp32 & ~kept) | (work.phase == OPTIMIZER), HALVED_SHARE)


def _longest_op(work: StepWork, which: Mask) -> str:
    longest = work.longest(which)
    kind = work.kind_of(longest)
    return "attention" if work.category[longest] == Category.ATTENTION else kind.name if kind else "a matmul"
