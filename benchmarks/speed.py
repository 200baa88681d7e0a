"""Times the whole `traceattn report` process beside HTA. Needs the `hta` extra, Linux and 3 GB of disk.

    python benchmarks/speed.py [--quick] [--repeats N]

Prints the tables of README.md, and exits 1 if a target is missed. `--quick` runs only the rows beside HTA.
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
RECORDER_GZIP_LEVEL = 4
HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""

Command = list[str]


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


def seconds_of(command: Command) -> float:
    start_s = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_s


def peak_mb_of(command: Command) -> float:
    """From a run of its own, since watching a process slows it."""
    process, peak_mb = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0.0
    while process.poll() is None:
        peak_mb = max(peak_mb, tree_memory_mb(process))
        time.sleep(POLL_S)
    return peak_mb


def measure(commands: list[Command], repeats: int) -> list[Cost]:
    """The fastest of a few runs of each. They take turns, so that a slow spell of the machine favours none."""
    peaks_mb = list(map(peak_mb_of, commands))
    rounds_s = [list(map(seconds_of, commands)) for _ in range(repeats)]
    return [Cost(min(times_s), mb) for times_s, mb in zip(zip(*rounds_s, strict=True), peaks_mb, strict=True)]


def row(label: str, path: Path, repeats: int, *, with_hta: bool = False) -> list[Cost]:
    """Our cost, and then HTA's if that is asked for."""
    ours = [sys.executable, "-m", "traceattn", "report", str(path)]
    theirs = [sys.executable, "-c", HTA_PROGRAM, str(path.parent)]
    costs = measure([ours, theirs] if with_hta else [ours], repeats)
    beside = f"{costs[1].seconds:.1f} | {costs[1].peak_mb:,.0f}" if with_hta else "|"
    print(f"| {label} | {costs[0].seconds:.2f} | {costs[0].peak_mb:,.0f} | {beside} |", flush=True)
    return costs


def size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def variants(folder: Path, medium: Path) -> dict[str, Path]:
    text = medium.read_bytes()
    contents = {
        "zstd": zstandard.compress(text),
        "one name in 1,000 damaged": text.replace(b'"aten::gelu"', rb'"C:\Users\a "b""'),
    }
    paths = {f"{size(medium)}, {label}": folder / f"variant{number}" for number, label in enumerate(contents)}
    for path, content in zip(paths.values(), contents.values(), strict=True):
        path.write_bytes(content)
    stacks = write_tiled("eager_gpt", folder / "stacks.json", len(text) / 1e6)
    return paths | {f"{size(stacks)}, with Python stacks": stacks}


def gzipped(plain: Path, target: Path) -> Path:
    target.parent.mkdir()
    target.write_bytes(gzip.compress(plain.read_bytes(), RECORDER_GZIP_LEVEL))
    return target


def run(folder: Path, quick: bool, repeats: int) -> list[tuple[str, float, str, float]]:
    """Each target: what is measured, its value, and the limit that it must keep."""
    print("| Trace | traceattn, s | MB | HTA, s | MB |\n|---|--:|--:|--:|--:|")
    small, medium = (write_tiled(SAMPLE, folder / str(mb) / "trace.json", mb) for mb in (14, 138))
    packed = gzipped(medium, folder / "gzip" / "trace.json.gz")
    ours_small, hta_small = row(size(small), small, repeats, with_hta=True)
    ours, hta = row(size(medium), medium, repeats, with_hta=True)
    ours_packed, hta_packed = row(f"{size(medium)}, gzip", packed, repeats, with_hta=True)
    targets: list[tuple[str, float, str, float]] = [
        (f"HTA's time over ours, {size(small)}", hta_small.seconds / ours_small.seconds, "at least", 4),
        (f"HTA's time over ours, {size(medium)}", hta.seconds / ours.seconds, "at least", 17),
        (f"HTA's time over ours, {size(medium)}, gzip", hta_packed.seconds / ours_packed.seconds, "at least", 15),
        (f"HTA's memory over ours, {size(medium)}", hta.peak_mb / ours.peak_mb, "at least", 8),
    ]
    if quick:
        return targets
    slowest_s = max(row(label, path, repeats)[0].seconds for label, path in variants(folder, medium).items())
    huge = write_tiled(SAMPLE, folder / "huge" / "trace.json", 10 * medium.stat().st_size / 1e6)
    ours_huge = row(size(huge), huge, repeats)[0]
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
        jobs[ranks] = row(f"{ranks} ranks of {size(small)}", folder / "job", repeats)[0]
    return [*targets, ("Memory for 64 ranks, MB", jobs[64].peak_mb, "at most", 300)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="traceattn-") as folder:
        targets = run(Path(folder), options.quick, options.repeats)
    print("\n| Ratio | Measured | Target |\n|---|--:|---|")
    met = [value >= limit if side == "at least" else value <= limit for _, value, side, limit in targets]
    for (label, value, side, limit), is_met in zip(targets, met, strict=True):
        print(f"| {label} | {value:,.1f} | {side} {limit:,}{'' if is_met else ': missed'} |")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
