"""Which folders matter to a start: the user's, the caches that work as usual, and a disk for held-back data."""

import getpass
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from traceattn.recorder.ranks import world_size
from traceattn.recorder.scratch.layout import is_within
from traceattn.recorder.scratch.mounts import LOCAL_DISKS

_STARTS_REMOTE_RANKS = re.compile(r"srun|mpirun|mpiexec|ssh|pdsh")
_MACHINE_COUNT = re.compile(r"--(?:nnodes|num[-_]nodes|num[-_]machines)[= ](?!1\b(?!:))")
_MACHINE_COUNT_VARIABLES = ("SLURM_JOB_NUM_NODES", "PET_NNODES")


def user_places(command: Sequence[str]) -> list[str]:
    """The working, home and temporary folders, and the nearest folder above each path on the command line."""
    words = [word.rpartition("=")[2] for word in command[1:]]
    above_paths = [_existing_folder(os.path.dirname(os.path.realpath(word))) for word in words if "/" in word]
    usual = (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), "/tmp")
    return sorted({os.path.realpath(folder) for folder in (*usual, *above_paths) if os.path.isdir(folder)})


def _existing_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def inductor_cache(environment: Mapping[str, str]) -> str:
    """Where torch puts it by default, which must not move with the script's TMPDIR."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return environment.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_{user}"


def caches(environment: Mapping[str, str]) -> list[str]:
    """The download and compile caches. Not all of ~/.cache, where some projects keep their checkpoints."""
    found = set()
    own_folders = [os.getcwd(), os.path.realpath(os.path.expanduser("~")), os.path.realpath(tempfile.gettempdir())]
    for name, is_needed in _cache_candidates(environment):
        path = os.path.realpath(os.path.expanduser(name))
        if any(is_within(folder, path) for folder in own_folders):
            continue
        if is_needed:
            with suppress(OSError):
                os.makedirs(path, exist_ok=True)
        if os.path.isdir(path):
            found.add(path)
    return sorted(found)


def _cache_candidates(environment: Mapping[str, str]) -> Iterator[tuple[str, bool]]:
    """Each with whether to make it now, as the script could not: a missing folder would be held back."""

    def setting(variable: str, default: str) -> str:
        return environment.get(variable) or default

    user_cache, temporary = setting("XDG_CACHE_HOME", "~/.cache"), tempfile.gettempdir()
    has_gpu = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")
    has_hub = importlib.util.find_spec("huggingface_hub") is not None
    hub_home = setting("HF_HOME", f"{user_cache}/huggingface")
    for part in ("hub", "datasets", "modules", "xet", "assets", "metrics"):
        yield setting(f"HF_{part.upper()}_CACHE", f"{hub_home}/{part}"), has_hub
    yield setting("TORCH_HOME", f"{user_cache}/torch") + "/hub", True
    yield inductor_cache(environment), True
    yield setting("TORCH_EXTENSIONS_DIR", f"{user_cache}/torch_extensions"), has_gpu
    yield setting("PYTORCH_KERNEL_CACHE_PATH", f"{user_cache}/torch/kernels"), has_gpu
    yield setting("TRITON_HOME", "~") + "/.triton", has_gpu
    yield setting("CUDA_CACHE_PATH", "~/.nv"), has_gpu
    for variable in ("TRITON_CACHE_DIR", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TIKTOKEN_CACHE_DIR"):
        if environment.get(variable):
            yield environment[variable], True
    for name in ("flashinfer", "miopen", "matplotlib", "pip", "uv", "clip", "whisper", "kagglehub"):
        yield f"{user_cache}/{name}", False
    yield f"{temporary}/data-gym-cache", False  # tiktoken's
    # These hold sockets, which an overlay would hide.
    yield setting("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), False
    yield "/tmp/.X11-unix", False


def has_ranks_elsewhere(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Whether some of the job's processes will not descend from this command, and yet must see its writes."""
    return (
        world_size() > 1
        or any(environment.get(variable, "1") != "1" for variable in _MACHINE_COUNT_VARIABLES)
        or bool(_STARTS_REMOTE_RANKS.fullmatch(Path(command[0]).name) or _MACHINE_COUNT.search(" ".join(command)))
    )


def roomiest_folder(output: Path) -> Path:
    """A local disk before memory or the network, and then the most free space. TMPDIR wins a tie."""
    partitions = sorted(psutil.disk_partitions(all=True), key=lambda partition: len(partition.mountpoint))

    def merit(folder: str) -> tuple[bool, bool, int]:
        kinds = [partition.fstype for partition in partitions if is_within(folder, partition.mountpoint)]
        kind = kinds[-1] if kinds else ""
        return kind in LOCAL_DISKS, kind != "tmpfs", shutil.disk_usage(folder).free >> 30  # whole GiB, so ties exist

    candidates = [os.path.realpath(folder) for folder in (tempfile.gettempdir(), "/var/tmp", str(output))]
    return Path(max((folder for folder in candidates if os.access(folder, os.W_OK)), key=merit))
