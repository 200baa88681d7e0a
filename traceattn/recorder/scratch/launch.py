"""Sets up the kernel's layers in a fresh process, which then becomes the user's command."""

import os
import signal
import sys
from typing import NoReturn

from traceattn.recorder.messages import say
from traceattn.recorder.scratch import guards, mounts
from traceattn.recorder.scratch.layout import ALLOW_HINT, LAYOUT_VARIABLE, Layout, is_within_any, mount_namespace

UNUSABLE_INPUT = 2
NO_KERNEL_GUARD = (
    "This machine allows neither a mount namespace nor Landlock. The writes of Python and of the usual libraries are "
    "held back and other programs are refused, but native code that opens files by itself cannot be stopped"
)


def main() -> NoReturn:
    layout, command = Layout.of_this_process(), sys.argv[1:]
    try:
        layout = _restrict_this_process(layout)
        _move_temporary_files(layout)
    except OSError as error:
        _fail(f"The script's writes cannot be held back ({error}). {ALLOW_HINT}.")
    if layout.kernel_guard and sys.platform == "darwin":
        command = guards.sandboxed(command, layout.writable)
    elif not layout.overlaid and not guards.is_guarded(layout):
        if not guards.is_harmless_program(command[0]):
            _fail(f"This machine cannot hold back the writes of {command[0]}, which is not Python. {ALLOW_HINT}.")
        say(NO_KERNEL_GUARD)
    os.environ[LAYOUT_VARIABLE] = layout.to_text()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        _fail(f"{command[0]}: cannot be started ({error.strerror}).")


def _restrict_this_process(layout: Layout) -> Layout:
    # Without overlays, a namespace serves only as a guard, and Landlock is the one that changes less.
    wants_namespace = layout.overlay or (layout.kernel_guard and not guards.landlock_version())
    if wants_namespace and (access := mounts.possible_access()):
        overlaid = mounts.enter_namespace(layout, access)
        layout = layout._replace(overlaid=overlaid, namespace=mount_namespace())
    if layout.kernel_guard:
        guards.apply_landlock([*layout.writable, *layout.overlaid])
    return layout


def _move_temporary_files(layout: Layout) -> None:
    """Compilers and sockets need a temporary folder that takes writes. Links lead to what the usual one holds."""
    usual = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    if is_within_any(usual, (*layout.overlaid, *layout.writable)):
        return
    os.environ["TMPDIR"] = layout.short_temporary
    for name in os.listdir(usual) if os.access(usual, os.R_OK) else ():
        os.symlink(f"{usual}/{name}", f"{layout.temporary}/{name}")


def _fail(message: str) -> NoReturn:
    say(message)
    sys.exit(UNUSABLE_INPUT)
