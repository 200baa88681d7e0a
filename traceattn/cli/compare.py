"""`traceattn compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from traceattn.cli.output import GATE_FAILED, Output, tell, with_output
from traceattn.cli.reading import analysis_options, reading

STEP_MS = "--step-ms"


class _TakesManyTimes(click.Command):
    """click's options take a fixed number of values, so `--step-ms 1 2 3` is read as that option three times."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled_out: list[str] = []
        taken = None  # the times that the option has had so far; None outside it
        for argument in args:
            if taken is not None and _is_time(argument, taken):
                spelled_out += [STEP_MS, argument] if taken else [argument]
                taken += 1
            else:
                spelled_out.append(argument)
                taken = 0 if argument == STEP_MS else 1 if argument.startswith(f"{STEP_MS}=") else None
        return super().parse_args(ctx, spelled_out)


def _is_time(argument: str, taken: int) -> bool:
    """A run's folder may have a number for its name, but at least two times come before it."""
    try:
        float(argument)
    except ValueError:
        return False
    return taken < 2 or not Path(argument).exists()


def _runs(given: Sequence[str]) -> Sequence[str]:
    from traceattn.api.loading import is_shared_pair
    from traceattn.trace.locations import find_traces

    if len(given) > 1:
        return given
    if not is_shared_pair(both := find_traces(given[0])):
        raise click.UsageError("Give two traces or more, or an archive that `share` made of two.")
    return both


@click.command(cls=_TakesManyTimes)
@click.argument("given", metavar="BASE NEW [MORE]...", nargs=-1, required=True)
@click.option(
    STEP_MS, type=float, multiple=True, metavar="MS MS ...", help="Each run's step time without the profiler."
)
@click.option(
    "--fail-if-slower",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit 1 if a run is this much slower than BASE, beyond noise; exit 2 if that cannot be judged.",
)
@analysis_options
@with_output("-o", "--output")
def compare(
    given: tuple[str, ...],
    step_ms: tuple[float, ...],
    fail_if_slower: float | None,
    scheduler: str | None,
    output: Output,
    **settings: Any,
) -> int:
    """Say why the step changed from BASE to NEW, or did not. Rank three or more runs against BASE.

    Each run is what `report` takes, or a report saved as JSON.
    """
    with reading(given, scheduler) as (named, executor):
        from traceattn.api import comparison
        from traceattn.comparison.gates import GateFailedError

        runs = _runs(named)
        if step_ms and len(step_ms) != len(runs):
            raise click.UsageError(f"Give {STEP_MS} one time for each of the {len(runs)} runs, not {len(step_ms)}.")
        result = comparison.compare(*runs, step_ms=step_ms or None, executor=executor, **settings)
    output.write(result)
    if fail_if_slower is not None:
        try:
            tell(result.fail_if_slower(fail_if_slower))
        except GateFailedError as failure:
            tell(str(failure))
            return GATE_FAILED
    return 0
