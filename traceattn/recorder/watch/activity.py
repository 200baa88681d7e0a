"""Notices what a step holds besides training, and when in the step that began.

As in `extra_work`, a call counts if a step makes more of it than the usual step does. But these wrappers stay for the
whole run, so they leave out `Module.train`, which Trainer calls on every module in every step.
"""

import functools
import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from traceattn.recorder.extra_work import USUAL_SHARE
from traceattn.recorder.importing import after_import
from traceattn.recorder.patching import wrapped
from traceattn.trace.formats.watch import Mark

# The fields of `Mark` that say when each call was first made.
_EVAL, _NO_GRAD, _SAVE, _STATE_DICT, _EPOCH = "eval_at_s", "no_grad_at_s", "save_at_s", "state_dict_at_s", "epoch_at_s"
RECENT_STEPS = 10  # whose counts say what is usual

Function = Callable[..., Any]


class Activity:
    def __init__(self) -> None:
        self.data_wait_s = self.save_s = 0.0  # in the step that is running
        self._hooks = ExitStack()
        self._thread = threading.main_thread().ident
        self._is_on = False
        self._counts: dict[str, int] = {}
        self._first_s: dict[str, float] = {}
        self._recent: deque[dict[str, int]] = deque(maxlen=RECENT_STEPS)
        self._is_saving = False
        self._loader: dict[str, Any] = {}  # the fields of `Mark` for the loader that was begun last in this step
        self._new_iterator: int | None = None  # that loader's
        self._read_last: int | None = None

    def start(self) -> None:
        """Before anything is compiled, or a compiled function that makes one of these calls would be compiled again."""
        hooks: list[tuple[object, str, Callable[[Function], Function]]] = [
            (torch.nn.Module, "eval", self._noting(_EVAL, lambda module: getattr(module, "training", False))),
            (torch.nn.Module, "state_dict", self._noting(_STATE_DICT)),
            (torch.set_grad_enabled, "__init__", self._noting(_NO_GRAD, lambda _, mode: not mode)),
            (torch.inference_mode, "__enter__", self._noting(_NO_GRAD)),
            (torch, "save", functools.partial(self._timed_save, torch)),
            (DataLoader, "__iter__", self._timed_start),
            (_BaseDataLoaderIter, "__next__", self._timed_next),
        ]
        for hook in hooks:
            self._hooks.enter_context(wrapped(*hook))
        self._is_on = True
        after_import("safetensors.torch", self._wrap_safetensors)

    def stop(self) -> None:
        self._is_on = False
        self._hooks.close()

    def follow_this_thread(self) -> None:
        self._thread = threading.get_ident()

    def end_step(self, step: int, began_s: float, ended_s: float) -> Mark | None:
        """The step's mark, if it held anything unusual. The times are those of `perf_counter`."""
        counts = self._counts
        # A validation loader is begun too. But the batch that the step trains on is the one that was read last.
        if self._new_iterator is not None and self._new_iterator == self._read_last:
            counts[_EPOCH] = 1
        mark = None
        if not self._recent or counts != self._recent[0] or counts != self._recent[-1]:
            mark = self._mark(step, began_s, ended_s)
        self._recent.append(counts)
        self._counts = {}
        self.begin_step()
        return mark

    def begin_step(self) -> None:
        self._counts.clear()
        self.data_wait_s = self.save_s = 0.0
        self._new_iterator = None

    def _mark(self, step: int, began_s: float, ended_s: float) -> Mark | None:
        fields: dict[str, Any] = {
            sign: round(max(0.0, self._first_s[sign] - began_s), 6)
            for sign, count in self._counts.items()
            if count > self._usual(sign)
        }
        if not fields:
            return None
        loader = self._loader if _EPOCH in fields else {}
        return Mark(step, host_s=round(ended_s - began_s, 6), save_s=round(self.save_s, 6), **fields, **loader)

    def _usual(self, sign: str) -> int:
        counts = sorted(counts.get(sign, 0) for counts in self._recent)
        return counts[int(USUAL_SHARE * (len(counts) - 1))] if counts else 0

    def _is_followed(self) -> bool:
        return self._is_on and threading.get_ident() == self._thread

    def _note(self, sign: str) -> None:
        if sign in self._counts:
            self._counts[sign] += 1
        else:
            self._counts[sign], self._first_s[sign] = 1, perf_counter()

    def _noting(self, sign: str, applies: Callable[..., bool] | None = None) -> Callable[[Function], Function]:
        def wrap(original: Function) -> Function:
            @functools.wraps(original)
            def noting(*args: Any, **kwargs: Any) -> Any:
                # torch.compile would guard on the counts, and compile again whenever they rose.
                if not is_compiling() and self._is_followed() and (applies is None or applies(*args, **kwargs)):
                    self._note(sign)
                return original(*args, **kwargs)

            return noting

        return wrap

    def _wrap_safetensors(self) -> None:
        module = sys.modules["safetensors.torch"]
        if self._is_on and inspect.isfunction(vars(module).get("save_file")):
            self._hooks.enter_context(wrapped(module, "save_file", functools.partial(self._timed_save, module)))

    def _timed_save(self, module: Any, original: Function) -> Function:
        @functools.wraps(original)
        def save(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_saving or not self._is_followed():
                return original(*args, **kwargs)
            self._note(_SAVE)
            self._is_saving, began_s = True, perf_counter()
            try:
                return original(*args, **kwargs)
            finally:
                self._is_saving = False
                self.save_s += perf_counter() - began_s

        save.__module__ = module.__name__  # Pickle finds a function by this, when it is handed to another process.
        return save

    def _timed_start(self, original: Function) -> Function:
        @functools.wraps(original)
        def start(loader: Any) -> Any:
            if is_compiling() or not self._is_followed():
                return original(loader)
            began_s = perf_counter()
            iterator = original(loader)
            self._first_s[_EPOCH], self._new_iterator = began_s, id(iterator)
            self._loader = {
                "workers": int(getattr(loader, "num_workers", 0)),
                "persistent_workers": bool(getattr(loader, "persistent_workers", False)),
            }
            return iterator

        return start

    def _timed_next(self, original: Function) -> Function:
        @functools.wraps(original)
        def next_batch(iterator: Any) -> Any:
            if is_compiling() or not self._is_followed():
                return original(iterator)
            began_s = perf_counter()
            batch = original(iterator)
            ended_s, self._read_last = perf_counter(), id(iterator)
            self.data_wait_s += ended_s - began_s
            if self._read_last == self._new_iterator:
                self._loader.setdefault("loader_s", round(ended_s - self._first_s[_EPOCH], 6))
            return batch

        return next_batch
