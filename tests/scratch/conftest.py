import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from traceattn.recorder.scratch.guards import landlock_version
from traceattn.recorder.scratch.holding import holding_writes
from traceattn.recorder.scratch.layout import LAYOUT_VARIABLE
from traceattn.recorder.script.runner import STARTUP_FOLDER

# In a user namespace with no mapping, a further namespace is refused, as it is in a default Docker container.
NO_MOUNTS = ["unshare", "--user"]
NO_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
# Each is a command prefix, and the layers that are switched off.
SETTINGS = {
    "all": ([], ()),
    "all without root": (NO_ROOT, ()),
    "all where nothing can be mounted": (NO_MOUNTS, ()),
    "overlay alone": (NO_ROOT, ("redirect", "kernel_guard")),
    "redirect alone": (NO_MOUNTS, ("kernel_guard",)),
    "landlock alone": (NO_MOUNTS, ("redirect",)),
    "python guard alone": (NO_MOUNTS, ("redirect", "kernel_guard")),
}


def checksums(folder):
    """Of all that lies below `folder`, with modes and times."""
    found = {}
    for path in Path(folder).rglob("*"):
        status = path.lstat()
        content = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() and status.st_size < 1e8 else None
        found[str(path.relative_to(folder))] = (status.st_mode, None if path.is_dir() else status.st_mtime_ns, content)
    return found


@pytest.fixture(name="checksums", scope="session")
def _checksums():
    return checksums


@pytest.fixture(scope="session")
def prefix_for():
    def prefix(setting):
        words = SETTINGS[setting][0]
        if sys.platform != "linux" or subprocess.run([*words, "true"], capture_output=True).returncode:
            pytest.skip("needs user namespaces")
        if words == NO_MOUNTS and "kernel_guard" not in SETTINGS[setting][1] and not landlock_version():
            pytest.skip("needs Landlock")
        return words

    return prefix


@pytest.fixture
def held(tmp_path, prefix_for, monkeypatch):
    """Runs Python in the folder `work` under some of the layers, and returns its output and what was held back."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(setting, *arguments, environment=None):
        search_path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, **(environment or {}), "PYTHONPATH": search_path}
        with holding_writes([sys.executable, *map(str, arguments)], variables, tmp_path) as scratch:
            layout = scratch.layout._replace(**dict.fromkeys(SETTINGS[setting][1], False))
            variables = scratch.environment | {LAYOUT_VARIABLE: layout.to_text()}
            done = subprocess.run(
                [*prefix_for(setting), *scratch.command], env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            done.held_back = scratch.held_back()
        assert not os.path.exists(layout.store) and not os.path.exists(layout.temporary)  # noqa: PTH110
        return done

    return run
