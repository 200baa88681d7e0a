"""Notices the steps of a loop that hold more than training: an evaluation, a checkpoint, a new prompt.

It counts a few telling calls in each step, such as `model.eval()`. A step has extra work if it made more of them than
the usual step does. So a teacher model that runs under `no_grad` in every step is part of the step.
"""

import functools
import inspect
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling

from traceattn.recorder.attribution.script_calls import count_step
from traceattn.recorder.patching import wrapped
from traceattn.recorder.ranks import Peers
from traceattn.trace.formats.recording import LeftOut

EVAL_MODE, SAVE, STATE_DICT, NO_GRAD = "eval", "save", "state_dict", "no_grad"
PREFILL, DECODE = "prefill", "decode"  # seen by whoever follows the calls of a model

_listeners: list[Callable[[str], None]] = []
_is_wrapped = False


@contextmanager
def listening_for_signs(listener: Callable[[str], None]) -> Iterator[None]:
    with signs_wrapped():
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners.remove(listener)


@contextmanager
def signs_wrapped() -> Iterator[None]:
    """Best entered before anything is compiled: a compiled function that calls `eval()` would be compiled again."""
    global _is_wrapped
    if _is_wrapped:
        yield
        return
    signs: list[tuple[object, str, str, Callable[..., bool]]] = [
        (torch.nn.Module, "train", EVAL_MODE, _leaves_training),
        (torch.nn.Module, "state_dict", STATE_DICT, _always),
        (torch, "save", SAVE, _always),
        # no_grad goes through this. Its own methods must stay as they are, since TorchScript compiles them.
        (torch.set_grad_enabled, "__init__", NO_GRAD, _switches_off),
        (torch.inference_mode, "__enter__", NO_GRAD, _always),
    ]
    with ExitStack() as stack:
        for owner, name, sign, applies in signs:
            stack.enter_context(wrapped(owner, name, functools.partial(_telling, owner, sign, applies)))
        _is_wrapped = True
        try:
            yield
        finally:
            _is_wrapped = False


def _telling(owner: object, sign: str, applies: Callable[..., bool], original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def telling(*args: Any, **kwargs: Any) -> Any:
        # torch.compile would guard on what the listeners count, and compile again whenever it rose.
        if not is_compiling() and _listeners and applies(*args, **kwargs):
            for listener in _listeners:
                listener(sign)
        return original(*args, **kwargs)

    if inspect.ismodule(owner):
        telling.__module__ = owner.__name__  # Pickle finds a function by this, when it is handed to another process.
    return telling


def _always(*_: object, **__: object) -> bool:
    return True


def _leaves_training(module: torch.nn.Module, mode: bool = True) -> bool:
    return not mode and getattr(module, "training", False)


def _switches_off(_: object, mode: bool) -> bool:
    return not mode


# Each sign and the work that it stands for, the most telling first.
_WORK = {PREFILL: "prefill", EVAL_MODE: "evaluation", SAVE: "checkpoint", STATE_DICT: "checkpoint", NO_GRAD: "no-grad"}
# Logging and weight averaging make these calls too, so they count only in a step that is clearly longer.
_WEAK_SIGNS = (STATE_DICT, NO_GRAD)
CLEARLY_LONGER = 1.25
# The usual count is the lowest that this share of the steps have. It is under half, for work in every other step.
USUAL_SHARE = 0.4


class ExtraWork:
    def __init__(self, peers: Peers) -> None:
        self.on_evaluation: Callable[[], None] | None = None  # as one begins that the usual step does not have
        self._peers = peers
        self._thread: int | None = None
        self._counts: Counter[str] = Counter()  # in the step that is running
        self._history: list[Counter[str]] = []
        self._left_out: dict[int, tuple[str, float | None]] = {}  # by step: the work, and the ms that it added

    @property
    def steps_run(self) -> int:
        return len(self._history)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with listening_for_signs(self.note):
            yield

    def note(self, sign: str) -> None:
        if threading.get_ident() == self._thread:
            self._counts[sign] += 1
            if sign == EVAL_MODE and self.on_evaluation and self._is_unusual(self._counts, sign):
                self.on_evaluation()

    def begin_step(self) -> None:
        """What the recorder itself has done since the last step is no sign of anything."""
        self._counts.clear()

    def end_step(self) -> None:
        count_step()
        self._history.append(self._counts)
        self._counts = Counter()

    def in_steps(self, first: int, step_ms: Sequence[float]) -> list[str | None]:
        """The extra work that this rank saw in each of the steps from `first` on, which took `step_ms`."""
        steps = self._history[first : first + len(step_ms)]
        signs = [next((sign for sign in _WORK if self._is_unusual(counts, sign)), None) for counts in steps]
        plain_ms = [ms for ms, sign in zip(step_ms, signs, strict=True) if sign is None]
        long_ms = CLEARLY_LONGER * statistics.median(plain_ms) if plain_ms else 0.0
        return [
            None if sign is None or (sign in _WEAK_SIGNS and ms < long_ms) else _WORK[sign]
            for ms, sign in zip(step_ms, signs, strict=True)
        ]

    def in_any_rank(self, first: int, step_ms: Sequence[float]) -> list[str | None]:
        """As `in_steps`, for the job: often rank 0 alone evaluates or saves, and the others wait for it."""
        own = self.in_steps(first, step_ms)
        ranks = [works for works in self._peers.gather(own) if len(works) == len(own)]
        return [next((work for work in _WORK.values() if work in works), None) for works in zip(*ranks, strict=True)]

    def leave_out(self, first: int, works: Sequence[str | None], step_ms: Sequence[float] | None = None) -> None:
        """Remember which steps count in no figure. `step_ms` are their true times, if those are known."""
        plain_ms = [ms for ms, work in zip(step_ms, works, strict=True) if work is None] if step_ms else []
        for offset, work in enumerate(works):
            if work:
                extra_ms = max(0.0, step_ms[offset] - statistics.fmean(plain_ms)) if step_ms and plain_ms else None
                self._left_out[first + offset] = work, extra_ms

    def best_start(self, warmup: int, active: int) -> tuple[int, int]:
        """How many steps to wait so that the profile falls between two rounds of extra work, and how many it holds."""
        if len(self._left_out) < 2:
            return 0, active
        before_last, last = sorted(self._left_out)[-2:]
        period = last - before_last
        if period == 1:
            return 0, active
        hoped = min(active, period - 1)
        since = (self.steps_run + warmup - last) % period  # of the first profiled step; 0 is one with extra work
        return (0 if 1 <= since <= period - hoped else (1 - since) % period), hoped

    def left_out(self) -> tuple[LeftOut, ...]:
        extras_ms: dict[str, list[float | None]] = defaultdict(list)
        for work, extra_ms in self._left_out.values():
            extras_ms[work].append(extra_ms)
        return tuple(LeftOut(work, len(each), _mean_of_known(each)) for work, each in extras_ms.items())

    def in_every_step(self) -> tuple[str, ...]:
        return tuple(_WORK[sign] for sign in (EVAL_MODE, SAVE) if self._usual(sign))

    def generation(self, steps: range) -> str | None:
        """Which part of generating text those steps hold."""
        parts = [part for part in (PREFILL, DECODE) if any(self._history[step][part] for step in steps)]
        return "both" if len(parts) > 1 else next(iter(parts), None)

    def _usual(self, sign: str) -> int | None:
        """None if the count varies so much that it says nothing."""
        steps_with = Counter(counts[sign] for counts in self._history)
        return min((n for n, steps in steps_with.items() if steps >= USUAL_SHARE * self.steps_run), default=None)

    def _is_unusual(self, counts: Counter[str], sign: str) -> bool:
        return counts[sign] > 0 and (usual := self._usual(sign)) is not None and counts[sign] > usual


def _mean_of_known(times_ms: list[float | None]) -> float | None:
    known_ms = [ms for ms in times_ms if ms is not None]
    return round(statistics.fmean(known_ms), 6) if known_ms else None
