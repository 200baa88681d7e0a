"""Records a step, predicts a change, makes the change and measures it. Needs a GPU.

    python benchmarks/predictions.py DIR [CHANGE ...]

Recordings that DIR already holds are used again. Prints a Markdown table.
"""

import argparse
import multiprocessing
import statistics
import sys
from pathlib import Path

from changes import CHANGES, record

import traceattn

WORST_ERROR, MEAN_ERROR = 0.15, 0.05
# What Amdahl's law takes to vanish, of the traced budget, where no kernel gets faster.
REMOVED_PARTS = {
    "graphs": ("wait_host", "kernel_gaps"),
    "no-sync": ("wait_sync",),
    "no-data-wait": ("wait_data",),
}


def record_missing(names: list[str], folder: Path) -> None:
    # A process for each change, since one that has been profiled stays slower. They share only the slow imports.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "torch._dynamo"])
    for name in names:
        if not (folder / name / "new.json.gz").exists():
            process = processes.Process(target=record, args=(name, folder))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{name} could not be recorded.")


def attention_ms(figures: dict) -> float:
    return figures["attention"]["forward_ms"] + figures["attention"]["backward_ms"]


def table_row(name: str, folder: Path) -> tuple[list[str], float, float]:
    """The cells, and the relative errors of the replay and of Amdahl's law."""
    report = traceattn.load(folder / name / "base.json.gz")
    base, new = report.to_dict(), traceattn.load(folder / name / "new.json.gz").to_dict()
    base_ms, new_ms, scenario = base["step_ms"]["true"], new["step_ms"]["true"], CHANGES[name].scenario
    if scenario in REMOVED_PARTS:
        saved_share = sum(base["budget_ms"][part] for part in REMOVED_PARTS[scenario]) / base["step_ms"]["traced"]
    else:
        # Both methods are told how much faster the kernels got. What they predict is the step.
        speedup = attention_ms(base) / attention_ms(new)
        saved_share = attention_ms(base) / base["device_ms"] * (1 - 1 / speedup)
        scenario = f"{scenario}={speedup:.3g}"
    prediction, amdahl_ms = report.what_if(scenario), base_ms * (1 - saved_share)
    error, amdahl_error = prediction.step_ms / new_ms - 1, amdahl_ms / new_ms - 1
    cells = [
        f"`{name}`",
        report.bound,
        f"`{scenario}`",
        f"{base_ms:.1f}",
        f"{new_ms:.1f}",
        f"{prediction.step_ms:.1f} ({prediction.step_low_ms:.1f} to {prediction.step_high_ms:.1f})",
        f"{error:+.1%}",
        f"{amdahl_error:+.1%}",
    ]
    return cells, abs(error), abs(amdahl_error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="CHANGE", help=", ".join(CHANGES))
    args = parser.parse_args()
    if unknown := set(args.names) - set(CHANGES):
        parser.error(f"unknown change: {', '.join(sorted(unknown))}")
    names = args.names or list(CHANGES)
    record_missing(names, args.folder)
    rows, errors, amdahl_errors = zip(*(table_row(name, args.folder) for name in names), strict=True)
    print("| Change | Bound | Scenario | Before | After | Predicted (range) | Error | Amdahl's error |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |")
    for label, summary in (("Mean", statistics.fmean), ("Worst", max)):
        print(f"| {label} | | | | | | {summary(errors):.1%} | {summary(amdahl_errors):.1%} |")
    return int(max(errors) > WORST_ERROR or statistics.fmean(errors) > MEAN_ERROR)


if __name__ == "__main__":
    sys.exit(main())
