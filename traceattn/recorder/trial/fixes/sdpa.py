"""`sdpa`, for the libraries that have a switch for it."""

import sys
from typing import Any

from torch.nn import Module

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class Sdpa(Application):
    needs_model = True
    needs_edit = True
    obstacle = "it needs an edit, as only the models of transformers and timm have a switch for it"

    def adopt(self, model: Module, call: Call) -> Call:
        library = sys.modules.get("transformers.modeling_utils")
        for module in model.modules():
            if library and isinstance(module, library.PreTrainedModel):
                self._switch(module)
            elif vars(module).get("fused_attn") is False:  # timm
                module.fused_attn = True
                self.line = "timm.layers.set_fused_attn(True)  # before the model is made"
                self.obstacle = "the layers ignored fused_attn=True"
        return call

    def _switch(self, model: Any) -> None:
        if model.config._attn_implementation != "eager":
            return
        name = type(model).__name__
        self.obstacle = f"{name} has no SDPA to switch to in this version of transformers, so it needs an edit"
        if not getattr(model, "_supports_sdpa", False):
            return
        if hasattr(model, "set_attn_implementation"):
            model.set_attn_implementation("sdpa")
        else:
            model.config._attn_implementation = "sdpa"
        self.line = 'from_pretrained(..., attn_implementation="sdpa")  # or in the config'
        self.obstacle = f'{name} kept its own attention when switched; pass attn_implementation="sdpa" as it is made'
