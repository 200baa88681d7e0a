"""Replaces an attribute for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Put `wrap(original)` in the place of a class's or module's own attribute."""
    original = vars(owner)[name]
    replacement = wrap(original)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        # If someone has wrapped ours in turn, restoring would remove theirs too.
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)
