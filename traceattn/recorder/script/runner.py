"""Runs a training script or its launcher, unedited, and records the steps of every process that it starts."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from traceattn.errors import TraceError
from traceattn.files import scratch_folder
from traceattn.recorder.destination import Delivery, Destination, absolute
from traceattn.recorder.options import Progress, silent
from traceattn.recorder.ranks import rank, world_size
from traceattn.recorder.requirements import read_failure
from traceattn.recorder.scratch.layout import ALLOW_HINT
from traceattn.recorder.scratch.writes import HeldBack
from traceattn.recorder.script.entering import PLAN_VARIABLE, STATUS_FOLDER_VARIABLE
from traceattn.recorder.script.plan import Plan, to_text
from traceattn.recorder.script.shortfalls import SECOND_START_FAILED, second_plan, why_nothing
from traceattn.recorder.script.status import Status, read_statuses
from traceattn.recorder.script.supervising import Stopped, Supervisor
from traceattn.recorder.signals import stops_deferred

STARTUP_FOLDER = Path(__file__).absolute().parent / "startup"


@dataclass(frozen=True)
class Outcome:
    paths: list[Path]  # the traces of all the ranks that the command started
    exit_code: int  # the script's own; 0 if we ended it
    problem: str | None  # why nothing was recorded, or why the recording stopped short
    stopped: Stopped | None  # why the command was not left to end by itself
    statuses: list[Status]  # of the processes that took steps or made an optimizer, by rank
    plan: Plan  # as it was finally carried out
    wall_s: float  # of the last start
    held_back: HeldBack | None = None  # None if the script's writes were allowed


def run_recorded(
    command: Sequence[str],
    plan: Plan,
    *,
    timeout_s: float | None = None,
    give_up: Callable[[], bool] | None = None,
    environment: Mapping[str, str] | None = None,
    own_folders: Sequence[Path] = (),
    log: Path | None = None,
    stdout: IO[str] | None = None,
    may_restart: bool = True,
    progress: Progress | None = None,
) -> Outcome:
    """Run `command` with the recorder in each of its Python processes. Ctrl-C and SIGTERM stop it, and raise nothing.

    Args:
        timeout_s: For the whole of it. `give_up` is asked a few times a second, and counts as a timeout too.
        environment: Variables to add to ours.
        own_folders: Temporary folders of ours that the script's processes write to.
        log: Takes the command's output, which otherwise passes through (to `stdout`, if that is given).
        may_restart: How many steps a script has, and whether it ever trains, shows only once it has ended. If that
            left nothing recorded, it is started once more, with a plan that fits.
    """
    deadline_s = None if timeout_s is None else time.monotonic() + timeout_s

    def is_overdue() -> bool:
        return (deadline_s is not None and time.monotonic() > deadline_s) or (give_up is not None and give_up())

    def start(plan: Plan) -> Outcome:
        with scratch_folder() as status_folder:
            supervisor = Supervisor(status_folder, keep_running=plan.keep_running, log=log, stdout=stdout)
            variables = _environment(str(status_folder), environment or {})
            if plan.allow_writes:
                return _run(command, variables, plan, supervisor, is_overdue)
            return _run_held_back(command, variables, plan, supervisor, is_overdue, own_folders)

    plan = replace(plan, folder=absolute(plan.folder))
    destination = Destination(plan.folder, plan.options)
    destination.check()
    began_s = time.time()
    outcome = start(plan)
    ended_well = not outcome.exit_code and not outcome.stopped
    if may_restart and ended_well and (second := second_plan(plan, outcome.statuses)):
        (progress or silent)(second.reason)
        outcome = _after_second_start(outcome, start(second.plan))
    if outcome.exit_code or outcome.stopped:
        destination.remove_stale_locks()
    # Under `torchrun -m traceattn record`, the other ranks have a traceattn of their own.
    if outcome.paths and not outcome.stopped and rank() == 0 and world_size() > 1:
        destination.wait_for_ranks(began_s)
    return outcome


def _run(
    command: Sequence[str],
    variables: Mapping[str, str],
    plan: Plan,
    supervisor: Supervisor,
    is_overdue: Callable[[], bool],
) -> Outcome:
    started_s = time.monotonic()
    exit_code = supervisor.run(command, {**variables, PLAN_VARIABLE: to_text(plan)}, is_overdue)
    statuses = read_statuses(supervisor.status_folder)
    outcome = _outcome(plan, statuses, exit_code, supervisor, time.monotonic() - started_s)
    if not outcome.paths and (failure := read_failure(supervisor.status_folder)):
        raise TraceError(failure)
    return outcome


def _run_held_back(
    command: Sequence[str],
    variables: Mapping[str, str],
    plan: Plan,
    supervisor: Supervisor,
    is_overdue: Callable[[], bool],
    own_folders: Sequence[Path],
) -> Outcome:
    """The output folder may hold the user's files too, so the script records elsewhere, and we move the traces."""
    if sys.platform == "win32":
        raise TraceError(f"A script's writes cannot be held back on Windows. {ALLOW_HINT}.")
    from traceattn.recorder.scratch.holding import holding_writes

    with ExitStack() as stack:
        delivery = stack.enter_context(Delivery(plan.folder, plan.options))
        own_folders = [supervisor.status_folder, *own_folders]
        scratch = stack.enter_context(holding_writes(command, variables, delivery.folder, own_folders))
        staged = scratch.new_folder() / plan.folder.name

        def claim_and_check() -> bool:
            for status in read_statuses(supervisor.status_folder):
                if status.recording:
                    delivery.claim(status.rank, status.world_size)
            return is_overdue()

        outcome = _run(scratch.command, scratch.environment, replace(plan, folder=staged), supervisor, claim_and_check)
        with stops_deferred():
            claim_and_check()
            delivery.deliver(staged)
        paths = [delivery.folder / path.name for path in outcome.paths]
        return replace(outcome, paths=paths, plan=plan, held_back=scratch.held_back())


def _after_second_start(first: Outcome, second: Outcome) -> Outcome:
    """The script ran well when the user started it, so a failure of the start that we added is not its own."""
    if second.paths or second.stopped or any(status.problem for status in second.statuses):
        return second
    return replace(first, problem=f"{first.problem} {SECOND_START_FAILED}", plan=second.plan)


def _environment(status_folder: str, added: Mapping[str, str]) -> dict[str, str]:
    environment = {**os.environ, **added, STATUS_FOLDER_VARIABLE: status_folder}
    search_path = [str(STARTUP_FOLDER), environment.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}


def _outcome(plan: Plan, followed: list[Status], exit_code: int, supervisor: Supervisor, wall_s: float) -> Outcome:
    statuses = [status for status in followed if status.recording or status.has_optimizer or status.module_steps]
    paths = [path for status in statuses for path in status.paths]
    problem = next((status.problem for status in statuses if status.problem), None)
    if not paths and not problem and not any(status.step_ms for status in statuses):
        problem = why_nothing(plan, followed, was_cut_short=bool(exit_code or supervisor.stopped))
    return Outcome(paths, exit_code, problem, supervisor.stopped, statuses, plan, wall_s)
