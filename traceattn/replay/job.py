"""What the other ranks of a job add to the study of one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from traceattn.quantities import label, ms
from traceattn.replay.edits import Edit
from traceattn.waits.parts import Bound, Budget, Part

# Why a collective takes as long as it does.
CollectiveLimit = Literal["waiting", "small-messages", "slow-link", "bandwidth"]


class Communication(Struct, frozen=True, kw_only=True):
    exposed_ms: float
    overlapped_ms: float
    # Of all collectives. In a job's report these are means over the ranks.
    transfer_ms: float | None = None
    waiting_ms: float | None = None  # unknown without other ranks


class Collective(Struct, frozen=True, kw_only=True):
    """The calls of one name, group size and message size. Counts and times are per step, and means over the ranks."""

    name: str
    group_size: int | None
    dtype: str | None
    count: float
    bytes: int | None  # of one call: the larger of input and output
    transfer_ms: float
    waiting_ms: float | None
    bus_gb_per_s: float | None
    transfer_is_upper_bound: bool  # it includes the waiting for ranks whose traces are missing
    late_rank: int | None  # the rank that causes most of the waiting, if one does
    limit: CollectiveLimit | None


class Rank(Struct, frozen=True, kw_only=True):
    rank: int
    steps: int
    step_ms: float
    true_step_ms: float | None
    device_busy_ms: float | None
    attention_ms: float | None
    communication: Communication
    budget_ms: Budget
    bound: Bound
    backends: tuple[str, ...]
    complete: bool  # its trace is not cut off, and lacks no kernels
    waiting_by_step_ms: tuple[float, ...] = ()  # for other ranks, in each step that all ranks recorded


# A part of the budget; or kernels of all kinds; or long stretches of host work.
Excess = Part | Literal["work", "stall"]

_SPENT_ON: dict[Excess, str] = {
    "work": "on work of all kinds",
    "stall": "in long stretches of host work",
    "wait_host": "waiting for its host",
}
_PACESETTERS: dict[Excess, str] = {
    "work": "work",
    "stall": "host",
    "wait_host": "host",
    "wait_data": "loader",
    "wait_compile": "compiling",
    "wait_allocator": "allocator",
}


class Straggler(Struct, frozen=True):
    """Times are means over all steps."""

    ranks: tuple[int, ...]  # several if it changes from step to step, the worst first
    other_ranks: int
    late_steps: int
    steps: int
    waited_ms: float  # how much longer the other ranks wait
    cause: Excess
    excess_ms: float  # how much more the late rank spends on the cause

    @property
    def rank(self) -> int | None:
        """None if it changes from step to step."""
        return self.ranks[0] if len(self.ranks) == 1 else None

    @property
    def evidence(self) -> str:
        who = "the other rank waits" if self.other_ranks == 1 else "the other ranks wait"
        wait = f"{who} {ms(self.waited_ms)} per traced step for it"
        if self.cause == "unknown":
            return f"{wait}, and its own trace does not show why"
        spent_on = label(self.cause) if self.cause.startswith("wait_") else f"on {label(self.cause)}"
        return f"{wait}, and it spends {ms(self.excess_ms)} more {_SPENT_ON.get(self.cause, spent_on)}"

    @property
    def pacesetter(self) -> str:
        """The subject of "... sets the pace", such as "rank 5's loader"."""
        if self.rank is None:
            return "a straggler that changes from step to step"
        if self.cause == "unknown":
            return f"rank {self.rank}"
        return f"rank {self.rank}'s {_PACESETTERS.get(self.cause, label(self.cause))}"


@dataclass(frozen=True)
class Job:
    ranks: tuple[Rank, ...]  # empty if only one file proved to be a rank
    unreadable: tuple[str, ...] = ()  # a message for each file
    front_ends: tuple[str, ...] = ()  # the names of traces that are no ranks
    # These come from matching the ranks' collectives.
    collectives: tuple[Collective, ...] | None = None
    straggler: Straggler | None = None
    mismatch: str | None = None  # why the ranks could not be matched, or replayed together
    unmatched: tuple[str, ...] = ()  # why some collectives were left out of an otherwise good match
    is_replayed: bool = False  # predictions come from the joint replay
    replay_misfit: float | None = None  # how far that replay of the trace itself is from it, where that is too far
    has_all_ranks: bool = False  # and no collective of it waits for a rank that it lacks
    replay_on_cpu: Callable[[Edit], float] | None = None  # the job's step in milliseconds, if it has no devices
