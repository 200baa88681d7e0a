"""Analysing many ranks in parallel. Each worker returns only figures and a plan of the step."""

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from traceattn import processes
from traceattn.errors import TraceError
from traceattn.job.members import Member, members_of
from traceattn.replay.settings import Settings
from traceattn.timeline.partition import split_trace
from traceattn.trace.locations import absolute, file_name
from traceattn.trace.reader import read_trace
from traceattn.trace.source import Progress

FILES_TO_TRY = 32  # from all over a large job. If none of them is usable, the rest are not waited for


def summarise_file(location: str, settings: Settings) -> list[Member] | str:
    """The file's ranks, or why it is unusable."""
    try:
        return members_of(location, split_trace(read_trace(location)), settings)
    except TraceError as error:
        return f"{file_name(location)}: {str(error).removeprefix(location + ': ')}"


def summarise_files(
    locations: Sequence[str], settings: Settings, executor: Any, progress: Progress | None
) -> tuple[list[Member], list[str]]:
    """The members of the files, and a message for each file that is unusable."""
    spread = locations[:: max(1, len(locations) // FILES_TO_TRY)]
    outcomes: dict[str, list[Member] | str] = {}
    with ExitStack() as stack:
        executor = executor or stack.enter_context(
            processes.local_workers(min(len(locations), processes.usable_cores()))
        )
        # The workers of a cluster have working directories of their own.
        in_turn = dict.fromkeys([*spread, *locations])
        futures = {location: executor.submit(summarise_file, absolute(location), settings) for location in in_turn}
        for location, future in futures.items():
            outcomes[location] = _result(future)
            if progress:
                progress("Analysing ranks", len(outcomes), len(futures))
            if len(outcomes) == len(spread) and all(isinstance(outcome, str) for outcome in outcomes.values()):
                break
    in_order = [(location, outcomes[location]) for location in locations if location in outcomes]
    members = [replace(one, location=at) for at, found in in_order if not isinstance(found, str) for one in found]
    return members, [why for _, why in in_order if isinstance(why, str)]


def _result(future: Any) -> list[Member] | str:
    try:
        return future.result()
    except BrokenExecutor as error:
        raise TraceError(
            "a worker died, probably for lack of memory. Load fewer ranks at once with executor=, or one rank."
        ) from error
