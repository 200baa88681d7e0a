"""Plants one cause in each of some trainings, predicts its fix, and only then makes the fix and times it.

    python benchmarks/causes.py DIR [WORKLOAD ...]

All predictions are saved in DIR before any changed script starts. Where the fix has a patch, that is what gets timed.
It prints a Markdown table. Without a GPU it only rehearses, on tiny models.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that the processes can be forked after the import

import torch
import torch._dynamo

import traceattn
from traceattn.causes.advisor import Advisor
from traceattn.causes.cause import Absent
from traceattn.causes.patches import UnpatchableError
from traceattn.causes.registry import CAUSES
from traceattn.causes.sources import Sources
from traceattn.recorder.attribution.call_log import LOG
from traceattn.recorder.attribution.script_calls import noting_calls, settings
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import record_steps
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.trace.formats.trial import Observed
from traceattn.trace.reader import read_trace
from traceattn.trials.variants import make_variant

WARM_STEPS, TIMED_STEPS = 3, 16
SET_UP_S, TURN_S = 60, 20  # after which a process is given up
WARMING = multiprocessing.get_context("fork").Semaphore(4)  # the GPU's memory holds so many steps at once

SCRIPT = """\
import copy
import gc

import torch
import torch.nn.functional as F
from models import *

{set_up}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step():
    {start}
    with torch.autocast(DEVICE, torch.bfloat16, enabled={autocast} and not IS_REHEARSAL):
        logits = model({inputs})
        loss = F.cross_entropy({logits}, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    {end}
"""


@dataclass(frozen=True)
class Workload:
    fix: str
    set_up: str
    start: str = "pass"
    inputs: str = "x"
    logits: str = "logits"
    end: str = "loss.item()"
    autocast: bool = True
    by_hand: tuple[tuple[str, str], ...] = ()  # replacements in the script and the models, where there is no patch


def language(layers, width, batch, length, head_dim=64):
    return f"model = Language({layers}, {width}, {head_dim}).to(DEVICE)\nx, y = tokens_and_targets({batch}, {length})\n"


def convolutions(stages, batch, *extent):
    model = f"model = Convolutions({len(extent)}, {stages}).to(DEVICE)\n"
    return f"{model}x, y = signals_and_targets({batch}, *{extent})\n"


POSITIONS = "q = torch.arange(x.size(1), device=DEVICE)[:, None]\nk = q.T\n"
DOCUMENTS = (
    "document = (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 1 / 700).cumsum(1).to(DEVICE)\n"
    "mask = (document[:, None, :, None] == document[:, None, None, :]) & (k <= q)"
)
DOCUMENTS_IN_FLEX = (
    (
        "mask = (document[:, None, :, None] == document[:, None, None, :]) & (k <= q)",
        "mask = create_block_mask(lambda b, h, q, k: (document[b, q] == document[b, k]) & (k <= q), len(x), None, "
        "x.size(1), x.size(1), DEVICE)",
    ),
    ("F.scaled_dot_product_attention(q, k, v, attn_mask=mask)", "flex(q, k, v, block_mask=mask)"),
    (
        "from torch import nn\n",
        "from torch import nn\nfrom torch.nn.attention.flex_attention import create_block_mask, flex_attention\n"
        "flex = torch.compile(flex_attention)\n",
    ),
)
IMAGE_STAGES = [(64, 3, 2, 1), (128, 3, 2, 1), (256, 3, 2, 1), (512, 3, 2, 1)]
IMAGES = convolutions(IMAGE_STAGES, 128, 192, 192)
CHANNELS_LAST = "model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)\n"
LOADER = "batches = iter(torch.utils.data.DataLoader(Images(), len(x), num_workers=sized(6, 1)))"
AVERAGING = """with torch.no_grad():
        for average, weight in zip(ema.parameters(), model.parameters()):
            average.mul_(0.999).add_(weight, alpha=0.001)"""
GC = "loss.item()\n    gc.collect()"

WORKLOADS = {
    "window_256_of_4096": Workload(
        "flex", language(6, 1024, 4, 4096, 128) + POSITIONS + "mask = (k <= q) & (q - k < 256)", inputs="x, mask"
    ),
    "window_2049_of_8192": Workload(
        "flex", language(4, 512, 3, 8192) + POSITIONS + "mask = (q - k).abs() <= sized(1024, 64)", inputs="x, mask"
    ),
    "documents_in_4096": Workload(
        "flex", language(6, 768, 6, 4096) + POSITIONS + DOCUMENTS, inputs="x, mask", by_hand=DOCUMENTS_IN_FLEX
    ),
    "gc_after_a_sync": Workload("no-gc", language(8, 1024, 8, 2048), end=GC),
    "gc_without_a_sync": Workload("no-gc", IMAGES, end="gc.collect()"),
    "images_channels_last": Workload("cudnn-benchmark", IMAGES + CHANNELS_LAST),
    "images_fp32_5x5": Workload(
        "cudnn-benchmark", convolutions([(48, 5, 1, 1), (96, 5, 2, 1), (192, 5, 2, 1)], 32, 128, 128), autocast=False
    ),
    "volumes": Workload("cudnn-benchmark", convolutions([(32, 3, 1, 1), (64, 3, 2, 1), (128, 3, 2, 1)], 4, 64, 96, 96)),
    "dilated_audio": Workload(
        "cudnn-benchmark", convolutions([(128, 7, 2, 1), (256, 7, 2, 3), (512, 7, 2, 9)], 16, 32768)
    ),
    "anomaly": Workload("no-anomaly", IMAGES + "torch.autograd.set_detect_anomaly(True)"),
    "deterministic": Workload(
        "no-deterministic",
        "os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'\ntorch.use_deterministic_algorithms(True)\n"
        + language(6, 1024, 8, 2048, 128),
    ),
    "deterministic_cudnn": Workload("no-deterministic", IMAGES + "torch.backends.cudnn.deterministic = True"),
    "empty_cache": Workload("no-empty-cache", IMAGES, end="loss.item()\n    torch.cuda.empty_cache()"),
    "fp64_loss": Workload("no-fp64", language(4, 1024, 8, 1024), logits="logits.double()"),
    "weight_average": Workload(
        "foreach", language(16, 768, 8, 1024) + "ema = copy.deepcopy(model)", end=f"loss.item()\n    {AVERAGING}"
    ),
    "pageable_batches": Workload(
        "pin-memory", IMAGES + LOADER, start="x, y = next(batches)\n    x, y = x.to(DEVICE), y.to(DEVICE)"
    ),
    "accuracy_on_the_cpu": Workload(
        "no-download",
        language(6, 1024, 4, 1024),
        end="(logits.detach().float().cpu().argmax(-1) == y.cpu()).sum().item()",
        by_hand=((".cpu()", ""),),
    ),
    "unused_search": Workload(
        "no-unused-search",
        language(24, 256, 4, 128) + "join_a_group_of_one()\n"
        "model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)",
    ),
    "selects": Workload(
        "slow-op",
        "model = Recurrent(1024).to(DEVICE)\nx, y = tokens_and_targets(512, 96)\ny = x[:, 0] % 10",
        by_hand=(("for time in range(x.size(1)):", "for part in x.unbind(1):"), ("x[:, time]", "part")),
    ),
    "indexing": Workload(
        "slow-op",
        "model = Lookup(512, 256).to(DEVICE)\nx, y = tokens_and_targets(1024, 1024)\ny = x[:, 0] % 10",
        by_hand=(
            (
                "self.table[index % len(self.table)]",
                "self.table.index_select(0, index.flatten() % len(self.table)).unflatten(0, index.shape)",
            ),
        ),
    ),
    "without_cudnn": Workload(
        "slow-op",
        "torch.backends.cudnn.enabled = False\n" + convolutions([(32, 3, 1, 1), (64, 3, 2, 1)], 4, 32, 64, 64),
        by_hand=(("torch.backends.cudnn.enabled = False", ""),),
    ),
}


def warm_step(folder: Path, steps: int):
    sys.path.insert(0, str(folder))
    step = importlib.import_module("train").step
    with WARMING:
        for _ in range(steps):
            step()
        wait_for_gpu()
        torch.cuda.empty_cache()
    return step


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def predict(workload: Workload, folder: Path, turn) -> None:
    before = folder / "before"
    before.mkdir(parents=True, exist_ok=True)
    (before / "train.py").write_text(SCRIPT.format(**vars(workload)))
    shutil.copy(Path(__file__).with_name("causes_models.py"), before / "models.py")
    with noting_calls():
        step = warm_step(before, 1)
        with turn:
            record_steps({"": step}, {"": folder / "before.json.gz"}, Options(skip=2, active=2, overwrite=True))
            torch.cuda.empty_cache()
        observed = Observed(calls=LOG.calls(), files=(str(before / "train.py"), str(before / "models.py")))
    report = traceattn.load(folder / "before.json.gz")
    prediction = report.what_if(workload.fix)
    advice = [finding.fix or finding.code for finding in report.findings if finding.kind == "advice"]
    figures = {name: getattr(prediction, name) for name in ("step_ms", "step_low_ms", "step_high_ms", "note")}
    figures |= {"before_ms": report.to_dict()["step_ms"]["true"], "advice": advice}
    (folder / "prediction.json").write_text(json.dumps(figures))
    write_changed(workload, folder, observed)


def write_changed(workload: Workload, folder: Path, observed: Observed) -> None:
    texts = {Path(path).name: Path(path).read_text() for path in observed.files}
    for old, new in workload.by_hand:
        texts = {name: text.replace(old, new) for name, text in texts.items()}
    if not workload.by_hand:
        found = Advisor(Study(read_trace(str(folder / "before.json.gz")), Settings())).detect(workload.fix)
        if isinstance(found, Absent):
            raise UnpatchableError(found.reason)
        sources = Sources(observed, settings(), on_gpu=True)
        variant = make_variant(["train.py"], sources, {workload.fix: CAUSES[workload.fix].patch(found[0], sources)})
        texts |= {Path(path).name: content.decode() for path, content in variant.patched.items()}
    (folder / "after").mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / "after" / name).write_text(text)


def measure(workload: Workload, folder: Path, turn) -> None:
    # cuDNN must have the GPU to itself while it times its algorithms.
    step = warm_step(folder / "after", 0 if workload.fix == "cudnn-benchmark" else 1)
    with turn:
        # A loader's stock of batches must run down.
        for _ in range(TIMED_STEPS if "DataLoader" in workload.set_up else WARM_STEPS):
            step()
        wait_for_gpu()
        start_s = time.perf_counter()
        for _ in range(TIMED_STEPS):
            step()
        wait_for_gpu()
        (folder / "after_ms.json").write_text(json.dumps((time.perf_counter() - start_s) * 1e3 / TIMED_STEPS))


class Turn:
    """A process waits inside `with` until it is told to go, and says when it is done."""

    def __init__(self, context) -> None:
        self.ready, self.go, self.done = (context.Event() for _ in range(3))

    def __enter__(self) -> None:
        self.ready.set()
        self.go.wait()

    def __exit__(self, *_) -> None:
        self.done.set()


def take_turns(work, names: list[str], folder: Path) -> None:
    """The processes set up together, and then each has the GPU alone."""
    context = multiprocessing.get_context("fork")
    turns = [Turn(context) for _ in names]
    processes = [
        context.Process(target=work, args=(WORKLOADS[name], folder / name, turn), name=name)
        for name, turn in zip(names, turns, strict=True)
    ]

    def wait(event, process, until_s: float) -> None:
        while not event.wait(0.02) and process.is_alive():
            if time.monotonic() > until_s:
                process.kill()

    for process in processes:
        process.start()
    until_s = time.monotonic() + SET_UP_S
    for process, turn in zip(processes, turns, strict=True):
        wait(turn.ready, process, until_s)
    for process, turn in zip(processes, turns, strict=True):
        if process.is_alive():
            turn.go.set()
            wait(turn.done, process, time.monotonic() + TURN_S)
    for process in processes:
        process.join(TURN_S)
        process.kill()


def table_row(name: str, folder: Path) -> str:
    figures = json.loads((folder / "prediction.json").read_text())
    after_ms, step_ms = json.loads((folder / "after_ms.json").read_text()), figures["step_ms"]
    predicted, error = figures["note"], ""
    if step_ms is not None:
        predicted = f"{step_ms:.1f} ({figures['step_low_ms']:.1f} to {figures['step_high_ms']:.1f})"
        error = f"{step_ms / after_ms - 1:+.1%}"
    made = "by hand" if WORKLOADS[name].by_hand else "patch"
    cells = [f"`{name}`", f"`{WORKLOADS[name].fix}`", made, f"{figures['before_ms']:.1f}", f"{after_ms:.1f}"]
    return f"| {' | '.join([*cells, predicted, error])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    folder, names = args.folder.resolve(), args.names or list(WORKLOADS)
    take_turns(predict, names, folder)
    take_turns(measure, [name for name in names if (folder / name / "after").is_dir()], folder)
    measured = [name for name in names if (folder / name / "after_ms.json").exists()]
    print("| Workload | Fix | Made by | Before, ms | After, ms | Predicted (range), ms | Error |")
    print("|---|---|---|--:|--:|--:|--:|")
    print("\n".join(table_row(name, folder / name) for name in measured))
    return int(measured != names)


if __name__ == "__main__":
    sys.exit(main())
