"""Gives all runs the same weights and batches, whatever a fix does to the use of random numbers.

One seed is not enough. Another dropout kernel draws more or fewer numbers, and a loader's workers draw their own, so
all that follows would differ. So each model call, each batch and each shuffle has its own stream, for the whole run.
"""

import functools
import itertools
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import RandomSampler, WeightedRandomSampler
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from traceattn.recorder.device import gpus_in_use, is_capturing
from traceattn.recorder.ranks import rank

_NUMPY_FOR_BATCHES = numpy.random.MT19937()


def _seed_of(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)


@contextmanager
def _own_streams(generators: Sequence[torch.Generator], seed: int) -> Iterator[None]:
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def _own_host_streams(seed: int) -> Iterator[None]:
    # Copying numpy's state there and back would take 80 µs, so its whole generator is exchanged.
    python_state, numpy_generator = random.getstate(), get_bit_generator()
    set_bit_generator(_NUMPY_FOR_BATCHES)
    _seed_python_and_numpy(seed)
    try:
        with _own_streams([torch.default_generator], seed):
            yield
    finally:
        random.setstate(python_state)
        set_bit_generator(numpy_generator)


def _without_spare_normal(next_batch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """numpy draws normal values in pairs, and that exchange drops the spare one. So a run with workers drops it too."""

    @functools.wraps(next_batch)
    @torch._disable_dynamo  # A compiled step may read its own batch, and would compile the seeding too.
    def dropping(iterator: Any) -> Any:
        set_bit_generator(get_bit_generator())
        return next_batch(iterator)

    return dropping


def _with_own_start(begin: Callable[..., None]) -> Callable[..., None]:
    """An iterable dataset may shuffle in `__iter__`, before its first batch."""

    @functools.wraps(begin)
    def seeded(*args: Any, **kwargs: Any) -> None:
        worker = torch.utils.data.get_worker_info()
        with _own_host_streams(_seed_of("start", rank(), worker.id if worker else 0)):
            begin(*args, **kwargs)

    return seeded


class Seeding:
    def __init__(self) -> None:
        self.model_draws = False
        self._generators = [torch.default_generator]
        self._model_calls = itertools.count()
        self._samplers = itertools.count()
        # For scripts that set no seed. One that does overrides this.
        _seed_python_and_numpy(rank())
        torch.manual_seed(rank())
        for sampler in (RandomSampler, WeightedRandomSampler):
            sampler.__iter__ = self._with_own_generator(sampler.__iter__)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = self._with_own_stream(fetcher.fetch)
        fetch._IterableDatasetFetcher.__init__ = _with_own_start(fetch._IterableDatasetFetcher.__init__)
        _BaseDataLoaderIter.__next__ = _without_spare_normal(_BaseDataLoaderIter.__next__)

    @contextmanager
    def model_call(self, *, redraw: bool, may_wait: bool) -> Iterator[None]:
        """Unless it `may_wait`, it goes by the GPUs of earlier calls, and only sets their generators."""
        if is_capturing():
            yield  # A generator cannot be seeded while a CUDA graph is being captured.
            return
        if may_wait:
            self._generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus_in_use())]
        seed = _seed_of("model", torch.initial_seed(), next(self._model_calls), redraw)
        with _own_streams(self._generators, seed):
            before = self._states() if may_wait else None
            yield
            if before and not self.model_draws:
                self.model_draws = not all(map(torch.equal, before, self._states()))

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _with_own_generator(self, shuffle: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(shuffle)
        def seeded(sampler: Any) -> Any:
            if sampler.generator is None:
                seed = _seed_of("sampler", torch.initial_seed(), next(self._samplers))
                sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
            return shuffle(sampler)

        return seeded

    def _with_own_stream(self, fetch_batch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Forked workers inherit this, and so make the very batch that the main process would have made."""

        @functools.wraps(fetch_batch)
        def seeded(fetcher: Any, indices: Any) -> Any:
            if isinstance(fetcher, fetch._IterableDatasetFetcher):
                # Such a dataset has no indices. Its batches are told apart by their worker and their place.
                worker = torch.utils.data.get_worker_info()
                batch = (worker.id if worker else 0, next(vars(fetcher).setdefault("places", itertools.count())))
            else:
                batch = indices
            with _own_host_streams(_seed_of("batch", rank(), batch)):
                return fetch_batch(fetcher, indices)

        return seeded
