"""What every process of a recorded script is asked to do. It travels to them in an environment variable."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from traceattn.recorder.options import Options, Phase

T = TypeVar("T")


def to_text(record: object) -> str:
    # The standard library's encoder, since msgspec's refuses a file name that is not valid UTF-8.
    return json.dumps(msgspec.to_builtins(record, enc_hook=str))


def from_text(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind, dec_hook=lambda _, name: Path(name))


FIRST_STEP = 1  # is over before the recorder knows of it
# Longer than most evaluations before training, and short enough to sit through once for a script that never trains.
OPTIMIZER_WAIT_S = 120.0


class Observer(Protocol):
    """Runs beside the recorder in each of the script's processes."""

    def on_step(self, phase: Phase) -> None:
        """A step of that phase has just ended. "first" comes again if the steps so far turn out not to be training."""

    def result(self) -> str:
        """Asked once, when the recording or the process is over. It comes back as `Status.observer_result`."""


@dataclass(frozen=True)
class Plan:
    folder: Path
    options: Options
    keep_running: bool = False  # the script is not ended when the recording is
    allow_writes: bool = False  # or else the scratch layer holds them back
    times_only: bool = False  # the recording ends after the timed steps, and leaves no trace
    quiet: bool = False  # no progress on the script's stderr
    # How long a script that looks as if it trains may only evaluate, before its module calls are taken as steps.
    optimizer_wait_s: float = OPTIMIZER_WAIT_S
    script_steps: int | None = None  # all that the script has, if that is known: the schedule is then fitted to them
    # "module:function". It is called with `observer_spec` straight after `import torch`, and gives a `Observer`.
    observer: str | None = None
    observer_spec: str = ""
