"""Starts the command that is to be watched."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.recorder.destination import absolute
from traceattn.recorder.options import Progress
from traceattn.recorder.script.runner import STARTUP_FOLDER
from traceattn.recorder.watch.entering import WATCH_VARIABLE
from traceattn.recorder.watch.files import make_folders


def become_watched(command: Sequence[str], folder: Path, say: Progress) -> int:
    """This process becomes the command, so its input, signals and exit status pass through nothing of ours.

    Only on Windows, which has no such call, does this return.
    """
    folder, environment = absolute(folder), dict(os.environ)
    try:
        make_folders(folder)
    except OSError as error:  # A job that has queued for a day must not fail for this.
        say(f"{error.filename}: cannot be written ({error.strerror}), so the training runs unwatched.")
    else:
        environment[WATCH_VARIABLE] = json.dumps([str(folder), time.time()])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    try:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the script too.
            return subprocess.call(command, env=environment)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit.
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], list(command), environment)
    except OSError as error:
        raise TraceError(f"{command[0]}: cannot be started ({error.strerror}).") from error
