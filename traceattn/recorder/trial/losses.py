"""Keeps every loss of a script. They stay on the device until the recording is over, so no step waits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from traceattn.recorder.device import is_capturing

OUTPUT_SAMPLE = 256


class Losses:
    """A loss is whatever `backward` is called on, before a GradScaler has scaled it."""

    def __init__(self) -> None:
        self.step = 0  # how many are over
        self.steps: list[int] = []  # for each loss
        self._losses: list[torch.Tensor] = []
        self._output: torch.Tensor | None = None
        self._scaled: tuple[int, torch.Tensor] | None = None  # a scaled loss's id, with the loss as it was
        self._in_backward = False
        torch.autograd.backward = self._watched_backward(torch.autograd.backward)
        torch.amp.GradScaler.scale = self._watched_scale(torch.amp.GradScaler.scale)

    @property
    def seen(self) -> bool:
        return bool(self._losses)

    def keep_output(self, output: object) -> None:
        """For a script that has no loss."""
        tensors = [leaf for leaf in tree_leaves(output) if _holds_floats(leaf)]
        if tensors:
            self._output = _sample(tensors[0]).clone()

    def losses(self) -> tuple[float | None, ...]:
        return _read(self._losses)

    def outputs(self) -> tuple[float | None, ...]:
        return () if self._output is None or self._losses else _read([self._output])

    def _watched_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        @torch._disable_dynamo
        def notice(tensors: Any) -> None:
            self._keep(next(iter(tree_leaves(tensors)), None))

        @functools.wraps(backward)
        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward:  # Reentrant checkpointing runs a backward pass within the backward pass.
                return backward(tensors, *args, **kwargs)
            notice(tensors)
            self._in_backward = True
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = False

        return watched

    def _watched_scale(self, scale: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(scale)
        def watched(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if _holds_floats(outputs):
                self._scaled = id(scaled), outputs.detach()
            return scaled

        return watched

    def _keep(self, loss: Any) -> None:
        if self._scaled and self._scaled[0] == id(loss):
            loss = self._scaled[1]
        self._scaled = None
        if _holds_floats(loss) and not is_capturing():
            self.steps.append(self.step)
            # `output.backward(gradient)` has no single loss, so the output's size stands in.
            self._losses.append(loss.detach().clone() if loss.numel() == 1 else _sample(loss).abs().mean())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = _local(tensor.detach()).reshape(-1)
    return values[:: max(1, len(values) // OUTPUT_SAMPLE)]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local part is enough, and reading it needs no other rank."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _holds_floats(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_nested and value.numel() > 0


def _read(tensors: Sequence[torch.Tensor]) -> tuple[float | None, ...]:
    try:
        values = [value for tensor in tensors for value in _local(tensor).reshape(-1).tolist()]
    except RuntimeError:  # After a CUDA error nothing can be read from the device.
        return ()
    return tuple(value if math.isfinite(value) else None for value in values)
