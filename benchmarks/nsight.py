"""Time and peak memory of a report on exports of Nsight Systems of growing size: python benchmarks/nsight.py"""

import json
import lzma
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))
from nsight_exports import write_export  # noqa: E402

SIZES_MB = (100, 1000)
MOST_GROWTH = 1.5  # of the time and of the memory per megabyte, from the least size to the greatest
STRIDE = 10**6  # between the copies' ids, above any in the sample


def write_tiled(sample: Path, target: Path, megabytes: int) -> int:
    """Repeats the sample's steps, and returns the number of events."""
    shutil.copy(sample, target)
    with closing(sqlite3.connect(target)) as database, database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        tables = [name for name in names if name.startswith(("CUPTI", "NVTX"))]
        database.execute("ATTACH ? AS sample", [str(sample)])
        (period_ns,) = database.execute("SELECT max(end) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()
        steps = database.execute("SELECT id, value FROM StringIds WHERE value LIKE 'iteration %'").fetchall()
        for copy in range(1, round(megabytes * 1e6 / sample.stat().st_size)):
            moved = {
                **{name: f"{name} + {copy * period_ns}" for name in ("start", "end")},
                **{name: f"{name} + {copy * STRIDE}" for name in ("correlationId", "textId")},
                "text": f"replace(text, 'seq = ', 'seq = {copy}0')",
            }
            for number, name in steps:
                # A gap in the numbers marks a new profiling cycle.
                step = int(name.split()[1]) + copy * (len(steps) + 1)
                database.execute("INSERT INTO StringIds VALUES (?, ?)", [number + copy * STRIDE, f"iteration {step}"])
            for table in tables:
                columns = [moved.get(name, name) for _, name, *_ in database.execute(f"PRAGMA table_info({table})")]
                database.execute(f"INSERT INTO main.{table} SELECT {', '.join(columns)} FROM sample.{table}")
        return sum(database.execute(f"SELECT count(*) FROM main.{table}").fetchone()[0] for table in tables)


def measure(path: Path) -> tuple[float, float, float]:
    """Wall and CPU seconds, and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "traceattn", "report", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The report failed.")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    per_megabyte = []
    with tempfile.TemporaryDirectory() as folder:
        trace = json.loads(lzma.decompress((ROOT / "sample_traces/gpt_mask.json.xz").read_bytes()))
        sample, path = write_export(Path(folder, "sample.sqlite"), trace), Path(folder, "large.sqlite")
        for megabytes in SIZES_MB:
            events = write_tiled(sample, path, megabytes)
            size_mb, (wall_s, cpu_s, peak_mb) = path.stat().st_size / 1e6, measure(path)
            print(f"{size_mb:,.0f} MB, {events:,} events: {wall_s:.1f} s ({cpu_s:.1f} s of CPU), {peak_mb:,.0f} MB")
            per_megabyte.append((cpu_s / size_mb, peak_mb / size_mb))
    growth = [large / small for small, large in zip(per_megabyte[0], per_megabyte[-1], strict=True)]
    print(f"Per megabyte, the time grew {growth[0]:.2f}x and the memory {growth[1]:.2f}x.")
    sys.exit(max(growth) > MOST_GROWTH)


if __name__ == "__main__":
    main()
