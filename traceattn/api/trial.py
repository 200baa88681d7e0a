"""`traceattn.trial`."""

import math
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from traceattn.api.recording import recording_options
from traceattn.api.result import Result, data_frame
from traceattn.api.trial_runs import Starts
from traceattn.errors import TraceError
from traceattn.files import atomic_write
from traceattn.quantities import counted, ms, printable
from traceattn.recorder.options import OptionValues, Progress, silent
from traceattn.recorder.script.commands import script_command
from traceattn.recorder.script.plan import Plan
from traceattn.render.document import Document
from traceattn.render.trial import trial_document
from traceattn.report.tables import struct_table
from traceattn.trace.formats.trial import DEFAULT_MINUTES
from traceattn.trials.planning import Planner, parse_fixes
from traceattn.trials.records import TrialRow, TrialSummary
from traceattn.trials.search import Search
from traceattn.trials.summarising import summarise_trials
from traceattn.trials.variants import Variant

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import Unpack

PATCH_NAME = "fix.patch"
_RATIOS = ("speedup", "one_off_s", "loss_drift", "loss_tolerance")


class Trial(Result):
    """Get one from `traceattn.trial`."""

    def __init__(self, summary: TrialSummary, scratch: object = None) -> None:
        self._summary: TrialSummary = summary
        self._scratch = scratch  # keeps temporary traces for as long as the result lives

    @property
    def lines(self) -> tuple[str, ...]:
        """The lines that the patch adds; empty if nothing was faster."""
        return self._summary.lines

    @property
    def patch(self) -> str | None:
        """The unified diff that was measured and proved faster."""
        return self._summary.patch

    @property
    def command(self) -> str | None:
        """To run in place of your own, where a fix changes a setting that comes from the command line."""
        return self._summary.command

    @property
    def stopped(self) -> str | None:
        """Why some fixes were left untried: `interrupted`, `terminated` or `out-of-time`."""
        return self._summary.stopped

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """A row for each variant of the script."""
        return data_frame(struct_table(self._summary.trials, TrialRow)).astype(dict.fromkeys(_RATIOS, float))

    def plot(self) -> Any:
        """The measured and predicted steps, as a plotly figure."""
        from traceattn.render.figures.trial import trial_figure

        return trial_figure(self._summary)

    def _document(self) -> Document:
        return trial_document(self._summary)

    def _figures(self) -> list[Any]:
        return [self.plot()]


def _to_stderr(text: str) -> None:
    print(f"traceattn: {printable(text)}", file=sys.stderr, flush=True)


def trial(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    fix: str | Iterable[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    module: bool = False,
    allow_writes: bool = False,
    minutes: float = DEFAULT_MINUTES,
    hang_after_s: float | None = None,
    progress: Progress | None = _to_stderr,
    **options: "Unpack[OptionValues]",
) -> Trial:
    """Measure fixes as patches to a script, keep those that gain, and prove the result. No file changes.

    Ctrl-C returns the rows that were finished.

    Args:
        script, args: A Python file, or a launcher such as `torchrun`, and its arguments.
        fix: The fixes to try, by default those that the report advises. `bf16+cudnn` tries two together.
        path: The folder for the traces and `fix.patch`. By default a temporary one that lasts as long as the result.
        module: `script` is a module's name, as for `python -m`.
        allow_writes: Let the script change files and reach trackers, at every start. By default that is held back.
        minutes: The most that all the runs may take together.
        hang_after_s: A run that finishes no step for so long has hung. By default this follows the baseline.
        progress: Is given each line of progress. None is silent.
        options: Those of `record`, such as `timed` and `overwrite`.

    Raises:
        TraceError: The input is unusable, or the script fails with no fix applied.
    """
    settings = recording_options(options)
    if not isinstance(script, str | os.PathLike) or isinstance(args, str) or not isinstance(args, Sequence):
        raise TraceError(
            'Give the script\'s path and a list of its arguments, as in trial("train.py", ["--batch", 8]).'
        )
    for name, value in (("The number of minutes", minutes), ("The time for a hang", hang_after_s)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise TraceError(f"{name} must be a positive number, not {value!r}.")
    if not settings.timed:
        raise TraceError("Fixes are judged by steps that are timed without the profiler, so --timed cannot be 0.")
    chosen = None if fix is None else parse_fixes(fix)
    command = script_command(os.fspath(script), [str(arg) for arg in args], module=module)
    scratch = tempfile.TemporaryDirectory(prefix="traceattn-") if path is None else None
    folder = Path(scratch.name if scratch else path or ".").expanduser()
    if not settings.overwrite and (
        earlier := next(chain(folder.glob("*/rank*.json.gz"), folder.glob(PATCH_NAME)), None)
    ):
        raise TraceError(
            f"{earlier}: already exists. Choose another folder, or replace it with --force (overwrite=True)."
        )
    # The launcher's name alone would not say what ran.
    name = next((Path(word).name for word in command[1:] if word.endswith(".py")), Path(script).name)
    say = progress or silent
    starts = Starts(Plan(folder, settings, allow_writes=allow_writes), minutes, hang_after_s, say)
    say(
        "The script will be started twice as it is, at least once for each fix, and at least four times to prove a "
        f"patch, for at most {counted(minutes, 'minute')} in all."
    )
    try:
        base = starts.baseline(Variant(tuple(command)))
        _remove_earlier_patch(folder)
        say(f"baseline: {ms(base.step_ms)} a step")
        search = Search(base, Planner(base, command), starts)
        search.run(chosen)
    except TraceError as error:
        error.scratch = scratch  # type: ignore[attr-defined]  # Its message may point to a log in there.
        raise
    finally:
        if starts.held_back:
            say(starts.held_back.sentence())
    summary = summarise_trials(name, search, starts.count)
    if summary.patch and path is not None:
        try:
            summary = msgspec.structs.replace(summary, apply=_write_patch(search.best.variant, folder / PATCH_NAME))
        except TraceError as error:  # The runs took minutes, and the result has the patch too.
            say(str(error))
    return Trial(summary, scratch)


def _remove_earlier_patch(folder: Path) -> None:
    """One is there only if it may be replaced. Left in place, it would pass for this trial's."""
    with suppress(OSError):
        (folder / PATCH_NAME).unlink()


def _write_patch(variant: Variant, path: Path) -> str:
    """Returns the command that applies it."""
    with atomic_write(path) as file:
        file.write(variant.diff())
    if variant.root == Path.cwd().resolve():
        return shlex.join(["git", "apply", str(path)])
    return shlex.join(["git", "-C", os.path.relpath(variant.root), "apply", str(path.absolute())])
