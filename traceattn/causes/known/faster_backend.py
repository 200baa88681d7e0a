"""An SDPA call that runs on a slower backend than it could."""

from typing import ClassVar

from traceattn.attention.dispatch import MATH
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, FLASH
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.attention import (
    AttentionMatch,
    backend_rows,
    calls_where,
    could_run,
    fuse,
    longest_kind,
    switch,
)
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

PRIORITY_FROM_TORCH = (2, 6)


class _Backend(Cause[AttentionMatch]):
    backend: ClassVar[str]
    label: ClassVar[str]
    code = "faster-backend"

    def detect(self, step: EditableStep) -> list[AttentionMatch] | Absent:
        def could_switch(kind: CallKind) -> bool:
            gone = ("mask",) if "is-causal" in step.applied else ()
            return (
                not kind.shape.looks_swapped
                and could_run(step, kind, (self.backend,), *gone, selected=True) is not None
            )

        which = calls_where(step, could_switch)
        if not which.any() or step.work.platform.is_cpu:
            return Absent(f"{self.label} already runs, or may not take these calls")
        return [AttentionMatch(work=step.work, which=which, kind=longest_kind(step.work, which))]

    def price(self, match: AttentionMatch, step: EditableStep) -> None:
        which = match.which & ~step.made_half  # bf16 has chosen the backend of those
        unfused = which & calls_where(step, lambda kind: not kind.fused)
        fuse(step, unfused, lambda kind: (kind.shape, self.backend))
        switch(step, which & ~unfused, lambda kind: (kind.shape, self.backend))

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

    def patch_plain(self, match: AttentionMatch, sources: Sources) -> Patch:
        """The others stay allowed, so that no call fails."""
        order = dict.fromkeys([self.name.upper() + "_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
        context = f"sdpa_kernel([{', '.join(f'SDPBackend.{name}' for name in order)}], set_priority=True)"
        if match.work.platform.torch_before(PRIORITY_FROM_TORCH):
            raise UnpatchableError("putting one backend first needs torch 2.6")
        if own := sources.own("sdpa-kernel"):
            return Patch([change for call in own for change in sources.replace(sources.node_of(call), context)])
        return Patch(sources.around_pass(context, with_backward=True))


class Cudnn(_Backend):
    """cuDNN's attention is the fastest on Hopper and Blackwell, but torch puts it first only from 2.9 on. Select it
    around the backward pass too: checkpointing must recompute with the backend of the forward pass."""

    name, backend, label = "cudnn", CUDNN, "cuDNN"
    lines = ("with sdpa_kernel(SDPBackend.CUDNN_ATTENTION): ...  # around forward and backward",)
    is_noted = True
    after, excludes = ("is-causal",), ("flash",)


class Flash(_Backend):
    """A slower backend ran, though flash takes the call. That is usually the script's own `sdpa_kernel`."""

    name, backend, label = "flash", FLASH, "flash"
    lines = ("with sdpa_kernel(SDPBackend.FLASH_ATTENTION): ...  # around forward and backward",)
    after = ("cudnn",)
