"""`traceattn.record` and `traceattn.recording`."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, overload

from traceattn.errors import TraceError
from traceattn.recorder.destination import file_suffix
from traceattn.recorder.options import Options, OptionValues
from traceattn.recorder.requirements import require_torch

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from traceattn.api.report import Report
    from traceattn.recorder.block import BlockRecorder

Step = Callable[[], object]
Destination = str | os.PathLike[str]


def recording_options(given: OptionValues) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise TraceError(f"{unknown[0]} is no recording option. They are: {', '.join(known)}.")
    require_torch()
    return Options(**given)


def _load(paths: list[Path]) -> "Report":
    from traceattn.api.loading import load

    return load(paths)


@overload
def record(step: Step, path: Destination | None = None, **options: "Unpack[OptionValues]") -> "Report": ...
@overload
def record(
    step: Mapping[str, Step], path: Destination | None = None, **options: "Unpack[OptionValues]"
) -> "dict[str, Report]": ...
def record(
    step: Step | Mapping[str, Step], path: Destination | None = None, **options: "Unpack[OptionValues]"
) -> "Report | dict[str, Report]":
    """Time `step()` without the profiler, profile it, write the trace and return this rank's report.

    Args:
        step: Runs one training step. With a dict of them, all are timed before any is profiled.
        path: A file or a folder; variants get their name added. By default a temporary folder that lasts as long as
            the report.
        options: `skip`, `timed`, `wait`, `warmup`, `active`, `repeat`, `shapes`, `stacks`, `memory`, `overwrite`.
    """
    settings = recording_options(options)
    from traceattn.api.report import keep_alive
    from traceattn.recorder.recorder import record_steps

    scratch = None if path is not None else tempfile.TemporaryDirectory(prefix="traceattn-")
    target = Path(scratch.name if scratch else path or "")
    steps = step if isinstance(step, Mapping) else {"": step}
    paths = {name: _variant_path(target, name) if isinstance(step, Mapping) else target for name in steps}
    reports = {name: _load(files) for name, files in record_steps(steps, paths, settings).items()}
    for report in reports.values():
        keep_alive(report, scratch)
    if not isinstance(step, Mapping):
        return reports[""]
    from traceattn.api.comparison import Variants

    return Variants(reports)


def _variant_path(path: Path, name: str) -> Path:
    """`traces/flash/` for a folder, and `run.flash.json.gz` for a file."""
    safe = re.sub(r"[^\w=+-]", "_", str(name)) or "_"
    suffix = file_suffix(path)
    return path.with_name(f"{path.name[: suffix.start()]}.{safe}{suffix[0]}") if suffix else path / safe


class Recording:
    """What `with traceattn.recording(...)` gives."""

    def __init__(self, recorder: "BlockRecorder") -> None:
        self._recorder = recorder

    def step(self) -> None:
        """Marks the end of a step. Without these calls, the steps are found as `traceattn record` finds them."""
        self._recorder.step()

    @property
    def done(self) -> bool:
        return self._recorder.done

    @property
    def paths(self) -> list[Path]:
        """The traces that this rank has written."""
        return self._recorder.paths

    @cached_property
    def report(self) -> "Report":
        if not self.done or not self.paths:
            raise TraceError("there is no report yet. Ask for it once `done` is true, or after the `with` block.")
        return _load(self.paths)


def recording(path: Destination = "traces", **options: "Unpack[OptionValues]") -> AbstractContextManager[Recording]:
    """Record the loop in a `with` block, such as `trainer.train()`. The options are `record`'s.

    The steps are found as `traceattn record` finds them, unless the loop calls `step()` on the result after each.
    """
    return recording_of(sys._getframe(1).f_code, path, options)  # noqa: SLF001


@contextmanager
def recording_of(code: CodeType, path: Destination, options: OptionValues) -> Iterator[Recording]:
    """`code` is that which holds the block."""
    settings = recording_options(options)
    from traceattn.recorder.block import BlockRecorder

    with BlockRecorder(Path(path), settings, code) as recorder:
        yield Recording(recorder)
