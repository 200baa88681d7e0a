"""bf16 on a GPU that has no tensor cores for it."""

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import Framework
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.matmuls import (
    AMPERE,
    BLIND_MATMUL_SHARE,
    MATMUL_SPREAD,
    VOLTA,
    matmul_times_ns,
    share_of_work_text,
)
from traceattn.causes.sources import Sources
from traceattn.cost.families import PRODUCTS
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

IN_FP16: dict[Framework, dict[str, str]] = {
    "trainer": {"fp16": "True", "bf16": "False"},
    "lightning": {"precision": '"16-mixed"'},
    "accelerate": {"mixed_precision": '"fp16"'},
}


class Fp16(Cause[WorkMatch]):
    """Before Ampere, as on a T4 or a V100, bf16 is emulated without tensor cores, and is no faster than fp32. fp16
    has them. It overflows more easily, so a training needs a GradScaler, and some models give NaN even so."""

    name, code, cost = "fp16", "emulated-bf16", "range, so watch for NaN"
    lines = ('with torch.autocast("cuda", torch.float16): ...  # and a torch.amp.GradScaler',)
    arguments = IN_FP16
    after, excludes = ("no-recompute",), ("bf16",)

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        work, capability = step.work, step.timeline.device.compute_capability
        if capability is None or not VOLTA <= capability < AMPERE:
            return Absent("this GPU is none of those whose tensor cores take fp16 but not bf16")
        which = work.ops_where(lambda kind: kind.family in PRODUCTS and kind.dtype == "bf16") & step.remains
        return [WorkMatch(work=work, which=which)] if which.any() else Absent("no matmul or convolution runs in bf16")

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        new_ns = matmul_times_ns(step.work, "half", padded=False)
        step.shorten(match.which, new_ns, MATMUL_SPREAD, BLIND_MATMUL_SHARE["half"])

    def describe(self, match: WorkMatch, study: Study) -> Words:
        return Words(
            title=f"Use fp16 in place of bf16, which the {study.timeline.device.name} has no tensor cores for",
            evidence=f"Matmuls and convolutions in bf16 take {ms(match.time_ms)}"
            f", {share_of_work_text(match.work, match.which)}. This GPU runs them without its tensor cores.",
            lines=self.lines,
            where={"category": ("matmul", "convolution")},
        )

    def patch(self, match: WorkMatch, sources: Sources) -> Patch:
        return Patch(use_fp16(sources))


def use_fp16(sources: Sources) -> list[Change]:
    if sources.framework not in IN_FP16:
        raise UnpatchableError(
            "fp16 needs a GradScaler around the backward pass and the optimizer, so add both by hand"
        )
    return sources.set_in_framework(IN_FP16[sources.framework])
