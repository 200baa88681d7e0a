"""The last layer: a write that nothing has redirected fails, and so destroys nothing."""

import errno
import os
import re
import stat
import struct
import sys
from contextlib import suppress
from typing import Any

from traceattn.recorder.scratch.layout import ALLOW_HINT, Layout, is_within_any

# From the kernel's landlock.h. The system calls have the same numbers on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14
_RIGHTS_SINCE_VERSION = ((1, _WRITE_FILE | _REMOVE_AND_MAKE), (2, _MOVE_BETWEEN_FOLDERS), (3, _TRUNCATE))

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Python's audit events that change files, with the positions of the paths that they change.
_CHANGED_PATHS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
# What torch, its compilers and the launchers run. Python brings its own layer, and the others write only to caches.
_HARMLESS_PROGRAM = re.compile(
    r"python[\d.]*|torchrun|accelerate|deepspeed|torch_shm_manager|uname|lscpu|nproc|which|file|ldd|ldconfig|objdump"
    r"|nvidia-smi|rocm-smi|rocminfo|fc-list|openssl|ninja|nvcc|ptxas|cuobjdump|hipcc|(.*-)?(cc|gcc|[cg]\+\+|clang\+*)(-\d+)?"
)


def landlock_version() -> int:
    """0 where the kernel has no Landlock."""
    return max(_system_call(_CREATE_RULESET, None, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def apply_landlock(writable: list[str]) -> None:
    """From now on, this thread and all that it starts can change nothing but `writable`, where Landlock exists."""
    import ctypes

    if not (version := landlock_version()):
        return
    rights = sum(rights for since, rights in _RIGHTS_SINCE_VERSION if version >= since)
    ruleset = _system_call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    # A script may open /dev/stdout again, which leads to the file that the user chose for it.
    for path in (*writable, "/proc/self/fd/1", "/proc/self/fd/2"):
        with suppress(OSError):  # A folder that is missing costs only its own rule.
            descriptor = os.open(path, os.O_PATH)
            allowed = rights if stat.S_ISDIR(os.fstat(descriptor).st_mode) else rights & (_WRITE_FILE | _TRUNCATE)
            _system_call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    _system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _system_call(*arguments: int | bytes | None) -> int:
    import ctypes

    widened = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    return ctypes.CDLL(None).syscall(*widened)


def sandboxed(command: list[str], writable: list[str]) -> list[str]:
    """The command under macOS's sandbox. All else is allowed, since a profile that denies by default hides the GPU."""
    folders = " ".join(f'(subpath (param "P{index}"))' for index in range(len(writable)))
    parameters = [word for index, path in enumerate(writable) for word in ("-D", f"P{index}={path}")]
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {folders})"
    return [SANDBOX_EXEC, *parameters, "-p", profile, *command]


def is_guarded(layout: Layout) -> bool:
    """Whether the kernel refuses this process's stray writes, as shown by a real one beside the store's open part."""
    if layout.overlaid:
        return layout.kernel_guard  # The store may lie under an overlay, which would take the write.
    try:
        os.close(os.open(f"{layout.store}/guard-test", os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return False


def is_harmless_program(program: str) -> bool:
    return bool(_HARMLESS_PROGRAM.fullmatch(os.path.basename(program)))


def guard_in_python(layout: Layout) -> None:
    """Where the kernel offers no guard: refuse the stray writes that Python can see, and programs that might write."""
    writable = [*layout.writable, *layout.overlaid]

    def check_path(path: Any) -> None:
        if isinstance(path, int):
            return
        folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        if not is_within_any(f"{os.path.realpath(folder)}/{name}", writable):
            raise PermissionError(errno.EACCES, f"traceattn cannot hold back this write. {ALLOW_HINT}", path)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & WRITE_FLAGS:
            check_path(arguments[0])
        elif event in _CHANGED_PATHS:
            for position in _CHANGED_PATHS[event]:
                check_path(arguments[position])
        elif event in _STARTS_A_PROGRAM and not is_harmless_program(program := os.fsdecode(arguments[0])):
            raise PermissionError(errno.EACCES, f"traceattn cannot hold back its writes here. {ALLOW_HINT}", program)

    sys.addaudithook(audit)
