"""Finds the script's models, which are the modules with weights that no other module calls, and gets round their calls.

`Module.__call__` hands over to `_compiled_call_impl` where that is set, as `Module.compile` does. Set on the class it
shows every outermost call; set on a model it costs the other modules nothing. torch leaves it out of copies and
pickles, and it is taken away while a model runs, so that torch.compile never meets it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext
from torch.nn import Module
from torch.utils.data import get_worker_info

Call = Callable[..., Any]
_HOOK = "_compiled_call_impl"


class Models:
    def __init__(self, adopt: Callable[[Module, Call], Call]) -> None:
        """`adopt(model, call)` runs before a model's first call, and returns what to call from then on."""
        self._adopt = adopt
        self._searching = False
        self._inside = False
        self._notice_compiled_models()

    def search(self, on: bool) -> None:
        """Models that were found stay adopted when the search is off."""
        self._searching = on
        self._show_class_hook(on and not self._inside)

    def _show_class_hook(self, shown: bool) -> None:
        setattr(Module, _HOOK, functools.partialmethod(_on_any_call, self) if shown else None)

    def is_outermost(self) -> bool:
        # Checkpointing calls a model's layers again in the backward pass, and forked loader workers inherit the hooks.
        in_backward = torch._C._current_graph_task_id() != -1
        is_trainer = threading.current_thread() is threading.main_thread() and get_worker_info() is None
        # torch 2.4's compiler calls modules on fake tensors, and `is_compiling` does not say so.
        is_traced = TracingContext.try_get() is not None
        return is_trainer and not self._inside and not in_backward and not is_traced

    def hook(self, model: Module) -> Call:
        own_call = vars(model).get(_HOOK)
        adopted_call: Call | None = None

        def on_call(*args: Any, **kwargs: Any) -> Any:
            nonlocal adopted_call
            plain_call = own_call or model._call_impl
            if torch.compiler.is_compiling() or not self.is_outermost():
                return plain_call(*args, **kwargs)
            self._inside, vars(model)[_HOOK] = True, own_call
            if self._searching:
                self._show_class_hook(False)
            try:
                if adopted_call is None:
                    adopted_call = self._adopt(model, plain_call)
                return adopted_call(*args, **kwargs)
            finally:
                self._inside, vars(model)[_HOOK] = False, on_call
                if self._searching:
                    self._show_class_hook(True)

        if own_call:
            on_call.__dict__.update(vars(own_call))  # so that it still shows as compiled
        vars(model)[_HOOK] = on_call
        return on_call

    def _notice_compiled_models(self) -> None:
        """`model.compile()` puts its own function in our place."""
        compile_in_place = Module.compile

        @functools.wraps(compile_in_place)
        def compile_and_hook(model: Module, *args: Any, **kwargs: Any) -> None:
            compile_in_place(model, *args, **kwargs)
            self.hook(model)

        Module.compile = compile_and_hook


def _on_any_call(module: Module, models: Models, /, *args: Any, **kwargs: Any) -> Any:
    # Losses and transforms are modules too, but have no weights.
    if torch.compiler.is_compiling() or not models.is_outermost() or next(module.parameters(), None) is None:
        return module._call_impl(*args, **kwargs)
    return models.hook(module)(*args, **kwargs)
