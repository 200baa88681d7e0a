"""This process's place in a distributed job, and agreement with the other ranks."""

import itertools
import json
import os
import sys
import time
from typing import Any, TypeVar

T = TypeVar("T")

# The first wait finds out whether the other ranks are recording at all, so it is short.
FIRST_WAIT_S = 20.0
LATER_WAIT_S = 300.0

_last_seen: tuple[int, int] | None = None
_recordings = itertools.count()


def process_group() -> Any:
    """`torch.distributed` if a process group is up, else None. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def _place() -> tuple[int, int]:
    global _last_seen
    if dist := process_group():
        _last_seen = dist.get_rank(), dist.get_world_size()
    if _last_seen:
        return _last_seen
    given_rank, given_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(given_rank), int(given_size)) if given_rank.isdecimal() and given_size.isdecimal() else (0, 1)


def rank() -> int:
    """This process's rank: also before its process group exists (under torchrun), and after it is gone."""
    return _place()[0]


def world_size() -> int:
    return _place()[1]


class Peers:
    """Keeps the ranks on one schedule, so that none is timed while another is profiled.

    It talks through the process group's key-value store. A collective would disturb the order of the job's own,
    and would hang if only some ranks record. Here a rank that gets no answer carries on alone.
    """

    def __init__(self) -> None:
        # torchrun's store outlives a restart of the workers.
        self._prefix = f"traceattn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_recordings)}"
        self._votes = 0
        self._alone = False

    def gather(self, value: T) -> list[T]:
        """Wait until every rank has given a value that JSON can hold, and return them all, in no order."""
        dist = process_group()
        if self._alone or dist is None or dist.get_world_size() == 1:
            return [value]
        key = f"{self._prefix}/{self._votes}"
        deadline = time.monotonic() + (LATER_WAIT_S if self._votes else FIRST_WAIT_S)
        self._votes += 1
        try:
            store = dist.distributed_c10d._get_default_store()
            store.append(f"{key}/values", json.dumps(value) + "\n")
            arrived = store.add(f"{key}/arrived", 1)
            while arrived < dist.get_world_size() and time.monotonic() < deadline:
                time.sleep(0.001)
                arrived = store.add(f"{key}/arrived", 0)
            if arrived >= dist.get_world_size():
                return [json.loads(line) for line in store.get(f"{key}/values").splitlines()]
        except RuntimeError:
            pass  # The rank that hosts the store has gone.
        self._alone = True
        return [value]

    def any(self, flag: bool) -> bool:
        """Wait until every rank has asked, and say whether any of them passed True."""
        return any(self.gather(flag))

    def meet(self) -> None:
        self.any(False)
