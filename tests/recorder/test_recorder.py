import gzip
import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints

import msgspec
import pytest

from traceattn.errors import TraceError
from traceattn.recorder.options import Options, OptionValues
from traceattn.trace.formats.recording import Recorded

torch = pytest.importorskip("torch")

from traceattn.recorder.device import gpus_in_use  # noqa: E402
from traceattn.recorder.exporting import export_profile  # noqa: E402
from traceattn.recorder.recorder import Recorder, record_steps  # noqa: E402

QUICK = Options(skip=1, timed=2, warmup=1, active=2)
SDPA = "aten::scaled_dot_product_attention"


def attend():
    q = torch.ones(1, 2, 4, 8)
    torch.nn.functional.scaled_dot_product_attention(q, q, q)


def record(step, path, options=QUICK):
    return record_steps({"step": step}, {"step": path}, options)["step"]


@pytest.mark.parametrize("bad", [{"active": 0}, {"skip": -1}, {"timed": 2.5}, {"repeat": True}, {"stacks": "no"}])
def test_bad_options_are_refused(bad):
    with pytest.raises(TraceError, match=next(iter(bad))):
        Options(**bad)


@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.json.xz", "t.json.zst"])
def test_a_trace_has_steps_and_our_key_first(tmp_path, read, name):
    assert record(attend, tmp_path / name) == [tmp_path / name]
    assert [path.name for path in tmp_path.iterdir()] == [name]
    trace = read(tmp_path / name)
    assert trace.per_step(SDPA) == [1, 1]
    assert next(iter(trace.json)) == "traceattn"
    recorded = msgspec.convert(trace.recorded, Recorded)
    assert (len(recorded.step_ms), len(recorded.host_issue_ms)) == (2, 8)
    assert recorded.versions["torch"] == torch.__version__
    assert trace.json["traceName"] == name


def test_the_rank_is_written_as_hta_looks_for_it(tmp_path):
    (path,) = record(attend, tmp_path / "t.json")
    assert re.findall(r'"rank":\s+(\d+)', path.read_text()) == ["0"]


def test_a_folder_gets_a_file_per_cycle_and_the_planned_steps_run(tmp_path, read):
    options, calls = replace(QUICK, repeat=2, wait=3), []
    paths = record(lambda: calls.append(attend()), tmp_path / "out", options)
    assert [path.name for path in paths] == ["rank0.cycle1.json.gz", "rank0.cycle2.json.gz"]
    assert len(calls) == options.total_steps == 25
    assert [step["name"] for step in read(paths[1]).steps] == ["ProfilerStep#23", "ProfilerStep#24"]


def test_nothing_is_overwritten_unless_asked(tmp_path):
    old = record(attend, tmp_path, replace(QUICK, repeat=2))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TraceError, match="already exists"):
        record(lambda: pytest.fail("a step ran"), tmp_path)
    assert all(path.exists() for path in old)
    record(attend, tmp_path, replace(QUICK, overwrite=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "rank0.json.gz"]


def test_a_path_under_a_file_is_refused_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TraceError, match="not a folder"):
        record(lambda: pytest.fail("a step ran"), tmp_path / "file" / "t.json")


def test_variants_take_turns_and_all_are_timed_before_any_is_profiled(tmp_path, read, monkeypatch):
    now_ns, log = [0], []
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now_ns[0])

    def step(name, cost_ms):
        now_ns[0] += cost_ms * 10**6
        log.append(name.upper() if torch.autograd._profiler_enabled() else name)

    steps = {"a": lambda: step("a", 3), "b": lambda: step("b", 7)}
    paths = record_steps(steps, {name: tmp_path / name for name in steps}, replace(QUICK, timed=10))
    assert "".join(log) == "ab" + "a" * 6 + "b" * 12 + "a" * 6 + "a" * 8 + "b" * 8 + "AB" + "aAA" + "bBB"
    assert read(paths["a"][0]).recorded["step_ms"] == [3.0] * 10
    assert read(paths["b"][0]).recorded["host_issue_ms"] == [7.0] * 8


def test_time_inside_a_loader_is_stored(tmp_path, read, monkeypatch):
    now_ns = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now_ns[0])

    def collate(batch):
        now_ns[0] += 4 * 10**6

    batches = iter(torch.utils.data.DataLoader(range(100), collate_fn=collate))
    (path,) = record(lambda: next(batches), tmp_path)
    assert read(path).recorded["data_wait_ms"] == [4.0, 4.0]


def test_steps_that_use_up_a_loaders_stock_are_timed_again(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("traceattn.recorder.timing.LoaderWatch.batches_ready", lambda _: max(0, 4 - len(calls)))
    record(lambda: calls.append(1), tmp_path)
    assert len(calls) == QUICK.total_steps + 1 + QUICK.timed


def test_a_loaders_stock_is_seen():
    from traceattn.recorder.timing import LoaderWatch

    watch = LoaderWatch()
    with watch.watching():
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, prefetch_factor=5))
        next(batches)
    deadline = time.monotonic() + 60
    while watch.batches_ready() < 5 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (watch.has_workers, watch.batches_ready()) == (True, 5)


@pytest.mark.parametrize("failing", range(QUICK.total_steps))
def test_an_exception_in_any_step_leaves_no_profiler_or_hook(tmp_path, failing):
    calls = iter(range(100))
    next_before = torch.utils.data.dataloader._BaseDataLoaderIter.__next__
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / (next(calls) - failing), tmp_path)
    assert not torch.autograd._profiler_enabled()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(SDPA, "AutogradCPU")
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is next_before
    assert len(list(tmp_path.iterdir())) == (failing == QUICK.total_steps - 1)


def test_a_loop_runs_on_after_its_recording(tmp_path, read):
    done = []
    with Recorder(tmp_path, QUICK) as recorder:
        for _ in range(QUICK.total_steps + 2):
            attend()
            recorder.step()
            done.append(recorder.done)
    assert done == [False] * (QUICK.total_steps - 1) + [True] * 3
    assert read(recorder.paths[0]).per_step(SDPA) == [1, 1]


def test_a_loop_that_ends_early_keeps_only_whole_steps(tmp_path, read):
    with Recorder(tmp_path, QUICK) as recorder:
        for _ in range(QUICK.total_steps - 1):
            attend()
            recorder.step()
    assert read(recorder.paths[0]).per_step(SDPA) == [1]


def test_a_loop_that_is_too_short_says_so(tmp_path):
    with pytest.raises(TraceError, match="after 1 step, and this recording takes 16"), Recorder(tmp_path, QUICK) as rec:
        rec.step()


def test_a_running_profiler_is_named(tmp_path):
    with torch.profiler.profile(), pytest.raises(TraceError, match="already running"):
        record(attend, tmp_path)


def test_a_profiler_started_midway_stops_the_recording_but_not_the_loop(tmp_path):
    finished = 0
    with pytest.raises(TraceError, match="already running"), Recorder(tmp_path, QUICK) as rec, torch.profiler.profile():
        for _ in range(20):
            rec.step()
            finished += 1
    assert finished == 20


def test_a_profile_without_device_events_names_cupti():
    from traceattn.recorder.profiling import check_device_events

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attend()
    with pytest.raises(TraceError, match="CUPTI"):
        check_device_events(profile)


@pytest.mark.parametrize("earlier", ["pass", "with torch.profiler.profile(): torch.ones(1)"])
def test_the_users_earlier_profile_taints_the_timing(tmp_path, earlier):
    program = (
        "import sys, torch\n"
        "from traceattn.recorder.recorder import Options, record_steps\n"
        f"{earlier}\n"
        "record_steps({'a': lambda: torch.ones(1)}, {'a': sys.argv[1]}, Options())"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "t.json"], check=True, capture_output=True)
    assert done.stdout == b""
    assert json.loads((tmp_path / "t.json").read_text())["traceattn"].get("tainted", False) == (earlier != "pass")


def test_a_live_profile_can_be_exported_again_by_us_and_by_the_user(tmp_path, read):
    with torch.profiler.profile() as profile:
        attend()
        with pytest.raises(TraceError, match="still running"):
            export_profile(profile, tmp_path / "early.json")
    export_profile(profile, tmp_path / "a.json")
    export_profile(profile, tmp_path / "b.json.gz")
    profile.export_chrome_trace(str(tmp_path / "c.json.gz"))
    first, *others = (read(tmp_path / name).host for name in ("a.json", "b.json.gz", "c.json.gz"))
    assert SDPA in [event["name"] for event in first]
    assert others == [first, first]


def test_a_profile_that_cannot_be_exported_says_why(tmp_path):
    profile = torch.profiler.profile()
    with pytest.raises(TraceError, match="recorded nothing"):
        export_profile(profile, tmp_path / "a.json")
    with profile:
        attend()
    profile.export_chrome_trace(str(tmp_path / "mine.json"))
    with pytest.raises(TraceError, match="only once"):
        export_profile(profile, tmp_path / "a.json")


def test_a_backend_that_exports_once_and_always_gzips_can_be_exported_again(tmp_path, read):
    class Monitored:
        """Behaves as torch 2.14's cupti_monitor backend does."""

        profiler = SimpleNamespace(kineto_results=object())
        window = b'{"traceEvents": [{"cat": "kernel"}]}'

        def export_chrome_trace(self, path):
            self.path = path

        def wait_for_exports(self):
            if self.window:
                Path(f"{self.path}.gz").write_bytes(gzip.compress(self.window))
            self.window = None

    profile = Monitored()
    export_profile(profile, tmp_path / "a.json")
    export_profile(profile, tmp_path / "b.json.xz")
    profile.export_chrome_trace(str(tmp_path / "c.json.gz"))
    assert [len(read(path).of("kernel")) for path in tmp_path.iterdir()] == [1, 1, 1]


def test_gpus_are_found_under_an_allocator_that_keeps_no_statistics(monkeypatch):
    def memory_reserved(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    cuda = {"is_initialized": lambda: True, "device_count": lambda: 4, "current_device": lambda: 2}
    for name, function in {**cuda, "memory_reserved": memory_reserved}.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: index in (0, 2), raising=False)
    assert gpus_in_use() == [2, 0]


def test_the_options_type_has_every_option():
    assert get_type_hints(OptionValues) == get_type_hints(Options)
