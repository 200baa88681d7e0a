"""`contiguous-mask` and `is-causal`. Both wrap `F.scaled_dot_product_attention`, which torch's layers call too."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module, functional

from traceattn.recorder.masks import is_causal_mask, is_plain_mask
from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.models import Call


class _MaskFix(Application):
    def __init__(self) -> None:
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
            attn_mask, is_causal = self.rewrite(query, key, attn_mask, is_causal)
            return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)

        functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]

    def rewrite(self, query: Any, key: Any, mask: Any, is_causal: bool) -> tuple[Any, bool]:
        raise NotImplementedError


class ContiguousMask(_MaskFix):
    obstacle = "the mask's strides are not what sends SDPA to the math backend"

    def rewrite(self, query: Any, key: Any, mask: Any, is_causal: bool) -> tuple[Any, bool]:
        return mask.contiguous() if is_plain_mask(mask) and mask.stride(-1) != 1 else mask, is_causal


class IsCausal(_MaskFix):
    """Reads the masks of the first steps to learn which to drop. `MaskWatch` has checked all the later ones."""

    obstacle = "no mask reached F.scaled_dot_product_attention in the first steps"

    def __init__(self) -> None:
        super().__init__()
        self._causal_calls: list[tuple[int, ...]] = []  # by `_signature`
        self._other_calls: list[tuple[int, ...]] = []
        self._flags_given: set[bool] = set()  # `is_causal` of the calls without a mask
        self._first_step = ExitStack()
        self._has_stepped = False

    def adopt(self, model: Module, call: Call) -> Call:
        # Compiled code has no masks to read, so the first step runs without it.
        if not self._has_stepped and hasattr(torch.compiler, "set_stance"):
            self._first_step.enter_context(torch.compiler.set_stance("force_eager"))
        return call

    def on_step(self) -> None:
        self._has_stepped = True
        self._first_step.close()

    def rewrite(self, query: Any, key: Any, mask: Any, is_causal: bool) -> tuple[Any, bool]:
        # With unequal lengths, is_causal aligns the triangle differently from a decoder's mask.
        if query.is_nested or query.size(-2) != key.size(-2) or not (mask is None or is_plain_mask(mask)):
            return mask, is_causal
        if self.may_wait and not torch.compiler.is_compiling() and type(query) is torch.Tensor:
            drop = self._learn(query, mask, is_causal)
        else:
            drop = mask is not None and self._was_causal(query, mask)
        return (None, True) if drop else (mask, is_causal)

    def _learn(self, query: Any, mask: Any, is_causal: bool) -> bool:
        if mask is None:
            self._flags_given.add(is_causal)
            return False
        causal = not mask.requires_grad and is_causal_mask(mask, query.size(-2), query.size(-2))
        calls = self._causal_calls if causal else self._other_calls
        if (signature := _signature(query, mask)) not in calls:
            calls.append(signature)
        if self._other_calls:
            self.obstacle = "the masks are not all causal: they also hide padding, add a bias or have another pattern"
        return causal

    def _was_causal(self, query: Any, mask: Any) -> bool:
        if self._other_calls:
            signature = _signature(query, mask)
            return signature in self._causal_calls and signature not in self._other_calls
        # When it is compiled, transformers passes a mask where it otherwise passes is_causal=True.
        return bool(self._causal_calls) or (True in self._flags_given and False not in self._flags_given)


def _signature(query: Any, mask: Any) -> tuple[int, ...]:
    return (*query.shape, *mask.shape)
