"""Convolutions that are given their tensors in NCHW."""

from dataclasses import dataclass

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.pricing.convolutions import IMAGE_RANK, InNchw, find_nchw, to_channels_last
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

GROUP_NORM_CHANNELS_LAST_SHARE = Spread(4, 2, 5)  # it has no such kernel, so every tensor is copied there and back


@dataclass(frozen=True, kw_only=True)
class ChannelsFirst(WorkMatch):
    nchw: InNchw
    has_3d: bool


class ChannelsLast(Cause[ChannelsFirst]):
    """Tensor-core convolutions work in channels-last, so cuDNN transposes NCHW tensors there and back. Batch norms
    and depthwise convolutions have slower kernels in NCHW too. Group norms get slower in channels-last, a `.view` may
    fail on it, and FSDP2 refuses such weights."""

    name, code = "channels-last", "channels-first"
    lines = ("model.to(memory_format=torch.channels_last)",)
    after, excludes, opened_by = ("pad-dims",), ("compile",), ("bf16", "tf32")

    def detect(self, step: EditableStep) -> list[ChannelsFirst] | Absent:
        work = step.work
        if (nchw := find_nchw(step)) is None:
            return Absent("no convolution of images runs on tensor cores from the NCHW format")
        in_3d = work.ops_where(lambda kind: kind.family == "convolution" and len(kind.inputs.shape(0)) > IMAGE_RANK)
        which = nchw.transposes | nchw.depthwise | nchw.batch_norms
        return [ChannelsFirst(work=work, which=which, nchw=nchw, has_3d=bool(in_3d.any()))]

    def why_unpriced(self, step: EditableStep) -> str | None:
        return None if step.work.platform.is_nvidia else "it is predicted only for NVIDIA GPUs"

    def price(self, match: ChannelsFirst, step: EditableStep) -> None:
        to_channels_last(step, match.nchw)
        step.scale_host(match.nchw.transposes, 0)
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
            lines=("model.to(memory_format=torch.channels_last_3d)",) if match.has_3d else self.lines,
            where={} if match.has_3d else {"category": ("convolution", "norm")},
        )
