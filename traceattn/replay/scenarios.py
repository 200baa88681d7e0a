"""The changes that a step can be replayed with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from traceattn.errors import TraceError
from traceattn.results.terms import WORK_FIXES, WORK_PARTS

LEAST_SPEEDUP = 0.001

SWITCHES = ("graphs", "no-sync", "no-data-wait", "no-stall", "async-launch", "no-straggler")
# Waits that can be made K times shorter, as the parts of device work can.
_WAITS = ("wait_host", "wait_data", "wait_compile", "wait_allocator", "wait_communication", "kernel_gaps")
_FACTORS = ("fused", "transfer", *WORK_PARTS, *_WAITS)
_OWN_WORK = ("fused", *(part for part in WORK_PARTS if part != "communication"))


@dataclass(frozen=True)
class Scenario:
    """`speedups` maps a budget part, `fused` or `transfer` to how many times faster it becomes."""

    speedups: Mapping[str, float] = field(default_factory=dict)
    switches: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()  # of WORK_FIXES, which reach the replay as an edit of the work
    keeps_downloads: bool = False  # `no-sync` then removes only the waiting, and not the copies waited for
    as_typed: str | None = None  # the user's own spelling

    @property
    def text(self) -> str:
        """As `--what-if` takes it."""
        factors = (f"{part}={speedup:g}" for part, speedup in self.speedups.items())
        return self.as_typed or ",".join([*factors, *self.fixes, *self.switches])

    @property
    def drops_downloads(self) -> bool:
        return "no-sync" in self.switches and not self.keeps_downloads

    @property
    def changes_work(self) -> bool:
        """Whether it makes the GPU's own work shorter or longer. Collectives and transfers count as waiting."""
        return bool(self.fixes or self.speedups.keys() & set(_OWN_WORK) or "no-straggler" in self.switches)

    @property
    def changes_waiting(self) -> bool:
        return bool(self.switches or self.speedups.keys() - set(_OWN_WORK))

    def remaining(self, part: str) -> float:
        """The share of a part's time that is left."""
        return 1 / self.speedups.get(part, 1)

    def kept_unless(self, switch: str) -> float:
        """The share that is left of a cost which this switch removes."""
        return 0.0 if switch in self.switches else 1.0


UNCHANGED = Scenario()


def scenario_of(names: Sequence[str]) -> Scenario:
    """Fixes and switches together."""
    once = dict.fromkeys(names)
    return Scenario(
        switches=tuple(name for name in once if name in SWITCHES),
        fixes=tuple(name for name in once if name in WORK_FIXES),
    )


def parse_scenario(text: str) -> Scenario:
    """Such as `attention=2`, or several changes at once: `bf16,no-sync`."""
    speedups, names = {}, []
    for change in text.split(","):
        name, equals, factor = (word.strip() for word in change.lower().partition("="))
        if name in (*WORK_FIXES, *SWITCHES) and not equals:
            names.append(name)
        elif name in _FACTORS:
            speedups[name] = _speedup(change, name, factor)
        elif name == "wait_sync":
            raise TraceError(f"the scenario {change!r} cannot be replayed: a sync is there or not. Use no-sync.")
        else:
            known = ", ".join([*WORK_FIXES, *SWITCHES, *(f"{part}=K" for part in _FACTORS)])
            raise TraceError(f"the scenario {change!r} is not known. Use one of: {known}.")
    return replace(scenario_of(names), speedups=speedups, as_typed=text)


def _speedup(change: str, name: str, factor: str) -> float:
    try:
        speedup = float(factor.removesuffix("x"))
    except ValueError:
        speedup = math.nan
    if not speedup >= LEAST_SPEEDUP:
        raise TraceError(
            f"the scenario {change!r} needs a speed-up of {LEAST_SPEEDUP} or more, as in {name}=2 or {name}=inf."
        )
    return speedup
