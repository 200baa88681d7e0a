"""Holds the step that `traceattn try` proves against the patched script run by itself. Prints a Markdown table.

    python benchmarks/trials.py FOLDER [SCRIPT[:FIX,...] ...]

It needs a CUDA GPU, transformers, accelerate, Lightning and timm. All scripts run at once, and take turns on the GPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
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


def measure(case: str, folder: Path, minutes: float) -> str:
    script, _, fixes = case.partition(":")
    own = shutil.copytree(HERE / "trial_scripts", folder / Path(script).stem)
    options = [*(["--fix", fixes] if fixes else []), "--minutes", str(minutes), "--hang-after", str(minutes * 60)]
    began_s = time.monotonic()
    with (own / "try.log").open("wb") as log:
        command = [sys.executable, "-m", "traceattn", "try", *options, "--report", "trial.json", script]
        subprocess.run(command, cwd=own, stdout=log, stderr=log)
    took_s = time.monotonic() - began_s
    result = json.loads((own / "trial.json").read_text()) if (own / "trial.json").exists() else {}
    if not result.get("patch"):
        return f"| `{script}` | no patch: see {own / 'try.log'} | | | | | | |"
    subprocess.run(result["apply"], shell=True, cwd=own, check=True)
    alone = subprocess.run([sys.executable, script], cwd=own, env=os.environ | {"TIME_ALONE": "1"}, capture_output=True)
    proof, alone_ms = result["proof"], float(alone.stdout.rpartition(b"STEP_MS")[2] or "nan")
    steps = (f"{step_ms:.1f}" for step_ms in (proof["baseline_ms"], proof["step_ms"], alone_ms))
    cells = [f"`{script}`", f"`{result['best']}`", *steps, f"{proof['step_ms'] / alone_ms - 1:+.1%}"]
    return f"| {' | '.join(cells)} | {result['starts']} | {took_s:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the results. It must not exist.")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--minutes", type=float, default=15)
    arguments = parser.parse_args()
    path = os.pathsep.join(filter(None, [str(HERE / "trial_turns"), os.environ.get("PYTHONPATH")]))
    # Shared memory is the one place where the runs see one another's writes.
    os.environ |= {"TURNS_FILE": os.environ.get("TURNS_FILE", "/dev/shm/traceattn-turns"), "PYTHONPATH": path}
    print("| Script | Patch | Before, ms | `try`, ms | By itself, ms | Difference | Starts | Seconds |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with ThreadPoolExecutor(len(arguments.cases)) as pool:
        for case in arguments.cases:
            row = pool.submit(measure, case, arguments.folder.absolute(), arguments.minutes)
            row.add_done_callback(lambda done: print(done.result(), flush=True))


if __name__ == "__main__":
    main()
