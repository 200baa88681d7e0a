"""A change to predict, by the names that the user knows. `causes.advisor` turns it into an edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from traceattn.waits.parts import WORK_PARTS

LEAST_SPEEDUP = 0.001
# Waits that can be made K times shorter, as the parts of device work can.
_WAITS = ("wait_host", "wait_data", "wait_compile", "wait_allocator", "wait_communication", "kernel_gaps")
FACTORS = ("fused", "transfer", *WORK_PARTS, *_WAITS)


@dataclass(frozen=True)
class Scenario:
    speedups: Mapping[str, float] = field(default_factory=dict)  # how many times faster each of FACTORS becomes
    fixes: tuple[str, ...] = ()
    as_typed: str | None = None  # the user's own spelling

    @property
    def text(self) -> str:
        """As `--what-if` takes it."""
        factors = (f"{part}={speedup:g}" for part, speedup in self.speedups.items())
        return self.as_typed or ",".join([*factors, *self.fixes])
