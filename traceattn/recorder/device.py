"""What the steps run on: the GPUs in use and the versions of the software."""

import platform
import sys

import torch

from traceattn.version import __version__

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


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
    # Only a flash-attn that the process has imported can have run.
    if flash := getattr(sys.modules.get("flash_attn"), "__version__", None):
        found["flash-attn"] = str(flash)
    return found
