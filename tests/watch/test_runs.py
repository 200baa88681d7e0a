"""Logs that are written here by hand, with hours that can be checked on paper."""

import json
import shutil
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import traceattn
from traceattn.trace.formats.watch import LOG_VERSION, Alive, End, Header, Mark, Snap, Steps

FORMATS = Path(__file__).parents[1] / "formats"
STARTUP_S = 10.0


def write_log(folder, step_s, marks=(), *, wait_s=None, gpu_mb=None, more=(), ended=True, launched_at=1000.0, **header):
    """`step_s` are the steps from the second on. `wait_s` and `gpu_mb` are functions of the step."""
    records, now_s = [Header(LOG_VERSION, launched_at, 2.0, STARTUP_S, **header)], STARTUP_S
    for start in range(0, len(step_s), 10):
        some, first = step_s[start : start + 10], start + 2
        now_s += float(sum(some))
        records.append(
            Steps(
                now_s,
                first,
                tuple(round(one * 1e6) for one in some),
                tuple(mark for mark in marks if first <= mark.step < first + 10),
                data_wait_s=len(some) * wait_s(first) if wait_s else 0.0,
                gpu_bytes=round(gpu_mb(first) * 1e6) if gpu_mb else None,
            )
        )
    records += [*more, *([End(now_s)] if ended else [])]
    path = folder / "traceattn-watch" / f"rank{header.get('rank', 0)}.{launched_at:.0f}.00.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(msgspec.json.encode(record) + b"\n" for record in records))
    return path


@pytest.fixture
def run_of(tmp_path):
    def run(*args, **kwargs):
        write_log(tmp_path, *args, **kwargs)
        return traceattn.load(tmp_path).run

    return run


def steps(extra_s, count=1000, step_s=0.1):
    return [step_s + extra_s.get(step, 0.0) for step in range(2, count + 1)]


def noisy(step_s, share=0.05):
    return np.asarray(step_s) * np.random.default_rng(0).lognormal(0, share, len(step_s))


def found(run):
    return {finding.code: finding for finding in run.findings}


def test_the_end_of_an_epoch_is_divided_by_when_each_work_began(run_of):
    # 4 s of evaluation, 3 s of saving of which 1 s is in torch.save, 2 s until the first batch, and the step itself.
    times = {"host_s": 9.1, "eval_at_s": 0.0, "save_at_s": 4.0, "save_s": 1.0, "epoch_at_s": 7.0, "loader_s": 2.0}
    ends = range(100, 1000, 100)
    run = run_of(steps(dict.fromkeys(ends, 9.0) | {2: 30.0}), [Mark(step, workers=4, **times) for step in ends])
    assert msgspec.structs.asdict(run.parts_s) == pytest.approx(
        {"startup": 40, "training": 99.9, "evaluation": 36, "checkpoints": 27, "epoch_starts": 18, "other": 0}
    )
    assert (run.steps, run.step_ms, run.evaluations, run.checkpoints, run.epoch_starts) == (1000, 100, 9, 9, 9)
    assert list(found(run)) == ["costly-evaluation", "costly-checkpoints", "slow-epoch-starts"]
    assert "persistent_workers=True" in found(run)["slow-epoch-starts"].lines[0]
    assert run.verdict == (
        "Training took 45% of this run's 3.68 min. 18% went to starting up, 16% to evaluation and 12% to checkpoints."
    )


def test_the_wait_for_a_gpu_that_was_behind_is_not_charged_to_the_checkpoint(run_of):
    run = run_of(steps({500: 0.5}), [Mark(500, host_s=2.6, save_at_s=0.0, save_s=2.5)])
    assert run.parts_s.checkpoints == pytest.approx(0.5)
    assert not run.findings


@pytest.mark.parametrize(
    ("loader", "title"),
    [
        ({"loader_s": 0.1, "workers": 4}, "Shorten your own work"),
        ({"loader_s": 9.0, "workers": 4, "persistent_workers": True}, "Make the first batch"),
    ],
)
def test_an_epoch_start_gets_the_fix_that_fits(run_of, loader, title):
    run = run_of(steps({500: 9.0}), [Mark(500, host_s=9.1, epoch_at_s=0.0, **loader)])
    assert found(run)["slow-epoch-starts"].title.startswith(title)


def test_a_pause_is_other_but_a_slow_loaders_rhythm_is_training(run_of):
    paused = run_of(steps({300: 20.0}))
    assert paused.parts_s.other == pytest.approx(20) and "step 300" in found(paused)["unexplained-pauses"].text
    rhythm = run_of(steps(dict.fromkeys(range(16, 1000, 16), 3.0)))
    assert rhythm.parts_s.other == pytest.approx(0, abs=1e-3) and "unexplained-pauses" not in found(rhythm)


@pytest.mark.parametrize("count", [60, 1000, 20_000])
def test_noise_is_neither_drift_nor_jump(run_of, count):
    assert not run_of(noisy([0.1] * count, 0.15)).findings


def test_a_jump_is_placed_and_its_end_too(run_of):
    run = run_of(noisy([0.1] * 701 + [0.15] * 500 + [0.1] * 799, 0.02))
    assert list(found(run)) == ["step-jump"]
    assert "At step 703 " in found(run)["step-jump"].text and "until step 1,203" in found(run)["step-jump"].text


def test_a_jump_that_is_the_loaders(run_of):
    run = run_of([0.1] * 500 + [0.15] * 500, wait_s=lambda step: 0.05 * (step > 500))
    assert "The wait for data grew by 50.0 ms" in found(run)["step-jump"].text


@pytest.mark.parametrize("count", [80, 2000])
def test_drift_is_no_jump(run_of, count):
    assert list(found(run_of(noisy(np.linspace(0.1, 0.2, count), 0.02)))) == ["step-drift"]


def test_a_jump_at_a_snap_is_ours(run_of):
    snap = Snap(60.0, "a", "snap1", 502, "written", slows_host=True)
    assert list(found(run_of([0.1] * 500 + [0.125] * 500, more=[snap]))) == ["slower-after-snap"]


def test_a_leak_but_not_one_allocation(run_of):
    running = {"ended": False, "launched_at": time.time() - 110, "gpu_capacity_bytes": 10**10}
    leak = run_of(steps({}), gpu_mb=lambda step: 1000 + step, **running)
    assert "1.00 GB in every 1,000 steps" in found(leak)["growing-memory"].text
    assert "fewer than 8,008 steps" in found(leak)["growing-memory"].text
    assert not run_of(steps({}), gpu_mb=lambda step: 1000 + 500 * (step > 600), **running).findings


def test_a_job_that_was_killed_and_one_that_hangs(run_of):
    assert "silent-job" in found(run_of(steps({}), ended=False))
    stuck = Alive(400.0, 1000, 290.0, 0.1, source="train.py:9")
    run = run_of(steps({}), ended=False, more=[stuck], launched_at=time.time() - 400)
    assert "train.py:9" in found(run)["stalled-job"].text
    assert run.wall_s == pytest.approx(400)


def test_the_latest_start_is_shown_and_another_can_be_named(tmp_path):
    earlier = write_log(tmp_path, [0.1] * 99)
    for rank in (1, 0):
        write_log(tmp_path, [0.2] * 49, launched_at=2000.0, rank=rank, world_size=2)
    run = traceattn.load(tmp_path).run
    assert (run.steps, run.rank, run.world_size) == (50, 0, 2) and "earlier-starts" in found(run)
    assert traceattn.load(earlier).run.steps == 100


def test_damaged_lines_are_named_and_a_newer_log_is_refused(tmp_path):
    path = write_log(tmp_path, steps({}))
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:5], b'{"is":"steps","time_s":1e999\xff\n', *lines[6:], b'{"is":"ste']))
    run = traceattn.load(tmp_path).run
    assert "lacks 10 steps" in found(run)["lost-steps"].text and run.parts_s.other == pytest.approx(1)
    path.write_text(json.dumps({"version": LOG_VERSION + 1}) + "\n")
    with pytest.raises(traceattn.TraceError, match="newer traceattn"):
        traceattn.load(tmp_path)
    path.write_text("")
    with pytest.raises(traceattn.TraceError, match="no step has been logged"):
        traceattn.load(tmp_path)


moment = st.none() | st.floats(0, 50)
signs = dict.fromkeys(("eval_at_s", "no_grad_at_s", "save_at_s", "state_dict_at_s", "epoch_at_s"), moment)
lengths = dict.fromkeys(("host_s", "save_s", "loader_s"), st.floats(0, 50))


@given(
    st.lists(st.floats(0, 50), max_size=80),
    st.lists(st.builds(Mark, st.integers(2, 80), in_snap=st.booleans(), **signs, **lengths), max_size=9),
)
def test_the_parts_add_up_to_the_wall_time(tmp_path_factory, step_s, marks):
    write_log(folder := tmp_path_factory.mktemp("run"), step_s, marks)
    report = traceattn.load(folder)
    parts_s = report.to_dict()["run"]["parts_s"].values()
    assert min(parts_s) >= 0 and sum(parts_s) == pytest.approx(STARTUP_S + sum(step_s), abs=1e-3)
    assert report.render().startswith("Training took")


def test_with_a_trace_every_format_has_both(tmp_path, sample, command):
    folder = tmp_path / "out"
    write_log(folder, [0.1] * 500 + [0.15] * 500, more=[Snap(20.0, "a", "snap1", 100, "written")])
    with pytest.raises(traceattn.TraceError, match="needs a trace"):
        traceattn.load(folder).what_if(attention=2)
    assert traceattn.load(traceattn.load(folder).save(tmp_path / "alone.json")).run.steps == 1001

    (folder / "snap1").mkdir()
    shutil.copy(sample("sdpa_default"), folder / "snap1")
    report, trace = traceattn.load(folder), traceattn.load(folder / "snap1")
    assert report.to_dict() == trace.to_dict() | {"run": report.to_dict()["run"]}
    assert len(report.kernels) == len(trace.kernels) and len(report.plot().data[0].x) == len(report.run.windows)
    for suffix in ("txt", "md", "html", "json"):
        for _ in range(2):  # The second replaces the first, as it does any report.
            text = report.save(tmp_path / f"report.{suffix}").read_text(encoding="utf-8")
        assert "At step 502" in text and trace.verdict[:20] in text
    assert traceattn.load(tmp_path / "report.json").render() == command("report", "out").stdout


def test_the_stored_log_of_every_version_opens(tmp_path):
    (tmp_path / "traceattn-watch").mkdir()
    for version in range(1, LOG_VERSION + 1):
        log = shutil.copy(
            FORMATS / f"watch_v{version}.jsonl", tmp_path / "traceattn-watch" / f"rank0.{version}.0.jsonl"
        )
        stored = [json.loads(line) for line in Path(log).read_text().splitlines()]
        run = traceattn.load(log).run
        assert run.steps == 1 + sum(len(line.get("step_us", ())) for line in stored)
        assert run.wall_s == pytest.approx(stored[-1]["time_s"], abs=0.01) and run.ended
        assert run.evaluations == run.checkpoints == run.epoch_starts > 0


def test_a_short_run_and_costly_snaps_are_noted(run_of):
    run = run_of(steps({10: 9.0}, count=20), [Mark(10, in_snap=True)])
    assert {"short-run", "cost-of-snaps"} <= set(found(run))


@pytest.mark.parametrize(("save_s", "is_named"), [(0.2, True), (0.01, False)])
def test_saving_in_every_step_is_named_if_it_costs(tmp_path, save_s, is_named):
    path = write_log(tmp_path, steps({}))
    path.write_text(path.read_text().replace('"step_us"', f'"save_s":{save_s},"step_us"'))
    assert ("saves-every-step" in found(traceattn.load(tmp_path).run)) == is_named


def test_a_damaged_snap_does_not_hide_the_run(run_of, tmp_path):
    (tmp_path / "snap1").mkdir()
    (tmp_path / "snap1/rank0.json").write_text('{"traceEvents": []}')
    run = run_of(steps({}), more=[Snap(50.0, "request", "snap1", 400, "written")])
    assert run.steps == 1000 and "unreadable-snap" in found(run)
