"""Notes on what only the recorder sees of the script: its threads, its garbage collections and its graph breaks."""

from traceattn.causes.finding import Finding
from traceattn.causes.frameworks import loader_workers, recorded_calls, recorded_setting
from traceattn.quantities import counted, ms, number
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import NOTABLE_SHARE
from traceattn.report.records import Summary
from traceattn.trace.formats.recording import as_number

MAX_LISTED = 3
CROWDED = 1.5  # busy threads for each core; chosen, since threads are seldom all busy at once
IDLE_CORES = 4  # from here on, one thread on a CPU is worth a note


def threads_and_cores(study: Study, summary: Summary) -> Finding | None:
    """torch's threads work only in ops on the CPU, so on a GPU they count only where the step waits for the host."""
    timeline = study.timeline
    threads, cores, ranks = (as_number(recorded_setting(timeline, one)) for one in ("threads", "cores", "local_ranks"))
    if not (threads and cores and ranks) or summary.bound == "device":
        return None
    workers = loader_workers(timeline) or 0
    if ranks * (threads + workers) > CROWDED * cores + ranks:
        each = f"{counted(threads, 'thread')} of torch and {counted(workers, 'loader worker')}"
        who = f"The process has {each}" if ranks == 1 else f"Each of {number(ranks)} ranks has {each}"
        text = (
            f"{who}, on {counted(cores, 'usable core')}. They take turns, which slows the host. Set OMP_NUM_THREADS so "
            "that threads and workers together do not exceed the cores."
        )
        return Finding(code="too-many-threads", text=text, kind="note", table="waits")
    if timeline.mode == "cpu" and threads == 1 and cores - ranks * workers >= IDLE_CORES * ranks:
        text = (
            f"torch computes on one thread, with {counted(cores, 'usable core')}. Raise OMP_NUM_THREADS, which "
            "torchrun sets to 1."
        )
        return Finding(code="too-few-threads", text=text, kind="note", table="ops")
    return None


def automatic_collections(study: Study, _: Summary) -> Finding | None:
    """One collection says nothing of how often they come."""
    for call in recorded_calls(study.timeline, "automatic-gc"):
        count, steps = call.number("calls"), call.number("steps")
        if count > 1 and call.number("total_ms") > NOTABLE_SHARE * steps * study.step.ms > 0:
            text = (
                f"Python made {counted(count, 'full garbage collection')} by itself in {counted(steps, 'step')}, "
                f"which took {ms(call.number('total_ms') / steps)} per step. Call gc.freeze() before the loop, so that "
                "they skip the objects that exist by then."
            )
            return Finding(code="automatic-gc", text=text, kind="note", table="steps")
    return None


def graph_breaks(study: Study, _: Summary) -> Finding | None:
    if not (breaks := [call for call in recorded_calls(study.timeline, "graph-break") if call.source]):
        return None
    listed = "; ".join(
        f"{call.source} ({reason})" if (reason := call.values.get("reason")) else str(call.source)
        for call in breaks[:MAX_LISTED]
    )
    more = f"; and {len(breaks) - MAX_LISTED} more" if len(breaks) > MAX_LISTED else ""
    text = (
        f"torch.compile breaks its graph at {counted(len(breaks), 'line')}: {listed}{more}. Nothing is fused across a "
        "break, and one inside a loop leaves that whole function uncompiled. TORCH_LOGS=graph_breaks says more."
    )
    return Finding(code="graph-breaks", text=text, kind="note", table="kernels")


RULES = (threads_and_cores, automatic_collections, graph_breaks)
