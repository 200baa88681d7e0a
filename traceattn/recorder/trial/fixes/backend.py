"""`cudnn` and `flash`."""

from contextlib import suppress
from typing import Any

import torch
from torch.nn import Module, attention

from traceattn.recorder.dispatch import SDPA_BACKENDS
from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class PreferBackend(Application):
    """Puts one SDPA backend first. Calls that it refuses fall to the others, so that none fails."""

    needs_model = True
    obstacle = "SDPA chose other backends all the same"

    def __init__(self, backend: str) -> None:
        self._backends = list(dict.fromkeys([SDPA_BACKENDS[backend], *SDPA_BACKENDS.values()]))
        self._select = getattr(attention, "_sdpa_kernel", None)
        if self._select is None or not hasattr(torch._C, "_set_sdp_priority_order"):
            self._select, self.obstacle = None, "putting one backend first needs torch 2.6"
            return
        # The script's own `with sdpa_kernel(...)` is what this fix replaces.
        attention._sdpa_kernel = lambda *_, **__: None
        with suppress(AttributeError):
            # Else the compiler's disk cache may hand back a graph that was built with another backend.
            torch.compiler.config.cache_key_tag += backend

    def adopt(self, model: Module, call: Call) -> Call:
        select = self._select
        if select is None:
            return call
        # torch puts its own order in place when it first chooses, so let it do that now.
        sample = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=next(model.parameters()).device)
        with suppress(RuntimeError):
            torch._fused_sdp_choice(sample, sample, sample)

        def with_backend(*args: Any, **kwargs: Any) -> Any:
            select(self._backends, set_priority=True)  # The script may call `enable_flash_sdp` at any time.
            return call(*args, **kwargs)

        return with_backend
