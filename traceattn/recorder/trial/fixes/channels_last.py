"""`channels-last`."""

import functools
from typing import Any

import torch
from torch import nn

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class ChannelsLast(Application):
    """Converts the convolutions' weights. Their outputs follow, and with them the rest of the model."""

    needs_model = True
    obstacle = "the model has no Conv2d whose layout would change"

    def __init__(self) -> None:
        construct = nn.parallel.DistributedDataParallel.__init__

        # DDP lays out its gradient buckets like the weights that it is given.
        @functools.wraps(construct)
        def convert_first(ddp: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            _convert(module)
            construct(ddp, module, *args, **kwargs)

        nn.parallel.DistributedDataParallel.__init__ = convert_first

    def adopt(self, model: nn.Module, call: Call) -> Call:
        _convert(model)
        return call


def _convert(model: nn.Module) -> None:
    # Weights that were converted in inference mode, as in a first evaluation, could never be trained.
    with torch.inference_mode(False):
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not isinstance(
                module.weight, nn.UninitializedParameter
            ):
                module.to(memory_format=torch.channels_last)
