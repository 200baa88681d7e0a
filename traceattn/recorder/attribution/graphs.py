"""Watches the capture of CUDA graphs, which is the only time that the ops of their kernels can be seen.

The profiler would show each op's launches, but would slow the steps that are timed later. So the ops are only listed,
and the graph is asked how many nodes it has at each line of Python and at each of autograd's nodes.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast

from traceattn.recorder.attribution.graph_ops import NODES_MARKER, Capture, read_capture
from traceattn.recorder.attribution.lines import LineTracer
from traceattn.recorder.attribution.module_calls import ModuleCalls
from traceattn.recorder.attribution.observer import Observed, observing
from traceattn.recorder.attribution.tolerance import optional
from traceattn.recorder.patching import wrapped

MOST_CAPTURES = 128  # a server captures a graph for each batch size and each piece of its model, and waits for it
_WHAT = "the ops of a CUDA graph"


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _graph_in_capture() -> ctypes.c_void_p:
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, graph = ctypes.c_int(), ctypes.c_void_p()
    if code := _driver().cuStreamGetCaptureInfo_v2(stream, ctypes.byref(status), None, ctypes.byref(graph), None, None):
        raise RuntimeError(f"the driver answered with error {code}")
    return graph


def _node_count(graph: ctypes.c_void_p) -> int:
    count = ctypes.c_size_t()
    _driver().cuGraphGetNodes(graph, None, ctypes.byref(count))
    return count.value


@dataclass
class _Running:
    stack: ExitStack
    observed: list[Observed]  # filled when the stack is closed
    graph: ctypes.c_void_p | None = None


class CaptureWatch:
    def __init__(self) -> None:
        self.captures: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()
        self.tracer = LineTracer(ModuleCalls(), {"_engine_run_backward": self._on_backward}, self._mark_nodes)
        self._running: _Running | None = None
        self._started = 0
        self._holders = 0
        self._patches = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._holders and torch.version.cuda:
            self._patches.enter_context(wrapped(torch.cuda.CUDAGraph, "capture_begin", self._around_begin))
            self._patches.enter_context(wrapped(torch.cuda.CUDAGraph, "capture_end", self._around_end))
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._patches.close()
                self._stop()

    def _around_begin(self, original: Callable[..., None]) -> Callable[..., None]:
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            self._stop()
            self.captures.pop(graph, None)
            is_profiled = torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled()
            if not is_profiled and self._started < MOST_CAPTURES:
                with optional(_WHAT):
                    self._start()
            try:
                original(graph, *args, **kwargs)
            except BaseException:
                self._stop()
                raise
            if self._running:
                with optional(_WHAT):
                    self._running.graph = _graph_in_capture()
                    self.tracer.mark_anew()

        return capture_begin

    def _around_end(self, original: Callable[..., None]) -> Callable[..., None]:
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
            running, was_counted = self._running, bool(self._running and self._running.graph)
            if running:
                self._mark_nodes()
                running.graph = None  # The handle dies with the capture.
            try:
                original(graph, *args, **kwargs)
            finally:
                self._stop()
            if running and was_counted:
                with optional(_WHAT):
                    if self.tracer.failure:
                        raise self.tracer.failure
                    self.captures[graph] = read_capture(running.observed)

        return capture_end

    def _start(self) -> None:
        self._started += 1
        observed: list[Observed] = []
        with ExitStack() as stack:
            stack.enter_context(observing(observed))
            stack.enter_context(self.tracer.tracing())
            self._running = _Running(stack.pop_all(), observed)

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with optional(_WHAT):
                running.stack.close()

    def _mark_nodes(self, *_: object) -> None:
        if self._running and self._running.graph:
            with _RecordFunctionFast(f"{NODES_MARKER}{_node_count(self._running.graph)}"):
                pass

    def _on_backward(self, frame: FrameType, event: str) -> None:
        """No Python runs between autograd's nodes, unless each has a hook."""
        if event != "call" or not self._running:
            return
        pending: list[Any] = [getattr(one, "grad_fn", None) for one in frame.f_locals.get("t_outputs", ())]
        seen: set[Any] = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                self._running.stack.callback(node.register_prehook(self._mark_nodes).remove)
                pending += [following for following, _ in node.next_functions]


WATCH = CaptureWatch()  # one for the process, since a graph can be captured before its recording begins
watching_captures = WATCH.watching


@contextmanager
def noting_replays(replayed: list[Capture | None]) -> Iterator[None]:
    """Append the capture of each graph that is replayed, or None if it was not watched."""

    def around(original: Callable[..., None]) -> Callable[..., None]:
        def replay(graph: Any) -> None:
            replayed.append(WATCH.captures.get(graph))
            original(graph)

        return replay

    with wrapped(torch.cuda.CUDAGraph, "replay", around):
        yield
