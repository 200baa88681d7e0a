"""What `try` runs inside each process of the script, from the moment that torch is imported.

The observers of losses, batches and masks know nothing of the fixes. They see what the script does, patched or not.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch

from traceattn.recorder.attribution.call_log import LOG, is_users
from traceattn.recorder.options import Phase
from traceattn.recorder.trial.batches import Batches
from traceattn.recorder.trial.contention import Contention
from traceattn.recorder.trial.heartbeat import Heartbeat
from traceattn.recorder.trial.losses import Losses
from traceattn.recorder.trial.mask_watch import MaskWatch
from traceattn.recorder.trial.models import Call, Models
from traceattn.recorder.trial.seeding import Seeding
from traceattn.trace.formats.trial import WATCHED_STEPS, Observed, Option, RunConfig


class TimingObserver:
    """For a repeat, which is only timed. It checks nothing, since the checks lengthen a step that the host limits."""

    def __init__(self, config_json: str) -> None:
        self._config = msgspec.json.decode(config_json, type=RunConfig)
        self._seeding = Seeding()
        self._contention = Contention()
        self._heartbeat: Heartbeat | None = None

    def on_step(self, phase: Phase) -> None:
        self._heartbeat = self._heartbeat or Heartbeat(Path(self._config.heartbeat_folder))
        self._heartbeat.beat()
        self._contention.on_step(phase)

    def result(self) -> str:
        return msgspec.json.encode(Observed(queued_share=self._contention.share)).decode()


class Observer(TimingObserver):
    """For the first run of a variant, by which its training is judged."""

    def __init__(self, config_json: str) -> None:
        super().__init__(config_json)
        self._losses = Losses()
        self._batches = Batches()
        self._masks = MaskWatch() if self._config.read_masks else None
        self._steps = 0
        self._models = Models(self._adopt)
        self._first_call_s: float | None = None
        self._watched_until_s: float | None = None
        self._trains = False
        self._options: list[Option] = []
        self._notice_options()
        self._notice_optimizers()
        self._start_watching()

    def on_step(self, phase: Phase) -> None:
        super().on_step(phase)
        self._steps += 1
        self._batches.on_step()
        self._losses.step += 1
        if self._masks:
            self._masks.on_step()
        if self._watching:
            self._watched_steps += 1
            self._watched_until_s = time.monotonic()
            # A short script's schedule can begin to time steps sooner.
            if self._watched_steps == WATCHED_STEPS or phase not in ("first", "skip"):
                self._watch(False)

    def result(self) -> str:
        began_s, ended_s = self._first_call_s, self._watched_until_s
        observed = Observed(
            losses=self._losses.losses(),
            outputs=self._losses.outputs(),
            model_draws=self._seeding.model_draws,
            epochs=self._batches.epochs(),
            masks=self._masks.calls() if self._masks else (),
            steps=self._steps,
            first_steps=self._watched_steps,
            first_steps_s=None if began_s is None or ended_s is None else ended_s - began_s,
            loss_steps=tuple(self._losses.steps),
            calls=LOG.calls(),
            options=tuple(dict.fromkeys(self._options)),
            files=_users_files(),
            queued_share=self._contention.share,
        )
        return msgspec.json.encode(observed).decode()

    def _start_watching(self) -> None:
        self._watched_steps = 0
        self._first_call_s = self._watched_until_s = None
        self._watch(True)

    def _watch(self, on: bool) -> None:
        self._watching = on
        self._models.search(on)

    def _notice_optimizers(self) -> None:
        construct = torch.optim.Optimizer.__init__

        @functools.wraps(construct)
        def noticed(*args: Any, **kwargs: Any) -> None:
            construct(*args, **kwargs)
            if not self._trains:
                self._trains = True
                if not self._losses.seen:  # Any steps so far were an evaluation before the training.
                    self._start_watching()

        torch.optim.Optimizer.__init__ = noticed

    def _notice_options(self) -> None:
        parse = argparse.ArgumentParser.parse_known_args

        @functools.wraps(parse)
        def noticed(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
            for action in parser._actions:
                takes_one_value = action.nargs in (None, "?")
                sets = True if isinstance(action, argparse.BooleanOptionalAction) else action.const
                if action.option_strings and (takes_one_value or (action.nargs == 0 and isinstance(sets, bool))):
                    self._options.append(
                        Option(action.dest, tuple(action.option_strings), None if takes_one_value else sets)
                    )
            return parse(parser, *args, **kwargs)

        argparse.ArgumentParser.parse_known_args = noticed  # type: ignore[method-assign, assignment]

    def _adopt(self, model: torch.nn.Module, call: Call) -> Call:
        self._first_call_s = self._first_call_s or time.monotonic()

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._masks:
                self._masks.on_model_call(model)
            if not self._watching and not self._trains:  # Only its first output counts.
                return call(*args, **kwargs)
            self._first_call_s = self._first_call_s or time.monotonic()
            redraw = self._config.redraw and (self._losses.seen or not self._trains)
            with self._seeding.model_call(redraw=redraw, may_wait=self._watching):
                output = call(*args, **kwargs)
            if not self._trains and not self._watched_steps:
                self._losses.keep_output(output)
            return output

        return watched


def _users_files() -> tuple[str, ...]:
    modules = [sys.modules["__main__"], *list(sys.modules.values())]
    paths = (vars(module).get("__file__") for module in modules if isinstance(module, ModuleType))
    files = [path for path in paths if isinstance(path, str) and Path(path).is_absolute()]
    return tuple(dict.fromkeys(filter(is_users, files)))
