"""The order in which a simulation visits the work and the host's waits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from traceattn.trace.events import Indexes, Ints

NO_RUN = -1


class Run(NamedTuple):
    """Consecutive work on one stream that nothing else looks into, and which can so be simulated as one."""

    number: int
    stream: int
    awaited_run: int  # on another stream, or NO_RUN


class Hold(NamedTuple):
    """The host waits for a run to end."""

    block: int
    awaited_run: int


@dataclass(frozen=True)
class Order:
    turns: tuple[Run | Hold, ...]  # as the host comes to them
    run_first: Indexes  # the first piece of work of each run
    run_last: Indexes
    streams: int


def order_turns(
    stream: Ints, dependency: Indexes, block_target: Indexes, launched_before: Ints, alone: Indexes | None = None
) -> Order:
    """Merging the work into runs leaves the simulation's Python loop few turns. Work in `alone` is merged with none."""
    opens_run = np.append((np.diff(stream, prepend=-1) != 0) | (dependency >= 0), True)
    # A run must end with any work that is waited for, and wherever the host stops to wait.
    opens_run[np.concatenate([dependency[dependency >= 0] + 1, block_target + 1, launched_before])] = True
    if alone is not None:
        opens_run[alone] = opens_run[alone + 1] = True
    run_first, run_of = np.flatnonzero(opens_run[:-1]), np.cumsum(opens_run[:-1]) - 1

    awaited_runs = np.where(dependency[run_first] >= 0, run_of[dependency[run_first]], NO_RUN)
    waits = map(Hold, range(len(block_target)), run_of[block_target].tolist())
    runs = map(Run, range(len(run_first)), stream[run_first].tolist(), awaited_runs.tolist())
    turns: list[Run | Hold] = [*waits, *runs]
    # The sort is stable, so a wait comes before the run that is launched after it.
    by_launch = np.argsort(np.append(launched_before, run_first), kind="stable")
    run_last = np.flatnonzero(opens_run[1:])
    return Order(tuple(turns[at] for at in by_launch.tolist()), run_first, run_last, int(stream.max()) + 1)
