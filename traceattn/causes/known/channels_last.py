"""Convolutions that are given their tensors in NCHW."""

from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.convolutions import IMAGE_RANK, InNchw, find_nchw, image_and_weight, to_channels_last
from traceattn.causes.sources import Sources
from traceattn.cost.kinds import OpKind
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import Category

# Chosen: every other op on images gets another kernel too, which is not modelled.
OTHER_OPS_SPREAD = Spread(1, 0.9, 1.1)
GROUP_NORM_CHANNELS_LAST_SHARE = Spread(4, 2, 5)  # it has no such kernel, so every tensor is copied there and back


@dataclass(frozen=True, kw_only=True)
class ChannelsFirst(WorkMatch):
    nchw: InNchw
    has_2d: bool
    has_3d: bool


class ChannelsLast(Cause[ChannelsFirst]):
    """Tensor-core convolutions work in channels-last, so cuDNN transposes NCHW tensors there and back. Batch norms
    and depthwise convolutions have slower kernels in NCHW too. Group norms get slower in channels-last, a `.view` may
    fail on it, and FSDP2 refuses such weights."""

    name, code = "channels-last", "channels-first"
    after, excludes, opened_by = ("pad-dims",), ("compile",), ("bf16", "tf32")

    def detect(self, step: EditableStep) -> list[ChannelsFirst] | Absent:
        work = step.work
        rank = work.of_ops(lambda kind: len(kind.inputs.shape(0)) if kind.family == "convolution" else None)
        if nchw := find_nchw(step):
            which = nchw.transposes | nchw.depthwise | nchw.batch_norms
        elif work.platform.is_cpu and (which := (rank >= IMAGE_RANK) & ~work.ops_where(_has_channels_last)).any():
            nchw = InNchw(*[np.zeros(len(work), bool)] * 3)  # a CPU shows no transposes, so only a trial can tell
        else:
            return Absent("no convolution of images runs on tensor cores from the NCHW format")
        has_2d, has_3d = bool((rank == IMAGE_RANK).any()), bool((rank > IMAGE_RANK).any())
        return [ChannelsFirst(work=work, which=which, nchw=nchw, has_2d=has_2d, has_3d=has_3d)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        return None if step.work.platform.is_nvidia else "it is predicted only for NVIDIA GPUs"

    def price(self, match: ChannelsFirst, step: EditableStep) -> None:
        to_channels_last(step, match.nchw)
        step.scale_host(match.nchw.transposes, 0)
        on_images = step.work.ops_where(lambda kind: len(kind.inputs.shape(0)) >= IMAGE_RANK) & ~match.which
        step.scale(on_images & (step.work.category != Category.ATTENTION), OTHER_OPS_SPREAD)
        step.scale(step.work.ops_where(lambda kind: "group_norm" in kind.name), GROUP_NORM_CHANNELS_LAST_SHARE)

    def describe(self, match: ChannelsFirst, study: Study) -> Words:
        transposing_ms, slow = match.work.ms(match.nchw.transposes), match.nchw.depthwise | match.nchw.batch_norms
        evidence = f"The convolutions are given NCHW tensors, and cuDNN spends {ms(transposing_ms)} transposing them."
        if slow.any():
            slow_ms = match.work.ms(slow)
            evidence += f" Batch norms and depthwise convolutions take {ms(slow_ms)} in their slower NCHW kernels."
        return Words(
            title="Give the convolutions channels-last tensors in place of NCHW",
            evidence=evidence,
            lines=_conversions(match, "model"),
            where={} if match.has_3d else {"category": ("convolution", "norm")},
        )

    def patch_plain(self, match: ChannelsFirst, sources: Sources) -> Patch:
        if len(match.work.timeline.annotations.named("^FSDP::|^FullySharded")):
            raise UnpatchableError("FSDP refuses weights in channels-last, so give the inputs that format by hand")
        lines = _conversions(match, "{model}")
        return Patch([change for line in lines for change in sources.after_models(line)])


def _has_channels_last(kind: OpKind) -> bool:
    """In its image or its weight, either of which decides."""
    return any(kind.inputs.stride(position)[1:2] == (1,) for position in image_and_weight(kind))


def _conversions(match: ChannelsFirst, model: str) -> tuple[str, ...]:
    """`model.to(memory_format=...)` raises if the model has weights of four dimensions and of five."""
    formats = {"conv2d": "channels_last"} if match.has_2d or not match.has_3d else {}
    formats |= {"conv3d": "channels_last_3d"} if match.has_3d else {}
    return tuple(
        f"torch.nn.utils.convert_{kind}_weight_memory_format({model}, torch.{one})" for kind, one in formats.items()
    )
