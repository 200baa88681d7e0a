"""Large tensors that are copied to the host, to compute something there."""

from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.host import stalls_after
from traceattn.causes.pricing.transfers import awaited_downloads, copied_bytes
from traceattn.causes.sources import Sources
from traceattn.cost.times import LEAST_KERNEL_NS
from traceattn.quantities import counted, ms, size
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.intervals import Intervals
from traceattn.trace.events import Floats
from traceattn.waits.transfers import DOWNLOAD_NAME

REDUCTION_PASSES = Spread(2, 1, 8)  # over the tensor, for the same computation on the GPU; chosen
BLIND_REDUCTION_SHARE = Spread(0.02, 0.005, 0.1)  # of the copy's time: a GPU's memory is that much faster than its link


@dataclass(frozen=True, kw_only=True)
class Downloads(WorkMatch):
    size_bytes: Floats  # for each piece of work
    host_work: Intervals  # the long host work that follows them


class NoDownload(Cause[Downloads]):
    """The step copies a large tensor to the CPU and waits for it, usually for a metric or a log. Compute the figure on
    the GPU, and copy only that. The prediction also takes out the long host work that follows the copy, and keeps the
    sync. Tensors that are sent back to the GPU do not count."""

    name, code = "no-download", "large-download"
    lines = ("(logits.argmax(-1) == targets).float().mean().item()  # reduce on the GPU, then copy",)
    rounds = "nothing"

    def detect(self, step: EditableStep) -> list[Downloads] | Absent:
        study, work = step.study, step.work
        downloads = awaited_downloads(study)
        if not (which := downloads[work.window]).any():
            return Absent("the host waits for no large download that stays on the CPU")
        size_bytes = copied_bytes(study, DOWNLOAD_NAME)[work.window]
        return [Downloads(work=work, which=which, size_bytes=size_bytes, host_work=stalls_after(study, downloads))]

    def price(self, match: Downloads, step: EditableStep) -> None:
        pass_ns = np.maximum(step.work.streaming_ns(match.size_bytes), LEAST_KERNEL_NS)
        step.shorten(match.which, pass_ns, REDUCTION_PASSES, BLIND_REDUCTION_SHARE)
        step.remove_pauses(match.host_work)

    def describe(self, match: Downloads, study: Study) -> Words:
        size_bytes = float(match.size_bytes[match.which].sum()) / match.work.steps
        amount = size(size_bytes) if size_bytes > 0 else "large tensors"
        where = f" at {match.location.source}" if match.location.source else ""
        host_ms = study.timeline.per_step_ms(match.host_work.total_ns)
        return Words(
            title=f"Stop copying {amount} to the CPU{where}, and reduce it on the GPU",
            evidence=f"Each step copies {amount} to the CPU{where}, in {counted(match.launches, 'download')} that the "
            f"host waits for ({ms(match.time_ms)})" + (f", and then works for {ms(host_ms)}" if host_ms else "") + ". "
            "If only a figure of it is needed, compute that on the GPU. What must be copied is faster into pinned "
            "memory, with non_blocking=True and a CUDA event.",
            lines=self.lines,
            where={"category": ("copies",)},
        )

    def patch_plain(self, match: Downloads, sources: Sources) -> Patch:
        raise UnpatchableError(f"what is computed from the copy{match.place} must be rewritten for the GPU")
