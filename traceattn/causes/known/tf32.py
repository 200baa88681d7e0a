"""fp32 matmuls that do not use the tensor cores."""

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Change, Patch, ReplaceStatement
from traceattn.causes.pricing.matmuls import (
    AMPERE,
    BLIND_MATMUL_SHARE,
    MATMUL_SPREAD,
    matmul_times_ns,
    share_of_work_text,
    without_tensor_cores,
)
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study


class Tf32(Cause[WorkMatch]):
    """torch does not let fp32 matmuls use tensor cores unless it is told to. From Ampere on, TF32 makes them several
    times as fast, and keeps fp32's range with 11 bits of precision."""

    name, code, cost = "tf32", "tf32-off", "a little precision"
    lines = ('torch.set_float32_matmul_precision("high")',)
    after, excludes = ("bf16", "flash"), ("bf16",)
    arguments = {"trainer": {"tf32": "True"}}

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        capability = step.timeline.device.compute_capability
        if capability is None or capability < AMPERE:
            return Absent("TF32 needs an NVIDIA GPU from Ampere on")
        slow = without_tensor_cores(step.work) & step.remains & ~step.made_half & ~step.made_fused
        return [WorkMatch(work=step.work, which=slow)] if slow.any() else Absent("no fp32 matmul runs without TF32")

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        new_ns = matmul_times_ns(step.work, "tf32", padded=False)
        step.shorten(match.which, new_ns, MATMUL_SPREAD, BLIND_MATMUL_SHARE["tf32"])
        step.made_tf32 |= match.which

    def describe(self, match: WorkMatch, study: Study) -> Words:
        return Words(
            title=f"Allow TF32, as fp32 matmuls are {share_of_work_text(match.work, match.which)}",
            evidence=f"fp32 matmuls take {ms(match.time_ms)}{match.place}, and run without tensor cores.",
            lines=self.lines,
            where={"category": ("matmul",)},
        )

    def patch_plain(self, match: WorkMatch, sources: Sources) -> Patch:
        changes: list[Change] = []
        for call in sources.own("matmul-precision"):
            changes += sources.set_arguments(sources.node_of(call), ["precision"], precision='"high"')
        for statement in sources.assignments_to("matmul.allow_tf32"):
            changes.append(ReplaceStatement(statement.file.path, statement.start, f"{statement.target} = True"))
        return Patch(changes or sources.at_start(self.lines[0]))
