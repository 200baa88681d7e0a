"""What a report says about a watched run, each with its fix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from traceattn.causes.finding import Finding
from traceattn.quantities import counted, long_duration, ms, number, percent, share_of, size
from traceattn.runs.history import History, Ints
from traceattn.runs.hours import CHECKPOINTS, EPOCH_STARTS, EVALUATION, Hours
from traceattn.runs.records import Run
from traceattn.runs.trends import LASTING_WINDOWS, LEAST_JUMP, Change, find_growth
from traceattn.trace.watched import LOGS

COSTLY_SHARE = 0.05  # of the wall time
MOST_JUMPS = 3
MOSTLY = 0.5
STALLED_STEPS, LEAST_STALL_S = 20, 60.0
SILENT_S = 300.0  # a live process writes a line every minute


@dataclass(frozen=True)
class Evidence:
    run: Run  # all but its verdict and its findings
    history: History
    hours: Hours
    plain_step: Ints  # the number of each step that held only training
    jumps: Sequence[Change]
    drift: Change | None
    earlier_starts: int


def run_findings(evidence: Evidence) -> tuple[Finding, ...]:
    """Doubts, then advice, then notes. A `gain` is how much faster the whole run would have been without that cost."""
    costs = sorted(
        [*_costly_work(evidence), *_epoch_starts(evidence), *_pauses(evidence), *_slowdowns(evidence)],
        key=lambda one: -one[0],
    )
    wall_s = evidence.run.wall_s
    advice = [replace(one, gain=cost_s / (wall_s - cost_s) if cost_s < wall_s else None) for cost_s, one in costs]
    return (*_doubts(evidence), *_memory(evidence), *advice, *_notes(evidence))


Cost = tuple[float, Finding]  # the seconds that it has cost so far


def _advice(code: str, title: str, text: str, *lines: str) -> Finding:
    return Finding(code=code, kind="advice", title=title, text=text, lines=lines)


def _each(evidence: Evidence, kind: str, noun: str) -> str | None:
    """How often that work came and what it cost; None unless it is costly."""
    total_s, count = evidence.hours.between_steps_s[kind], evidence.hours.counts[kind]
    if total_s <= COSTLY_SHARE * evidence.run.wall_s:
        return None
    each = f" of {long_duration(total_s / count)}" + (" each" if count > 1 else "")
    return f"{counted(count, noun)}{each} took {percent(total_s / evidence.run.wall_s)} of the run."


def _costly_work(evidence: Evidence) -> Iterator[Cost]:
    seconds, run = evidence.hours.between_steps_s, evidence.run
    if cost := _each(evidence, EVALUATION, "evaluation"):
        text = (
            f"{cost} Evaluate less often, or on a fixed sample of the data. With no gradients to keep, a larger batch "
            "fits too."
        )
        yield seconds[EVALUATION], _advice("costly-evaluation", "Evaluate less often, or faster", text)
    if cost := _each(evidence, CHECKPOINTS, "checkpoint"):
        text = f"{cost} Save less often, to a local disk, or in the background while the training goes on."
        line = "torch.distributed.checkpoint.async_save(state, checkpoint_id=folder)"
        yield seconds[CHECKPOINTS], _advice("costly-checkpoints", "Save less often, or in the background", text, line)
    if (saving_s := evidence.history.saving_s) > COSTLY_SHARE * run.wall_s:
        text = (
            "The usual step saves a file, so that counts as training. Those calls took "
            f"{percent(saving_s / run.wall_s)} of the run"
            + (", with their wait for the GPU." if evidence.history.header.gpu_capacity_bytes else ".")
        )
        yield saving_s, _advice("saves-every-step", "Do not save in every step", text)


def _epoch_starts(evidence: Evidence) -> Iterator[Cost]:
    if not (cost := _each(evidence, EPOCH_STARTS, "epoch start")):
        return
    total_s = evidence.hours.between_steps_s[EPOCH_STARTS]
    loader = [mark for mark in evidence.history.marks.values() if mark.epoch_at_s is not None][-1]
    lines: tuple[str, ...] = ()
    if evidence.hours.loader_s < MOSTLY * total_s:
        title = "Shorten your own work between epochs"
        why = "Most of that is not the DataLoader, but what the script does between one epoch and the next."
    elif loader.workers and not loader.persistent_workers:
        title = "Keep the loader's workers between epochs"
        why = f"Each epoch starts the loader's {counted(loader.workers, 'worker')} anew, and waits for the first batch."
        lines = ("DataLoader(..., persistent_workers=True)  # and make the loader once",)
    else:
        title = "Make the first batch of an epoch come sooner"
        why = (
            "That is the wait for the loader's first batch. Open files and build indexes once, shrink any shuffle "
            "buffer, or use one sampler that runs on through all the epochs."
        )
    yield total_s, _advice("slow-epoch-starts", title, f"{cost} {why}", *lines)


def _pauses(evidence: Evidence) -> Iterator[Cost]:
    pauses = evidence.hours.pauses
    if (total_s := sum(pauses.values())) > COSTLY_SHARE * evidence.run.wall_s:
        longest = max(pauses, key=pauses.__getitem__)
        others = "another rank's checkpoint or evaluation, " if evidence.run.world_size > 1 else ""
        text = (
            f"{counted(len(pauses), 'step')} paused for {percent(total_s / evidence.run.wall_s)} of the run, with no "
            f"sign of evaluating or saving. The longest pause was {long_duration(pauses[longest])}, in step "
            f"{longest:,}. Look there for {others}a new compilation, an upload or a slow disk."
        )
        yield total_s, _advice("unexplained-pauses", "Find what pauses the training", text)


def _slowdowns(evidence: Evidence) -> Iterator[Cost]:
    jumps, steps = evidence.jumps, len(evidence.plain_step)
    found: list[Cost] = []
    for place, jump in enumerate(jumps):
        if jump.after_s > jump.before_s:
            back = next((one for one in jumps[place + 1 :] if one.after_s < (1 + LEAST_JUMP) * jump.before_s), None)
            cost_s = (jump.after_s - jump.before_s) * ((back.at if back else steps) - jump.at)
            found.append((cost_s, _jump(evidence, jump, back)))
    yield from sorted(found, key=lambda one: -one[0])[:MOST_JUMPS]
    if drift := evidence.drift:
        text = (
            f"The step has grown steadily{', apart from its jumps,' if jumps else ''} from "
            f"{ms(drift.before_s * 1e3)} to {ms(drift.after_s * 1e3)}. "
            + _reason(evidence, drift, "Look for a list or a graph that grows, longer inputs, or a GPU that heats up.")
        )
        yield (drift.after_s - drift.before_s) * steps / 2, _advice("step-drift", "Find what slows the step", text)


def _jump(evidence: Evidence, jump: Change, back: Change | None) -> Finding:
    step = int(evidence.plain_step[jump.at])
    until = f", until step {int(evidence.plain_step[back.at]):,}" if back else ""
    what = f"At step {step:,} the step went from {ms(jump.before_s * 1e3)} to {ms(jump.after_s * 1e3)}{until}."
    window_steps = len(evidence.plain_step) / len(evidence.run.windows)
    for snap in evidence.history.snaps:
        if snap.slows_host and abs(np.searchsorted(evidence.plain_step, snap.step) - jump.at) <= window_steps:
            text = (
                f"{what} That is when a trace was taken, and the profiler leaves the host slower for as long as the "
                "process runs. A restart from a checkpoint undoes it, and so does `traceattn snap --detach`."
            )
            return _advice("slower-after-snap", "The snap has slowed the job", text)
    usual = "Look for what changes there: the data, layers that are unfrozen, or another job on the machine."
    return _advice("step-jump", f"Find what changed at step {step:,}", f"{what} {_reason(evidence, jump, usual, step)}")


def _reason(evidence: Evidence, change: Change, usual: str, step: int | None = None) -> str:
    """Or the way to learn it. `step` is where a sudden change came."""
    waits_s = np.array([window.data_wait_ms for window in evidence.run.windows]) / 1e3
    more_wait_s = float(np.median(waits_s[change.after]) - np.median(waits_s[change.before]))
    if more_wait_s >= MOSTLY * (change.after_s - change.before_s):
        return (
            f"The wait for data grew by {ms(more_wait_s * 1e3)} a step: check the storage, or give the DataLoader "
            "more workers."
        )
    snaps, source = evidence.run.snaps, evidence.run.source
    earlier = [snap for snap in snaps if snap.step < step] if step else snaps[:1]
    later = [snap for snap in snaps if snap.step >= step] if step else snaps[1:][-1:]
    if earlier and later:
        return f"To see why: traceattn compare {source}/{earlier[-1].folder} {source}/{later[0].folder}"
    if evidence.run.ended or later:
        return usual
    return f"{usual} `traceattn snap` shows what the step does now."


def _memory(evidence: Evidence) -> Iterator[Finding]:
    for place, field in (("GPU", "gpu_mb"), ("host", "host_mb")):
        samples = [(one.step, getattr(one, field)) for one in evidence.run.memory if getattr(one, field) is not None]
        snap_steps = [snap.step for snap in evidence.history.snaps]
        growth = find_growth([step for step, _ in samples], [size_mb for _, size_mb in samples], snap_steps)
        if growth is None:
            continue
        text = (
            f"The {place}'s memory grows by {size(growth.mb_per_step * 1e9)} in every 1,000 steps, and has gone from "
            f"{size(growth.from_mb * 1e6)} to {size(growth.to_mb * 1e6)}. "
        )
        capacity_bytes = evidence.history.header.gpu_capacity_bytes
        if place == "GPU" and capacity_bytes and not evidence.run.ended:
            # A step needs more than it holds at its end, so the memory runs out sooner.
            steps_left = max(0.0, capacity_bytes / 1e6 - growth.to_mb) / growth.mb_per_step
            text += f"At that rate it is full in fewer than {number(steps_left)} steps. "
        text += "Something keeps an object from each step, most often a loss or an output that was never detached."
        yield _advice("growing-memory", f"Stop the {place}'s memory from growing", text, "total += loss.detach()")


def _doubts(evidence: Evidence) -> Iterator[Finding]:
    run, history = evidence.run, evidence.history
    if history.end and history.end.problem:
        text = f"The watching stopped at step {run.steps:,}, and the training went on. {history.end.problem}"
        yield Finding(code="watching-stopped", kind="doubt", text=text)
    if run.silent_s is not None and run.silent_s > SILENT_S:
        text = (
            f"The job has not been heard from for {long_duration(run.silent_s)}, and logged no end. It was killed, or "
            "cannot write its log."
        )
        yield Finding(code="silent-job", kind="doubt", text=text)
    elif (alive := history.last_alive) and not run.ended and alive.idle_s > _stall_s(evidence):
        where = f", and is at {alive.source}" if alive.source else ""
        text = f"The job has taken no step for {long_duration(alive.idle_s)}{where}. It may hang."
        yield Finding(code="stalled-job", kind="doubt", text=text)
    if lost := (int(history.step[-1]) - 1 - len(history.step) if len(history.step) else 0):
        text = f"The log lacks {counted(lost, 'step')}, as after a full disk. Their time counts as other."
        yield Finding(code="lost-steps", kind="doubt", text=text)


def _stall_s(evidence: Evidence) -> float:
    """Clearly longer than any step so far, with its evaluation."""
    longest_s = float(evidence.history.step_s.max(initial=0.0))
    return max(LEAST_STALL_S, 2 * longest_s, STALLED_STEPS * (evidence.run.step_ms or 0.0) / 1e3)


def _notes(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    if evidence.earlier_starts:
        text = (
            f"This is the latest start, after {evidence.earlier_starts} more. For an earlier one, give its log from "
            f"the folder {LOGS}."
        )
        yield Finding(code="earlier-starts", kind="note", text=text)
    if share_of(evidence.hours.snaps_s, run.wall_s) > COSTLY_SHARE:
        text = f"Taking traces cost {long_duration(evidence.hours.snaps_s)}, which counts as other."
        yield Finding(code="cost-of-snaps", kind="note", text=text)
    if len(run.windows) < 2 * LASTING_WINDOWS:
        yield Finding(code="short-run", kind="note", text="There are too few steps to tell a drift or a jump.")
