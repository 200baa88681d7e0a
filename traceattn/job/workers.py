"""Analysing many ranks in parallel. Each worker returns only figures and a plan of the step."""

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from traceattn import processes
from traceattn.errors import TraceError
from traceattn.job.members import Member, members_of
from traceattn.job.ranks import group_by_rank, without_front_ends
from traceattn.replay.settings import Settings
from traceattn.timeline.partition import split_trace
from traceattn.trace.locations import absolute, file_name
from traceattn.trace.reader import read_trace
from traceattn.trace.source import Progress

FILES_TO_TRY = 32  # from all over a large job. If none of them is usable, the rest are not waited for
# Even the smallest file takes about 15 ms to analyse, so that thousands of scraps would take minutes. Chosen: one
# transformer layer's training step has more events.
MOST_TINY_FILES, TINY_EVENTS = 256, 200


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
            if len(outcomes) == len(spread):
                if not (tried := _members(spread, outcomes)):
                    break
                _refuse_early(tried, len(locations))
    return _members(locations, outcomes), [why for why in map(outcomes.get, locations) if isinstance(why, str)]


def _members(locations: Sequence[str], outcomes: dict[str, list[Member] | str]) -> list[Member]:
    found = ((location, outcomes.get(location)) for location in locations)
    return [replace(one, location=location) for location, own in found if isinstance(own, list) for one in own]


def _refuse_early(tried: Sequence[Member], files: int) -> None:
    """What the first few files already show need not wait for the others."""
    if files > FILES_TO_TRY:
        group_by_rank(without_front_ends(tried)[0])  # refuses separate runs
    if files > MOST_TINY_FILES and all(member.events < TINY_EVENTS for member in tried):
        raise TraceError(
            f"{tried[0].location} is one of {files:,} traces, and all that were tried hold under {TINY_EVENTS} events, "
            f"too few for a step of a job of that size. Name one trace, or at most {MOST_TINY_FILES}."
        )


def _result(future: Any) -> list[Member] | str:
    try:
        return future.result()
    except BrokenExecutor as error:
        raise TraceError(
            "a worker died, probably for lack of memory. Load fewer ranks at once with executor=, or one rank."
        ) from error
