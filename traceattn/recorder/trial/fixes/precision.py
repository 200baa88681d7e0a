"""`tf32` and `bf16`."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class Tf32(Application):
    obstacle = "the same matmul kernels ran: they do not take fp32, or use TF32 already, or this GPU has none"

    def __init__(self) -> None:
        torch.set_float32_matmul_precision("high")

    def adopt(self, model: Module, call: Call) -> Call:
        torch.set_float32_matmul_precision("high")  # The script's own set-up may have switched it off.
        return call


class Bf16(Application):
    """Autocast from a model's call until the backward pass, so that it covers the loss, as it would if written by hand.

    model(x)   loss = ...   loss.backward()
    [------ autocast ------]
    """

    needs_model = True
    obstacle = "autocast changed no matmul: the script sets the precision itself, or its ops are beyond autocast"

    def __init__(self) -> None:
        self._region = ExitStack()

    def adopt(self, model: Module, call: Call) -> Call:
        device_type = next(model.parameters()).device.type
        if device_type != "cuda":
            self.line = f'with torch.autocast("{device_type}", torch.bfloat16): loss = ...'

        def with_autocast(*args: Any, **kwargs: Any) -> Any:
            if torch.is_autocast_enabled(device_type):
                return call(*args, **kwargs)
            if torch.is_grad_enabled():
                self._region.close()  # The script's own `autocast(enabled=False)` can have ended ours.
                self._region.enter_context(torch.autocast(device_type, torch.bfloat16))
                return call(*args, **kwargs)
            with torch.autocast(device_type, torch.bfloat16):
                output = call(*args, **kwargs)
            # A training script's evaluation is not what is being tried, and may well call `.numpy()`.
            return tree_map_only(torch.Tensor, _back_to_fp32, output) if self.trains else output

        return with_autocast

    def before_backward(self) -> None:
        self._region.close()

    def on_step(self) -> None:
        self._region.close()


def _back_to_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
