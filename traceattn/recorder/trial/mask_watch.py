"""Reads the mask of every SDPA call. That waits for the device, so it has a run of its own, which is not timed."""

import sys
from collections import Counter
from typing import Any

import torch
from torch.nn import functional

from traceattn.recorder.device import is_capturing
from traceattn.recorder.masks import is_causal_mask, is_plain_mask
from traceattn.trace.formats.trial import MaskedCall

# The model that is running, the line that calls SDPA, and how often that line has run in this call of the model.
# So a layer is the same place in every step, whatever its shapes are.
_Place = tuple[int, object, int]


class MaskWatch:
    def __init__(self) -> None:
        self._causal: Counter[_Place] = Counter()
        self._other: Counter[_Place] = Counter()
        self._first_other_step: dict[_Place, int] = {}
        self._calls_of_line: Counter[object] = Counter()
        self._model = 0
        self._step = 1
        if hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("force_eager")  # Compiled code has no masks to read.
        attend = functional.scaled_dot_product_attention

        def scaled_dot_product_attention(
            query: Any,
            key: Any,
            value: Any,
            attn_mask: Any = None,
            dropout_p: float = 0.0,
            is_causal: bool = False,
            **options: Any,
        ) -> Any:
            if not torch.compiler.is_compiling() and not is_capturing() and not query.is_nested and not query.is_meta:
                caller = sys._getframe(1)
                self._read((caller.f_code, caller.f_lineno), query.size(-2), key.size(-2), attn_mask, is_causal)
            return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)

        functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]

    def on_model_call(self, model: torch.nn.Module) -> None:
        self._model = id(model)
        self._calls_of_line.clear()

    def on_step(self) -> None:
        self._step += 1
        self._calls_of_line.clear()

    def calls(self) -> tuple[MaskedCall, ...]:
        return tuple(
            MaskedCall(self._causal[place], self._other[place], self._first_other_step.get(place))
            for place in self._causal | self._other
        )

    def _read(self, line: object, q_len: int, kv_len: int, mask: Any, is_causal: bool) -> None:
        self._calls_of_line[line] += 1
        place = (self._model, line, self._calls_of_line[line])
        # Without padding, transformers passes is_causal=True where its compiled code passes a mask.
        if mask is None and not is_causal:
            return
        if mask is None or (q_len == kv_len and is_plain_mask(mask) and is_causal_mask(mask, q_len, kv_len)):
            self._causal[place] += 1
        else:
            self._other[place] += 1
            self._first_other_step.setdefault(place, self._step)
