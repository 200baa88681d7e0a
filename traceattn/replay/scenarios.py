"""A change to predict, by the names that the user knows. `causes.advisor` turns it into an edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from traceattn.trace.header import Device
from traceattn.waits.parts import WORK_PARTS

LEAST_SPEEDUP = 0.001
# Waits that can be made K times shorter, as the parts of device work can.
_WAITS = ("wait_host", "wait_data", "wait_compile", "wait_allocator", "wait_communication", "kernel_gaps")
FACTORS = ("fused", "transfer", *WORK_PARTS, *_WAITS)
SIZES = ("batch", "length", "micro-batch")
MOST_FACTOR = 4096  # on a size; chosen, as a trace says little about kernels that are so much larger or smaller


class Amount(NamedTuple):
    """A size as the user gives it: `64`, or as a factor, `2x`."""

    value: float
    is_factor: bool = True

    @property
    def text(self) -> str:
        return f"{self.value:g}x" if self.is_factor else f"{self.value:.0f}"


@dataclass(frozen=True)
class Scenario:
    speedups: Mapping[str, float] = field(default_factory=dict)  # how many times faster each of FACTORS becomes
    fixes: tuple[str, ...] = ()
    as_typed: str | None = None  # the user's own spelling
    amounts: Mapping[str, Amount] = field(default_factory=dict)  # for each of SIZES
    gpu: Device | None = None

    @property
    def text(self) -> str:
        """As `--what-if` takes it."""
        factors = (f"{part}={speedup:g}" for part, speedup in self.speedups.items())
        sizes = (f"{name}={amount.text}" for name, amount in self.amounts.items())
        gpu = [f"gpu={self.gpu.name.replace(' ', '-')}"] if self.gpu else []
        return self.as_typed or ",".join([*factors, *self.fixes, *sizes, *gpu])


@dataclass(frozen=True)
class Size:
    """Another step, as factors on the traced one."""

    batch: float = 1.0  # of the samples in a step
    length: float = 1.0
    merged: float = 1.0  # so many passes become one
    gpu: Device | None = None
    trimmed: float = 1.0  # the part of `length` that holds only for the usual batch, and not for the longest

    @property
    def of_longest_batch(self) -> "Size":
        return replace(self, length=self.length / self.trimmed, trimmed=1.0)

    @property
    def pass_batch(self) -> float:
        """Of the samples in one pass."""
        return self.batch * self.merged

    @property
    def changes_shapes(self) -> bool:
        return (self.batch, self.length, self.merged) != (1, 1, 1)
