"""Real changes to training steps, to hold predictions against."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workloads import DEVICE, GptTraining, Step, as_cuda_graph, loading, logging_gradients, reading_loss, vit

from traceattn.recorder.demo.training import job
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import record_steps

Pair = tuple[Step, Step]


def vit_backends(batch: int, base: str, new: str) -> Pair:
    training = vit(batch)
    return partial(training.step, base), partial(training.step, new)


def gpt_backends(batch: int, length: int, base: str, new: str) -> Pair:
    training = GptTraining(batch, length, layers=6)
    return partial(training.step, base), partial(training.step, new)


def gpt_graph() -> Pair:
    plain, captured = (GptTraining(8, 128, layers=6) for _ in range(2))
    replay = as_cuda_graph(partial(captured.step, "flash"))
    # The graph holds only addresses, so the step must keep the model alive.
    return partial(plain.step, "flash"), lambda _alive=captured: replay()


def gpt_gradient_syncs() -> Pair:
    training = GptTraining(4, 4096, layers=6)
    logged = partial(logging_gradients, partial(training.step, "flash"), training.model)
    return logged(wait=True), logged(wait=False)


def gpt_loss_sync() -> Pair:
    """The wait keeps the loader from working while the device does."""
    training = GptTraining(4, 4096, layers=6)
    read = partial(reading_loss, loading(partial(training.step, "flash"), training.tokens, 8), training.tokens)
    return read(wait=True), read(wait=False)


def vit_loader(base: tuple[str, float], new: tuple[str, float]) -> Pair:
    training = vit(256)
    first, second = (loading(partial(training.step, name), training.labels, delay_ms) for name, delay_ms in (base, new))
    return first, second


def gpt_loader(base: tuple[str, float], new: tuple[str, float]) -> Pair:
    training = GptTraining(4, 4096, layers=6)
    first, second = (loading(partial(training.step, name), training.tokens, delay_ms) for name, delay_ms in (base, new))
    return first, second


@dataclass(frozen=True)
class Change:
    workload: str
    regime: str  # what the workload was built to be bound by
    scenario: str
    build: Callable[[], Pair]


VIT_512, VIT_8 = "ViT-S/16, batch 512", "ViT-S/16, batch 8"
GPT_LONG, GPT_SHORT = "GPT, 4 × 4,096 tokens", "GPT, 8 × 128 tokens"
CHANGES = {
    "vit_b512_flash_to_cudnn": Change(VIT_512, "device", "attention", partial(vit_backends, 512, "flash", "cudnn")),
    "vit_b512_efficient_to_flash": Change(
        VIT_512, "device", "attention", partial(vit_backends, 512, "efficient", "flash")
    ),
    "vit_b512_math_to_flash": Change(VIT_512, "device", "fused", partial(vit_backends, 512, "math", "flash")),
    "gpt_s4096_efficient_to_flash": Change(
        GPT_LONG, "device", "attention", partial(gpt_backends, 4, 4096, "efficient", "flash")
    ),
    "gpt_s4096_flash_to_cudnn": Change(
        GPT_LONG, "device", "attention", partial(gpt_backends, 4, 4096, "flash", "cudnn")
    ),
    "vit_b8_math_to_flash": Change(VIT_8, "host", "fused", partial(vit_backends, 8, "math", "flash")),
    "vit_b8_flash_to_cudnn": Change(VIT_8, "host", "attention", partial(vit_backends, 8, "flash", "cudnn")),
    "gpt_s128_to_graph": Change(GPT_SHORT, "host", "graphs", gpt_graph),
    "gpt_s4096_no_gradient_syncs": Change(f"{GPT_LONG}, .item() per gradient", "host", "no-sync", gpt_gradient_syncs),
    "gpt_s4096_no_loss_sync": Change(f"{GPT_LONG}, 8 ms loader, .item() per step", "input", "no-sync", gpt_loss_sync),
    "gpt_loader_efficient_to_flash": Change(
        f"{GPT_LONG}, 80 ms loader", "input", "attention", partial(gpt_loader, ("efficient", 80), ("flash", 80))
    ),
    "vit_loader_no_wait": Change(
        "ViT-S/16, batch 256, 60 ms loader", "input", "no-data-wait", partial(vit_loader, ("flash", 60), ("flash", 0))
    ),
}


def record(name: str, folder: Path) -> None:
    with job(DEVICE) if name.startswith("vit") else nullcontext():
        steps = dict(zip(("base", "new"), CHANGES[name].build(), strict=True))
        paths = {variant: folder / name / f"{variant}.json.gz" for variant in steps}
        # The host's speed wanders more than the device's.
        record_steps(steps, paths, Options(timed=60 if CHANGES[name].regime == "host" else 20, overwrite=True))
