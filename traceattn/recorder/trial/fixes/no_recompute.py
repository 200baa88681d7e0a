"""`no-recompute`."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch.nn import Module

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call

_SWITCHES = {
    "gradient_checkpointing": "model.gradient_checkpointing_disable()  # diffusers: disable_gradient_checkpointing()",
    "grad_checkpointing": "model.set_grad_checkpointing(False)",  # timm
}
_CALL_DIRECTLY = "block(x)  # in place of checkpoint(block, x)"
_OWN_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


class NoRecompute(Application):
    line = _CALL_DIRECTLY
    obstacle = "the step runs as many ops as before: it recomputes nothing, or not through torch.utils.checkpoint"

    def __init__(self) -> None:
        torch.utils.checkpoint.checkpoint = _run_plainly

    def adopt(self, model: Module, call: Call) -> Call:
        for module in model.modules():
            for switch in _SWITCHES:
                if vars(module).get(switch) is True:
                    setattr(module, switch, False)
                    self._name_switch(module, switch)
        return call

    def _name_switch(self, module: Module, switch: str) -> None:
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "use_cache", None) is not None:
            # Checkpointing had kept the cache off. With one, transformers no longer keeps packed documents apart.
            config.use_cache = False
            self.line = "model.gradient_checkpointing_disable(); model.config.get_text_config().use_cache = False"
        elif self.line == _CALL_DIRECTLY:
            self.line = _SWITCHES[switch]


def _run_plainly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _OWN_OPTIONS})
