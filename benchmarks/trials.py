"""Holds the step that `traceattn try` proves against the patched script run by itself. Prints a Markdown table.

    python benchmarks/trials.py FOLDER [SCRIPT[:FIX,...] ...]

It needs a CUDA GPU, transformers, accelerate, Lightning and timm, and a machine that does nothing else.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).absolute().parent
# Without fixes, a script gets those that its reports advise.
CASES = (
    "train.py",
    "small_batch.py:reduce-overhead",
    "with_accelerate.py:is-causal+fused-optimizer",
    "with_lightning.py:bf16",
    "with_trainer.py:sdpa+no-recompute",
    "images.py:channels-last",
)
RUNS_BY_ITSELF = 2  # as many as the shortest proof has


def step_by_itself_ms(script: str, folder: Path) -> float:
    command = [sys.executable, HERE / "time_script.py", script]
    output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout
    return float(output.split()[-1])


def measure(case: str, folder: Path, minutes: float) -> str:
    script, _, fixes = case.partition(":")
    own = shutil.copytree(HERE / "trial_scripts", folder / Path(script).stem)
    options = [*(["--fix", fixes] if fixes else []), "--minutes", str(minutes)]
    began_s = time.monotonic()
    with (own / "try.log").open("wb") as log:
        command = [sys.executable, "-m", "traceattn", "try", *options, "--report", "trial.json", script]
        subprocess.run(command, cwd=own, stdout=log, stderr=log)
    took_s = time.monotonic() - began_s
    result = json.loads((own / "trial.json").read_text()) if (own / "trial.json").exists() else {}
    if not result.get("patch"):
        return f"| `{script}` | no patch: see {own / 'try.log'} | | | | | | |"
    subprocess.run(result["apply"], shell=True, cwd=own, check=True)
    proof, runs_ms = result["proof"], [step_by_itself_ms(script, own) for _ in range(RUNS_BY_ITSELF)]
    cells = [
        f"`{script}`",
        f"`{result['best']}`",
        f"{proof['baseline_ms']:.2f}",
        f"{proof['step_ms']:.2f}",
        ", ".join(f"{run_ms:.2f}" for run_ms in runs_ms),
        f"{proof['step_ms'] / statistics.fmean(runs_ms) - 1:+.1%}",
        str(result["starts"]),
        f"{took_s:.0f}" + ("" if proof["pairs"] else ", with no proof"),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the results. It must not exist.")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--minutes", type=float, default=15, help="For each script.")
    arguments = parser.parse_args()
    print("| Script | Patch | Before, ms | `try`, ms | By itself, ms | Difference | Starts | Time to the patch, s |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for case in arguments.cases:
        print(measure(case, arguments.folder.absolute(), arguments.minutes), flush=True)


if __name__ == "__main__":
    main()
