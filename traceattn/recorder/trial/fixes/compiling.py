"""`compile` and `graphs`."""

import torch
from torch.nn import Module

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class Compile(Application):
    needs_model = True

    def __init__(self, mode: str | None = None) -> None:
        self._mode = mode
        self._compiled: list[str] = []  # the models' class names
        self._any_needs_wrapper = False

    def adopt(self, model: Module, call: Call) -> Call:
        if isinstance(model, torch._dynamo.OptimizedModule):
            if self._mode is None:
                self.obstacle = "the script compiles its model already"
                return call
            model = model._orig_mod
        self._compiled.append(type(model).__name__)
        # `compile()` does nothing for torch's own classes, such as Sequential.
        needs_wrapper = type(model).forward.__module__.startswith("torch.nn.modules.")
        self._any_needs_wrapper |= needs_wrapper
        self.line = self._line()
        self.obstacle = "torch.compile left the model as it was; TORCH_LOGS=graph_breaks says why"
        return torch.compile(model if needs_wrapper else model._call_impl, mode=self._mode)

    def _line(self) -> str:
        mode = [f'mode="{self._mode}"'] if self._mode else []
        notes = []
        if self._any_needs_wrapper:
            code = f"compiled = torch.compile({', '.join(['model', *mode])})"
            notes.append("call this, but go on saving the model itself")
        else:
            code = f"model.compile({''.join(mode)})"
        if len(self._compiled) > 1:
            notes.append(f"for each that the script calls itself: {', '.join(dict.fromkeys(self._compiled))}")
        return f"{code}  # {'; '.join(notes)}" if notes else code

    def on_step(self) -> None:
        if self._mode:
            torch.compiler.cudagraph_mark_step_begin()
