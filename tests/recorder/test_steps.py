"""What counts as a step, and which steps count."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traceattn.errors import TraceError
from traceattn.recorder.options import Options
from traceattn.recorder.schedule import Schedule
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.script.shortfalls import second_plan, why_nothing
from traceattn.recorder.script.status import Status
from traceattn.recorder.script.step_period import Cycle, Updates

torch = pytest.importorskip("torch")

from traceattn.recorder import writing  # noqa: E402
from traceattn.recorder.recorder import Recorder  # noqa: E402
from traceattn.recorder.script.detection import StepFinder  # noqa: E402
from traceattn.recorder.script.intent import generation_part  # noqa: E402

QUICK = Options(skip=1, timed=2, warmup=1, active=2)
PLAN = Plan(Path("out"), Options())


@pytest.mark.parametrize(
    ("calls", "ends"),
    [
        ("aaaa", "^^^^"),
        ("ababab", "^^ ^ ^"),
        ("dddgdddgdddg", "^^^^   ^   ^"),
        ("a" + "b" * 24, "^^" + " " * 20 + "^^^"),
    ],
)
def test_a_step_ends_when_every_member_has_been_called(calls, ends):
    cycle = Cycle()
    assert "".join("^" if cycle.ends_step(call) else " " for call in calls) == ends


@pytest.mark.parametrize(
    ("calls", "ends"),
    [
        (".a.a..a", " ^ ^  ^"),
        (".aaa.aaa.aaa", " ^     ^   ^"),
        (".ab.ab.ab", " ^   ^  ^"),
        (".d.g.d.g", " ^ ^   ^"),
        ("aa.aa.aa.aa", "^^ ^   ^  ^"),
    ],
)
def test_optimizer_calls_with_no_pass_between_them_are_one_step(calls, ends):
    updates = Updates()
    marks = [updates.add_pass() if call == "." else updates.ends_step(call) for call in calls]
    assert "".join("^" if mark else " " for mark in marks) == ends


class Log(list):
    def on_step(self, kind):
        self.append("|")

    def on_optimizer(self):
        pass


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_optimizers_that_step_inside_backward_make_one_step_and_torch_is_left_as_it_was(device):
    def patched():
        return torch.nn.Module.__call__, torch.optim.SGD.step, torch.autograd._engine_run_backward

    model, log = torch.nn.Linear(4, 4, device=device), Log()
    torch.optim.SGD(model.parameters())
    before = patched()
    with StepFinder(log, modules_until_first_update=False).listening():
        optimizers = {weight: torch.optim.SGD([weight]) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: log.append(optimizers[weight].step() or "u"))
        for _ in range(3):
            model(torch.ones(4, device=device)).sum().backward()
    assert "".join(log) == "uu|" * 3
    assert patched() == before


def test_a_pass_inside_a_closure_separates_steps():
    model, log = torch.nn.Linear(4, 4), Log()
    with StepFinder(log, modules_until_first_update=False).listening():
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            optimizer.step(lambda: log.append(model(torch.ones(4)).sum().backward() or "p"))
    assert "".join(log) == "p|" * 3


def test_a_forward_pass_alone_separates_steps():
    model, log = torch.nn.Linear(4, 4), Log()
    with StepFinder(log, modules_until_first_update=False).listening():
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        for _ in range(3):
            model(torch.ones(4)).sum()
            log.append("u")
            optimizer.step()
    assert "".join(log) == "u|" * 3


def test_steps_are_found_again_when_the_passes_go_out_of_sight():
    updates = Updates()
    updates.add_pass()
    assert [updates.ends_step("a") for _ in range(300)][-3:] == [True] * 3


def test_prefill_and_decode_are_told_apart():
    def tokens(length):
        return torch.zeros(2, length, dtype=torch.long)

    assert generation_part((), {"input_ids": tokens(7), "use_cache": True}) == "prefill"
    assert generation_part((tokens(1),), {"past_key_values": object()}) == "decode"
    assert generation_part((), {"input_ids": tokens(7), "decoder_input_ids": tokens(1), "use_cache": True}) == "decode"
    assert generation_part((tokens(7),), {"use_cache": False}) is None


@pytest.fixture
def loop(tmp_path, read, monkeypatch):
    """Records steps that take 5 ms on a clock of our own. `extra(model)` adds 40 ms to every `period`th."""
    now_ns = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now_ns[0])

    def run(extra, period, offset=0, extra_ms=40):
        model = torch.nn.Linear(4, 4)
        with Recorder(tmp_path, Options(overwrite=True)) as recorder:
            for step in range(offset, 200):
                with torch.no_grad():  # a teacher, which is part of every step
                    model.train()(torch.ones(4))
                now_ns[0] += 5 * 10**6
                if step % period == 0:
                    extra(model)
                    torch.ones(1).cos()
                    now_ns[0] += extra_ms * 10**6
                recorder.step()
                if recorder.done:
                    break
        return read(recorder.paths[0]), step + 1 - offset

    return run


def under_no_grad(model):
    with torch.inference_mode():
        model(torch.ones(4))


@pytest.mark.parametrize(
    ("extra", "work"),
    [
        (torch.nn.Linear.eval, "evaluation"),
        (lambda model: torch.save(model, os.devnull), "checkpoint"),
        (lambda model: model.state_dict(), "checkpoint"),
        (under_no_grad, "no-grad"),
    ],
)
def test_extra_work_is_kept_out_of_the_true_step_and_said(loop, extra, work):
    trace, steps_run = loop(extra, period=10)
    assert trace.recorded["step_ms"] == [5.0] * 18
    assert trace.recorded["left_out"] == [{"work": work, "steps": 3, "extra_ms": 40.0}]
    assert (trace.per_step("aten::cos"), steps_run) == ([0, 0, 0], Options().total_steps)


@pytest.mark.parametrize(("period", "offset"), [(2, 0), (3, 1), (4, 2), (5, 2), (6, 5), (100, 63), (100, 62)])
def test_the_profile_falls_between_evaluations(loop, period, offset):
    trace, _ = loop(torch.nn.Linear.eval, period, offset)
    assert trace.per_step("aten::cos") == [0] * min(3, period - 1)
    assert set(trace.recorded["step_ms"]) == {5.0}


@pytest.mark.gpu
def test_an_evaluation_on_the_device_is_kept_out(tmp_path, read):
    model, x = torch.nn.Linear(4096, 4096, device="cuda"), torch.ones(4096, 4096, device="cuda")
    with Recorder(tmp_path, Options()) as recorder:
        for step in range(100):
            model.train()(x).sum().backward()
            if step % 7 == 0:
                for _ in range(20):
                    model.eval()(x)
            recorder.step()
    trace = read(recorder.paths[0])
    (left_out,) = trace.recorded["left_out"]
    assert trace.per_step("aten::linear") == [1, 1, 1]
    assert left_out["work"] == "evaluation" and max(trace.recorded["step_ms"]) < left_out["extra_ms"]


def test_cheap_logging_under_no_grad_is_part_of_the_step(loop):
    trace, _ = loop(under_no_grad, period=10, extra_ms=1)
    assert (sum(trace.recorded["step_ms"]), trace.recorded.get("left_out", [])) == (102, [])


def test_an_evaluation_in_every_step_stays_in_and_is_said(loop):
    trace, _ = loop(torch.nn.Linear.eval, period=1)
    assert (set(trace.recorded["step_ms"]), trace.recorded["in_every_step"]) == ({45.0}, ["evaluation"])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.builds(Options, timed=st.integers(0, 30), active=st.integers(1, 6), repeat=st.integers(1, 3)), st.integers(1, 90)
)
def test_a_fitted_schedule_uses_exactly_the_steps_there_are(options, steps):
    schedule, whole = Schedule.of(options, steps), Schedule.of(options)
    assert (schedule.total_steps, whole.total_steps) == (steps, options.total_steps)
    assert schedule.active >= 1 and (schedule.timed > 0) == (steps >= 3 and options.timed > 0)
    if steps >= options.total_steps:
        assert replace(schedule, skip=whole.skip, is_tight=False) == whole


def status(**fields):
    return Status(1, 0.0, over=True, **fields)


def test_only_a_whole_job_that_may_be_ended_is_started_again():
    short = status(recording=True, steps=9)
    assert second_plan(PLAN, [short]).plan.script_steps == 9
    assert second_plan(replace(PLAN, keep_running=True), [short]) is None
    assert second_plan(PLAN, [replace(short, world_size=2)]) is None
    assert second_plan(PLAN, [replace(short, steps=1)]) is None


@pytest.mark.parametrize(
    ("one", "why"),
    [
        (status(), "stepped no optimizer"),
        (status(has_optimizer=True), "made an optimizer, but took no step"),
        (status(module_steps=1), "--optimizer-wait 0"),
        (status(recording=True, steps=4), "after 4 steps, and this recording takes 41.*--timed 0.* takes 3"),
    ],
)
def test_a_script_that_left_no_trace_is_told_why(one, why):
    with pytest.raises(TraceError, match=why):
        raise TraceError(why_nothing(PLAN, [one], was_cut_short=False))


def run_loop(path, options=QUICK):
    with Recorder(path, options) as recorder:
        while not recorder.done:
            torch.ones(1).cos()
            recorder.step()


def test_ctrl_c_waits_until_the_trace_is_written(tmp_path, read, monkeypatch):
    compressor = writing.compressor
    monkeypatch.setattr(writing, "compressor", lambda *args: signal.raise_signal(signal.SIGINT) or compressor(*args))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_loop(tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert read(tmp_path / "rank0.json.gz").per_step("aten::cos") == [1, 1]


def test_a_second_recording_into_a_folder_is_refused_even_with_force(tmp_path):
    with Recorder(tmp_path, QUICK) as first:
        with pytest.raises(TraceError, match="another recording"):
            run_loop(tmp_path, replace(QUICK, overwrite=True))
        while not first.done:
            first.step()
    assert [path.name for path in tmp_path.iterdir()] == ["rank0.json.gz"]


def half_written(_, path):
    Path(path).write_text('{"traceEvents": [{"ph": "X", "na')


def no_space(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("export", "why"), [(half_written, "Free some space"), (no_space, "No space left"), (None, "unexpected error")]
)
def test_a_failed_export_is_named_after_the_loop_has_run_on(tmp_path, monkeypatch, export, why):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", export)
    steps = 0
    with pytest.raises(TraceError, match=why), Recorder(tmp_path, QUICK) as recorder:
        for _ in range(30):
            recorder.step()
            steps += 1
    assert (steps, list(tmp_path.iterdir())) == (30, [])


def test_an_impossible_folder_is_named(tmp_path):
    with pytest.raises(TraceError, match="another path"):
        run_loop(tmp_path / ("x" * 300) / "traces")
