"""Fingerprints every batch that a DataLoader hands to the script.

It reads a bounded sample of each batch, on the host and without torch's kernels, so its cost does not grow with the
batch.
"""

import functools
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from traceattn.trace.formats.trial import Epoch, Fingerprint

SAMPLED_VALUES = 512  # of each tensor; two different batches hardly ever agree in so many
MOST_LEAVES = 16  # tensors, numbers and texts of each batch
MOST_DEPTH = 5  # of containers in containers

_WEIGHTS = np.linspace(1, 2, SAMPLED_VALUES)  # so that the same values in another order have another sum
_SCATTER = np.random.default_rng(0).integers(1 << 62, size=SAMPLED_VALUES)
_EPOCH = "_traceattn_epoch"


@dataclass
class _Epoch:
    dataset: str
    first_step: int
    last_step: int
    batches: list[Fingerprint | None] = field(default_factory=list)


class Batches:
    def __init__(self) -> None:
        self._epochs: list[_Epoch] = []
        self._step = 0
        self._thread = threading.local()
        fetch = _BaseDataLoaderIter.__next__

        @functools.wraps(fetch)
        @torch._disable_dynamo  # A compiled step may read its own batch, and would compile the fingerprint too.
        def watched(iterator: Any) -> Any:
            # A loader inside a dataset is out of sight once that dataset runs in a worker, so it never counts.
            if getattr(self._thread, "is_fetching", False) or get_worker_info() is not None:
                return fetch(iterator)
            self._thread.is_fetching = True
            try:
                batch = fetch(iterator)
            finally:
                self._thread.is_fetching = False
            self._keep(iterator, batch)
            return batch

        _BaseDataLoaderIter.__next__ = watched

    def on_step(self) -> None:
        self._step += 1

    def epochs(self) -> tuple[Epoch, ...]:
        return tuple(
            Epoch(one.dataset, one.first_step, one.last_step - one.first_step + 1, tuple(one.batches))
            for one in self._epochs
        )

    def _keep(self, iterator: Any, batch: object) -> None:
        # Workers that persist keep their iterator from epoch to epoch.
        if iterator._num_yielded == 1 or _EPOCH not in vars(iterator):
            self._epochs.append(_Epoch(type(iterator._dataset).__name__, self._step, self._step))
            vars(iterator)[_EPOCH] = self._epochs[-1]
        epoch = vars(iterator)[_EPOCH]
        epoch.last_step = self._step
        epoch.batches.append(fingerprint(batch))


def fingerprint(batch: object) -> Fingerprint | None:
    """None if the batch holds nothing that can be read on the host."""
    leaves = list(islice(_leaves(batch, MOST_DEPTH), MOST_LEAVES))
    checksum, sums = 0, []
    for leaf in leaves:
        if isinstance(leaf, bytes):
            checksum = zlib.crc32(leaf, checksum)
            continue
        checksum = zlib.crc32(repr(leaf.shape).encode(), checksum)
        sample = leaf.flat[_sampled_places(leaf.size)]
        if sample.dtype.kind == "f":
            sums.append(_weighted_sums(sample))
        else:
            checksum = zlib.crc32(sample.tobytes(), checksum)
    return Fingerprint(checksum, tuple(sums)) if leaves else None


@functools.lru_cache(maxsize=1024)
def _sampled_places(size: int) -> np.ndarray:
    """Scattered, since even strides could land on the same column of every row, such as one of padding."""
    return np.arange(size) if size <= SAMPLED_VALUES else np.sort(_SCATTER % size)


def _weighted_sums(sample: np.ndarray) -> tuple[float, float]:
    weighted = np.where(np.isfinite(sample), sample, 0) * _WEIGHTS[: len(sample)]
    return float(weighted.sum()), float(np.abs(weighted).sum())


def _leaves(value: Any, depth: int) -> Iterator[np.ndarray | bytes]:
    if isinstance(value, torch.Tensor):
        if (values := _values_of(value)) is not None:
            yield values
    elif isinstance(value, np.ndarray | np.generic | float):
        if (array := np.asarray(value)).dtype.kind in "biufSU":
            yield array
    elif isinstance(value, bytes):
        yield value[:SAMPLED_VALUES]
    elif isinstance(value, str | int):
        yield str(value)[:SAMPLED_VALUES].encode(errors="replace")
    elif depth:
        for part in _parts(value):
            yield from _leaves(part, depth - 1)


def _parts(container: Any) -> Sequence[object]:
    if isinstance(container, Mapping):
        return list(container.values())
    if isinstance(container, list | tuple):
        # A long list of samples must leave room for what follows it.
        return container[:: 1 + 2 * len(container) // MOST_LEAVES]
    return list(getattr(container, "__dict__", {}).values())


def _values_of(tensor: torch.Tensor) -> np.ndarray | None:
    """A view. Reading a tensor on a GPU would make the step wait."""
    if not tensor.is_cpu:
        return None
    try:
        # numpy has no bf16, so its bits stand in.
        return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    except (TypeError, RuntimeError):  # sparse, nested, quantized or a wrapper
        return None
