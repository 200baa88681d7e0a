"""Where one start of a script may write, and where its other writes are kept. It travels in the environment."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

LAYOUT_VARIABLE = "TRACEATTN_SCRATCH"
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")  # CUDA does not start unless it can write to the first two
ALLOW_HINT = "Give --allow-writes (allow_writes=True) to let the script write"


class Layout(NamedTuple):
    """All paths are absolute, and only `short_temporary` may be a symbolic link."""

    store: str  # the folder for held-back data
    temporary: str  # can stand in for TMPDIR
    short_temporary: str  # leads there, by a path that is short enough for sockets
    writable: list[str]  # caches, devices and traceattn's own folders, which are written as usual
    places: list[str]  # the user's folders that the script is most likely to write to
    # Which layers to use, if the machine allows them.
    overlay: bool = True
    redirect: bool = True
    kernel_guard: bool = True
    # Filled in by `launch`.
    overlaid: tuple[str, ...] = ()  # the folders that have a kernel overlay
    namespace: str = ""  # the mount namespace in which they have it

    @property
    def open_folder(self) -> str:
        """The part of the store that the script's processes write to."""
        return f"{self.store}/open"

    @property
    def tree(self) -> str:
        """Holds what `view` keeps back, under the full path that the script gave it."""
        return f"{self.open_folder}/tree"

    @property
    def change_counter(self) -> str:
        """A file that grows by a byte whenever the tree gains or loses a name."""
        return f"{self.open_folder}/changes"

    @property
    def notes(self) -> str:
        """Holds an empty file for each other thing that was held back, named after it."""
        return f"{self.open_folder}/notes"

    @property
    def uppers(self) -> str:
        """Holds what the kernel's overlays keep back, under the full path that the script gave it."""
        return f"{self.store}/upper"

    def to_text(self) -> str:
        return json.dumps(self)

    @staticmethod
    def from_text(text: str) -> "Layout":
        return Layout(*json.loads(text))

    @staticmethod
    def of_this_process() -> "Layout":
        return Layout.from_text(os.environ[LAYOUT_VARIABLE])

    def note(self, what: str) -> None:
        with suppress(OSError):
            os.close(os.open(f"{self.notes}/{what}", os.O_CREAT | os.O_WRONLY))


def is_within(path: str, folder: str) -> bool:
    """True for the folder itself too."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def mount_namespace() -> str:
    """Names this process's mount namespace, among those of all machines."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/mnt')}"
    except OSError:
        return "unknown"
