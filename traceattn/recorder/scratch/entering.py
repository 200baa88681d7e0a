"""Sets up the layers that live in Python, as each of the script's Python processes starts."""

import os
from contextlib import suppress

from traceattn.recorder.scratch import guards
from traceattn.recorder.scratch.file_calls import FileCalls, redirect_file_calls
from traceattn.recorder.scratch.layout import Layout, mount_namespace
from traceattn.recorder.scratch.libraries import redirect_libraries
from traceattn.recorder.scratch.remotes import switch_off_remotes
from traceattn.recorder.scratch.view import View, make_tree


def hold_back_this_process() -> None:
    layout = Layout.of_this_process()
    if layout.namespace != mount_namespace():
        layout = layout._replace(overlaid=())
    if not layout.overlaid and not guards.is_guarded(layout):
        # A daemon has started this process, as Slurm's does, so it has inherited nothing from `launch`.
        make_tree(layout)
        os.makedirs(layout.temporary, exist_ok=True)
        with suppress(OSError):  # Only another machine lacks it.
            os.symlink(layout.temporary, layout.short_temporary)
        if layout.kernel_guard:
            guards.apply_landlock(layout.writable)
        if not guards.is_guarded(layout):
            guards.guard_in_python(layout)
    if layout.redirect:
        calls = FileCalls(View(layout))
        redirect_file_calls(calls)
        redirect_libraries(calls, layout)
    switch_off_remotes(layout.temporary, layout.note)
