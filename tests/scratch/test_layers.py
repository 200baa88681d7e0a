"""Each layer alone and all together, with real writes."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from traceattn.recorder.scratch import places
from traceattn.recorder.scratch.file_calls import LARGE_FILE_BYTES
from traceattn.recorder.scratch.writes import HeldBack

HERE = Path(__file__).parent
WHOLE = ["all", "all without root", "all where nothing can be mounted"]
# Stands for a library that we know nothing of.
NATIVE_DAMAGE = """
import ctypes, os
libc = ctypes.CDLL(None)
print([call >= 0 for call in (
    libc.open(b"model.pt", os.O_WRONLY | os.O_TRUNC), libc.open(b"new.pt", os.O_WRONLY | os.O_CREAT, 0o600),
    libc.truncate(b"model.pt", 0), libc.rename(b"model.pt", b"moved.pt"), libc.unlink(b"../outside"),
    libc.mkdir(b"folder", 0o700), os.system("rm -r run 2> /dev/null") * -1,
)])
"""


def plainly(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def finished_run(held, tmp_path):
    Path("run").mkdir()
    for path in ("model.pt", "run/log", "../outside"):
        Path(path).write_text("precious")


@pytest.mark.parametrize("setting", [*WHOLE, "redirect alone"])
def test_random_work_on_files_looks_as_it_really_would_and_changes_none(held, setting, checksums):
    script = HERE / "random_file_work.py"
    plainly(script, "make", "held")
    plainly(script, "make", "real")
    before = checksums("held")
    assert held(setting, script, "work", "held").stdout.splitlines() == plainly(script, "work", "real").splitlines()
    assert checksums("held") == before != checksums("real")


@pytest.fixture(scope="module")
def written_by_all(tmp_path_factory):
    for module in ("h5py", "pyarrow", "safetensors", "tensorboard", "tokenizers", "torch"):
        pytest.importorskip(module)
    folder = tmp_path_factory.mktemp("writers")
    return folder, list(json.loads(plainly(HERE / "every_writer.py", 1, folder)))


@pytest.mark.parametrize("setting", ["overlay alone", "redirect alone", "all where nothing can be mounted"])
def test_native_writers_see_their_own_writes_and_change_nothing(held, setting, checksums, written_by_all):
    folder, names = written_by_all
    before = checksums(folder)
    results = json.loads(held(setting, HERE / "every_writer.py", 2, folder).stdout)
    adding = ("with_sqlite", "with_h5py", "with_arrow_dataset")
    added = {name: [1, 2] for name in adding} | {f"new {name}": [2] for name in adding}
    assert results == dict.fromkeys(names, 2) | added
    assert checksums(folder) == before


@pytest.mark.parametrize(
    ("setting", "succeeds"),
    [("overlay alone", True), ("all", True), ("landlock alone", False), ("all where nothing can be mounted", False)],
)
def test_an_unknown_writer_is_held_back_or_fails(held, setting, succeeds, finished_run, checksums, tmp_path):
    before = checksums(tmp_path)
    assert held(setting, "-c", NATIVE_DAMAGE).stdout.strip() == str([succeeds] * 7)
    assert checksums(tmp_path) == before


def test_read_only_mounts_guard_what_no_overlay_covers(tmp_path, prefix_for, finished_run, checksums):
    program = f"""
from traceattn.recorder.scratch import layout, mounts
no_overlay = layout.Layout({str(tmp_path)!r}, "", "", ["/dev", "/proc"], [], overlay=False)
mounts.enter_namespace(no_overlay, "user-namespace")
{NATIVE_DAMAGE}"""
    before = checksums(tmp_path)
    done = subprocess.run([*prefix_for("overlay alone"), sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == str([False] * 7), done.stderr
    assert checksums(tmp_path) == before


def test_without_the_kernels_help_python_refuses_what_it_can_see(held, finished_run, checksums, tmp_path):
    program = """
import io, os, shutil, subprocess
for damage in (lambda: io.FileIO("model.pt", "w"), lambda: os.rename("model.pt", "b"), lambda: shutil.rmtree("run"),
               lambda: os.system("rm model.pt"), lambda: subprocess.run(["rm", "model.pt"])):
    try:
        damage()
    except PermissionError as error:
        print("--allow-writes" in str(error))
"""
    before = checksums(tmp_path)
    done = held("python guard alone", "-c", program)
    assert (done.stdout.split(), checksums(tmp_path)) == (["True"] * 5, before)
    assert "neither a mount namespace nor Landlock" in done.stderr


@pytest.mark.parametrize("setting", WHOLE)
def test_large_files_that_are_read_replaced_or_deleted_are_not_copied(held, setting):
    sqlite3.connect("data.db").execute("create table t as select 7").connection.close()
    for name in ("data.db", "tokens.bin", "read.pt", "replaced.pt", "renamed_over.pt", "deleted.pt"):
        with Path(name).open("ab") as file:
            file.truncate(LARGE_FILE_BYTES)
        os.utime(name, (0, 0))
    program = """
import numpy, os, sqlite3
print(sqlite3.connect("data.db").execute("select * from t").fetchone()[0], numpy.memmap("tokens.bin")[-1])
open("read.pt", "rb").read(1)
for name in ("replaced.pt", "draft"):
    with open(name, "w") as file:
        file.write("new")
os.replace("draft", "renamed_over.pt")
os.remove("deleted.pt")
"""
    done = held(setting, "-c", program)
    assert done.stdout.split() == ["7", "0"]
    assert done.held_back.sentence().startswith("Held back 2 written files (6 bytes) and 1 deletion in deleted.pt, re")


@pytest.mark.parametrize("setting", WHOLE)
def test_caches_devices_and_shared_memory_work_as_usual(held, setting, tmp_path):
    program = """
import multiprocessing, os, subprocess, tempfile
from multiprocessing import shared_memory
for folder in (os.environ["TORCHINDUCTOR_CACHE_DIR"], "~/.cache/torch/hub", "~/.cache/my_project"):
    os.makedirs(folder := os.path.expanduser(folder), exist_ok=True)
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(b"kept")
    os.rename(file.name, f"{folder}/entry")
shared_memory.SharedMemory(create=True, size=8).unlink()
multiprocessing.Manager().shutdown()
subprocess.run("touch $(mktemp) > /dev/null", shell=True, check=True)
os.environ["TRITON_CACHE_DIR"] = os.path.abspath("my_cache")
subprocess.run('touch "$TRITON_CACHE_DIR/kernel.so"', shell=True, check=True)
print(os.listdir("my_cache"))
"""
    (home := tmp_path / "home").mkdir()
    variables = {"XDG_CACHE_HOME": f"{home}/.cache", "HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": f"{home}/inductor"}
    assert held(setting, "-c", program, environment=variables).stdout.strip() == "['kernel.so']"
    kept = {str(path.relative_to(home)) for path in tmp_path.rglob("*") if path.is_file()}
    assert kept == {"inductor/entry", ".cache/torch/hub/entry"}


def test_a_cache_that_holds_the_working_folder_is_not_written_through(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) not in places.caches({"HF_HUB_CACHE": ".", "TRITON_CACHE_DIR": str(tmp_path.parent)})


def test_a_process_that_a_daemon_starts_holds_itself_back(held, finished_run, checksums, tmp_path, prefix_for):
    """As under srun: it gets the environment, and neither the namespace nor Landlock."""
    from traceattn.recorder.scratch.holding import holding_writes
    from traceattn.recorder.script.runner import STARTUP_FOLDER

    prefix_for("landlock alone")
    before = checksums(".")
    program = f"open('model.pt', 'w').write('new')\nprint(open('model.pt').read())\n{NATIVE_DAMAGE}"
    with holding_writes(["srun", "train.py"], os.environ | {"PYTHONPATH": str(STARTUP_FOLDER)}, tmp_path) as scratch:
        assert Path(scratch.layout.store).parent == tmp_path
        printed = subprocess.check_output([sys.executable, "-c", program], env=scratch.environment, text=True)
    assert (printed.splitlines(), checksums(".")) == (["new", str([False] * 7)], before)


@pytest.mark.parametrize(
    ("command", "is_elsewhere"),
    [
        ("torchrun --nnodes 1 --nproc-per-node 8 train.py", False),
        ("torchrun --nnodes=16 train.py", True),
        ("torchrun --nnodes=1:4 train.py", True),
        ("accelerate launch --num_machines 2 train.py", True),
        ("/usr/bin/srun python train.py", True),
    ],
)
def test_jobs_that_span_machines_are_recognised(command, is_elsewhere):
    assert places.has_ranks_elsewhere(command.split(), {}) == is_elsewhere


def test_the_disk_with_room_is_chosen(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=(path == str(tmp_path)) << 40))
    assert places.roomiest_folder(tmp_path) == tmp_path


def test_the_closing_line_names_places_and_trackers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = HeldBack({f"{tmp_path}/out/a/1.pt": 2_000_000, "/data/log": 5}, frozenset({f"{tmp_path}/out/0.pt"}))
    assert (first | HeldBack({"/data/log": 7}, remotes=frozenset({"wandb"}))).sentence() == (
        "Held back 2 written files (2.0 MB) and 1 deletion in out/, /data/; wandb. "
        "Your files are unchanged; --allow-writes lets the script write"
    )
