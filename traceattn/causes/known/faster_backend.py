"""An SDPA call that runs on a slower backend than it could."""

from typing import ClassVar

from traceattn.attention.dispatch import MATH
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, FLASH
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.pricing.attention import (
    AttentionMatch,
    backend_rows,
    calls_where,
    could_run,
    fuse,
    longest_kind,
    switch,
)
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study


class _Backend(Cause[AttentionMatch]):
    backend: ClassVar[str]
    label: ClassVar[str]
    code = "faster-backend"

    def detect(self, step: EditableStep) -> list[AttentionMatch] | Absent:
        def could_switch(kind: CallKind) -> bool:
            gone = ("mask",) if "is-causal" in step.applied else ()
            changed_by_dtype = kind.shape.dtype == "fp32" and "bf16" in step.applied  # bf16 has chosen its backend
            is_sound = not kind.shape.looks_swapped and not changed_by_dtype
            return is_sound and could_run(step, kind, (self.backend,), *gone, selected=True) is not None

        which = calls_where(step, could_switch)
        if not which.any() or step.work.platform.is_cpu:
            return Absent(f"{self.label} already runs, or may not take these calls")
        return [AttentionMatch(work=step.work, which=which, kind=longest_kind(step.work, which))]

    def price(self, match: AttentionMatch, step: EditableStep) -> None:
        unfused = match.which & calls_where(step, lambda kind: not kind.fused)
        fuse(step, unfused, lambda kind: (kind.shape, self.backend))
        switch(step, match.which & ~unfused, lambda kind: (kind.shape, self.backend))

    def describe(self, match: AttentionMatch, study: Study) -> Words:
        ran = match.kind.backend
        evidence = (
            f"{ran} ran ({ms(match.time_ms)}), and {self.label} could. `traceattn bench --like TRACE` times both."
        )
        if ran == MATH:
            evidence = f"Attention is unfused (sdpa-math): {match.time_text}, although {self.label} could run it."
        return Words(
            title=f"Select {self.label} attention in place of {ran}",
            evidence=evidence,
            lines=self.lines,
            code="unfused-attention" if ran == MATH else None,
            table="attention",
            where=backend_rows(match),
        )


class Cudnn(_Backend):
    """cuDNN's attention is the fastest on Hopper and Blackwell, but torch puts it first only from 2.9 on. Select it
    around the backward pass too: checkpointing must recompute with the backend of the forward pass."""

    name, backend, label = "cudnn", CUDNN, "cuDNN"
    lines = ("with sdpa_kernel(SDPBackend.CUDNN_ATTENTION): ...  # both from torch.nn.attention",)
    is_noted = True
    after, excludes = ("is-causal",), ("flash",)


class Flash(_Backend):
    """A slower backend ran, though flash takes the call. That is usually the script's own `sdpa_kernel`."""

    name, backend, label = "flash", FLASH, "flash"
    lines = ("with sdpa_kernel(SDPBackend.FLASH_ATTENTION): ...  # both from torch.nn.attention",)
    after = ("cudnn",)
