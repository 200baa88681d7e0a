"""How traceattn speaks from inside a training's process, where only the standard library is sure to be there."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # stderr is closed, or its disk is full
        if sys.stderr:
            # torchrun's ranks are unbuffered. `print` writes its newline apart, and another rank could come between.
            sys.stderr.write(f"traceattn: {text}\n")
            sys.stderr.flush()
