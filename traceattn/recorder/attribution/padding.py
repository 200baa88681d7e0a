"""Counts the padding in the batches of one step. It only holds on to tensors, and reads them once the step is over."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from traceattn.trace.formats.recording import PaddedBatch

MOST_TENSORS = 256  # of each kind; a step has one for each pass
_ARGUMENTS = {"embedding": ("input", "padding_idx"), "cross_entropy": ("target", "ignore_index")}
_MARKS_PADDING = ("src_key_padding_mask", "tgt_key_padding_mask", "key_padding_mask")  # torch's own layers


def _is_real(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_meta and not tensor.is_nested


class Padding:
    """A mask settles which tokens are real. Without one, it is told from the tokens and the targets."""

    def __init__(self) -> None:
        self._masks: dict[int, tuple[torch.Tensor, bool]] = {}  # each with whether it marks the real tokens
        self._tokens: list[tuple[torch.Tensor, Any]] = []  # with the embedding's `padding_idx`
        self._targets: list[tuple[torch.Tensor, Any]] = []  # with the loss's `ignore_index`

    @property
    def watchers(self) -> dict[str, Callable[[FrameType, str], None]]:
        """By the name of the function. A compiled model shows its arguments only to `_wrapped_call_impl`."""
        return dict.fromkeys(("forward", "_wrapped_call_impl", *_ARGUMENTS), self._on_frame)

    def _on_frame(self, frame: FrameType, event: str) -> None:
        if event != "call":
            return
        arguments, function = frame.f_locals, frame.f_code.co_name
        if frame.f_globals.get("__name__") == "torch.nn.functional":
            name, option = _ARGUMENTS[function]
            held = self._tokens if function == "embedding" else self._targets
            tensor = arguments[name]
            if _is_real(tensor) and not tensor.is_floating_point() and len(held) < MOST_TENSORS:
                held.append((tensor, arguments[option]))
            return
        named: Any = arguments.get("kwargs") if function == "_wrapped_call_impl" else arguments
        for name in ("attention_mask", *_MARKS_PADDING) if named else ():
            if _is_real(mask := named.get(name)) and mask.dim() == 2 and len(self._masks) < MOST_TENSORS:
                self._masks.setdefault(id(mask), (mask, name == "attention_mask"))

    def batches(self) -> tuple[PaddedBatch, ...]:
        """The distinct ones. Layers pass a mask on in other dtypes."""
        found = [_from_mask(*held) for held in self._masks.values()] or [
            self._from_tokens(*held) for held in self._tokens if held[0].dim() == 2
        ]
        self._masks, self._tokens, self._targets = {}, [], []
        return tuple(dict.fromkeys(filter(None, found)))

    def _from_tokens(self, tokens: torch.Tensor, padding_idx: int | None) -> PaddedBatch | None:
        """Padding is a run of one token at the end of a row, which the embedding or the loss knows for such."""
        if padding_idx is not None:
            return _up_to_last(tokens != padding_idx)
        rows, length = tokens.shape
        for targets, ignored in self._targets:
            if targets.numel() == rows * length and targets.device == tokens.device:
                has_target = targets.reshape(rows, length) != ignored
                if bool((tokens == tokens[:, :1]).all()) or bool((tokens.diff() == 1).all()):
                    return None  # types of tokens, or positions
                return _up_to_last(has_target | (tokens != tokens[:, -1:]))
        return None


def _from_mask(mask: torch.Tensor, marks_real: bool) -> PaddedBatch | None:
    is_real = mask != 0 if marks_real else mask == 0
    is_over_scores = mask.shape[0] == mask.shape[1] > 1 and bool((is_real == torch.ones_like(is_real).tril()).all())
    is_bias = marks_real and bool((mask < 0).any())
    return None if is_over_scores or is_bias else PaddedBatch(mask.shape[1], tuple(is_real.sum(1).tolist()))


def _up_to_last(is_real: torch.Tensor) -> PaddedBatch:
    positions = torch.arange(1, is_real.shape[1] + 1, device=is_real.device)
    return PaddedBatch(is_real.shape[1], tuple((positions * is_real).amax(1).tolist()))
