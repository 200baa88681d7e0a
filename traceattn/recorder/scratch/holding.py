"""Prepares one start of a command with its writes held back, and says afterwards what they were."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.recorder.scratch import places
from traceattn.recorder.scratch.layout import ALLOW_HINT, LAYOUT_VARIABLE, SYSTEM_FOLDERS, Layout, is_within
from traceattn.recorder.scratch.remotes import tracker_environment
from traceattn.recorder.scratch.store import PREFIX, opened_store, python_command
from traceattn.recorder.scratch.view import DELETED, OWN_PREFIX, link_target, make_tree
from traceattn.recorder.scratch.writes import HeldBack

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


@dataclass(frozen=True)
class Scratch:
    command: list[str]
    environment: dict[str, str]
    layout: Layout

    def new_folder(self) -> Path:
        """One that the script's processes can write to, wherever they run."""
        return Path(tempfile.mkdtemp(dir=self.layout.open_folder))

    def held_back(self) -> HeldBack:
        written, deleted = {}, set()
        for top in (self.layout.tree, self.layout.uppers):
            for parent, folders, files in os.walk(top):
                for actual in (f"{parent}/{name}" for name in (*files, *folders) if not name.startswith(OWN_PREFIX)):
                    status, path = os.lstat(actual), actual.removeprefix(top)
                    if stat.S_ISCHR(status.st_mode) or link_target(actual) == DELETED:  # an overlay's mark, or ours
                        deleted.add(path)
                    elif not stat.S_ISDIR(status.st_mode) and not path.endswith(".pyc"):
                        written[path] = status.st_size
        return HeldBack(written, frozenset(deleted), frozenset(os.listdir(self.layout.notes)))


@contextmanager
def holding_writes(
    command: Sequence[str], environment: Mapping[str, str], output: Path, own_folders: Sequence[Path] = ()
) -> Iterator[Scratch]:
    """`output` is the folder that gets the traces. `own_folders` are temporary ones that the script may write to."""
    is_shared = places.has_ranks_elsewhere(command, environment)
    with ExitStack() as stack:
        try:
            layout = _make_layout(command, environment, output, own_folders, is_shared, stack)
        except OSError as error:
            raise TraceError(
                f"{error.filename}: the script's writes cannot be kept there ({error.strerror}). "
                f"Free some space, or set TMPDIR. Or: {ALLOW_HINT}."
            ) from error
        added = {
            **tracker_environment(layout.temporary),
            "TORCHINDUCTOR_CACHE_DIR": places.inductor_cache(environment),
            LAYOUT_VARIABLE: layout.to_text(),
        }
        yield Scratch([*python_command("launch"), *command], {**environment, **added}, layout)


def _make_layout(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: Path,
    own_folders: Sequence[Path],
    is_shared: bool,
    stack: ExitStack,
) -> Layout:
    if is_shared:
        # The output folder is the one that all machines are known to share. A kernel overlay serves only one.
        job = hashlib.sha256(repr([environment.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()
        store = output.resolve() / f"{PREFIX}{job[:8]}"
    else:
        store = places.roomiest_folder(output) / f"{PREFIX}{os.urandom(4).hex()}"
    temporary = Path(tempfile.mkdtemp(prefix="traceattn-")).resolve()
    short_temporary = _short_path_to(temporary)
    stack.enter_context(opened_store(store, temporary, short_temporary, own_folders))
    user_places = places.user_places(command)
    layout = Layout(str(store), str(temporary), str(short_temporary), [], user_places, overlay=not is_shared)
    make_tree(layout)
    Path(layout.notes).mkdir(exist_ok=True)
    ours = [layout.open_folder, layout.temporary, *(str(folder.resolve()) for folder in own_folders)]
    if is_within(str(Path.cwd()), "/dev"):
        raise TraceError(f"Writes to shared memory are not held back, and the working folder is there. {ALLOW_HINT}.")
    return layout._replace(writable=[*SYSTEM_FOLDERS, *places.caches(environment), *ours])


def _short_path_to(folder: Path) -> Path:
    """A socket's path has about 100 bytes at most, and a DataLoader hangs if its workers cannot make theirs in TMPDIR.

    A link keeps the files on the disk that the user chose for them.
    """
    link = Path("/tmp", folder.name)
    try:
        link.symlink_to(folder)
    except OSError:  # The folder is that path already, or /tmp takes no writes.
        return folder
    return link
