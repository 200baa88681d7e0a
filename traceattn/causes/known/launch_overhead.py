"""A host that issues the kernels more slowly than the GPU runs them."""

import math
from dataclasses import replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import DISPATCH_PARTS, HostPart
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import WaitSizes, wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.summary import host_waits, largest_compile_kind, launch_statistics

LAUNCH_BOUND_SHARE = 0.1  # of the step; a smaller wait for launches is reported only if it is the largest
GRAPH_GAP_SHARE = 0.1  # of the gap between queued kernels, what was left inside a CUDA graph in the H200 set


class Graphs(Cause[Match]):
    """The GPU waits for the host to issue its kernels. Captured with `torch.cuda.graph`, the whole step is one launch.
    That needs fixed shapes, static input buffers and a step without syncs, so it is a rewrite."""

    name, code = "graphs", "launch-overhead"
    cost = "a rewrite of the loop"
    lines = ("with torch.cuda.graph(graph): train_step(static_batch)", "graph.replay()")
    removes_waiting, may_be_the_profilers, needs_rewrite = True, True, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        return [launch_bound(step.study, in_graphs=False)]

    def price(self, match: Match, step: EditableStep) -> None:
        edit = step.edit.without_host(*DISPATCH_PARTS, HostPart.COMPILE, HostPart.ALLOCATOR).unblocking("launch")
        step.edit = replace(edit, gap_share=GRAPH_GAP_SHARE)

    def describe(self, match: Match, study: Study) -> Words:
        remedy = "Capture it with torch.cuda.graph, or use a larger batch. reduce-overhead captures only the model."
        if len(study.host.syncs):
            remedy += " A graph cannot hold a sync, so those must leave the step first."
        words = launch_words(study, f"Replay the whole step as a CUDA graph, not {_issued(study)}", remedy)
        return replace(words, lines=self.lines)

    def patch_plain(self, match: Match, sources: Sources) -> Patch:
        raise UnpatchableError("the loop must be rewritten around static buffers, and reduce-overhead needs no rewrite")


class BetweenGraphs(Cause[Match]):
    """CUDA graphs run already, and the GPU waits for the host's work between them."""

    name, code = "between-graphs", "launch-overhead"
    is_fix, speedups = False, {"wait_host": math.inf}
    removes_waiting, may_be_the_profilers = True, True

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        return [launch_bound(step.study, in_graphs=True)]

    def describe(self, match: Match, study: Study) -> Words:
        remedy = "CUDA graphs already run: bring more of the step into them, or use a larger batch."
        return launch_words(study, "Shorten the host's work between the CUDA graphs", remedy)


def launch_bound(study: Study, *, in_graphs: bool) -> Match:
    sizes, launches = wait_sizes(study), launch_statistics(study)
    if not launches or study.is_incomplete or _shapes_keep_changing(study, sizes):
        return Match(is_advised=False)
    is_largest = sizes.must_be_advised(Wait.HOST)
    is_large = is_largest or sizes.exceeds(Wait.HOST, LAUNCH_BOUND_SHARE)
    return Match(is_advised=is_large and bool(launches.graph_launches) == in_graphs, is_largest_wait=is_largest)


def launch_words(study: Study, title: str, remedy: str) -> Words:
    by_phase_ms, waiting_ms = host_waits(study)[1], wait_sizes(study).ms[Wait.HOST]
    return Words(
        title=title,
        evidence=f"{'The' if study.step.is_true else 'In the trace the'} GPU waits {ms(waiting_ms)} for the host, "
        f"which issues {_issued(study)} per step; most of the wait is in "
        f"{max(by_phase_ms, key=by_phase_ms.__getitem__)}. {remedy}",
        table="waits",
        where={"cause": ("wait_host",)},
    )


def _issued(study: Study) -> str:
    return counted(study.host.first_of_launch.sum() / study.timeline.steps, "launch", "launches")


def _shapes_keep_changing(study: Study, sizes: WaitSizes) -> bool:
    """Then no graph can be captured, and one would be credited with the compiling and allocating as well."""
    compiling_ms = 0.0 if largest_compile_kind(study).yields_to_graphs else sizes.ms[Wait.COMPILE]
    return compiling_ms + sizes.ms[Wait.ALLOCATOR] > sizes.ms[Wait.HOST]
