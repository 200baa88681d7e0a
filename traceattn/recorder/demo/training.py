"""Trains a vision transformer for a few steps and records it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from traceattn.errors import TraceError
from traceattn.recorder import dispatch
from traceattn.recorder.demo.vit import VIT_FOR_CPU, VIT_S16, Size, VitTraining
from traceattn.recorder.options import DEMO_BACKENDS, Options, Progress, silent
from traceattn.recorder.ranks import world_size
from traceattn.recorder.recorder import record_steps

GPU_BATCH = 512
CPU_BATCH = 8
BYTES_PER_IMAGE = 120 * 2**20  # with room for the math backend, the hungriest


def run_demo(
    backends: Sequence[str], batch: int | None, folder: Path, options: Options, progress: Progress | None = None
) -> dict[str, list[Path]]:
    """Record one model under each backend, into `folder`, or `folder/<backend>` if there are several."""
    _check(backends, batch)
    device = _device()
    size = VIT_S16 if device.type == "cuda" else VIT_FOR_CPU
    for backend in backends:
        _check_device_has(backend, size, device)
    batch = batch or _default_batch(device)
    model = "ViT-S/16" if device.type == "cuda" else f"a {size.layers}-layer ViT"
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    (progress or silent)(f"Training {model} with batch {batch} on {where}")
    paths = {backend: folder / backend if len(backends) > 1 else folder for backend in backends}
    try:
        with job(device):
            training = VitTraining(size, batch, device)
            steps = {backend: partial(training.step, backend) for backend in backends}
            return record_steps(steps, paths, options, progress)
    except torch.cuda.OutOfMemoryError as error:
        raise TraceError(f"Batch {batch} does not fit in the memory of {where}. Pass a smaller --batch.") from error


@contextmanager
def job(device: torch.device) -> Iterator[None]:
    """A process group: the caller's, torchrun's, or one with this process alone."""
    if not dist.is_available():
        raise TraceError("The demo trains under DDP, and this build of torch lacks torch.distributed.")
    if dist.is_initialized():
        yield
        return
    # NCCL refuses two ranks on one GPU.
    own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    backend = "nccl" if own_gpu and dist.is_nccl_available() else "gloo"
    if world_size() > 1:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _check(backends: Sequence[str], batch: int | None) -> None:
    if not backends or not set(backends) <= set(DEMO_BACKENDS):
        raise TraceError(f"The demo's backends are {', '.join(DEMO_BACKENDS)}; got {', '.join(backends) or 'none'}.")
    if len(set(backends)) < len(backends):
        raise TraceError("The same backend was named twice. Name different ones.")
    if batch is not None and batch < 1:
        raise TraceError(f"The batch must be at least 1, not {batch}.")


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _check_device_has(backend: str, size: Size, device: torch.device) -> None:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shape = (1, size.heads, size.tokens, size.width // size.heads)
    q = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)

    def refusal(name: str) -> str | None:
        return dispatch.refusal(f"sdpa-{name}", q, q, q) if f"sdpa-{name}" in dispatch.SDPA_BACKENDS else None

    if reason := refusal(backend):
        usable = ", ".join(name for name in DEMO_BACKENDS if not refusal(name))
        raise TraceError(f"The {backend} backend cannot run here. {reason} Choose from {usable}.")


def _default_batch(device: torch.device) -> int:
    """Halved until it fits. It goes by the card's total memory, so that all ranks choose alike."""
    if device.type != "cuda":
        return CPU_BATCH
    batch = GPU_BATCH
    while batch > 1 and batch * BYTES_PER_IMAGE > torch.cuda.get_device_properties(device).total_memory:
        batch //= 2
    return batch
