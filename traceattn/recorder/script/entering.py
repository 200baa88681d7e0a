"""The first thing that each Python process of a recorded script does. Most never import torch, so it is kept light."""

import json
import os
import sys

from traceattn.recorder.importing import after_import
from traceattn.recorder.scratch.layout import LAYOUT_VARIABLE

PLAN_VARIABLE = "TRACEATTN_PLAN"
STATUS_FOLDER_VARIABLE = "TRACEATTN_STATUS_FOLDER"


def enter() -> None:
    if os.environ.get("TRACEATTN_PATCHED"):
        from traceattn.recorder.script.patched import use_patched_files

        use_patched_files()
    if os.environ.get(LAYOUT_VARIABLE):
        from traceattn.recorder.scratch.entering import hold_back_this_process

        hold_back_this_process()
    plan, status_folder = os.environ.get(PLAN_VARIABLE), os.environ.get(STATUS_FOLDER_VARIABLE)
    is_compile_worker = any("compile_worker" in word for word in sys.orig_argv[:2])
    if not plan or not status_folder or is_compile_worker:
        return

    def follow() -> None:
        from traceattn.recorder.requirements import report_failure, require_version

        try:
            require_version(sys.modules["torch"].__version__)  # The script may run in another environment than ours.
            from traceattn.recorder.script.following import follow_this_process
        except Exception as error:  # It is ours, and must not come out of the script's `import torch`.
            report_failure(error, status_folder, leave=not json.loads(plan)["keep_running"])
        else:
            follow_this_process(plan, status_folder)

    # Scripts set variables such as OMP_NUM_THREADS before they import torch, so we must not import it first.
    after_import("torch", follow)
