"""Real trainings under `traceattn watch`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import traceattn

pytest.importorskip("torch")

TRACEATTN = [sys.executable, "-m", "traceattn"]
WAIT_S = 120

# It trains until it is told to stop, and says after how many steps, so that a second run can take as many.
JOB = """
import os, sys, time
import torch, torch.distributed as dist

device = os.environ.get("DEVICE", "cpu")
if device == "cuda":  # NCCL accepts two ranks on one GPU if it takes them for two machines.
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())
layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.1, batch_first=True).to(device)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.AdamW(model.parameters())
most, losses = int(sys.argv[1]), []
while len(losses) < most:
    loss = model(torch.randn(2, 4, 16, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
    time.sleep(float(sys.argv[2]))
    dist.all_reduce(stop := torch.tensor(float(os.path.exists("../stop")), device=device))
    if stop and float(sys.argv[2]):
        break
open(f"losses{dist.get_rank()}", "w").write("\\n".join(losses))
if dist.get_rank() == 0:
    torch.save(layer.cpu().state_dict(), "weights.pt")
dist.destroy_process_group()
time.sleep(1)  # gloo's thread aborts the process if it still has a tensor to free when Python ends
"""


@contextmanager
def started(*args, **options):
    with subprocess.Popen(list(map(str, args)), text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                    one.kill()


def run(*args, status=0, **options):
    done = subprocess.run(list(map(str, args)), capture_output=True, text=True, timeout=WAIT_S, **options)
    assert done.returncode == status, done.stderr
    return done


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_job_that_is_snapped_twice_ends_as_an_unwatched_one(tmp_path, monkeypatch, device):
    monkeypatch.setenv("DEVICE", device)
    (tmp_path / "job.py").write_text(JOB)
    watched, plain, out = tmp_path / "watched", tmp_path / "plain", tmp_path / "out"
    for folder in (watched, plain, out, out / "traceattn-watch"):
        folder.mkdir()
    (tmp_path / "mine").mkdir()
    (out / "snap1").symlink_to(tmp_path / "mine")
    (out / "notes.txt").write_text("mine")
    job = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "../job.py"]

    with started(*TRACEATTN, "watch", "-o", out, "--", *job, 10**6, 0.05, cwd=watched) as process:
        snaps = [Path(run(*TRACEATTN, "snap", out, "--timeout", WAIT_S, "--detach").stdout.strip()) for _ in range(2)]
        during = traceattn.load(out)
        (tmp_path / "stop").touch()
        assert process.wait(WAIT_S) == 0
    steps = len((watched / "losses0").read_text().split())
    run(*job, steps, 0, cwd=plain)

    assert files_in(watched) == files_in(plain)
    assert snaps == [out / "snap2", out / "snap3"]
    assert not list((tmp_path / "mine").iterdir()) and (out / "notes.txt").read_text() == "mine"
    assert not during.run.ended and len(during.ranks) == 2 and len(during.steps) == 3
    after = json.loads(run(*TRACEATTN, "report", out, "--format", "json").stdout)
    assert after["run"]["steps"] == steps and after["run"]["ended"] and after["run"]["parts_s"]["checkpoints"] > 0
    assert after["step_ms"]["true"] > 50 and after["attention"]["calls"] and after["modules"]
    assert after["time_basis"] == ("device" if device == "cuda" else "op")
    assert {"os", "torch"} <= after["environment"]["versions"].keys()
    assert ("driver" in after["environment"]["versions"]) == (device == "cuda")
    logs = [[json.loads(line) for line in path.read_text().splitlines()] for path in out.glob("*/*.jsonl")]
    first, second = ([line["step"] for line in log if line.get("outcome") == "written"] for log in logs)
    assert first == second
    assert traceattn.compare(*snaps).verdict
    assert "the job has ended" in run(*TRACEATTN, "snap", out, status=2).stderr


EPOCHS = """
import signal, sys, time
import torch
from torch.utils.data import DataLoader

signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
model, teacher = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.ones(20, 4), num_workers=1, worker_init_fn=lambda _: time.sleep(0.2))
for epoch in range(4):
    model.train()
    for x in loader:
        with torch.no_grad():
            target = teacher(x)
        (model(x) - target).sum().backward()
        optimizer.step()
    model.eval()
    for x in DataLoader(torch.ones(2, 4)):
        with torch.no_grad():
            time.sleep(0.3)
    torch.save(model.state_dict(), "weights.pt")
    time.sleep(0.4)
print(input(), flush=True)
while True: time.sleep(0.1)
"""


def test_epochs_input_a_hang_a_signal_and_the_exit_status(tmp_path):
    (tmp_path / "train.py").write_text(EPOCHS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(*TRACEATTN, "watch", "-o", "out", "train.py", cwd=tmp_path, **pipes) as process:
        print("typed", file=process.stdin, flush=True)
        assert process.stdout.readline() == "typed\n"
        hang = run(*TRACEATTN, "snap", "out", "--timeout", 0, cwd=tmp_path, status=2).stderr
        assert "has taken no step" in hang and "since step 80 (rank 0 at train.py:24)" in hang
        if sys.platform == "linux":
            statuses = "".join(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/status"))
            assert "SigBlk:\tffff" in statuses, "the log's thread must leave signals to the script"
        process.send_signal(signal.SIGSTOP)
        assert "did not answer" in run(*TRACEATTN, "snap", "out", "--timeout", 0, cwd=tmp_path, status=2).stderr
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(WAIT_S) == 7

    assert [path.name for path in (tmp_path / "out").iterdir()] == ["traceattn-watch"]
    result = traceattn.load(tmp_path / "out").run
    assert (result.steps, result.evaluations, result.checkpoints, result.epoch_starts) == (80, 3, 3, 3)
    # Sleeps set only a floor, and the usual step that is taken off can be slow on a busy machine.
    parts = result.parts_s
    assert parts.evaluation > 0.8 * 4 * 0.6 and parts.checkpoints > 0.8 * 3 * 0.4 and parts.epoch_starts > 3 * 0.2


FAULTS = """
import multiprocessing, resource, sys, time
import torch

def train(fault):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(60):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        time.sleep(0.04)
        if fault == "disk" and step in (0, 45):  # No file can grow beyond 200 bytes, for a while.
            resource.setrlimit(resource.RLIMIT_FSIZE, limits if step else (200, limits[1]))
        if fault == "bug" and step == 20:
            sys.modules["traceattn.recorder.watch.batching"].Batcher.add = None
    print("trained", flush=True)

torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # Its imports are then made once.
for fault in ("disk", "bug"):
    child = multiprocessing.get_context("fork").Process(target=train, args=[fault])
    child.start()
    child.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")
def test_neither_a_full_disk_nor_a_fault_of_ours_stops_the_training(tmp_path):
    (tmp_path / "train.py").write_text(FAULTS)
    done = run(*TRACEATTN, "watch", "-o", "out", "train.py", cwd=tmp_path)
    assert done.stdout == "trained\n" * 2 and "Traceback" not in done.stderr
    assert done.stderr.count("cannot be written") == done.stderr.count("goes on unwatched") == 1
    disk, bug = (traceattn.load(path).run for path in sorted(tmp_path.glob("out/*/*.jsonl")))
    assert disk.steps == 60 and "lost-steps" not in [finding.code for finding in disk.findings]
    assert bug.findings[0].code == "watching-stopped"


def test_a_folder_that_cannot_be_used_leaves_the_command_running(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "traceattn-watch").symlink_to(tmp_path / "mine")
    (tmp_path / "file").write_text("mine")
    for folder in ("linked", "file"):
        done = run(*TRACEATTN, "watch", "-o", folder, "--", sys.executable, "-c", "exit(3)", cwd=tmp_path, status=3)
        assert "runs unwatched" in done.stderr
    assert not list((tmp_path / "mine").iterdir()) and (tmp_path / "file").read_text() == "mine"
    assert "no job is watched" in run(*TRACEATTN, "snap", "mine", cwd=tmp_path, status=2).stderr


ON_GPU = """
import os, sys, torch
model = torch.nn.Linear(4096, 4096, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
x, small = torch.randn(4096, 4096, device="cuda"), torch.ones(1, device="cuda")
forward = torch.cuda.make_graphed_callables(model, (x,)) if sys.argv[1] == "graphed" else model
if sys.argv[1] == "compiled":
    forward = torch.compile(model, mode="reduce-overhead")
step = 0
while not os.path.exists("stop"):
    forward(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step := step + 1) % 25 == 0:
        torch.save(small, "small.pt")  # The host waits here for all the steps that it has queued.
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "flags"), [("eager", []), ("compiled", ["--detach"]), ("graphed", ["--detach"])])
def test_a_device_bound_job_is_timed_on_the_device(tmp_path, kind, flags):
    (tmp_path / "train.py").write_text(ON_GPU)
    with started(*TRACEATTN, "watch", "-o", "out", "train.py", kind, cwd=tmp_path) as process:
        while not os.path.isdir(tmp_path / "out" / "traceattn-watch"):  # noqa: PTH112
            time.sleep(0.1)
        for _ in range(2):
            time.sleep(2)
            said = run(*TRACEATTN, "snap", "out", *flags, cwd=tmp_path).stderr
            assert ("slower from now on" in said) == (not flags)
        (tmp_path / "stop").touch()
        assert process.wait(WAIT_S) == 0
    report = traceattn.load(tmp_path / "out")
    assert report.run.checkpoints > 3 and report.run.parts_s.checkpoints < 0.2 * report.run.parts_s.training
    assert report.run.memory[-1].gpu_mb > 100 and len(report.run.snaps) == 2
    for snap in report.run.snaps:
        assert traceattn.load(tmp_path / "out" / snap.folder).to_dict()["time_basis"] == "device"
