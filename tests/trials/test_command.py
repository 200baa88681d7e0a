"""The installed command on a script that is built to gain from one fix, and to be broken by three."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from traceattn.recorder.options import Options
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.trial.running import start_script

pytest.importorskip("torch")

PROGRAM = Path(sys.executable).with_name("traceattn")
SHORT = ["--skip", "2", "--timed", "8", "--warmup", "1", "--active", "1"]
SCRIPT = """
import gc, os, subprocess, sys, time
gc.disable()  # This and gc.freeze() only make the script start sooner.
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.randn(2, 4, 4)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 2, 3), nn.Linear(2, 2)
    def block(self, x):
        if torch._C._current_graph_task_id() != -1:
            time.sleep(0.2)  # recomputing is slow
        return self.conv(x).tanh()
    def forward(self, x):
        # bf16 cannot hold 1000 + x, so what is left of x is zero.
        return (self.head(checkpoint(self.block, x, use_reentrant=False)) + 1000) - 1000

print("the script speaks", sys.argv[1:])
if "--fail" in sys.argv:
    raise SystemExit(print("no such data set", file=sys.stderr) or 7)
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
gc.freeze()
if optimizer.defaults["fused"]:
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
for step, batch in enumerate(torch.utils.data.DataLoader(Slow(), 2)):
    model(batch).float().square().mean().backward()
    optimizer.step()
    if step == 1 and not model.conv.weight.is_contiguous():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        print("pids", os.getpid(), child.pid, flush=True)
        time.sleep(600)
"""


def pids(folder):
    log = folder / "trials/channels-last/output.log"
    found = re.search(r"pids (\d+) (\d+)\n", log.read_text()) if log.exists() else None
    return [int(pid) for pid in found.groups()] if found else []


def still_running(folder):
    assert pids(folder)
    processes = [psutil.Process(pid) for pid in pids(folder) if psutil.pid_exists(pid)]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_each_fix_gets_its_own_outcome_and_the_winner_becomes_a_patch(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    fixes = "bf16,fused-optimizer,channels-last,no-recompute,cudnn,no-sync"
    done = command("try", "--fix", fixes, "--hang-after", "30", *SHORT, "--format", "json", "train.py", "--lr", "1")
    result = json.loads(done.stdout)
    rows = {row["fix"]: row for row in result["trials"]}
    assert {fix: row["status"] for fix, row in rows.items()} == {
        "no-recompute": "faster",
        "bf16": "changes-loss",
        "fused-optimizer": "failed",
        "channels-last": "failed",
        "cudnn": "not-applicable",
        "no-sync": "not-applicable",
    }
    assert "ran out of memory: torch.OutOfMemoryError: CUDA out of memory" in rows["fused-optimizer"]["reason"]
    assert "hung" in rows["channels-last"]["reason"]
    assert not still_running(tmp_path)
    assert rows["bf16"]["loss_drift"] == pytest.approx(1)
    assert rows["no-sync"]["needs_edit"] and rows["no-sync"]["lines"]
    assert rows["no-recompute"]["loss_drift"] == result["rerun"]["loss_drift"] == 0
    assert 1 < result["proof"]["speedup_low"] < result["proof"]["speedup_high"] and result["proof"]["pairs"] >= 2
    assert "the script speaks ['--lr', '1']" in (tmp_path / "trials/no-recompute/output.log").read_text()
    assert "the script speaks" not in done.stderr

    assert (tmp_path / "train.py").read_text() == SCRIPT
    assert (tmp_path / "trials/fix.patch").read_text() == result["patch"] == rows["no-recompute"]["patch"]
    subprocess.run(result["apply"], shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "train.py").read_text() == SCRIPT.replace(
        "checkpoint(self.block, x, use_reentrant=False)", "self.block(x)"
    )
    assert "already exists" in command("try", "train.py", status=2).stderr


def test_ctrl_c_keeps_the_finished_rows_and_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [PROGRAM, "try", "--fix", "no-sync,channels-last,bf16", *SHORT, "--format", "json", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as running:
        while not pids(tmp_path):
            assert running.poll() is None
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
        result = json.loads(running.communicate()[0])
    assert running.returncode == 130
    assert [row["fix"] for row in result["trials"]] == ["no-sync"]
    assert [row["fix"] for row in result["untried"]] == ["channels-last", "bf16"]
    assert not still_running(tmp_path)


PADDED_LATE = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 31):
    mask = torch.ones(6, 6, dtype=torch.bool).tril()
    mask[1:, 0] = step != 27  # after the baseline's last step
    x = model(torch.randn(2, 1, 6, 4))
    torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).square().mean().backward()
    optimizer.step()
"""


def test_one_late_mask_with_padding_rules_out_is_causal(command, tmp_path):
    (tmp_path / "train.py").write_text(PADDED_LATE)
    result = json.loads(command("try", "--fix", "is-causal", *SHORT, "--format", "json", "train.py").stdout)
    (row,) = result["trials"]
    assert (result["best"], result["starts"], row["status"]) == (None, 2, "not-applicable")
    assert "in 1 of 30" in row["reason"] and "first in step 27" in row["reason"]


def test_force_removes_the_earlier_runs_and_nothing_else(command, tmp_path):
    ours = ["baseline/rank0.json.gz", "rerun/output.log", "bf16+compile/output.log", "bf16+compile/rank1.json.gz"]
    ours += ["tf32/output.log", "tf32/rank0.cycle2.json.gz"]
    theirs = ["tf32/notes.txt", "mine/output.log", "mine/rank0.json.gz", "sdpa/rank0.json.gz", "output.log"]
    for name in [*ours, *theirs, "baseline/output.log"]:
        (tmp_path / "trials" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "trials" / name).write_text("earlier")
    (tmp_path / "train.py").write_text("raise SystemExit(7)")
    command("try", "--force", "train.py", status=7)
    left = {str(path.relative_to(tmp_path / "trials")) for path in (tmp_path / "trials").rglob("*")}
    assert left == {*theirs, "tf32", "mine", "sdpa", "baseline", "baseline/output.log"}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_in_the_baseline_gives_its_own_exit_status(tmp_path, stop, status):
    (tmp_path / "train.py").write_text("import time; print('running', flush=True); time.sleep(600)")
    log = tmp_path / "trials/baseline/output.log"
    with subprocess.Popen([PROGRAM, "try", "train.py"], cwd=tmp_path) as running:
        while not (log.exists() and "running" in log.read_text()):
            assert running.poll() is None
            time.sleep(0.05)
        running.send_signal(stop)
    assert running.returncode == status


def test_the_scripts_own_error_comes_through(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("try", "train.py", "--fail", status=7)
    assert "no such data set\n" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fix", "bf17", "train.py"], "'bf17' is no fix"),
        (["--fix", "cudnn+flash", "train.py"], "exclude each other"),
        (["--minutes", "0", "train.py"], "positive number"),
        (["--minutes", "0.01", "train.py"], "still running"),
        (["--timed", "0", "train.py"], "cannot be 0"),
        (["missing.py"], "no such script"),
    ],
)
def test_unusable_input_is_named(command, tmp_path, arguments, message):
    (tmp_path / "train.py").write_text("import time; time.sleep(600)")
    done = command("try", *arguments, status=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


COMPILED_STEP = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.randn(400, 2), 2))
@torch.compile(backend="eager")
def passes():
    model(next(batches)).square().mean().backward()
for _ in range(200):
    passes()
    optimizer.step()
"""


@pytest.mark.parametrize("times_only", [False, True])
def test_the_checks_of_batches_are_never_compiled_and_a_repeat_has_no_checks(times_only, tmp_path):
    (tmp_path / "train.py").write_text(COMPILED_STEP)
    plan = Plan(tmp_path / "run", Options(skip=1, timed=4, warmup=1, active=1), times_only=times_only)
    command = [sys.executable, str(tmp_path / "train.py")]
    start = start_script(command, plan, patched={}, variables={"TORCH_LOGS": "dynamo"}, timeout_s=200)
    compiled = {Path(file).name for file in re.findall(r"start tracing \S+ (\S+):\d+", start.log.read_text())}
    assert "train.py" in compiled and not compiled & {"batches.py", "seeding.py"}
    (observed,) = start.ranks
    assert bool(observed.losses) == bool(observed.epochs) == (not times_only)
    assert len(start.step_ms) == (4 if times_only else 0)


@pytest.mark.gpu
def test_on_a_gpu_a_training_in_fp32_gets_a_proven_patch_for_bf16(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch import nn
model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
x, y = torch.randn(8192, 4096, device="cuda"), torch.randint(16, (8192,), device="cuda")
for _ in range(100):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""")
    result = json.loads(command("try", "--fix", "bf16", "--format", "json", "train.py").stdout)
    (row,) = result["trials"]
    assert (result["best"], row["status"], row["loss_check"]) == ("bf16", "faster", "agree")
    assert result["proof"]["pairs"] >= 2
    subprocess.run(result["apply"], shell=True, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
    assert 'torch.autocast("cuda"' in (tmp_path / "train.py").read_text()
