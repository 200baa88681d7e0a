"""The first thing that each Python process of a watched command does. Most never import torch, so it is kept light."""

import json
import os
import sys

from traceattn.recorder.importing import after_import
from traceattn.recorder.messages import say
from traceattn.recorder.script.entering import PLAN_VARIABLE

WATCH_VARIABLE = "TRACEATTN_WATCH"  # JSON: the folder, and the time at which the command began


def enter() -> None:
    # A recording that the watched command makes is no part of its training.
    if (settings := os.environ.get(WATCH_VARIABLE)) and not os.environ.get(PLAN_VARIABLE):
        after_import("torch", lambda: _watch(settings))


def _watch(settings: str) -> None:
    if any("compile_worker" in word for word in sys.orig_argv[:2]):
        return
    try:
        from traceattn.recorder.requirements import require_version

        require_version(sys.modules["torch"].__version__)
        from traceattn.recorder.watch.watcher import Watcher

        Watcher(*json.loads(settings)).begin()
    except Exception as error:  # It is ours, and must not come out of the script's `import torch`.
        say(f"this process runs unwatched ({type(error).__name__}: {error}).")
