"""Holds `no-straggler` against real DDP jobs, run with a straggler and without. Needs torch and Linux.

    python benchmarks/jobs_stragglers.py [--backend gloo|nccl] [--ranks 3] [-o DIR]

gloo ranks train on the CPU, and need two quiet cores each. NCCL ranks share one GPU and talk through sockets.
Prints rows of the table in README.md, and exits 1 if a prediction is off by more than 10%.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn

import traceattn

MOST_ERROR = 0.1
SLEEP_S = 0.06
SIZES = {"gloo": (4, 256, 256), "nccl": (16, 1024, 512)}  # batch, length and width


def variants(rank: int, ranks: int, backend: str) -> dict[str, Callable[[], None]]:
    device, dtype = ("cuda", torch.bfloat16) if backend == "nccl" else ("cpu", torch.float32)
    batch, length, width = SIZES[backend]
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True) for _ in range(2)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device, dtype))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens = torch.randn(2 * batch, length, width, device=device, dtype=dtype)
    turns = itertools.cycle(range(ranks))

    def train(*, sleeps: bool = False, sequences: int = batch) -> None:
        if sleeps:
            time.sleep(SLEEP_S)
        loss = model(tokens[:sequences]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    steps = {
        "even": train,
        "rank-1-sleeps": lambda: train(sleeps=rank == 1),
        "ranks-sleep-in-turn": lambda: train(sleeps=rank == next(turns)),
    }
    # On a shared GPU, one rank's extra work also takes the GPU from the others, as it would not in a real job.
    if backend == "gloo":
        steps["rank-1-has-twice-the-batch"] = lambda: train(sequences=2 * batch if rank == 1 else batch)
    return steps


def run_rank(rank: int, ranks: int, backend: str, folder: Path) -> None:
    # NCCL refuses two ranks on one GPU, unless it takes them for ranks on different hosts.
    os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    distributed.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    traceattn.record(variants(rank, ranks, backend), folder, skip=3, timed=12, warmup=1, active=2 * ranks)
    distributed.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=SIZES, default="gloo")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("-o", type=Path, help="a new folder in which to keep the traces")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.o or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        arguments = (options.ranks, options.backend, folder)
        torch.multiprocessing.start_processes(run_rank, arguments, options.ranks, start_method="fork")
        return judge(folder, f"{options.ranks} {options.backend} ranks")


def judge(folder: Path, job: str) -> int:
    even_ms = traceattn.load(folder / "even").to_dict()["step_ms"]["true"]
    errors = []
    for variant in sorted(one for one in folder.iterdir() if one.is_dir() and one.name != "even"):
        report = traceattn.load(variant)
        late_ms, predicted_ms = report.to_dict()["step_ms"]["true"], report.what_if("no-straggler").step_ms
        errors.append(predicted_ms / even_ms - 1)
        cells = (job, variant.name.replace("-", " "), *(f"{ms:.1f}" for ms in (late_ms, predicted_ms, even_ms)))
        print(f"| {' | '.join(cells)} | {errors[-1]:+.1%} |")
    return int(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
