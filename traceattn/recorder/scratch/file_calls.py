"""Sends `open` and the file functions of `os` through the view. pathlib, shutil, tempfile and glob build on those."""

import builtins
import errno
import functools
import io
import os
import posix  # keeps the real functions
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from traceattn.recorder.scratch.guards import WRITE_FLAGS
from traceattn.recorder.scratch.view import View, failure, status_of

# Copying this much takes about a second. A larger file is copied only when the script asks to change its content.
LARGE_FILE_BYTES = 256 << 20
_MODE_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT | os.O_APPEND}
_LOOKS = ("stat", "access", "statvfs", "getxattr", "listxattr")
_LOOKS_AT_LINKS = ("lstat", "readlink")
_SETS_METADATA = ("chmod", "fchmod", "chown", "fchown", "utime", "setxattr", "removexattr")
_real_open = io.open


class _Replacement:
    """Like a built-in function, it is pickled by name and does not become a method when a class holds it."""

    def __init__(self, real: Callable[..., Any], call: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, real)
        self.__module__, self._name, self._call = module, real.__name__, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except OSError as error:
            if args and not isinstance(args[0], int) and error.errno:
                error.filename = os.fspath(args[0])  # The script does not know the path in the store.
            raise

    def __reduce__(self) -> str:
        return self._name


def redirect_file_calls(calls: "FileCalls") -> None:
    by_name: dict[str, Callable[..., Any]] = {
        **{name: functools.partial(calls.look, name, True) for name in _LOOKS},
        **{name: functools.partial(calls.look, name, False) for name in _LOOKS_AT_LINKS},
        **{name: functools.partial(calls.set_metadata, name) for name in _SETS_METADATA},
        **{name: functools.partial(calls.create, name) for name in ("mkdir", "mkfifo")},
        **{name: functools.partial(calls.remove, name) for name in ("remove", "unlink", "rmdir")},
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **{name: getattr(calls, name) for name in ("listdir", "scandir", "symlink", "link", "truncate", "chdir")},
        "open": calls.open_descriptor,
        "getcwd": calls.getcwd,
    }
    replacements = {id(_real_open): _Replacement(_real_open, calls.open, "io")}
    for name, call in by_name.items():
        if real := getattr(posix, name, None):
            replacements[id(real)] = _Replacement(real, call, "os")
            for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if real in abilities:
                    abilities.add(replacements[id(real)])
    # Modules that are loaded already may have taken the functions by name, as Python 3.10's pathlib does.
    owners = [module for name, module in sys.modules.items() if name not in ("posix", "_io", __name__)]
    for owner in (*owners, builtins, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in replacements:
                setattr(owner, name, replacements[id(value)])


class FileCalls:
    """Each method takes the arguments of the function that it replaces."""

    def __init__(self, view: View) -> None:
        self.view = view

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            return self.view.as_seen(_path_of_descriptor(path))
        name = os.fsdecode(path)
        if not name:
            raise failure(errno.ENOENT)
        if name.startswith("/"):
            return name
        return f"{self.getcwd() if dir_fd is None else self.absolute(dir_fd)}/{name}"

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if isinstance(path, int) or not (change_count := self.view.change_count()):
            return path
        actual = self.view.to_read(self.absolute(path, dir_fd), follow, change_count)
        return os.fsencode(actual) if isinstance(path, bytes) else actual

    def look(self, name: str, follow: bool, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            actual = self.to_read(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", follow))
        except OSError:
            if name == "access":
                return False
            raise
        if name == "access" and (mode := args[0] if args else kwargs.pop("mode")) & os.W_OK:
            args = (mode & ~os.W_OK,)  # The write would go to the tree, although the guard has made this read-only.
        return getattr(posix, name)(actual, *args, **kwargs)

    def open(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Callable[[Any, int], int] | None = None,
    ) -> Any:
        options = (mode, buffering, encoding, errors, newline, closefd)
        kinds = [letter for letter in mode if letter in _MODE_FLAGS]
        is_read = kinds == ["r"] and "+" not in mode
        if isinstance(file, int) or len(kinds) != 1 or (is_read and not self.view.change_count()):
            return _real_open(file, *options, opener)
        access = os.O_RDONLY if is_read else os.O_RDWR if "+" in mode else os.O_WRONLY
        name, flags = os.fspath(file), _MODE_FLAGS[kinds[0]] | access | os.O_CLOEXEC
        descriptor = opener(name, flags) if opener else self.open_descriptor(name, flags, 0o666)
        if stat.S_ISDIR(posix.fstat(descriptor).st_mode):
            posix.close(descriptor)
            raise failure(errno.EISDIR)
        opened: Any = _real_open(descriptor, *options)
        buffer = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = name
        return opened

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & WRITE_FLAGS:
            return posix.open(self.view.to_write(self.absolute(path, dir_fd), flags), flags, mode)
        actual = self.to_read(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
        return posix.open(actual, flags, mode, dir_fd=dir_fd)

    def truncate(self, path: Any, length: int) -> None:
        flags = os.O_WRONLY if length else os.O_WRONLY | os.O_TRUNC
        posix.truncate(path if isinstance(path, int) else self.view.to_write(self.absolute(path), flags), length)

    def create(self, name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        getattr(posix, name)(self.view.to_create(self.absolute(path, dir_fd)), *args, **kwargs)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self.view.to_create(self.absolute(dst, dir_fd)))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: object
    ) -> None:
        self.view.link(self.absolute(src, src_dir_fd), self.absolute(dst, dst_dir_fd))

    def set_metadata(self, name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        if isinstance(path, int):
            if not self.view.is_the_users(_path_of_descriptor(path)):
                getattr(posix, name)(path, *args, **kwargs)
            return
        entry = self.view.find(self.absolute(path, dir_fd), kwargs.get("follow_symlinks", True))
        if entry.is_deleted:
            raise failure(errno.ENOENT)
        if entry.kind != "original":
            getattr(posix, name)(entry.actual, *args, **kwargs)
        elif stat.S_ISREG((status := posix.lstat(entry.actual)).st_mode) and status.st_size < LARGE_FILE_BYTES:
            getattr(posix, name)(self.view.to_write(entry.path, os.O_WRONLY), *args, **kwargs)

    def remove(self, name: str, path: Any, *, dir_fd: int | None = None) -> None:
        seen = self.absolute(path, dir_fd)
        if (entry := self.view.find(seen.rstrip("/"), follow=False)).kind == "direct":
            getattr(posix, name)(entry.actual)
        else:
            self.view.remove(seen, as_folder=name == "rmdir")

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        source, target = self.absolute(src, src_dir_fd), self.absolute(dst, dst_dir_fd)
        try:
            self.view.rename(source, target)
        except OSError as error:
            # The layers split one file system into several, and an overlay without root cannot rename old folders.
            if error.errno != errno.EXDEV:
                raise
            _move_by_copying(source, target)

    def listdir(self, path: Any = None) -> list[Any]:
        if (entries := self._entries(path)) is None:
            return posix.listdir(path)
        return [os.fsencode(name) if isinstance(path, bytes) else name for name in entries]

    def scandir(self, path: Any = None) -> Any:
        if (entries := self._entries(path)) is None:
            return posix.scandir(path)
        shown = "" if isinstance(path, int) else os.fspath(path or ".")
        folder = self.absolute(path or ".")
        return _Scan(_DirEntry(shown, folder, name) for name in entries)

    def _entries(self, path: Any) -> dict[str, str] | None:
        """None if the real folder will do."""
        if not self.view.change_count() or (isinstance(path, int) and not stat.S_ISDIR(posix.fstat(path).st_mode)):
            return None
        seen = self.absolute("." if path is None else path)
        entry = self.view.find(seen)
        is_as_named = entry.kind != "held" and entry.actual == os.path.normpath(seen) and not self._works_in_tree()
        return None if is_as_named else self.view.entries(seen)

    def chdir(self, path: Any) -> None:
        posix.chdir(self.to_read(path))

    def getcwd(self) -> str:
        return self.view.as_seen(posix.getcwd())

    def _works_in_tree(self) -> bool:
        return self.getcwd() != posix.getcwd()


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    target = posix.readlink(f"/proc/self/fd/{descriptor}")
    return target if target.startswith("/") and status_of(target) else f"/proc/self/fd/{descriptor}"


def _move_by_copying(source: str, target: str) -> None:
    import shutil

    if stat.S_ISDIR(os.lstat(source).st_mode):
        if os.path.lexists(target):
            os.rmdir(target)  # It fails where a rename would.
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        draft = f"{os.path.dirname(target)}/.{os.urandom(6).hex()}.partial"
        shutil.copy2(source, draft, follow_symlinks=False)
        os.replace(draft, target)
        os.unlink(source)


class _DirEntry:
    """As `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, shown_folder: Any, folder: str, name: str) -> None:
        self.name = os.fsencode(name) if isinstance(shown_folder, bytes) else name
        self.path = os.path.join(shown_folder, self.name)
        self._absolute = f"{folder}/{name}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())


class _Scan:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
