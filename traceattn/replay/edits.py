"""What a change does to a step. Fixes, factors and other sizes all come down to an edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from traceattn.replay.plan import HostPart
from traceattn.trace.events import Floats, Mask
from traceattn.waits.parts import WORK_PARTS

# The host's calls that wait for the device: any sync, a blocking upload, or a launch that waits for its own kernel.
Block = Literal["sync", "upload", "launch"]

OWN_WORK = frozenset(("fused", *WORK_PARTS)) - {"communication"}  # collectives and transfers count as waiting


@dataclass(frozen=True)
class Pieces:
    """What happens to each piece of a plan's work. Shares are of the traced time."""

    device_share: Floats  # at 0 the piece goes, and so does the gap before it
    host_share: Floats  # of the host's time in ops and launches that leads up to its launch
    pause_share: Floats  # of the host's other time before its launch: long work, allocating, loading
    drops_sync: Mask  # the host no longer waits for it


@dataclass(frozen=True)
class Edit:
    """All but `pieces` holds for any plan, and so for every rank of a job."""

    parts: Mapping[str, float] = field(default_factory=dict)  # what is left of a budget part, `fused` or `transfer`
    host: Mapping[HostPart, float] = field(default_factory=dict)  # what is left of the host's time
    unblocks: frozenset[Block] = frozenset()
    drops_downloads: bool = False
    gap_share: float = 1.0  # of the usual gap between two queued kernels
    evens_ranks: bool = False  # in each step, no rank works longer than the median of the others
    pieces: Pieces | None = None

    def remaining(self, part: str) -> float:
        return self.parts.get(part, 1.0)

    def remaining_host(self, part: HostPart) -> float:
        return self.host.get(part, 1.0)

    def without(self, *parts: str) -> "Edit":
        return replace(self, parts={**self.parts, **dict.fromkeys(parts, 0.0)})

    def without_host(self, *parts: HostPart) -> "Edit":
        return replace(self, host={**self.host, **dict.fromkeys(parts, 0.0)})

    def unblocking(self, block: Block) -> "Edit":
        return replace(self, unblocks=self.unblocks | {block})

    def without_collectives(self) -> "Edit":
        return self.without("communication", "wait_communication")

    @property
    def changes_work(self) -> bool:
        """Whether it makes the GPU's own work shorter or longer."""
        return bool(self.pieces or self.parts.keys() & OWN_WORK or self.evens_ranks)


class Edits(NamedTuple):
    """A change as it will most likely turn out, and at best and at worst."""

    likeliest: Edit
    best: Edit
    worst: Edit


UNCHANGED = Edit()
