"""One step under the line tracer and a profile of the host, and all that is learned from it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import msgspec
from torch.profiler import ProfilerActivity

from traceattn.recorder.attribution import sizes
from traceattn.recorder.attribution.allocations import LearnedAllocations
from traceattn.recorder.attribution.graph_ops import Capture, graphs_of
from traceattn.recorder.attribution.graphs import WATCH, noting_replays
from traceattn.recorder.attribution.lines import LineTracer
from traceattn.recorder.attribution.module_calls import ModuleCalls
from traceattn.recorder.attribution.ops import Op, called_ops, roots_of
from traceattn.recorder.attribution.origins import LearnedStep, sites_of_spots
from traceattn.recorder.attribution.padding import Padding
from traceattn.recorder.attribution.step_calls import StepCalls
from traceattn.recorder.attribution.tolerance import optional, without_torch_warnings
from traceattn.recorder.device import gpus_in_use
from traceattn.recorder.profiling import quiet_profile
from traceattn.trace.formats.recording import Graph, PaddedBatch, Recorded, Site

Watchers = dict[str, Callable[[FrameType, str], None]]  # by the name of the function


def _together(*groups: Watchers) -> Watchers:
    """Several may watch one function."""

    def tell_all(name: str, frame: FrameType, event: str) -> None:
        for group in groups:
            if name in group:
                group[name](frame, event)

    return {name: partial(tell_all, name) for group in groups for name in group}


class ExtraStep:
    def __init__(self) -> None:
        self._optimizers = sizes.Optimizers()
        self._peak_bytes: int | None = None
        self._allocations: LearnedAllocations | None = None
        self._padding: tuple[PaddedBatch, ...] = ()
        self._step: LearnedStep | None = None
        self._replayed: list[Capture | None] = []
        self._captured_sites: list[Site] = []

    @contextmanager
    def learning(self) -> Iterator[None]:
        padding = Padding()
        watchers = _together({"step": self._optimizers.on_step}, StepCalls().watchers, padding.watchers)
        tracer = LineTracer(ModuleCalls(), watchers)
        with ExitStack() as stack:
            stack.enter_context(noting_replays(self._replayed))
            with optional("modules and lines"):
                stack.enter_context(tracer.tracing())
            stack.enter_context(without_torch_warnings())
            profile = stack.enter_context(quiet_profile(activities=[ProfilerActivity.CPU], profile_memory=True))
            tracer.mark_anew()
            yield
        needs_objects = not gpus_in_use() or any(self._replayed) or any(spot.generated for spot in tracer.spots)
        live_objects = gc.get_objects() if needs_objects else []
        with optional("the peak of memory"):
            self._peak_bytes = self._peak(profile, live_objects)
        with optional("the share of padding"):
            self._padding = padding.batches()
        with optional("modules and lines"):
            roots = roots_of(profile)
            ops = called_ops(roots)
            with optional("the allocations"):
                if not self._replayed:  # A graph allocates nothing when it is replayed.
                    self._allocations = LearnedAllocations(profile, roots, ops, on_gpu=bool(gpus_in_use()))
            self._learn(tracer, ops, live_objects)
        live_objects.clear()  # The list holds this frame's own objects too, and would live on in that cycle.

    def _peak(self, profile: Any, live_objects: list[Any]) -> int | None:
        if self._replayed:  # A graph's tensors were allocated at its capture, and count as free ever since.
            return sizes.lifetime_peak_bytes()
        if gpus_in_use():
            return sizes.gpu_peak_bytes(roots_of(profile))
        return sizes.cpu_peak_bytes(roots_of(profile), live_objects)

    def _learn(self, tracer: LineTracer, ops: list[Op], live_objects: list[Any]) -> None:
        if tracer.failure:
            raise tracer.failure
        modules = ModuleCalls()
        sites = sites_of_spots(tracer, modules, live_objects)
        if any(self._replayed):
            self._captured_sites = sites_of_spots(WATCH.tracer, modules, live_objects)
        self._step = LearnedStep(ops, sites, modules)

    def add_to(self, recorded: Recorded, profile: Any, first_kept: int) -> Recorded:
        """`profile` is the finished one of the profiled steps, which count from the step `first_kept` on."""
        fields: dict[str, Any] = {"parameters": tuple(self._optimizers.sets), "peak_memory_bytes": self._peak_bytes}
        if self._peak_bytes is None:  # The script was too short for an extra step, or its steps allocate nothing.
            with optional("the peak of memory"):
                fields["peak_memory_bytes"] = sizes.lifetime_peak_bytes()
        fields["padding"] = self._padding
        if self._allocations:
            with optional("the allocations"):
                fields["allocations"] = self._allocations.stored(profile, first_kept)
        if self._step:
            site_numbers: dict[Site, int] = {}
            with optional("the ops of its CUDA graphs"):
                fields["graphs"] = self._graphs(profile, site_numbers)
            with optional("modules and lines"):
                fields["origins"] = self._step.origins(profile, site_numbers)
        return msgspec.structs.replace(recorded, **fields)

    def _graphs(self, profile: Any, site_numbers: dict[Site, int]) -> tuple[Graph, ...]:
        def site_of_spot(spot: int) -> int:
            return site_numbers.setdefault(self._captured_sites[spot], len(site_numbers))

        return tuple(graphs_of(profile, self._replayed, site_of_spot)) if any(self._replayed) else ()
