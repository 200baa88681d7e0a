"""From the folder of a watched run to what the report says of it."""

import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from traceattn.errors import TraceError
from traceattn.quantities import long_duration, ms, percent, share_of
from traceattn.runs.findings import COSTLY_SHARE, Evidence, run_findings
from traceattn.runs.history import Floats, History, Ints, read_history
from traceattn.runs.hours import CHECKPOINTS, EPOCH_STARTS, EVALUATION, divide_hours
from traceattn.runs.records import MemorySample, Parts, Run, TakenSnap, Window
from traceattn.runs.trends import MOST_WINDOWS, find_drift, find_jumps, window_means, window_starts
from traceattn.trace.watched import LOGS, SNAP_NAME, Log, find_logs, latest_start

STEPS_BESIDE_SNAP = 200  # whose mean is the step before it, or after
LEAST_STEPS_BESIDE_SNAP = 5

_WENT_TO = {
    "startup": "starting up",
    "evaluation": "evaluation",
    "checkpoints": "checkpoints",
    "epoch_starts": "the starts of epochs",
    "other": "other work",
}


class Summarised(NamedTuple):
    run: Run
    latest_snap: Path | None
    logs: list[Path]  # all that the folder has


def summarise_run(location: Path) -> Summarised:
    """`location` is the folder, for the lowest rank of its latest start; or one log."""
    folder = location if location.is_dir() else location.parent.parent
    logs = find_logs(folder)
    log = _chosen(location, logs)
    same_rank = [one for one in logs if one.header.rank == log.header.rank and one.began_at < log.began_at]
    # A launcher that starts its ranks anew has spent the time until then on the earlier start.
    is_restart = any(one.header.launched_at == log.header.launched_at for one in same_rank)
    began_s = log.header.process_s if is_restart else 0.0

    history = read_history(log)
    hours = divide_hours(history, began_s)
    plain_step, plain_s = history.step[hours.is_plain], history.step_s[hours.is_plain]
    starts = window_starts(len(plain_s))
    jumps = find_jumps(plain_s, starts)
    parts = Parts(**{name: round(seconds, 6) for name, seconds in msgspec.structs.asdict(hours.parts).items()})
    run = Run(
        source=folder.absolute().name,
        verdict="",
        steps=history.steps,
        wall_s=round(sum(msgspec.structs.astuple(parts)), 6),
        parts_s=parts,
        step_ms=_mean_ms(plain_s),
        evaluations=hours.counts[EVALUATION],
        checkpoints=hours.counts[CHECKPOINTS],
        epoch_starts=hours.counts[EPOCH_STARTS],
        ended=history.end is not None,
        silent_s=None if history.end else round(max(0.0, time.time() - log.header.launched_at - history.last_s), 3),
        device=log.header.device,
        rank=log.header.rank,
        world_size=log.header.world_size,
        findings=(),
        windows=_windows(history, hours.is_plain, starts, began_s),
        memory=_memory(history),
        snaps=_snaps(folder, history, plain_step, plain_s),
    )
    earlier_starts = len(same_rank) if location.is_dir() else 0
    evidence = Evidence(run, history, hours, plain_step, jumps, find_drift(plain_s, starts, jumps), earlier_starts)
    run = msgspec.structs.replace(run, verdict=_verdict(evidence), findings=run_findings(evidence))
    return Summarised(run, folder / run.snaps[-1].folder if run.snaps else None, [one.path for one in logs])


def _chosen(location: Path, logs: list[Log]) -> Log:
    if location.is_dir():
        if not logs:
            raise TraceError(
                f"{location}: no step has been logged here. The job is still starting, or it ended without stepping a "
                "torch optimizer in the main thread of a Python that `traceattn watch` could reach."
            )
        return latest_start(logs)[0]
    log = next((one for one in logs if one.path.name == location.name), None)
    if log is None:
        raise TraceError(f"{location}: it is missing, or its first line is damaged. Give another log of {LOGS}.")
    return log


def _mean_ms(step_s: Floats, least: int = 1) -> float | None:
    return round(float(step_s.mean()) * 1e3, 3) if len(step_s) >= least else None


def _windows(history: History, is_plain: np.ndarray, starts: np.ndarray, began_s: float) -> tuple[Window, ...]:
    start_s = history.header.time_s - began_s + np.cumsum(history.step_s) - history.step_s
    columns = (
        history.step[is_plain][starts],
        start_s[is_plain][starts].round(3),
        (window_means(history.step_s[is_plain], starts) * 1e3).round(3),
        (window_means(history.data_wait_s[is_plain], starts) * 1e3).round(3),
    )
    return tuple(
        Window(step=step, time_s=time_s, step_ms=step_ms, data_wait_ms=wait_ms)
        for step, time_s, step_ms, wait_ms in zip(*(column.tolist() for column in columns), strict=True)
    )


def _memory(history: History) -> tuple[MemorySample, ...]:
    """Evenly over the steps, though the log has more samples of the early ones."""
    if not history.memory:
        return ()
    steps = [step for step, _, _ in history.memory]
    places = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], MOST_WINDOWS).round()))

    def megabytes(size_bytes: int | None) -> float | None:
        return None if size_bytes is None else round(size_bytes / 1e6, 3)

    chosen = (history.memory[place] for place in places)
    return tuple(MemorySample(step=step, host_mb=megabytes(host), gpu_mb=megabytes(gpu)) for step, host, gpu in chosen)


def _snaps(folder: Path, history: History, plain_step: Ints, plain_s: Floats) -> tuple[TakenSnap, ...]:
    # A folder that is given up, since another rank wrote nothing, leaves its name to the next attempt.
    last_words = {snap.folder: snap for snap in history.snaps if SNAP_NAME.fullmatch(snap.folder)}
    written = [one for one in last_words.values() if one.outcome == "written" and (folder / one.folder).is_dir()]
    places = [0, *np.searchsorted(plain_step, [snap.step for snap in written]).tolist(), len(plain_s)]
    return tuple(
        TakenSnap(
            folder=snap.folder,
            step=snap.step,
            step_before_ms=_mean_ms(plain_s[earlier:place][-STEPS_BESIDE_SNAP:], LEAST_STEPS_BESIDE_SNAP),
            step_after_ms=_mean_ms(plain_s[place:later][:STEPS_BESIDE_SNAP], LEAST_STEPS_BESIDE_SNAP),
        )
        for snap, earlier, place, later in zip(written, places, places[1:], places[2:], strict=False)
    )


def _verdict(evidence: Evidence) -> str:
    run = evidence.run
    shares = {name: share_of(getattr(run.parts_s, name), run.wall_s) for name in _WENT_TO}
    costly = sorted((name for name in shares if shares[name] > COSTLY_SHARE), key=lambda name: -shares[name])
    text = (
        f"Training {'took' if run.ended else 'has taken'} {percent(share_of(run.parts_s.training, run.wall_s))} of "
        f"this run's {long_duration(run.wall_s)}."
    )
    if costly:
        first, *others = [f"{percent(shares[name])} {{}}to {_WENT_TO[name]}" for name in costly[:3]]
        listed = [first.format("went "), *(one.format("") for one in others)]
        text += " " + (f"{', '.join(listed[:-1])} and {listed[-1]}." if others else f"{listed[0]}.")
    rises = [jump for jump in evidence.jumps if jump.after_s > jump.before_s]
    if evidence.drift:
        text += " The step keeps getting slower."
    elif rises:
        worst = max(rises, key=lambda jump: jump.after_s - jump.before_s)
        text += f" At step {evidence.plain_step[worst.at]:,} the step jumped to {ms(worst.after_s * 1e3)}."
    return text
