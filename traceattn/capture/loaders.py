"""Watches DataLoaders during unprofiled steps.

A trace can hide a slow loader: its workers catch up while the profiler starts, and while it slows the host.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from traceattn.capture.patching import wrapped


class LoaderWatch:
    def __init__(self) -> None:
        self.waited_ns = 0  # by this thread, in all `next(loader)` calls so far
        self.has_workers = False
        self.reads_iterable: bool | None = None  # an IterableDataset; None until a loader is read
        self._latest: Callable[[], Any] = lambda: None  # weak, so that its workers still end with the epoch

    def watching(self) -> AbstractContextManager[None]:
        return wrapped(_BaseDataLoaderIter, "__next__", self._timed)

    def batches_ready(self) -> int:
        """How many batches the workers of the loader last used have in stock."""
        iterator = self._latest()
        try:
            # An entry grows to two items when its batch has arrived out of turn.
            early = sum(len(task) == 2 for task in iterator._task_info.values())
            return early + iterator._data_queue.qsize()
        except (AttributeError, NotImplementedError, OSError):  # no workers, or macOS, which has no qsize
            return 0

    def _timed(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        thread = threading.get_ident()

        def timed_next(iterator: Any) -> Any:
            if threading.get_ident() != thread:
                return original(iterator)
            start_ns = time.perf_counter_ns()
            try:
                return original(iterator)
            finally:
                self.waited_ns += time.perf_counter_ns() - start_ns
                self.has_workers |= iterator._num_workers > 0
                self.reads_iterable = self.reads_iterable or iterator._dataset_kind == _DatasetKind.Iterable
                self._latest = weakref.ref(iterator)

        return timed_next
