"""What to do, and what to say, when a script has ended and nothing is recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from traceattn.recorder.schedule import FEWEST_STEPS, too_few_steps
from traceattn.recorder.script.plan import FIRST_STEP, Plan
from traceattn.recorder.script.status import Status

_MODULE_CALLS = "To take calls of the model as steps, of which there must be two or more, give --optimizer-wait 0."
SECOND_START_FAILED = (
    "Started a second time, the script did not take the same steps. It may resume from files that it wrote, refuse to "
    "replace them, or have used up its input."
)
_OWN_LOOP = "Mark the steps yourself, with traceattn.recording()."


@dataclass(frozen=True)
class SecondStart:
    plan: Plan
    reason: str


def second_plan(plan: Plan, statuses: Sequence[Status]) -> SecondStart | None:
    """A plan under which a script that ended by itself would be recorded, if there is one."""
    # With keep_running the run is the user's real one, whose results a second could repeat or replace.
    if plan.keep_running or any(status.paths or status.problem for status in statuses):
        return None
    stepping = [status for status in statuses if status.recording]
    counts = [status.steps for status in stepping]
    only_evaluated = not stepping
    if only_evaluated:
        stepping = [status for status in statuses if status.module_steps]
        counts = [status.module_steps for status in stepping]
    # Ranks that someone else started cannot be relied on to start again with ours.
    if not stepping or len(stepping) < stepping[0].world_size or min(counts) < FIRST_STEP + FEWEST_STEPS:
        return None
    steps = min(counts)
    if only_evaluated:
        reason = "The script took no optimizer step. Starting it once more, to record the calls of its model"
        has_plenty = steps > 2 * plan.options.total_steps  # enough to time some again
        return SecondStart(replace(plan, optimizer_wait_s=0, script_steps=None if has_plenty else steps), reason)
    reason = f"The script ended after {steps} steps, before any was profiled. Starting it once more, to take fewer"
    return SecondStart(replace(plan, script_steps=steps), reason)


def why_nothing(plan: Plan, statuses: Sequence[Status], *, was_cut_short: bool) -> str:
    """`statuses` are those of all the processes that imported torch."""
    recorders = [status for status in statuses if status.recording]
    if was_cut_short:
        reached = "any step was profiled" if recorders else "its first step"
        return f"Nothing was recorded: the script stopped before {reached}."
    if any(not status.over for status in recorders):
        return "Nothing was recorded: the process that took the steps was killed, or left through os._exit()."
    if recorders:
        return too_few_steps(plan.options, min(status.steps for status in recorders), FIRST_STEP)
    if any(status.has_optimizer for status in statuses):
        return f"Nothing was recorded: the script made an optimizer, but took no step with it. {_MODULE_CALLS}"
    if any(status.module_steps for status in statuses):
        return f"Nothing was recorded: the script called its model, but took no optimizer step. {_MODULE_CALLS}"
    if statuses:
        return f"Nothing was recorded: the script's main thread stepped no optimizer and called no module. {_OWN_LOOP}"
    return (
        "Nothing was recorded: the script did not import torch. If it did, it ran on another machine, or under "
        "python -I, -E or -S, or PYTHONPATH was replaced on the way; put `traceattn record` just before the script."
    )
