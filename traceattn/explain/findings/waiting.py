"""Findings about why the device waits. Each has a scenario that removes its own wait, by whose gain it is ranked."""

import math
from collections.abc import Callable

import numpy as np

from traceattn.budget.compiling import CompileKind
from traceattn.budget.idle import COMPILE, DATA
from traceattn.explain.findings.advice import advise
from traceattn.explain.findings.stalls import host_stall
from traceattn.explain.findings.syncs import host_sync, launch_blocking, launches_block
from traceattn.explain.findings.wait_sizes import WaitSizes, wait_sizes
from traceattn.explain.sections.waits import allocator_calls
from traceattn.explain.study import Study
from traceattn.replay.scenarios import Scenario
from traceattn.results.advice import Finding
from traceattn.results.report import Summary
from traceattn.results.wording import counted, ms
from traceattn.timeline.intervals import Intervals

LAUNCH_BOUND_SHARE = 0.1  # of the step; a smaller wait for launches is reported only if it is the largest

Rule = Callable[[Study, Summary], Finding | None]


def _idle_during_ns(study: Study, cause: int, intervals: Intervals) -> int:
    """How much of the waiting for one cause falls within these times of the host."""
    idle, skew_ns = study.idle, study.timeline.clock_skew_ns
    overlap_ns = intervals.overlap(idle.start_ns + skew_ns, idle.end_ns + skew_ns)
    return int(np.minimum(overlap_ns, idle.cause_ns[cause]).sum())


def data_wait(study: Study, _: Summary) -> Finding | None:
    sizes, host = wait_sizes(study), study.host
    if not sizes.exceeds("data"):
        return None
    if _idle_during_ns(study, DATA, host.staging) > _idle_during_ns(study, DATA, host.loading):
        title = "Upload from pinned memory, as the GPU waits while pageable memory is staged"
        remedy = "Most of it is copying from pageable memory. Use pin_memory=True, and copy with non_blocking=True."
    else:
        title, remedy = _more_workers(study)
    return advise(
        study,
        "data-wait",
        f"The step waits {ms(sizes.ms['data'])} for data. {remedy}",
        scenario=Scenario(switches=("no-data-wait",)),
        change="No wait",
        table="waits",
        where={"cause": ("wait_data",)},
        title=title,
        fix="no-data-wait",
        always=sizes.must_be_advised("data"),
    )


def _more_workers(study: Study) -> tuple[str, str]:
    """The title and the remedy. Each worker has a copy of the dataset, so more of them can repeat its data."""
    recording = study.timeline.trace.header.recording
    is_iterable = recording.iterable_dataset if recording else None
    workers = "Give the DataLoader more workers and pin_memory=True, and copy with non_blocking=True."
    sharding = "must first shard its data by get_worker_info(), or each worker yields all of it."
    generator = "A random generator that the dataset holds needs a seed for each worker and epoch."
    if is_iterable:
        title = "Shard the iterable dataset by worker, and then give the DataLoader more workers"
        return title, f"{workers} The dataset is iterable, so it {sharding} {generator}"
    if_iterable = f" An iterable dataset {sharding}" if is_iterable is None else ""
    return "Make the DataLoader keep up with the step", f"{workers}{if_iterable} {generator}"


def launch_overhead(study: Study, summary: Summary) -> Finding | None:
    sizes, launches = wait_sizes(study), summary.launches
    if not launches or study.is_incomplete or launches_block(study) or _shapes_keep_changing(study, sizes):
        return None
    if not sizes.exceeds("dispatch", LAUNCH_BOUND_SHARE) and not sizes.must_be_advised("dispatch"):
        return None
    phase = max(summary.host_wait_by_phase_ms, key=summary.host_wait_by_phase_ms.__getitem__)
    issued = counted(launches.count, "launch", "launches")
    text = (
        f"{'The' if study.step.is_true else 'In the trace the'} GPU waits {ms(sizes.ms['dispatch'])} for the host, "
        f"which issues {issued} per step; most of the wait is in {phase}."
    )
    if launches.graph_launches:
        title, fix, scenario = (
            "Shorten the host's work between the CUDA graphs",
            None,
            Scenario({"wait_host": math.inf}),
        )
        remedy = "CUDA graphs already run: bring more of the step into them, or use a larger batch."
    else:
        title, fix, scenario = (
            f"Replay the whole step as a CUDA graph, not {issued}",
            "graphs",
            Scenario(switches=("graphs",)),
        )
        remedy = "Capture it with torch.cuda.graph, or use a larger batch. reduce-overhead captures only the model."
        if summary.syncs:
            remedy += " A graph cannot hold a sync, so those must leave the step first."
    return advise(
        study,
        "launch-overhead",
        f"{text} {remedy}",
        scenario=scenario,
        change="No launch cost",
        table="waits",
        where={"cause": ("wait_host",)},
        title=title,
        fix=fix,
        always=sizes.must_be_advised("dispatch"),
    )


def _shapes_keep_changing(study: Study, sizes: WaitSizes) -> bool:
    """Then no graph can be captured, and one would be credited with the compiling and allocating as well."""
    compiling_ms = 0.0 if _largest_compile_kind(study).yields_to_graphs else sizes.ms["compile"]
    return compiling_ms + sizes.ms["allocator"] > sizes.ms["dispatch"]


def _largest_compile_kind(study: Study) -> CompileKind:
    by_kind = study.host.compiling_by_kind
    return max(by_kind, key=lambda kind: _idle_during_ns(study, COMPILE, by_kind[kind]) if len(by_kind[kind]) else 0)


def compile_wait(study: Study, _: Summary) -> Finding | None:
    sizes = wait_sizes(study)
    if not sizes.exceeds("compile"):
        return None
    kind = _largest_compile_kind(study)
    return advise(
        study,
        "compile-wait",
        f"The step waits {ms(sizes.ms['compile'])} for {kind.what}. {kind.remedy}",
        scenario=Scenario({"wait_compile": math.inf}),
        change="No such wait",
        table="waits",
        where={"cause": ("wait_compile",)},
        title=kind.title,
        always=sizes.must_be_advised("compile"),
    )


def allocator_stall(study: Study, _: Summary) -> Finding | None:
    sizes = wait_sizes(study)
    if not sizes.exceeds("allocator"):
        return None
    counts, location = allocator_calls(study)
    calls = " and ".join(f"{counted(count, 'call')} of {name}" for name, count in counts.items()) or "the allocator"
    where = f", in {location.text}" if location.text else ""
    cause = "changing shapes, empty_cache() or memory running short"
    if "Host" in next(iter(counts), ""):
        cause = "that host memory is pinned anew in each step, where one buffer could be kept"
    text = f"The step waits {ms(sizes.ms['allocator'])} for {calls}{where}. After warm-up that means {cause}."
    return advise(
        study,
        "allocator-stall",
        text,
        scenario=Scenario({"wait_allocator": math.inf}),
        change="No such wait",
        table="waits",
        where={"cause": ("wait_allocator",)},
        title=f"Stop the calls of {' and '.join(list(counts)[:2]) or 'the allocator'} in the step",
        always=sizes.must_be_advised("allocator"),
    )


def exposed_communication(study: Study, _: Summary) -> Finding | None:
    sizes = wait_sizes(study)
    if not sizes.exceeds("communication"):
        return None
    text = (
        f"{ms(sizes.ms['communication'])} of communication is not hidden behind computation, waiting for slower ranks "
        "included. Send less or less often, as with gradient accumulation, or give each rank more to compute."
    )
    return advise(
        study,
        "exposed-communication",
        text,
        scenario=Scenario({"communication": math.inf, "wait_communication": math.inf}),
        change="None exposed",
        table="kernels",
        where={"category": ("communication",)},
        title="Hide or shorten the communication that the step waits for",
        always=sizes.must_be_advised("communication"),
    )


def _if_typical(rule: Rule) -> Rule:
    """The waits of a cold step, or of a graph's capture, say nothing about training."""
    return lambda study, summary: rule(study, summary) if study.timeline.warmup.is_typical else None


_OF_WAITS = (
    launch_blocking, host_stall, host_sync, data_wait, launch_overhead, compile_wait, allocator_stall,
    exposed_communication,
)  # fmt: skip
RULES = tuple(map(_if_typical, _OF_WAITS))
