"""Times the whole `traceattn report` process beside HTA. Needs the `hta` extra, Linux and 3 GB of disk.

    python benchmarks/speed.py [--quick]

Prints the tables of docs/speed.md, and exits 1 if a target is missed. `--quick` runs only the two smaller sizes.
"""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import zstandard
from tiling import write_tiled

SAMPLE = "vit_b512_flash"
REPEATS = 3
POLL_S = 0.02
HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float


def tree_memory_mb(process: psutil.Process) -> float:
    """Of a process and its workers. Pages that they share count once."""
    try:
        return sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True))) / 1e6
    except psutil.Error:
        return 0


def measure(*arguments: object) -> Cost:
    """The fastest of a few runs. Memory comes from a run of its own, since watching it slows the process."""
    command, times_s = [sys.executable, *map(str, arguments)], []
    for _ in range(REPEATS):
        start_s = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times_s.append(time.perf_counter() - start_s)
    process, peak_mb = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0.0
    while process.poll() is None:
        peak_mb = max(peak_mb, tree_memory_mb(process))
        time.sleep(POLL_S)
    return Cost(min(times_s), peak_mb)


def row(label: str, path: Path, *, with_hta: bool = False) -> tuple[Cost, Cost]:
    """Our cost and HTA's; without HTA, ours twice."""
    ours = measure("-m", "traceattn", "report", path)
    theirs = measure("-c", HTA_PROGRAM, path.parent) if with_hta else ours
    beside = f"{theirs.seconds:.1f} | {theirs.peak_mb:,.0f}" if with_hta else "|"
    print(f"| {label} | {ours.seconds:.2f} | {ours.peak_mb:,.0f} | {beside} |", flush=True)
    return ours, theirs


def size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def variants(folder: Path, medium: Path) -> dict[str, Path]:
    text = medium.read_bytes()
    contents = {
        "gzip": gzip.compress(text, 6),
        "zstd": zstandard.compress(text),
        "one name in 1,000 damaged": text.replace(b'"aten::gelu"', rb'"C:\Users\a "b""'),
    }
    paths = {f"{size(medium)}, {label}": folder / f"variant{number}" for number, label in enumerate(contents)}
    for path, content in zip(paths.values(), contents.values(), strict=True):
        path.write_bytes(content)
    stacks = write_tiled("eager_gpt", folder / "stacks.json", len(text) / 1e6)
    return paths | {f"{size(stacks)}, with Python stacks": stacks}


def run(folder: Path, quick: bool) -> list[tuple[str, float, str, float]]:
    """Each target: what is measured, its value, and the limit that it must keep."""
    print("| Trace | traceattn, s | MB | HTA, s | MB |\n|---|--:|--:|--:|--:|")
    small, medium = (write_tiled(SAMPLE, folder / str(mb) / "trace.json", mb) for mb in (14, 138))
    ours_small, hta_small = row(size(small), small, with_hta=True)
    ours, hta = row(size(medium), medium, with_hta=True)
    targets = [
        (f"HTA's time over ours, {size(small)}", hta_small.seconds / ours_small.seconds, "at least", 2.5),
        (f"HTA's time over ours, {size(medium)}", hta.seconds / ours.seconds, "at least", 10),
        (f"HTA's memory over ours, {size(medium)}", hta.peak_mb / ours.peak_mb, "at least", 4),
    ]
    if quick:
        return targets
    slowest_s = max(row(label, path)[0].seconds for label, path in variants(folder, medium).items())
    huge = write_tiled(SAMPLE, folder / "huge" / "trace.json", 10 * medium.stat().st_size / 1e6)
    ours_huge = row(size(huge), huge)[0]
    targets += [
        ("The slowest variant's time over the plain file's", slowest_s / ours.seconds, "at most", 3),
        (f"Time for {size(huge)} over that for {size(medium)}", ours_huge.seconds / ours.seconds, "at most", 12),
        (f"Memory for {size(huge)}, MB", ours_huge.peak_mb, "at most", 1000),
    ]
    shutil.rmtree(huge.parent)
    jobs = {}
    for ranks in (8, 64):
        for rank in range(len(list(folder.glob("job/*"))), ranks):
            write_tiled(SAMPLE, folder / "job" / f"rank{rank}.json", 14, rank)
        jobs[ranks] = row(f"{ranks} ranks of {size(small)}", folder / "job")[0]
    return [*targets, ("Memory for 64 ranks over that for 8", jobs[64].peak_mb / jobs[8].peak_mb, "at most", 1.2)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory(prefix="traceattn-") as folder:
        targets = run(Path(folder), quick)
    print("\n| Ratio | Measured | Target |\n|---|--:|---|")
    met = [value >= limit if side == "at least" else value <= limit for _, value, side, limit in targets]
    for (label, value, side, limit), is_met in zip(targets, met, strict=True):
        print(f"| {label} | {value:,.1f} | {side} {limit:,}{'' if is_met else ': missed'} |")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
