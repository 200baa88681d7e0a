"""Unedited scripts, each run for real in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from traceattn.errors import TraceError
from traceattn.recorder.options import Options
from traceattn.recorder.script.commands import script_command
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.script.runner import Outcome, run_recorded

pytest.importorskip("torch")

QUICK = Options(skip=2, timed=2, warmup=1, active=2)
STEPS_NEEDED = 1 + QUICK.total_steps  # the first step is over before the recorder starts
PRELUDE = """
import os, sys
assert "torch" not in sys.modules and sys.argv[1:] == ["--lr", "1"]
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
x = torch.ones(2, 4)
"""
TRAIN = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps):
    for _ in range(steps):
        model(x).sum().backward()
        optimizer.step()
"""
RANK = """
def work(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1000):
        parallel(x).sum().backward()
        optimizer.step()
        if rank == 0 and step % 7 == 0:
            torch.save(model.state_dict(), "checkpoint")
"""


@dataclass
class Run:
    outcome: Outcome
    traces: list
    output: str


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda *parts: (tmp_path / "train.py").write_text(PRELUDE + "\n".join(map(textwrap.dedent, parts)))


@pytest.fixture
def record(tmp_path, script, read):
    def run(*parts, start=("train.py",), module=False, give_up=None, **plan):
        script(*parts)
        command = script_command(start[0], [*start[1:], "--lr", "1"], module=module)
        log = tmp_path / "log"
        outcome = run_recorded(command, Plan(Path("out"), QUICK, **plan), timeout_s=150, give_up=give_up, log=log)
        assert sorted(tmp_path.glob("out/*.gz")) == outcome.paths
        return Run(outcome, [read(path) for path in outcome.paths], log.read_text())

    return run


def test_accumulation_and_two_optimizers_make_one_step_after_a_long_evaluation(record):
    run = record(
        """
        with torch.no_grad():
            for _ in range(100):
                model(x)
        os.chdir("..")
        optimizers = [torch.optim.SGD([model[0].weight], lr=0.1), torch.optim.Adam([model[0].bias])]
        schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 1)
        try:
            while True:
                try:
                    for _ in range(3):
                        model(x).sum().backward()
                    for optimizer in optimizers:
                        optimizer.step()
                    schedule.step()
                except Exception:
                    sys.exit(9)
        finally:
            print("cleaned up")
        """
    )
    assert (run.outcome.exit_code, run.outcome.problem) == (0, None)
    (trace,) = run.traces
    assert (trace.per_step("aten::linear"), trace.per_step("Optimizer.step")) == ([3, 3], [2, 2])
    assert (trace.recorded["steps_from"], trace.recorded.get("tainted")) == ("optimizer", None)
    assert "cleaned up" in run.output and "Warning" not in run.output


def test_a_script_that_runs_on_ends_with_the_weights_that_it_would_have_had(record):
    run = record(
        """
        def weights_after_training():
            torch.manual_seed(1)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
            for step in range(30):
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(2, 4)).sum() * (float("inf") if step % 2 else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
            return model[0].weight

        # The second training comes after the recording.
        sys.exit(7 if weights_after_training().equal(weights_after_training()) else 1)
        """,
        start=["train"],
        module=True,
        keep_running=True,
    )
    (trace,) = run.traces
    assert (trace.per_step("aten::linear"), sorted(trace.per_step("Optimizer.step"))) == ([1, 1], [0, 1])
    assert run.outcome.exit_code == 7


def test_without_an_optimizer_the_outermost_modules_calls_are_steps(record):
    run = record(
        """
        class Broken(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.parts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

            def forward(self, x):
                x = self.parts[0](x)
                torch._dynamo.graph_break()
                return self.parts[1](x)

        compiled = torch.compile(Broken(), backend="eager")
        with torch.no_grad():
            while True:
                torch.nn.MSELoss()(compiled(model(x)), x)
        """
    )
    assert run.traces[0].per_step("aten::linear") == [3, 3]
    assert (run.traces[0].recorded["steps_from"], run.traces[0].recorded.get("generation")) == ("module", None)


def test_a_training_script_that_only_generates_is_started_again_and_its_decoding_recorded(record):
    run = record(
        """
        def generate(model):
            for length in (9, 1, 1, 1, 1):
                model(torch.zeros(1, length, dtype=torch.long))

        if "--train" in sys.argv:
            model(x).sum().backward()
        embedding = torch.nn.Embedding(4, 4)
        for _ in range(20):
            generate(embedding)
        """
    )
    (trace,) = run.traces
    assert (trace.recorded["generation"], [one["work"] for one in trace.recorded["left_out"]]) == (
        "decode",
        ["prefill"],
    )
    assert [e["args"]["Input Dims"][1] for e in trace.host if e["name"] == "aten::embedding"] == [[1, 1]] * 2


def test_a_compiled_step_is_found_and_compiles_no_more_than_it_would(record):
    run = record(
        TRAIN,
        """
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def passes():
            model.train()
            with torch.no_grad():
                target = x * 2
            (model(x) - target).sum().backward()

        for _ in range(100):
            passes()
            optimizer.step()
            print("graphs", len(graphs))
        """,
    )
    assert run.traces[0].per_step("aten::linear") == [1, 1]
    assert {line for line in run.output.splitlines() if line.startswith("graphs")} == {"graphs 1"}


@pytest.mark.parametrize(
    "loop",
    [
        "import threading\nthreading.Thread(target=threading.Event().wait).start()\ntrain(1000)",
        "while True:\n    try: train(1)\n    except: pass",
    ],
    ids=["a thread that waits", "a bare except"],
)
def test_a_script_that_outlives_its_exit_is_ended(record, monkeypatch, loop):
    monkeypatch.setattr("traceattn.recorder.script.supervising.LAUNCHER_EXIT_S", 0.5)
    deadline_s = time.monotonic() + 120
    outcome = record(TRAIN, loop, give_up=lambda: time.monotonic() > deadline_s).outcome
    assert (outcome.exit_code, outcome.stopped, len(outcome.paths)) == (0, None, 1)
    assert not any(status.process() for status in outcome.statuses)


def test_a_short_script_gets_a_schedule_that_fits(record):
    run = record(TRAIN, "os.mkdir('run')  # Every start begins from the same state.", "train(8)", "print('saved')")
    (trace,) = run.traces
    assert (trace.recorded["script_steps"], len(trace.recorded["step_ms"])) == (8, 2)
    assert trace.per_step("aten::linear") == [1, 1]
    assert "saved" in run.output  # the second start too runs to the end, and so leaves the same files


def test_a_short_script_that_cannot_run_twice_is_told_which_schedule_fits(record):
    outcome = record(TRAIN, "os.mkdir('run')\ntrain(5)", allow_writes=True).outcome
    assert (outcome.exit_code, outcome.paths) == (0, [])
    assert "--skip 0" in outcome.problem and "second time" in outcome.problem


def test_forked_children_are_left_alone_and_the_scripts_error_comes_through(record):
    run = record(
        TRAIN,
        f"""
        train({STEPS_NEEDED - 1})
        if not os.fork():
            train(5)
            sys.exit(0)
        print("child", os.waitstatus_to_exitcode(os.wait()[1]), [n for n in os.listdir("out") if n.endswith("gz")])
        raise ValueError("bad batch")
        """,
        allow_writes=True,
    )
    assert (run.outcome.exit_code, run.outcome.problem) == (1, None)
    assert run.traces[0].per_step("aten::linear") == [1]
    assert "child 0 []" in run.output and "ValueError: bad batch" in run.output
    assert "train.py" in run.output.partition("Traceback (most recent call last):\n")[2].splitlines()[0]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_ranks_of_mp_spawn_are_recorded_and_their_parent_is_ended(record, method):
    run = record(
        RANK,
        f"""
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
            print("the training is complete")
        """,
    )
    assert (run.outcome.exit_code, run.outcome.problem) == (0, None)
    assert [trace.json["distributedInfo"]["rank"] for trace in run.traces] == [0, 1]
    assert "complete" not in run.output
    # Rank 1 saves nothing, but waits for rank 0.
    assert (
        run.traces[0].recorded["left_out"][0]["work"] == run.traces[1].recorded["left_out"][0]["work"] == "checkpoint"
    )


def test_torchruns_ranks_record_the_same_steps_though_only_one_compiles(record):
    run = record(
        """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        """,
        TRAIN,
        """
        train(2)
        if torch.distributed.get_rank() == 1:
            torch.compile(lambda x: x + 1, backend="eager")(x)
        train(1000)
        """,
        start=["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"],
    )
    assert run.outcome.exit_code == 0, run.output
    assert [trace.json["distributedInfo"]["rank"] for trace in run.traces] == [0, 1]
    for trace in run.traces:
        assert [step["name"] for step in trace.steps] == ["ProfilerStep#17", "ProfilerStep#18"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP], ids=["SIGTERM", "SIGHUP"])
def test_a_stop_to_traceattn_keeps_the_finished_steps_and_leaves_no_process(tmp_path, script, read, stop):
    script(TRAIN, f"train({STEPS_NEEDED - 1})", "print(os.getpid(), flush=True)", "import time; time.sleep(240)")
    flags = ["--skip=2", "--timed=2", "--warmup=1", "--active=2"]
    command = [sys.executable, "-m", "traceattn", "record", *flags, "train.py", "--lr", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.send_signal(stop)
        assert process.wait(120) == 128 + stop
    assert not psutil.pid_exists(pid)
    assert [path.name for path in (tmp_path / "traces").iterdir()] == ["rank0.json.gz"]
    assert read(tmp_path / "traces" / "rank0.json.gz").per_step("aten::linear") == [1]


def test_a_hang_is_ended_with_all_its_processes(tmp_path):
    pid_file = tmp_path / "pid"
    child = f"import os, time; open({str(tmp_path / 'new')!r}, 'w').write(str(os.getpid())); "
    child += f"os.rename({str(tmp_path / 'new')!r}, {str(pid_file)!r}); time.sleep(240)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], start_new_session=True)"
    plan = Plan(tmp_path / "out", QUICK, allow_writes=True)
    outcome = run_recorded([sys.executable, "-c", parent], plan, give_up=pid_file.exists, log=tmp_path / "log")
    assert (outcome.stopped, outcome.paths) == ("timeout", [])
    pid, deadline = int(pid_file.read_text()), time.monotonic() + 60
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie":
        assert time.monotonic() < deadline


def test_the_script_sees_its_own_path_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    program = "import json, sys, sitecustomize; print(json.dumps([sitecustomize.MINE, sys.path]))"
    command, environment = [sys.executable, "-c", program], {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    folder = tmp_path / os.fsdecode(b"caf\xe9")  # not UTF-8
    outcome = run_recorded(command, Plan(folder, QUICK), environment=environment, log=tmp_path / "log")
    assert json.loads((tmp_path / "log").read_text()) == json.loads(plain.stdout)
    assert "did not import torch" in outcome.problem


@pytest.mark.parametrize(("target", "module"), [("no_such_file.py", False), ("no_such_module.train", True)])
def test_a_missing_target_is_named(target, module):
    with pytest.raises(TraceError, match=target):
        script_command(target, [], module=module)
