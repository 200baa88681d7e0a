"""`record` and `try`, as a user runs them, in a folder that holds a finished training."""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

pytest.importorskip("torch")

TRACEATTN = [sys.executable, "-m", "traceattn"]
QUICK = ["--skip=1", "--timed=4", "--warmup=1", "--active=2"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
COMMANDS = {
    "plain": [sys.executable, "train.py", "plain"],
    "trainer": [sys.executable, "train.py", "trainer"],
    "lightning": [sys.executable, "train.py", "lightning"],
    "torchrun": [*TORCHRUN, "train.py", "plain"],
}


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Holds the project, which is the working folder, and a TMPDIR of its own."""
    for name in ("home/project", "home/tmp"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("trainings.py"), tmp_path / "home/project/train.py")
    monkeypatch.chdir(tmp_path / "home/project")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)  # torch sets it once any test in this process has compiled
    monkeypatch.setenv("TMPDIR", str(tmp_path / "home/tmp"))
    return tmp_path / "home"


@pytest.mark.parametrize("framework", COMMANDS)
def test_record_and_try_leave_a_finished_training_as_it_was(framework, home, checksums, prefix_for, tmp_path):
    for library in {"trainer": ["transformers", "accelerate"], "lightning": ["lightning"]}.get(framework, []):
        if not find_spec(library):
            pytest.skip(f"needs {library}")
    run(*COMMANDS[framework], 10)
    before = checksums(home)
    for index, setting in enumerate(("all without root", "all where nothing can be mounted")):
        traceattn, longer = [*prefix_for(setting), *TRACEATTN], ["--", *COMMANDS[framework], 1000]
        recorded = run(*traceattn, "record", *QUICK, "-o", tmp_path / f"traces{index}", *longer)
        assert "resumed at 10" in recorded.stdout
        assert re.search(r"Held back \d+ written files .* and \d+ deletions? in .*out/", recorded.stderr)

        trials = tmp_path / f"trials{index}"
        tried = run(*traceattn, "try", *QUICK, "--fix", "fused-optimizer", "-o", trials, *longer)
        logs = [log.read_text() for log in trials.glob("*/output.log")]
        assert len(logs) >= 3 and all("resumed at 10" in log for log in logs)
        traced = {path.parent.name for path in trials.glob("*/rank0.json.gz")}
        assert traced == {"baseline", "rerun", "fused-optimizer"}
        if framework == "plain":
            assert (trials / "fix.patch").exists() and "proof:" in tried.stderr
        assert tried.stderr.count("Held back") == 1
        assert checksums(home) == before


def test_ranks_that_each_have_a_traceattn_see_one_anothers_writes(home, checksums, tmp_path):
    before = checksums(home / "project")
    run(*TORCHRUN, "-m", "traceattn", "record", *QUICK, "-o", tmp_path / "traces", "train.py", "plain", 1000)
    assert sorted(path.name for path in (tmp_path / "traces").iterdir()) == ["rank0.json.gz", "rank1.json.gz"]
    assert checksums(home / "project") == before


def test_writes_can_be_allowed_and_the_output_folder_is_no_way_through(home):
    run(*TRACEATTN, "record", *QUICK, "-o", "out", "train.py", "plain", 1000)
    assert [path.name for path in Path("out").iterdir()] == ["rank0.json.gz"]
    assert "Held back" not in run(*TRACEATTN, "record", *QUICK, "--allow-writes", "train.py", "plain", 1000).stderr
    assert Path("out/ckpt.pt").exists() and Path("../model.pt").exists()


@pytest.mark.parametrize("setting", ["all", "all where nothing can be mounted"])
@pytest.mark.parametrize(
    ("end", "status"), [("crash", 1), (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_however_it_ends_nothing_is_changed_or_left(end, status, setting, home, checksums, prefix_for, tmp_path):
    Path("model.pt").write_text("trained")
    Path("train.py").write_text(f"""
import os, sys, time
try:
    open("model.pt", "w").write("half")
    print(os.getpid(), os.environ["TRACEATTN_SCRATCH"].split('"')[1], flush=True)
    {"1 / 0" if end == "crash" else "time.sleep(200)"}
finally:
    os.remove("model.pt")
""")
    before = checksums(home)
    command = [*prefix_for(setting), *TRACEATTN, "record", "-o", str(tmp_path / "traces"), "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        pid, store = process.stdout.readline().decode().split()
        if end != "crash":
            process.send_signal(end)
        assert process.wait(100) == status
    deadline_s = time.monotonic() + 60
    while Path(store).exists():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)
    assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    assert checksums(home) == before


def test_a_loaders_workers_find_room_for_their_sockets_in_a_long_tmpdir(home, prefix_for, monkeypatch):
    Path("train.py").write_text("""
import os, torch
print(os.environ["TMPDIR"], os.path.realpath(os.environ["TMPDIR"]), flush=True)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for x in torch.utils.data.DataLoader(torch.ones(100, 2), num_workers=1, timeout=20):
    model(x).sum().backward()
    optimizer.step()
""")
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="x" * 60) as folder:  # just short enough for the script alone
        monkeypatch.setenv("TMPDIR", folder)
        done = run(*prefix_for("all where nothing can be mounted"), *TRACEATTN, "record", *QUICK, "train.py")
        given, real = map(Path, done.stdout.split()[:2])
        assert real.parent == Path(folder).resolve() and not given.is_symlink() and not real.exists()


ON_GPU = ["all", "all without root", "all where nothing can be mounted"]


@pytest.mark.parametrize(
    ("device", "setting"),
    [("cpu", ON_GPU[-1]), *(pytest.param("cuda", setting, marks=pytest.mark.gpu) for setting in ON_GPU)],
)
def test_a_script_compiles_under_the_layer(device, setting, home, checksums, prefix_for, tmp_path, monkeypatch):
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("TMPDIR")  # That of the fixture can be too long for the workers' sockets, with or without us.
    Path("train.py").write_text(f"""
import torch
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()
model = Model(8, 8, device={device!r})
model.compile()
optimizer = torch.optim.AdamW(model.parameters())
try:
    for x in torch.utils.data.DataLoader(torch.randn(400, 8), 4, num_workers=2, pin_memory=True, timeout=60):
        model(x.to({device!r})).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
finally:
    torch.save(model.state_dict(), "model.pt")
""")
    Path("model.pt").write_text("trained")
    before = checksums(home)
    recorded = run(*prefix_for(setting), *TRACEATTN, "record", "-o", tmp_path / "t", "train.py")
    assert "Held back 1 written file" in recorded.stderr and checksums(home) == before
    assert any((tmp_path / "inductor").rglob("*.so" if device == "cpu" else "*.cubin"))
