"""`no-data-wait`."""

import functools
import multiprocessing
import os
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from traceattn.processes import usable_cores
from traceattn.recorder.trial.fixes.application import Application

LEAST_WORKERS = 4  # Workers that wait for a disk need no core of their own.
PREFETCHED_BATCHES = 2  # torch's default


class LoaderWorkers(Application):
    """Changes each DataLoader when it is first read, since Lightning and accelerate rebuild those they are given.

    The workers are not made to persist. They would miss what the loop changes in the dataset between two epochs, and
    no short run can show that it never does.
    """

    obstacle = "the script reads no torch DataLoader, so its loading needs an edit"

    def __init__(self) -> None:
        iterate = DataLoader.__iter__

        @functools.wraps(iterate)
        def iterate_with_workers(loader: DataLoader) -> Any:
            # A loader inside another's worker may start no processes.
            if not multiprocessing.current_process().daemon:
                self._improve(loader)
            return iterate(loader)

        DataLoader.__iter__ = iterate_with_workers

    def _improve(self, loader: DataLoader) -> None:
        settings: dict[str, object] = {}
        if (workers := _workers_for(loader)) > loader.num_workers:
            settings["num_workers"] = workers
        if torch.cuda.is_available() and not loader.pin_memory:
            settings["pin_memory"] = True
        if not settings:
            self.obstacle = "the DataLoader has its workers and pinning already"
            return
        self.line = f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in settings.items())})"
        if isinstance(loader.dataset, IterableDataset):
            self.line += "  # for more workers, this iterable dataset must shard by worker"
        self.obstacle = "the steps read no batch from the DataLoader that was changed"
        if not loader.num_workers:
            settings["prefetch_factor"] = PREFETCHED_BATCHES
        vars(loader).update(settings)  # DataLoader refuses to have some of these assigned.
        if sys.platform == "linux" and loader.multiprocessing_context is None and "prefetch_factor" in settings:
            # A script that never had workers need not have a main guard, or a dataset that can be pickled.
            loader.multiprocessing_context = "fork"


def _workers_for(loader: DataLoader) -> int:
    if isinstance(loader.dataset, IterableDataset):
        return max(loader.num_workers, 1)  # Each further worker might yield the same data again.
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = (os.cpu_count() or 1) // (int(local_ranks) if local_ranks.isdecimal() else 1)
    return max(loader.num_workers, LEAST_WORKERS, min(usable_cores(), cores))
