"""Guesses what a script's module calls are for: an evaluation before training, or a part of generating text."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType

import torch

from traceattn.recorder.extra_work import DECODE, PREFILL

_TRAINING_NAME = re.compile(r"backward|optim|fit|train|train_\w+|\w*(Trainer|[Oo]ptimizer|Adam|SGD)\w*")
_NOT_THE_SCRIPTS = ("torch", "traceattn")
# How transformers, gpt-fast and Llama's reference code pass a key-value cache, or the place in it.
_CACHE_ARGUMENTS = ("past_key_values", "use_cache", "cache_position", "kv_cache", "input_pos", "start_pos")
_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids")


def seems_to_train() -> bool:
    """Whether the main script, or a function that is running now, mentions training.

    A wrong yes costs only time: the script is given a while to make its optimizer.
    """
    codes = [
        frame.f_code
        for frame in _callers()
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPTS
    ]
    # In a process that mp.spawn started, the script's top level is no longer running.
    with suppress(AttributeError, TypeError, OSError, SyntaxError, ValueError):
        main = Path(sys.modules["__main__"].__file__)  # type: ignore[arg-type]
        codes.append(compile(main.read_bytes(), main, "exec"))
    return any(map(mentions_training, codes))


def mentions_training(code: CodeType) -> bool:
    return any(map(_TRAINING_NAME.fullmatch, names_in(code)))


def generation_part(args: Sequence[object], kwargs: Mapping[str, object]) -> str | None:
    """Whether a call of the model decodes one token or reads a prompt; None if it is no part of generating text."""
    length = _token_count(args, kwargs)
    if length is None:
        return None
    has_cache = any(kwargs.get(name) is not None and kwargs[name] is not False for name in _CACHE_ARGUMENTS)
    if not has_cache and not any("generate" in frame.f_code.co_name for frame in _callers()):
        return None
    return DECODE if length == 1 else PREFILL


def _token_count(args: Sequence[object], kwargs: Mapping[str, object]) -> int | None:
    """In each sequence of the call's input."""
    for tokens in (*map(kwargs.get, _TOKEN_ARGUMENTS), *args[:1]):
        if isinstance(tokens, torch.Tensor) and tokens.dtype in (torch.int32, torch.int64) and tokens.dim() == 2:
            return None if tokens.is_nested else tokens.shape[1]
    embedded = kwargs.get("inputs_embeds")
    return embedded.shape[1] if isinstance(embedded, torch.Tensor) and embedded.dim() == 3 else None


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
