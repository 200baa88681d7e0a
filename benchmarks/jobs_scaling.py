"""Times the report on a job of 64 ranks, and the joint replay of up to 512. Needs Linux and 1 GB of disk.

    python benchmarks/jobs_scaling.py [--against CHECKOUT] [--ranks 64]

`--against` names a checkout of a version that replayed each rank alone, to be timed on the same files. Prints the
figures of README.md, and exits 1 if a target is missed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from tiling import write_tiled

from traceattn.causes.advisor import Advisor
from traceattn.job.assembling import study_job
from traceattn.job.members import members_of
from traceattn.replay.settings import Settings
from traceattn.report.summarising import summarise
from traceattn.trace.reader import read_trace

MOST_SLOWDOWN = 1.5
MOST_MEMORY_MB = 300
MOST_GROWTH_PER_RANK = 1.5  # the time per rank at 512 ranks, over that at 64
REPLAYED_RANKS = (64, 128, 256, 512)
POLL_S = 0.05


def write_job(folder: Path, ranks: int) -> None:
    """The sample has one rank and so no collectives' kernels. Twelve kernels of each step are renamed to be some."""
    text = write_tiled("vit_b512_flash", folder / "rank0.json", 14).read_bytes()
    text = re.sub(rb'"name": "[^"]*CatArrayBatchedCopy[^"]*"', b'"name": "ncclDevKernel_AllReduce_Sum_f32"', text)
    for rank in range(ranks):
        header = b'"rank": %d, "world_size": %d' % (rank, ranks)
        (folder / f"rank{rank}.json").write_bytes(text.replace(b'"rank": 0, "world_size": 1', header, 1))


def report_cost(folder: Path, checkout: Path) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the process and its workers together. Pages that they share count once."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-m", "traceattn", "report", str(folder)]
    start_s, peak_mb = time.perf_counter(), 0.0
    process = psutil.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            family = (process, *process.children(recursive=True))
            peak_mb = max(peak_mb, sum(one.memory_full_info().pss for one in family) / 1e6)
        except psutil.Error:
            pass  # a process has just ended
        time.sleep(POLL_S)
    if process.returncode:
        sys.exit(f"the report of {checkout} failed")
    return time.perf_counter() - start_s, peak_mb


def replay_seconds(path: Path) -> dict[int, float]:
    """CPU time for all that follows the workers: matching, and every replay of a whole report."""
    trace = read_trace(str(path))
    (member,) = members_of(str(path), [trace], Settings())
    seconds = {}
    for ranks in REPLAYED_RANKS:
        members = [replace(member, stated_rank=rank, world_size=ranks) for rank in range(ranks)]
        start_s = time.process_time()
        study = study_job(members, [], lambda _: trace, Settings()).study
        summarise(Advisor(study), "a job")
        seconds[ranks] = time.process_time() - start_s
        if not study.job.is_replayed:
            sys.exit(f"the ranks were not replayed together: {study.job.mismatch}")
        print(f"joint replay of {ranks} ranks: {seconds[ranks]:.2f} s", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--ranks", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_job(folder, options.ranks)
        seconds, peak_mb = report_cost(folder, Path(__file__).resolve().parent.parent)
        print(f"report on {options.ranks} ranks of 14 MB: {seconds:.1f} s, {peak_mb:.0f} MB", flush=True)
        is_met = peak_mb < MOST_MEMORY_MB
        if options.against:
            other_seconds, other_mb = report_cost(folder, options.against.resolve())
            print(f"the other version: {other_seconds:.1f} s, {other_mb:.0f} MB ({seconds / other_seconds:.2f}x)")
            is_met &= seconds <= MOST_SLOWDOWN * other_seconds
        per_rank_s = [seconds / ranks for ranks, seconds in replay_seconds(folder / "rank0.json").items()]
    print(f"time per rank, largest job over smallest: {per_rank_s[-1] / per_rank_s[0]:.2f}x")
    return int(not is_met or per_rank_s[-1] > MOST_GROWTH_PER_RANK * per_rank_s[0])


if __name__ == "__main__":
    sys.exit(main())
