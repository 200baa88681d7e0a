"""What the steps run on: the GPUs in use and the versions of the software."""

import ctypes
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

from traceattn.version import __version__

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
# By the name of its module. Only a library that the process has imported can have run.
_LIBRARIES = {
    "flash_attn": "flash-attn",
    "triton": "triton",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "pytorch_lightning": "lightning",
    "lightning": "lightning",
    "trl": "trl",
    "timm": "timm",
}
_NVML_VERSION_BYTES = 80  # NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE


def gpus_in_use() -> list[int]:
    """The GPUs that hold tensors, the fullest first. Asking creates no CUDA context on the others."""
    if not torch.cuda.is_initialized():
        return []
    indexes = range(torch.cuda.device_count())
    try:
        reserved = {index: torch.cuda.memory_reserved(index) for index in indexes}
    except RuntimeError:
        # A pluggable allocator, such as RMM's, keeps no statistics. Any GPU with a context may be in use.
        current = torch.cuda.current_device()
        return sorted(filter(torch._C._cuda_hasPrimaryContext, indexes), key=lambda index: index != current)
    return sorted((index for index in reserved if reserved[index]), key=lambda index: -reserved[index])


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing runs then, and a wait for the device would break the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def drain() -> None:
    """Wait until every GPU in use is idle."""
    for index in gpus_in_use():
        torch.cuda.synchronize(index)


def versions() -> dict[str, str]:
    found = {"traceattn": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if gpus := gpus_in_use():
        found["gpu"] = torch.cuda.get_device_name(gpus[0])
        if torch.version.cuda:
            found["cuda"] = torch.version.cuda
            if cudnn := torch.backends.cudnn.version():
                major, rest = divmod(cudnn, 10_000 if cudnn >= 90_000 else 1_000)
                found["cudnn"] = f"{major}.{rest // 100}.{rest % 100}"
            if driver := _driver_version():
                found["driver"] = driver
    for module, name in _LIBRARIES.items():
        if version := getattr(sys.modules.get(module), "__version__", None):
            found[name] = str(version)
    # Only the numbers of the release: the rest of it is free text, which can name whoever built the kernel.
    release = re.split(r"[^\d.]", platform.release())[0]
    found["os"] = " ".join(filter(None, (platform.system(), release, platform.machine())))
    if cpu := _cpu_model():
        found["cpu"] = cpu
    return found


def _driver_version() -> str | None:
    with suppress(OSError):
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(_NVML_VERSION_BYTES)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
            return text.value.decode()
    return None


def _cpu_model() -> str:
    with suppress(OSError):
        model = re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"))
        return model[1].strip() if model else ""
    return platform.processor()
