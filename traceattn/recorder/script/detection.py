"""Finds the steps of a script that knows nothing of us."""

import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch

from traceattn.recorder.device import is_capturing
from traceattn.recorder.patching import wrapped
from traceattn.recorder.script.intent import generation_part
from traceattn.recorder.script.step_period import Cycle, Updates
from traceattn.recorder.timing import compilations

OPTIMIZER = "optimizer"
MODULE = "module"
LEAST_NODES_IN_FORWARD = 3  # a layer, a loss and its reduction; a stray op on a weight is no forward pass
_IN_BACKWARD = "the optimizers that step inside the backward pass"


class Listener(Protocol):
    def on_step(self, kind: str) -> None: ...
    def on_optimizer(self) -> None: ...
    def on_generation(self, part: str) -> None: ...
    def adopts_fork(self) -> bool:
        """Whether this forked child is to be followed from now on."""


class StepFinder:
    """Tells its listener of each step: optimizer steps once an optimizer exists, module calls until then.

    It wraps methods, as torch's hooks will not do: those of an optimizer run inside its profiler span, which a step
    marker must not cut, and global module hooks slow every module and upset torch.compile.
    """

    def __init__(self, listener: Listener, *, modules_until_first_update: bool) -> None:
        self.has_optimizer = False
        self.updates = Updates()
        self._module_cycle = Cycle()
        self._listener = listener
        self._modules_until_first_update = modules_until_first_update
        self._pid = os.getpid()
        self._hooks = ExitStack()
        self._module_hook = ExitStack()
        self._has_weights: dict[int, bool] = {}
        self._optimizer_classes: set[type] = set()
        self._nodes = 0  # that autograd had made by the last optimizer call
        self._active = False
        self._takes_module_calls = True
        self._in_listener = False
        self._in_module = False
        self._in_update = False
        self._in_backward = False
        self._updated_in_backward = False

    def upsets(self) -> int:
        """Rises whenever something is compiled, or what counts as a step has changed."""
        return compilations() + self.updates.cycle.changes + self._module_cycle.changes

    @contextmanager
    def listening(self) -> Iterator[None]:
        scaler = torch.amp.GradScaler
        hooks: list[tuple[object, str, Callable[[Any], Any]]] = [
            # Every optimizer calls this when it is made or unpickled, to put torch's span around its class's `step`.
            (torch.optim.Optimizer, "_patch_step_function", self._noticing_optimizers),
            # The scaler's step counts whether or not it lets the optimizer take its own.
            (scaler, "step", functools.partial(self._counted_update, position=1)),
            # backward() and grad() both end here, under whatever name they were imported.
            (torch.autograd, "_engine_run_backward", self._counted_backward),
            (torch.cuda.CUDAGraph, "replay", self._counted_replay),
        ]
        for hook in hooks:
            self._hooks.enter_context(wrapped(*hook))
        self._hooks.enter_context(self._module_hook)
        self._module_hook.enter_context(wrapped(torch.nn.Module, "__call__", self._counted_call))
        self._active = True
        try:
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        self._active = False
        self._hooks.close()

    def _is_followed(self) -> bool:
        """Forked children inherit these wrappers, and the profiler belongs to one thread."""
        if not self._active or self._in_listener or threading.current_thread() is not threading.main_thread():
            return False
        if os.getpid() != self._pid and self._listener.adopts_fork():
            self._pid = os.getpid()
        return os.getpid() == self._pid

    def adopt_optimizers(self) -> None:
        """Count the calls of those that were made before we listened, as in an earlier cell of a notebook."""
        for one in gc.get_objects():
            # torch marks each `step` that it puts its span around. A framework's wrapper has none, and may not update.
            if issubclass(type(one), torch.optim.Optimizer) and getattr(type(one).step, "hooked", False):
                self._count_calls_of(type(one))
                if "step" in vars(one):  # A scheduler has put it there, and it goes round the class's.
                    self._hooks.enter_context(wrapped(one, "step", functools.partial(self._counted_bound, id(one))))

    def leave_modules(self) -> None:
        """From now on, only optimizers make steps."""
        self._takes_module_calls = False
        self._module_hook.close()

    def _noticing_optimizers(self, add_span: Callable[[object], None]) -> Callable[[object], None]:
        def notice(optimizer: object) -> None:
            add_span(optimizer)
            if not self._active:
                return
            self._count_calls_of(type(optimizer))
            if not self.has_optimizer:
                self.has_optimizer = True
                if not self._modules_until_first_update:
                    self.leave_modules()
                if self._is_followed():
                    self._listener.on_optimizer()

        return notice

    def _count_calls_of(self, optimizer_class: type) -> None:
        owner = next(cls for cls in optimizer_class.__mro__ if "step" in vars(cls))
        if owner not in self._optimizer_classes:
            self._optimizer_classes.add(owner)
            self._hooks.enter_context(wrapped(owner, "step", functools.partial(self._counted_update, position=0)))

    def _counted_update(self, step: Callable[..., Any], position: int) -> Callable[..., Any]:
        """`position` is that of the optimizer among the arguments."""
        return self._counted(
            step, lambda args, kwargs: id(args[position] if args[position:] else kwargs.get("optimizer"))
        )

    def _counted_bound(self, optimizer_id: int, step: Callable[..., Any]) -> Callable[..., Any]:
        return self._counted(step, lambda args, kwargs: optimizer_id)

    def _counted(self, step: Callable[..., Any], identify: Callable[[Any, Any], int]) -> Callable[..., Any]:
        def begin() -> bool:
            if self._in_backward:  # On a GPU this is one of autograd's threads.
                self._updated_in_backward = True
                return False
            is_outermost = not self._in_update and self._is_followed()
            self._in_update |= is_outermost
            return is_outermost

        def end(args: tuple[object, ...], kwargs: dict[str, object], succeeded: bool) -> None:
            self._in_update = False
            if succeeded:
                self._count_update(identify(args, kwargs))

        return _between(begin, step, end)

    def _counted_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def begin() -> bool:
            if self._in_backward or not self._is_followed():
                return False
            self._in_backward, self._updated_in_backward = True, False
            self.updates.add_pass()
            return True

        def end(args: object, kwargs: object, succeeded: bool) -> None:
            self._in_backward = False
            # Inside an optimizer's closure, that optimizer's own call ends the step.
            if succeeded and self._updated_in_backward and not self._in_update:
                self._count_update(_IN_BACKWARD)

        return _between(begin, backward, end)

    def _counted_replay(self, replay: Callable[[object], None]) -> Callable[[object], None]:
        @functools.wraps(replay)
        def counted(graph: object) -> None:
            # It may hold a whole pass. Inside an optimizer's call or a backward pass, it is part of that.
            if self.updates.has_seen_pass and not self._in_update and not self._in_backward:
                self.updates.add_pass()
            replay(graph)

        return counted

    def _count_update(self, optimizer: object) -> None:
        self.leave_modules()
        # A forward pass shows in autograd's count of its nodes, at no cost to the modules.
        nodes_before, self._nodes = self._nodes, torch._C._autograd._get_sequence_nr()
        if self._nodes - nodes_before >= LEAST_NODES_IN_FORWARD:
            self.updates.add_pass()
        if not is_capturing() and self.updates.ends_step(optimizer):
            self._tell_step(OPTIMIZER)

    def _counted_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_module or self._in_backward or not self._is_followed():
                return call(module, *args, **kwargs)
            self._in_module = True
            try:
                result = call(module, *args, **kwargs)
            finally:
                self._in_module = False
            self._count_call(module, args, kwargs)
            return result

        return counted

    def _count_call(self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if id(module) not in self._has_weights:
            self._has_weights[id(module)] = next(module.parameters(), None) is not None
        # Losses and transforms are modules too, but say nothing about steps.
        if not self._takes_module_calls or not self._has_weights[id(module)] or is_capturing():
            return
        if part := generation_part(args, kwargs):
            self._listener.on_generation(part)
        if self._module_cycle.ends_step(id(module)):
            self._tell_step(MODULE)

    def _tell_step(self, kind: str) -> None:
        self._in_listener = True  # The recorder runs a tiny backward pass of its own.
        try:
            self._listener.on_step(kind)
        finally:
            self._in_listener, self._nodes = False, torch._C._autograd._get_sequence_nr()


def _between(begin: Callable[[], bool], original: Callable[..., Any], end: Callable[..., None]) -> Callable[..., Any]:
    """Call `original` after `begin`, and then `end` if `begin` said yes."""
    # Hidden from torch.compile, so that a compiled optimizer step still comes here every time.
    begin, end = torch._disable_dynamo(begin), torch._disable_dynamo(end)

    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if not begin():
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            end(args, kwargs, False)
            raise
        end(args, kwargs, True)
        return result

    return counted
