"""The first layer: kernel overlays over the user's folders, in a mount namespace where all else is read-only."""

import ctypes
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from traceattn.recorder.scratch.layout import SYSTEM_FOLDERS, Layout, is_within, is_within_any

# From the kernel's sched.h and mount.h.
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 32, 4096, 16384, 1 << 19
_LOCKED_FLAGS = {"nosuid": MS_NOSUID, "nodev": MS_NODEV, "noexec": MS_NOEXEC}  # a remount must repeat these
UNMAPPED_ID = 65534  # what an owner from outside the user namespace looks like

# An overlay hides the sockets beneath it, and the system's services listen in these.
_SERVICE_FOLDERS = (*SYSTEM_FOLDERS, "/run", "/var", "/etc", "/usr", "/boot", "/snap")
# Looking at any other kind of mount could hang on a server that is down, so it needs a reason.
LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "apfs", "overlay")

Access = Literal["privileged", "user-namespace"]


class Mount(NamedTuple):
    point: str
    kind: str
    options: list[str]


def possible_access() -> Access | None:
    """How this process could get to mount things. It is tried in a child, as a namespace cannot be left again."""
    if sys.platform != "linux":
        return None
    accesses: tuple[Access, ...] = ("privileged", "user-namespace")
    for access in accesses:
        if not (child := os.fork()):
            status = 1
            try:
                _unshare(access)
                _mount("/dev", "/dev", flags=MS_BIND | MS_REC)
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1] == 0:
            return access
    return None


def enter_namespace(layout: Layout, access: Access) -> tuple[str, ...]:
    """Move this process into the namespace, and return the folders that got an overlay. Nothing is left to undo."""
    working_folder, original_mounts = os.getcwd(), _mounts()
    wanted = _overlay_roots(layout, original_mounts, _ownership_test(access)) if layout.overlay else []
    _unshare(access)
    # Opened first, since the overlays are about to hide them.
    store = os.open(layout.store, os.O_PATH)
    writable = {path: os.open(path, os.O_PATH) for path in layout.writable if path not in SYSTEM_FOLDERS}
    overlaid = tuple(root for index, root in enumerate(wanted) if _overlay(root, _by_descriptor(store), index))
    for path, descriptor in sorted(writable.items()):
        _mount(_by_descriptor(descriptor), path, flags=MS_BIND | MS_REC)
    if layout.kernel_guard:
        for mount in original_mounts:
            if not is_within_any(mount.point, (*layout.writable, *overlaid)):
                _make_read_only(mount)
    os.chdir(working_folder)  # to the overlay that now lies over it
    return overlaid


def _overlay_roots(layout: Layout, mounts: list[Mount], is_ours: Callable[[str], bool]) -> list[str]:
    """The highest folders that an overlay can serve.

    It cannot lie over other mounts. And before it changes a file it copies the folders above that file, which fails
    for an owner or a group that the namespace does not know.
    """
    local = [mount.point for mount in mounts if mount.kind in LOCAL_DISKS and "rw" in mount.options]
    mount_points = {mount.point for mount in mounts}
    at_top = [path for name in os.listdir("/") if (path := f"/{name}") not in mount_points]
    elsewhere = [path for path in (*local, *at_top) if not is_within_any(path, _SERVICE_FOLDERS)]
    roots = set()
    for place in (*layout.places, *elsewhere):
        root = None
        for folder in _upwards(place):
            has_mounts = any(point != folder and is_within(point, folder) for point in mount_points)
            if has_mounts or folder in _SERVICE_FOLDERS or os.path.islink(folder) or not os.path.isdir(folder):
                break
            root = folder
            if not is_ours(folder):
                break
        if root and not is_within_any(root, layout.writable) and (place in layout.places or is_ours(root)):
            roots.add(root)
    # One root lies in another only where a foreign folder is between them, and then only the inner one works.
    return sorted(root for root in roots if not any(other != root and is_within(other, root) for other in roots))


def _upwards(path: str) -> Iterator[str]:
    while path != "/":
        yield path
        path = os.path.dirname(path)


def _ownership_test(access: Access) -> Callable[[str], bool]:
    def is_ours(path: str) -> bool:
        status = os.stat(path)
        if access == "privileged":
            return UNMAPPED_ID not in (status.st_uid, status.st_gid)
        return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())

    return is_ours


def _overlay(root: str, store: str, index: int) -> bool:
    """False if the kernel, or the file system on either side, does not allow it."""
    upper, work = f"{store}/upper{root}", f"{store}/work/{index}"
    try:
        os.makedirs(upper)
        os.makedirs(work)
        os.setxattr(upper, "user.traceattn", b"")  # without attributes, a folder cannot be deleted and made again
        os.removexattr(upper, "user.traceattn")
        status = os.stat(root)
        os.chmod(upper, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        with suppress(OSError):
            os.chown(upper, status.st_uid, status.st_gid)
        # By descriptor, so that commas and colons in a path need no escaping.
        lower, upper, work = (_by_descriptor(os.open(path, os.O_PATH)) for path in (root, upper, work))
    except OSError:
        return False
    # The first renames without copying, but is only for the machine's real root.
    for features in ("redirect_dir=on,metacopy=on", "userxattr"):
        with suppress(OSError):
            _mount("overlay", root, "overlay", data=f"lowerdir={lower},upperdir={upper},workdir={work},{features}")
            if not os.statvfs(root).f_flag & os.ST_RDONLY:
                return True
            _call("umount2", os.fsencode(root), 0)
    return False


def _make_read_only(mount: Mount) -> None:
    if "rw" in mount.options:
        locked = sum(flag for name, flag in _LOCKED_FLAGS.items() if name in mount.options)
        with suppress(PermissionError, FileNotFoundError):  # What we cannot reach, the script cannot either.
            _mount("none", mount.point, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | locked)


def _mounts() -> list[Mount]:
    """The topmost at each mount point."""
    mounts = {}
    with open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, point, kind, options, *_ = line.split(b" ")
            path = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point))
            mounts[path] = Mount(path, kind.decode(), os.fsdecode(options).split(","))
    return list(mounts.values())


def _unshare(access: Access) -> None:
    user, group = os.geteuid(), os.getegid()
    if access == "privileged":
        _call("unshare", CLONE_NEWNS)
    else:
        _call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", flags=MS_REC | MS_SLAVE)  # Our mounts stay here, while those of an automounter still arrive.


def _by_descriptor(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _mount(source: str, target: str, kind: str = "", *, flags: int = 0, data: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), data.encode())


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
