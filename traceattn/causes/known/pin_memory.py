"""Uploads from pageable memory."""

import ast
from dataclasses import dataclass

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import loader_workers
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.host import in_whole_timeline, stalls_after, syncs_after
from traceattn.causes.pricing.matmuls import AMPERE
from traceattn.causes.pricing.transfers import copied_bytes, pageable_uploads
from traceattn.causes.source_files import CallNode, Statement
from traceattn.causes.sources import Sources
from traceattn.quantities import figure, ms, size
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.modules import Location
from traceattn.trace.events import Floats
from traceattn.waits.syncs import UPLOAD
from traceattn.waits.transfers import UPLOAD_NAME

# From pinned memory, in GB/s: about 80% of 16 lanes of PCIe 5, 4 and 3. At worst the slot is a generation older.
HOPPER_RATE, AMPERE_RATE, OLDER_RATE = 50, 25, 12
PINNED_SPREAD = Spread(1, 0.9, 2)
BLIND_PINNED_SHARE = Spread(0.4, 0.15, 0.9)  # where the trace has no sizes; chosen
# A worker's batch lies in shared memory. Freeing that after the upload can take milliseconds, and moves to the thread
# that pins. A trace cannot tell it from the script's own Python, so only the best case has that stall go.
FREEING_SHARE = Spread(0, 1, 0)


@dataclass(frozen=True, kw_only=True)
class PageableUploads(WorkMatch):
    size_bytes: Floats  # for each piece of work


class PinMemory(Cause[PageableUploads]):
    """An upload from ordinary memory is staged through a small pinned buffer, at a fraction of the link's rate, and
    the host waits until the GPU has done all earlier work. A DataLoader with `pin_memory=True` pins each batch in a
    thread of its own. A pinned buffer that you reuse must not be written before its upload has ended."""

    name, code = "pin-memory", "pageable-upload"
    lines = ("DataLoader(..., pin_memory=True)", "batch.to(device, non_blocking=True)")
    arguments = {"trainer": {"dataloader_pin_memory": "True"}}
    rounds = "nothing"
    excludes = ("no-data-wait",)

    def detect(self, step: EditableStep) -> list[PageableUploads] | Absent:
        study, work = step.study, step.work
        if not (which := pageable_uploads(study)[work.window]).any():
            return Absent("no large tensor is uploaded from pageable memory")
        return [PageableUploads(work=work, which=which, size_bytes=copied_bytes(study, UPLOAD_NAME)[work.window])]

    def price(self, match: PageableUploads, step: EditableStep) -> None:
        step.shorten(match.which, match.size_bytes / _pinned_rate(step.work), PINNED_SPREAD, BLIND_PINNED_SHARE)
        # The same line usually uploads the labels too, which are small.
        source = step.study.modules.work.source[step.work.window]
        uploads = step.work.kernels_named(UPLOAD_NAME)
        follows = uploads & (np.append(False, match.which[:-1]) | np.append(match.which[1:], False))
        with_them = match.which | follows | (uploads & (source >= 0) & np.isin(source, source[match.which]))
        step.drop_syncs(syncs_after(step.work, with_them) & step.study.host.syncs.are(UPLOAD))
        if loader_workers(step.timeline) != 0 and step.study.host.loading.total_ns:
            step.remove_pauses(stalls_after(step.study, in_whole_timeline(step.work, with_them)), FREEING_SHARE)

    def describe(self, match: PageableUploads, study: Study) -> Words:
        size_bytes = float(match.size_bytes[match.which].sum()) / match.work.steps
        amount, rate = "tensors", ""
        if size_bytes > 0 and match.time_ms:
            amount, rate = size(size_bytes), f", at {figure(size_bytes / match.time_ms / 1e6)} GB/s"
        where = f" at {match.location.source}" if match.location.source else ""
        return Words(
            title=f"Pin the {amount} that each step uploads{where}",
            evidence=f"Uploading {amount} from pageable memory{where} takes {ms(match.time_ms)}{rate}, and the host "
            f"waits for it. From pinned memory it would run at about {_pinned_rate(match.work)} GB/s. Tensors that "
            "are the same in every step should stay on the GPU.",
            lines=self.lines,
            where={"category": ("copies",)},
        )

    def patch_plain(self, match: PageableUploads, sources: Sources) -> Patch:
        read = {call.name for call in sources.noted("batch")}
        loaders = [call for call in sources.own("loader") if call.values.get("dataset") in read]
        if not (loaders := [call for call in loaders if not call.values.get("pin_memory")]):
            raise UnpatchableError("no DataLoader of the script could pin them, so pin them where they are made")
        changes = [one for call in loaders for one in sources.set_arguments(sources.node_of(call), pin_memory="True")]
        return Patch(changes + _without_blocking(match.work, sources))


def _pinned_rate(work: StepWork) -> int:
    capability = work.timeline.device.compute_capability
    if work.platform.is_hopper_or_blackwell:
        return HOPPER_RATE
    return OLDER_RATE if capability and capability < AMPERE else AMPERE_RATE


def _without_blocking(work: StepWork, sources: Sources) -> list[Change]:
    """Never on a line that downloads too: a result that is read before it has arrived is garbage."""
    modules = work.study.modules
    where = modules.work.take(np.arange(work.window.start, work.window.stop))
    is_own = (where.source >= 0) & (where.library_source < 0)

    def statements(copy_name: str) -> list[Statement]:
        numbers = np.unique(where.source[is_own & work.kernels_named(copy_name)]).tolist()
        return [sources.statement_of_match(Location(source=modules.sources[one])) for one in numbers]

    downloading = statements("DtoH")
    safe = [one for one in statements(r"HtoD \(Pageable") if one not in downloading]
    calls = [call for one in safe for call in one.file.calls() if call.statement == one and _may_upload(call)]
    return [change for call in calls for change in sources.set_arguments(call, non_blocking="True")]


def _may_upload(call: CallNode) -> bool:
    if not isinstance(call.node.func, ast.Attribute) or call.name not in ("to", "cuda"):
        return False
    # A second positional argument may be non_blocking itself.
    return len(call.node.args) <= 1 and "cpu" not in call.file.code(call.node)
