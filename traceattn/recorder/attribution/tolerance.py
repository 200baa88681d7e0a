"""Learning leans on torch's internals. If another version breaks it, the recording is still worth having."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_ERRORS_ONLY = 2  # a level of torch's C++ log, for which Python has no switch


@contextmanager
def optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.getLogger("traceattn").warning(
            "traceattn: this recording will lack %s (%s: %s).", what, type(error).__name__, error
        )


@contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Its C++ log warns of things that we do on purpose, such as freeing a tensor that is older than a profile."""
    try:
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("*c10.[sd][oyl]*"))))
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, ValueError, StopIteration):
        level = ctypes.c_int()
    earlier = level.value
    level.value = max(earlier, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = earlier
