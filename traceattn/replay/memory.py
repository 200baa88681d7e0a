"""The step's memory while changes are applied to it, and whether a GPU holds the result."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from traceattn.replay.lifetimes import Lifetimes
from traceattn.trace.events import Floats, Mask

# What a process needs beyond its tensors. benchmarks/README.md has the measurements.
CONTEXT_BYTES = 0.81e9  # CUDA's own, with the libraries' kernels
NCCL_BYTES = 1.5e9  # its buffers, in a job of several ranks; chosen, not measured
ALLOCATOR_SHARE = 0.07  # of the peak: free memory inside the caching allocator's segments
# Of what a change adds to the peak or takes from it.
RESIZING_DOUBT, FIX_DOUBT, MODELLED_DOUBT = 0.02, 0.15, 0.15


class Peak(NamedTuple):
    size_bytes: float
    doubt_bytes: float = 0.0


class EditableMemory:
    """Masks have an entry for each of the traced blocks."""

    def __init__(self, blocks: Lifetimes) -> None:
        self.blocks = blocks  # as traced
        self.is_known = True  # False after a change whose effect the trace cannot show
        self.doubt = FIX_DOUBT  # as a share of what the changes do to the peak
        self.share = np.ones(len(blocks))
        self.born = blocks.born.copy()
        self._added: list[tuple[float, float, float]] = []

    def scale(self, which: Mask, share: float) -> None:
        self.share[which] *= share

    def add(self, size_bytes: float, born: float, freed: float) -> None:
        """A block whose size depends on neither batch nor length."""
        self._added.append((size_bytes, born, freed))

    def peak_bytes(self, growth: Floats | float = 1.0) -> float:
        """`growth` is each traced block's factor at another size."""
        blocks = self.blocks
        size_bytes, born, freed = np.reshape(self._added, (-1, 3)).T
        edited = replace(
            blocks,
            size_bytes=np.append(blocks.size_bytes * blocks.weight * self.share * growth, size_bytes),
            weight=1.0,
            born=np.append(self.born, born),
            freed=np.append(blocks.freed, freed),
        )
        return edited.peak_bytes


def fits(peak: Peak, capacity_bytes: int | None, *, in_job: bool) -> bool | None:
    """True only with room for the allocator and for the doubt, and False only where even the tensors do not fit."""
    if not capacity_bytes:
        return None
    room_bytes = capacity_bytes - CONTEXT_BYTES
    if (peak.size_bytes + peak.doubt_bytes) * (1 + ALLOCATOR_SHARE) <= room_bytes - (NCCL_BYTES if in_job else 0):
        return True
    return False if peak.size_bytes - peak.doubt_bytes > room_bytes else None
