"""Follows the Python code of a step line by line, and leaves a marker in the running profile at each new spot.

A trace function sees the very line that calls an op, where the profiler's own stacks give only the function. Unlike a
module hook or a dispatch mode, it is nothing that torch.compile guards on, and it changes no path through torch.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo import eval_frame  # torch 2.4 has it as an attribute, which no import can go through
from torch._C._profiler import _RecordFunctionFast

from traceattn.recorder.attribution.files import Line, Owner, owner_and_name
from traceattn.recorder.attribution.module_calls import ModuleCalls
from traceattn.recorder.attribution.spots import Generated, Spot, graph_being_run
from traceattn.recorder.device import gpus_in_use

MARKER = "traceattn: spot "
# A function that runs more lines than this in one step is a loop over data. Its caller's line then stands for it.
MOST_LINES = 50_000
_MODULE_METHODS = ("_wrapped_call_impl", "forward", "training_step")
_GENERATED = "torch._inductor.runtime.compile_tasks."  # the package of Inductor's generated code
_TORCH_LAYERS = ("torch.nn.functional", "torch.nn.utils", "torch.optim", "torch.amp")

Tracer = Callable[[FrameType, str, Any], Any]


@dataclass
class _Code:
    """What is to be done with the frames of one function."""

    owner: Owner
    file: str
    has_lines: bool  # that are to be followed
    is_generated: bool
    may_be_module: bool
    is_users_method: bool
    watcher: Callable[[FrameType, str], None] | None
    lines_left: int = MOST_LINES


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[tuple[FrameType, _Code]] = []
        self.spots = [Spot()]  # that outside all the frames, and then that of each
        self.marked: Spot | None = None


class LineTracer:
    """`watchers` are called, by a function's name, with its frame and `call` or `return`.

    `on_line` is called before each line, which then includes the lines of torch's own layers and optimizers.
    """

    def __init__(
        self,
        modules: ModuleCalls,
        watchers: dict[str, Callable[[FrameType, str], None]],
        on_line: Callable[[], None] | None = None,
    ) -> None:
        self.modules = modules
        self.spots: dict[Spot, int] = {}  # each with the number in its marker
        self.resting: set[Line] = set()  # the user's lines that were running throughout, such as `trainer.train()`
        self.failure: Exception | None = None
        self._on_line = on_line
        self._watchers = watchers
        self._codes: dict[CodeType, _Code | None] = {}
        self._forward_spots: dict[int, Spot] = {}  # of compiled graphs, by autograd's sequence number
        self._thread = _Thread()
        self._is_on = False

    @contextmanager
    def tracing(self) -> Iterator[None]:
        from torch._dynamo.eval_frame import skip_code

        skip_code(self._trace.__code__)  # It runs amid compiled code, and must not be compiled itself.
        earlier, earlier_of_frame = sys.gettrace(), {}
        for frame in _frames_from_outermost(sys._getframe()):
            if code := self._describe(frame):
                earlier_of_frame[frame], frame.f_trace = frame.f_trace, self._trace
                self._enter(frame, code)
        self.resting = {spot.user for spot in self._thread.spots if spot.user}
        _set_on_autograd_threads(self._trace)
        self._is_on = True
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(earlier)
            self._is_on = False
            for frame, _ in self._thread.frames:
                frame.f_trace = earlier_of_frame.get(frame)
            self._thread = _Thread()
            _set_on_autograd_threads(None)

    def mark_anew(self) -> None:
        """For a profile that has just begun, and so has seen no marker yet."""
        self._thread.marked = None
        self._mark()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        if not self._is_on or self._codes.get(frame.f_code, True) is None:
            return None
        compiler = eval_frame.set_eval_frame(None)
        try:
            return self._trace if self._follow(frame, event) else None
        except Exception as error:  # Raised from here, it would end the user's training.
            self.failure, self._is_on = error, False
            return None
        finally:
            eval_frame.set_eval_frame(compiler)

    def _follow(self, frame: FrameType, event: str) -> bool:
        code, thread = self._describe(frame), self._thread
        if code is None or (event == "call" and code.lines_left <= 0):
            return False
        if code.watcher and event in ("call", "return"):
            code.watcher(frame, event)
        if event == "call":
            frame.f_trace_lines = code.has_lines
            self._enter(frame, code)
        elif not thread.frames or thread.frames[-1][0] is not frame:
            return True
        elif event == "return":
            thread.frames.pop()
            thread.spots.pop()
        elif event == "line":
            self._move(frame, code)
        self._mark()
        return True

    def _describe(self, frame: FrameType) -> _Code | None:
        code = frame.f_code
        if code not in self._codes:
            is_generated = str(frame.f_globals.get("__name__")).startswith(_GENERATED)
            owner, file = (Owner.NOBODY, code.co_filename) if is_generated else owner_and_name(code.co_filename)
            is_method = code.co_varnames[:1] == ("self",)
            may_be_module = is_method and code.co_name in _MODULE_METHODS
            is_users_method = is_method and owner == Owner.USER and not code.co_name.startswith("__")
            watcher = self._watchers.get(code.co_name)
            is_fine = bool(self._on_line) and str(frame.f_globals.get("__name__")).startswith(_TORCH_LAYERS)
            has_lines = owner != Owner.NOBODY or is_generated or is_fine
            described = _Code(owner, file, has_lines, is_generated, may_be_module, is_users_method, watcher)
            self._codes[code] = described if has_lines or may_be_module or watcher else None
        return self._codes[code]

    def _enter(self, frame: FrameType, code: _Code) -> None:
        spot = self._thread.spots[-1]
        # A script may go into its model by another method than `forward`, as in `model.compute_loss(batch)`.
        may_be_module = code.may_be_module or (code.is_users_method and spot.module < 0)
        if may_be_module and issubclass(type(module := frame.f_locals.get("self")), torch.nn.Module):
            spot = spot._replace(module=self.modules.enter(spot.module, module))  # type: ignore[arg-type]
        if code.is_generated and not spot.generated:
            spot = self._enter_generated(frame, spot)
        self._thread.frames.append((frame, code))
        self._thread.spots.append(_at_line(spot, frame, code))

    def _enter_generated(self, frame: FrameType, spot: Spot) -> Spot:
        graph, node = graph_being_run(frame), torch._C._current_autograd_node()
        # Under checkpointing a forward graph runs inside a node too, but it is called by a compiled function.
        if node is not None and graph is None:
            forward = self._forward_spots.get(node._sequence_nr())
            return spot._replace(generated=Generated(frame.f_code.co_filename, 0, None, forward))
        spot = spot._replace(generated=Generated(frame.f_code.co_filename, 0, graph))
        if torch._C._autograd._get_sequence_nr() - 1 not in self._forward_spots:
            self._forward_spots[torch._C._autograd._get_sequence_nr() - 1] = spot
        return spot

    def _move(self, frame: FrameType, code: _Code) -> None:
        spots = self._thread.spots
        if code.owner == Owner.USER and spots[-1].user:
            self.resting.discard(spots[-1].user)
        code.lines_left -= 1
        if code.lines_left > 0 or len(spots) <= 2:
            spots[-1] = _at_line(spots[-1], frame, code)
        else:
            frame.f_trace_lines = False
            spots[-1] = spots[-2]._replace(module=spots[-1].module)

    def _mark(self) -> None:
        thread = self._thread
        if self._on_line:
            self._on_line()
        if (spot := thread.spots[-1]) != thread.marked:
            thread.marked = spot
            with _RecordFunctionFast(f"{MARKER}{self.spots.setdefault(spot, len(self.spots))}"):
                pass


def _leave_a_child_alone() -> None:
    """A loader's workers that start during the step would otherwise be traced for as long as they live."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), LineTracer):
        sys.settrace(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_a_child_alone)


def _at_line(spot: Spot, frame: FrameType, code: _Code) -> Spot:
    number = frame.f_lineno
    if number is None:
        return spot
    if code.is_generated and spot.generated and spot.generated.file == code.file:
        return spot._replace(generated=spot.generated._replace(number=number))
    if code.owner == Owner.USER:
        return Spot(spot.module, Line(code.file, number))
    return spot._replace(library=Line(code.file, number)) if code.owner == Owner.LIBRARY else spot


def _frames_from_outermost(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _set_on_autograd_threads(tracer: Tracer | None) -> None:
    """Each GPU's backward pass runs on a thread of torch's own, which only a backward pass can reach."""
    if torch._C._current_autograd_node() is not None:
        return  # This is that thread.
    caller = threading.get_ident()
    for index in gpus_in_use():
        with torch.inference_mode(False), torch.enable_grad():
            empty = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
            view = empty.view(0)
            view.register_hook(lambda _: sys.settrace(tracer) if threading.get_ident() != caller else None)
            torch.autograd.grad(view, empty, empty.detach())
