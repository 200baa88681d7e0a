"""Measures what `traceattn watch` costs a step, and what a snap leaves behind. Prints Markdown tables.

python benchmarks/watching.py overhead [SECONDS]    on the GPU if there is one
python benchmarks/watching.py snaps FOLDER          needs a GPU
python benchmarks/watching.py million FOLDER        the log and the memory of a million steps
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

STEP_S = 0.02
TURN_S = 1.3
RUN_SO_FAR_S = 200  # by when the log gets a line each second, so that a turn holds one
BETWEEN_SNAPS_S, SNAP_S = 5.0, 3.0
SNAPS = [("plain", "plain"), ("detach", "detach"), ("plain", "detach"), ("none", "none")]  # of each job
TRACEATTN = [sys.executable, "-m", "traceattn"]


def training_step(layers, batch, width):
    """An MLP under AdamW. With no layers, it is one weight under SGD, so that the watcher's cost stands out."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    blocks = [part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.LayerNorm(width))]
    model = torch.nn.Sequential(*blocks or [torch.nn.Linear(width, width, bias=False)]).to(device)
    optimizer = (torch.optim.AdamW if layers else torch.optim.SGD)(model.parameters(), lr=1e-5)
    x = torch.randn(batch, width, device=device)
    loader = iter(torch.utils.data.DataLoader(range(10**9), batch_size=None))

    def step():
        next(loader)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mean_s(step, count, between=None):
    """`between` runs before each step, and is not timed."""
    from traceattn.recorder.device import drain

    for _ in range(3):
        step()
    drain()
    start_s, untimed_s = time.perf_counter(), 0.0
    for _ in range(count):
        if between:
            began_s = time.perf_counter()
            between()
            untimed_s += time.perf_counter() - began_s
        step()
    drain()
    return (time.perf_counter() - start_s - untimed_s) / count


def busy_host():
    """20 ms of forward passes, which leave the CPU's caches as cold as a real step does, and which no hook sees."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [part for _ in range(60) for part in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(8, 64, device=device)

    def work():
        until_s = time.perf_counter() + STEP_S
        while time.perf_counter() < until_s:
            model(x)

    return work


def near_20_ms(make, size):
    """`make(size)`, with the size scaled so that its step takes about 20 ms here."""
    mean_s(step := make(size), 2)
    return make(max(1, round(size * STEP_S / mean_s(step, 5))))


def host_bound():
    return near_20_ms(lambda layers: training_step(layers, 8, 64), 60)


def overhead(seconds="30"):
    """Turns with and without the watcher alternate in one process, since two processes differ by more than it costs.

    A host-bound step varies by more than it costs too. So only the calls that it hooks are timed, amid other work.
    """
    import torch

    from traceattn.recorder.watch import watcher

    watcher.say = lambda text: None
    cases = {"Host-bound": (training_step(0, 1, 1), busy_host(), 1.0)}
    if torch.cuda.is_available():
        cases["Device-bound"] = near_20_ms(lambda batch: training_step(4, batch, 2048), 8192), None, 0.25
    print("| Step | Timed, ms | Added, µs | Of 20 ms | Pairs of turns |\n|---|---|---|---|---|")
    for name, (step, between, share_of_time) in cases.items():
        count = round(TURN_S / STEP_S)

        def turn(is_watched, step=step, between=between, count=count):
            if not is_watched:
                return mean_s(step, count, between)
            with tempfile.TemporaryDirectory() as folder:
                one = watcher.Watcher(folder, time.time() - RUN_SO_FAR_S)
                one.begin()
                one._finder.adopt_optimizers()
                step_s = mean_s(step, count, between)
                assert one._rank._step == count + 3
                one._finish()
            return step_s

        pairs = []
        for place in range(max(4, round(share_of_time * float(seconds) / (2 * TURN_S)))):
            times_s = {is_watched: turn(is_watched) for is_watched in ((False, True), (True, False))[place % 2]}
            pairs.append((times_s[False], times_s[True] - times_s[False]))
        plain_s, added_s = zip(*pairs, strict=True)
        mean, margin = statistics.fmean(added_s), 2 * statistics.stdev(added_s) / len(pairs) ** 0.5
        print(
            f"| {name} | {statistics.fmean(plain_s) * 1e3:.2f} | {mean * 1e6:.0f} ± {margin * 1e6:.0f} "
            f"| {mean / STEP_S:.2%} ± {margin / STEP_S:.2%} | {len(pairs)} |",
            flush=True,
        )


def train_until(stop_file):
    step = host_bound()
    while not os.path.exists(stop_file):  # noqa: PTH110
        for _ in range(10):
            step()


def kernels_in(report):
    return len(report.kernels) if report.to_dict()["time_basis"] == "device" else 0


def snaps(folder):
    """Host-bound jobs side by side, each snapped twice. The last is not, and shows how the machine drifts."""
    import traceattn

    def job(place, kinds):
        out, stop = Path(folder, f"job{place}"), Path(folder, f"stop{place}")
        with subprocess.Popen([*TRACEATTN, "watch", "-o", out, __file__, "train", stop]) as process:
            try:
                while not list(out.glob("*/*.jsonl")) and process.poll() is None:
                    time.sleep(0.2)
                for kind in kinds:
                    time.sleep(BETWEEN_SNAPS_S)
                    if kind == "none":
                        time.sleep(SNAP_S)
                    else:
                        flags = ["--detach"] if kind == "detach" else []
                        subprocess.run([*TRACEATTN, "snap", out, "--timeout", "15", *flags], stdout=sys.stderr)
                time.sleep(BETWEEN_SNAPS_S)
                stop.touch()
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
        return out, kinds, process.returncode

    Path(folder).mkdir(parents=True)
    with ThreadPoolExecutor(len(SNAPS)) as pool:
        *jobs, (unsnapped, _, _) = pool.map(job, range(len(SNAPS)), SNAPS)
    print("| Snap | Before, ms | After one | After two | Kernels in each trace | Exit |\n|---|---|---|---|---|---|")
    for out, kinds, status in jobs:
        taken = traceattn.load(out).run.snaps
        before_ms = taken[0].step_before_ms
        after = " | ".join(f"{(snap.step_after_ms or float('nan')) / before_ms - 1:+.0%}" for snap in taken)
        kernels = ", ".join(str(kernels_in(traceattn.load(out / snap.folder))) for snap in taken)
        print(f"| {', '.join(kinds)} | {before_ms:.1f} | {after} | {kernels} | {status} |")
    steps_ms = [window.step_ms for window in traceattn.load(unsnapped).run.windows]
    before_ms, *later_ms = (statistics.fmean(part) for part in numpy.array_split(steps_ms, 3))
    print(f"| none | {before_ms:.1f} | {' | '.join(f'{one / before_ms - 1:+.0%}' for one in later_ms)} | | |")


def million(folder):
    """The watcher is told of the steps directly, under a clock on which each takes 20 ms."""
    import psutil

    import traceattn
    from traceattn.recorder.watch import watcher

    now_s = [time.perf_counter()]
    watcher.perf_counter = lambda: now_s[0]
    one = watcher.Watcher(folder, time.time())
    for step in range(10**6):
        now_s[0] += STEP_S
        one.on_step("optimizer")
        if step == 1000:
            early_bytes = psutil.Process().memory_info().rss
    grown_mb = (psutil.Process().memory_info().rss - early_bytes) / 1e6
    one._finish()
    log_mb = sum(path.stat().st_size for path in Path(folder).glob("*/*.jsonl")) / 1e6
    start_s = time.perf_counter()
    steps = traceattn.load(folder).run.steps
    print("| Steps | Log, MB | Memory added, MB | Report, s |\n|---|---|---|---|")
    print(f"| {steps:,} | {log_mb:.1f} | {grown_mb:.1f} | {time.perf_counter() - start_s:.1f} |")


if __name__ == "__main__":
    {"overhead": overhead, "snaps": snaps, "million": million, "train": train_until}[sys.argv[1]](*sys.argv[2:])
