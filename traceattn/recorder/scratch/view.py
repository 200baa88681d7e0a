"""The second layer: a copy-on-write view of the file system, which all of a script's processes share.

It works as a kernel overlay does. A *tree* in the store holds, under its full path, all that the script has written,
and three kinds of marker, which are symbolic links that lead nowhere:

    a folder's origin   the user's folder whose entries show through it; a folder that the script made has none
    a deletion          hides the user's entry of that name
    a move              the user's file or folder that now has this name, so that a rename copies nothing

There are no locks, since a finalizer or a signal handler may touch files at any moment. Each change is one rename.
"""

import errno
import os
import posix  # the functions that `file_calls` leaves as they are
import stat
from contextlib import suppress
from typing import Literal, NamedTuple

from traceattn.recorder.scratch.layout import Layout, is_within_any

OWN_PREFIX = ".traceattn-"  # of the names in the tree that the script never sees
ORIGIN = f"{OWN_PREFIX}origin"
# Nothing can be opened or made below /dev/null, so a native writer cannot get through a marker.
DELETED = "/dev/null/deleted"
_LEADS_TO = "/dev/null/see"
_KERNEL_LINKS = ("/proc", "/dev/fd")  # Their links name pipes and descriptors, which only the kernel can follow.
MOST_LINKS = 40  # as in Linux
MOST_CACHED_FOLDERS = 10_000


class Entry(NamedTuple):
    path: str  # as the script sees it: absolute, and without links
    actual: str  # where its content lies, or would lie
    # direct: an overlay or a cache takes its writes. original: the user's. held: in the tree.
    kind: Literal["direct", "original", "held"]
    is_deleted: bool = False


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def status_of(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(path: str) -> bool:
    return (status := status_of(path)) is not None and stat.S_ISDIR(status.st_mode)


def link_target(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def marked_path(target: str | None) -> str | None:
    """The user's path that a marker of an origin or a move leads to."""
    return target.removeprefix(_LEADS_TO) if target and target.startswith(_LEADS_TO) else None


def make_tree(layout: Layout) -> None:
    """Several ranks may do this at once."""
    os.makedirs(layout.tree, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(f"{_LEADS_TO}/", f"{layout.tree}/{ORIGIN}")
    os.close(os.open(layout.change_counter, os.O_CREAT | os.O_WRONLY, 0o600))


class View:
    """Paths are absolute. Errors are those that the kernel would give."""

    def __init__(self, layout: Layout) -> None:
        self._tree, self._counter = layout.tree, layout.change_counter
        self._direct = frozenset((*layout.writable, *layout.overlaid))
        self._root = Entry("/", layout.tree, "held")
        self._folders: dict[str, list[Entry]] = {}
        self._folders_at_count = 0

    def change_count(self) -> int:
        """0 while the view is still the real file system, and again once the store is gone."""
        try:
            return posix.stat(self._counter).st_size
        except OSError:
            return 0

    def as_seen(self, actual: str) -> str:
        """The script's name for a path that may lie in the tree."""
        is_held = actual == self._tree or actual.startswith(self._tree + "/")
        return (actual[len(self._tree) :] or "/") if is_held else actual

    def is_the_users(self, actual: str) -> bool:
        """Whether a change to this real path would last."""
        return not is_within_any(actual, self._direct)

    def find(self, path: str, follow: bool = True) -> Entry:
        return self._walk(path, follow)[-1]

    def to_read(self, path: str, follow: bool, change_count: int) -> str:
        """Where to look at `path`. A dataset asks for every sample, so the way to each folder is remembered."""
        if change_count != self._folders_at_count or len(self._folders) > MOST_CACHED_FOLDERS:
            self._folders, self._folders_at_count = {}, change_count
        folder, _, name = self.as_seen(path).rpartition("/")
        if (above := self._folders.get(folder)) is None:
            above = self._walk(folder, True)
            if is_folder(above[-1].actual):  # One that is missing may be in the making.
                self._folders[folder] = above
        chain = self._walk(name, follow, above)
        entry = chain[-1]
        if entry.is_deleted:
            raise failure(errno.ENOENT)
        if entry.path in (entry.actual, self._origin(entry)):
            return entry.path
        # A folder that was moved must be opened in the tree, so that `as_seen` can name it by its descriptor.
        return self._hold_folders(chain) if entry.kind == "original" and is_folder(entry.actual) else entry.actual

    def to_write(self, path: str, flags: int) -> str:
        """Where to open `path` with these flags. The user's content is copied only if the flags keep it."""
        is_exclusive = bool(flags & os.O_EXCL and flags & os.O_CREAT)
        chain = self._walk(path, not (is_exclusive or flags & os.O_NOFOLLOW))
        entry, status = chain[-1], self._status(chain[-1])
        if entry.kind == "direct" or (status and entry.kind == "held"):
            return entry.actual
        if status is None and flags & os.O_CREAT:
            return self._make_room(chain)
        status = self._required_status(entry)
        if is_exclusive:
            raise failure(errno.EEXIST)
        if stat.S_ISDIR(status.st_mode):
            return self._hold_folders(chain)
        if stat.S_ISLNK(status.st_mode):
            raise failure(errno.ELOOP)
        if not stat.S_ISREG(status.st_mode):
            return entry.actual  # a pipe or a device, which holds nothing
        return self._hold_file(chain, status, keep_content=not flags & os.O_TRUNC)

    def to_create(self, path: str) -> str:
        """Where to make a new folder, link or pipe."""
        return self.to_write(path.rstrip("/") or "/", os.O_CREAT | os.O_EXCL)

    def entries(self, path: str) -> dict[str, str]:
        """Each name in a folder, with where it lies."""
        folder = self.find(path)
        if folder.is_deleted:
            raise failure(errno.ENOENT)
        origin = self._origin(folder)
        names = posix.listdir(folder.actual) + (posix.listdir(origin) if origin else [])
        children = {name: self._child(folder, name) for name in names if not name.startswith(OWN_PREFIX)}
        return {name: child.actual for name, child in children.items() if not child.is_deleted}

    def is_merged(self, entry: Entry) -> bool:
        """Whether a folder's entries lie partly in the tree and partly among the user's."""
        return self._origin(entry) is not None

    def remove(self, path: str, *, as_folder: bool) -> None:
        chain = self._walk(path.rstrip("/"), False)
        self._check_removable(chain[-1], as_folder)
        self._hide(chain)

    def rename(self, source: str, target: str) -> None:
        """Raises EXDEV if one side is direct, as for two file systems."""
        old_chain, new_chain = self._walk(source.rstrip("/"), False), self._walk(target.rstrip("/"), False)
        old, new = old_chain[-1], new_chain[-1]
        if old.kind == new.kind == "direct":
            posix.rename(old.actual, new.actual)
            return
        status = self._required_status(old)
        if "direct" in (old.kind, new.kind):
            raise failure(errno.EXDEV)
        if old.path == new.path:
            return
        if new.path.startswith(old.path + "/"):
            raise failure(errno.EINVAL)
        moves_folder = stat.S_ISDIR(status.st_mode)
        if self._status(new):
            self._check_removable(new, moves_folder)
        self._hold_folders(new_chain[:-1])
        node = self._tree + new.path
        if moves_folder:
            self._clear(node)
        if old.kind == "held":
            posix.rename(old.actual, node)
        else:
            self._mark(node, _LEADS_TO + old.actual)
        self._hide(old_chain)

    def link(self, source: str, target: str) -> None:
        old = self.find(source)
        self._required_status(old)
        node = self.to_create(target)
        if old.kind != "original":
            posix.link(old.actual, node)
        elif self.as_seen(node) == node:
            raise failure(errno.EXDEV)  # A real link would let a write through to the user's file.
        else:
            posix.symlink(_LEADS_TO + old.actual, node)

    def _walk(self, path: str, follow: bool, start: list[Entry] | None = None) -> list[Entry]:
        """The entries from the root to `path`, after links are followed as the view has them."""
        chain = list(start or [self._root])
        names = self.as_seen(path).split("/")[::-1]
        links = 0
        while names:
            name = names.pop()
            if name == "..":
                del chain[max(1, len(chain) - 1) :]
            elif name not in ("", "."):
                entry = self._child(chain[-1], name)
                may_follow = (names or follow) and not entry.is_deleted and not entry.path.startswith(_KERNEL_LINKS)
                if not may_follow or (target := link_target(entry.actual)) is None:
                    chain.append(entry)
                    continue
                if (links := links + 1) > MOST_LINKS:
                    raise failure(errno.ELOOP)
                names += self.as_seen(target).split("/")[::-1]
                if target.startswith("/"):
                    del chain[1:]
        return chain

    def _child(self, folder: Entry, name: str) -> Entry:
        path = f"{folder.path.rstrip('/')}/{name}"
        if folder.kind == "direct" or path in self._direct:
            return Entry(path, path, "direct")
        if folder.kind == "original" or folder.is_deleted:
            return Entry(path, f"{folder.actual}/{name}", folder.kind, folder.is_deleted)
        node = self._tree + path
        if (status := status_of(node)) is None and (origin := self._origin(folder)):
            return Entry(path, f"{origin.rstrip('/')}/{name}", "original")
        target = link_target(node) if status and stat.S_ISLNK(status.st_mode) else None
        if moved := marked_path(target):
            return Entry(path, moved, "original")
        return Entry(path, node, "held", is_deleted=target == DELETED)

    def _origin(self, folder: Entry) -> str | None:
        return marked_path(link_target(f"{folder.actual}/{ORIGIN}")) if folder.kind == "held" else None

    def _status(self, entry: Entry) -> os.stat_result | None:
        return None if entry.is_deleted else status_of(entry.actual)

    def _required_status(self, entry: Entry) -> os.stat_result:
        if entry.is_deleted:
            raise failure(errno.ENOENT)
        return posix.lstat(entry.actual)

    def _check_removable(self, entry: Entry, as_folder: bool) -> None:
        if stat.S_ISDIR(self._required_status(entry).st_mode) != as_folder:
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self.entries(entry.path):
            raise failure(errno.ENOTEMPTY)

    def _hold_folders(self, chain: list[Entry]) -> str:
        """Give each folder of the chain a place in the tree, and return the last one's."""
        for entry in chain:
            if not stat.S_ISDIR(self._required_status(entry).st_mode):
                raise failure(errno.ENOTDIR)
            node = self._tree + entry.path
            if entry.kind == "original" and not is_folder(node):
                posix.mkdir(draft := self._draft_beside(node))
                posix.symlink(_LEADS_TO + entry.actual, f"{draft}/{ORIGIN}")
                if link_target(node):
                    posix.unlink(node)
                try:
                    posix.rename(draft, node)
                except OSError:  # Another process was quicker.
                    self._clear(draft)
                self._count_change()
        return self._tree + chain[-1].path

    def _hold_file(self, chain: list[Entry], status: os.stat_result, keep_content: bool) -> str:
        self._hold_folders(chain[:-1])
        node = self._tree + chain[-1].path
        draft = self._draft_beside(node)
        try:
            with open(posix.open(draft, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(status.st_mode)), "wb") as copy:
                if keep_content:
                    import shutil

                    with open(posix.open(chain[-1].actual, os.O_RDONLY), "rb") as original:
                        shutil.copyfileobj(original, copy)
            if keep_content:
                posix.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            if status_of(node) is None or link_target(node):  # or else another process has made its copy meanwhile
                posix.rename(draft, node)
        finally:
            self._clear(draft)
        self._count_change()
        return node

    def _make_room(self, chain: list[Entry]) -> str:
        self._hold_folders(chain[:-1])
        node = self._tree + chain[-1].path
        if link_target(node) == DELETED:
            self._clear(node)
        self._count_change()
        return node

    def _hide(self, chain: list[Entry]) -> None:
        folder = Entry(chain[-2].path, self._hold_folders(chain[:-1]), "held")
        node, origin = self._tree + chain[-1].path, self._origin(folder)
        hides_an_original = origin and status_of(f"{origin}/{os.path.basename(node)}")
        if is_folder(node) or not hides_an_original:
            self._clear(node)
        if hides_an_original:
            self._mark(node, DELETED)
        self._count_change()

    def _mark(self, node: str, target: str) -> None:
        posix.symlink(target, draft := self._draft_beside(node))
        posix.rename(draft, node)

    def _clear(self, node: str) -> None:
        """Remove a file or a marker from the tree, or a folder that holds only markers."""
        with suppress(FileNotFoundError):
            if is_folder(node):
                for name in posix.listdir(node):
                    posix.unlink(f"{node}/{name}")
                posix.rmdir(node)
            else:
                posix.unlink(node)

    def _draft_beside(self, node: str) -> str:
        return f"{os.path.dirname(node)}/{OWN_PREFIX}{os.urandom(6).hex()}"

    def _count_change(self) -> None:
        counter = posix.open(self._counter, os.O_WRONLY | os.O_APPEND)
        posix.write(counter, b".")
        posix.close(counter)
