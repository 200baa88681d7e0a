"""`fused-optimizer`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from traceattn.recorder.trial.fixes.application import Application


class FusedOptimizer(Application):
    obstacle = "only torch's Adam, AdamW and SGD take fused=True, and the script steps none of them"

    def __init__(self) -> None:
        self._names: dict[str, None] = {}  # of the optimizers' classes, in the order in which they were made
        for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
            optimizer.__init__ = self._fused(optimizer.__init__)

    def _fused(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def construct_fused(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("differentiable"):
                self.obstacle = "a differentiable optimizer cannot be fused"
                return construct(optimizer, *args, **kwargs)
            if kwargs.get("fused"):  # by the script, or by us as AdamW hands over to Adam
                if self.line is None:
                    self.obstacle = "the optimizer is fused already"
                return construct(optimizer, *args, **kwargs)
            self._names[type(optimizer).__name__] = None
            first, *others = self._names
            likewise = f"  # and likewise {', '.join(others)}" if others else ""
            self.line = f"optimizer = {first}(..., fused=True){likewise}"
            self.obstacle = "fused=True was overridden, by a parameter group, a checkpoint or the optimizer's own step"
            return construct(optimizer, *args, **kwargs | {"fused": True, "foreach": None})

        return construct_fused
