"""Python imports this as it starts, in every process of a script that we follow: its folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

# os.path, since pathlib would slow the start of every process.
_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_ABOVE_PACKAGE = os.path.normpath(f"{_HERE}/../../../..")


def _load(spec: ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    # The same traceattn that started the script, even if this interpreter has another or none.
    _load(importlib.machinery.PathFinder.find_spec("traceattn", [_ABOVE_PACKAGE]))
    from traceattn.recorder.script import entering as recording
    from traceattn.recorder.watch import entering as watching

    recording.enter()
    watching.enter()
    # The environment's own, which this file has hidden.
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize"))
