"""Predictions for other sizes and GPUs against real runs.

python benchmarks/sizes.py measure FOLDER     on a GPU; each prediction is written down before its run
python benchmarks/sizes.py record FOLDER      on a second GPU: only the models that are compared between GPUs
python benchmarks/sizes.py table FOLDER...    anywhere: the errors. Name each folder after its GPU, such as H100
"""

import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that the runs can be forked from one process

import msgspec

import traceattn
from traceattn.api.report import advisor_of
from traceattn.report.outlook import outlook_of

# Each model's settings as recorded, and for each scenario the settings that it stands for.
CASES = {
    "decoder": (
        {"batch": 8, "length": 1024},
        {"batch=4x": {"batch": 32}, "length=8x": {"length": 8192}, "chunked-loss": {"chunks": 8}},
    ),
    "encoder": ({"batch": 32, "length": 512}, {"length=2x": {"length": 1024}, "sdpa": {"by_hand": False}}),
    "vit": ({"batch": 128}, {"batch=4x": {"batch": 512}}),
    "resnet": ({"batch": 256}, {"batch=0.5x": {"batch": 128}}),
    "checkpointed": ({"batch": 8, "length": 2048}, {"no-recompute": {"recompute": False}}),
    "roberta": ({"batch": 48, "length": 1024}, {"trim-padding": {"trim": True}}),
    "roberta-512": ({"batch": 128, "length": 512, "spread": 0.25}, {"trim-padding": {"trim": True}}),
    "neox": ({"batch": 4, "length": 384, "passes": 6}, {"micro-batch": {"batch": 24, "passes": 1}}),
}
FILLING = ("decoder", "encoder", "vit", "resnet", "roberta", "neox")  # whose largest batch is tried
ON_BOTH_GPUS = ("decoder", "encoder", "vit", "resnet", "checkpointed", "roberta")
LARGER = (1.0, 1.15)  # than the predicted largest batch
FILLING_STEPS = 3


def forked(function, *arguments):
    """In a process of its own, so that no run inherits another's allocator or profiler."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def record(name, folder):
    from sizes_models import training

    settings, changes = CASES[name]
    report = traceattn.record(training(name, **settings), folder / f"{name}.json.gz", active=2, timed=8)
    scenarios = [*changes, "gpu=H100", "gpu=H200"]
    largest = outlook_of(advisor_of(report)).largest_batch
    return {
        "step_ms": report.to_dict()["step_ms"]["true"],
        "peak_mb": report.to_dict()["memory"]["peak_mb"],
        "advice": [finding.fix for finding in report.findings if finding.kind == "advice"],
        "predicted": {one: msgspec.to_builtins(report.what_if(one)) for one in scenarios},
        "largest_batch": largest and [largest.size, largest.step_ms, largest.peak_memory_mb],
    }


def run(name, settings, warmup, steps):
    """Gives None if it runs out of memory."""
    import torch
    from sizes_models import training

    times_ms = []
    try:
        step = training(name, **settings)
        for _ in range(warmup + steps):
            start = time.perf_counter()
            step()  # it ends in a read of the loss
            times_ms.append((time.perf_counter() - start) * 1e3)
    except torch.OutOfMemoryError:
        return None
    measured = {"step_ms": statistics.fmean(times_ms[warmup:])}
    if torch.cuda.is_available():
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        measured["peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
        measured["reserved_mb"] = torch.cuda.max_memory_reserved() / 1e6
        measured["context_mb"] = (total_bytes - free_bytes - torch.cuda.memory_reserved()) / 1e6
    return measured


def measure(folder, *, only_record):
    import sizes_models  # noqa: F401  (once, for all the forks)

    results, began = {}, time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)

    def note(name, key, value):
        results.setdefault(name, {})[key] = value
        (folder / "results.json").write_text(json.dumps(results, indent=1))
        print(f"{time.monotonic() - began:4.0f} s", name, key, json.dumps(value)[:120], flush=True)

    for name in ON_BOTH_GPUS if only_record else CASES:
        note(name, "recorded", forked(record, name, folder))
    if only_record:
        return
    for name in ("roberta", "roberta-512", "neox"):
        ((scenario, changed),) = CASES[name][1].items()
        note(name, scenario, forked(run, name, CASES[name][0] | changed, 16, 16))
    for name in FILLING:
        for larger in LARGER if (largest := results[name]["recorded"]["largest_batch"]) else ():
            batch = math.ceil(largest[0] * larger)
            note(name, f"batch={batch}", forked(run, name, CASES[name][0] | {"batch": batch}, FILLING_STEPS - 1, 1))
    for name, (settings, changes) in CASES.items():
        for scenario in changes.keys() - results[name].keys():
            note(name, scenario, forked(run, name, settings | changes[scenario], 3, 5))


def table(folders):
    """With the predictions of this version, from the recordings."""
    results = {folder: json.loads((folder / "results.json").read_text()) for folder in folders}
    print(
        "| GPU | model | change | step, ms | predicted | range | peak, MB | predicted | fits |",
        "|---" * 9 + "|",
        sep="\n",
    )
    for folder in folders:
        for name, runs in results[folder].items():
            report = traceattn.load(folder / f"{name}.json.gz")
            elsewhere = [other for other in folders if other != folder and name in results[other]]
            others = {f"gpu={other.name}": results[other][name]["recorded"] for other in elsewhere}
            for scenario, real in (runs | others).items():
                if scenario != "recorded":
                    print(f"| {folder.name} | {name} | `{scenario}` | {compared(report.what_if(scenario), real)} |")


def compared(predicted, real):
    if real is None:
        return f"out of memory | | | | {predicted.peak_memory_mb:,.0f} | {predicted.fits}"
    peak = "unknown" if predicted.peak_memory_mb is None else f"{predicted.peak_memory_mb / real['peak_mb'] - 1:+.1%}"
    return (
        f"{real['step_ms']:,.1f} | {predicted.step_ms / real['step_ms'] - 1:+.1%} | "
        f"{predicted.step_low_ms:,.0f} to {predicted.step_high_ms:,.0f} | "
        f"{real['peak_mb']:,.0f} | {peak} | {predicted.fits}"
    )


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "table":
        table([Path(path) for path in paths])
    else:
        measure(Path(paths[0]), only_record=command == "record")
