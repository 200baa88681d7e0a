import pytest
from paper import Paper, simulate

from traceattn import TraceError

DEVICE_BOUND = [("attention", 10, 2000), ("matmul", 10, 8000)]


@pytest.mark.parametrize(
    ("scenario", "step_ms"),
    [("attention=2", 9), ("attention=inf", 8), ("attention=0.5", 12), ("matmul=2", 6), ("attention=2,matmul=2", 5)],
)
def test_a_device_bound_step_gains_what_its_kernels_save(scenario, step_ms):
    prediction = simulate(DEVICE_BOUND).load(step_ms=10).what_if(scenario)
    assert prediction.step_ms == pytest.approx(step_ms, rel=0.002)
    assert prediction.step_low_ms < prediction.step_ms < prediction.step_high_ms


def test_a_host_bound_step_gains_from_graphs_and_not_from_kernels():
    report = simulate([("attention", 195, 20)] * 10).load(step_ms=1)
    assert report.what_if(attention=2).step_ms == pytest.approx(1, rel=0.002)
    assert report.what_if("graphs").step_ms == pytest.approx(0.2, rel=0.02)
    assert "mostly waits for the host" in report.verdict


def test_faster_kernels_help_only_until_the_host_is_the_limit():
    # The host takes 2 ms in the trace, and so about 1 ms without the profiler.
    report = simulate([("attention", 195, 400)] * 10).load(step_ms=4.01)
    assert report.what_if(attention=2).step_ms == pytest.approx(2, rel=0.02)
    ceiling = report.what_if("attention=inf")
    assert ceiling.step_ms == pytest.approx(1, rel=0.02)
    assert ceiling.step_low_ms < 0.7
    assert ceiling.step_high_ms > 1.3


def test_the_recorded_time_to_issue_a_step_sets_that_limit():
    recorded = {"version": 1, "step_ms": [4.01], "host_issue_ms": [2.1, 1.5, 4, 4]}  # cold, warm, and a full queue
    ceiling = simulate([("attention", 195, 400)] * 10, traceattn=recorded).load().what_if("attention=inf")
    assert ceiling.step_ms == pytest.approx(1.5, rel=0.02)


def test_without_the_sync_loading_overlaps_the_device():
    report = simulate([("data", 4000, 0), ("matmul", 10, 6000), ("item", 10, 0)]).load(step_ms=10)
    assert report.what_if("no-sync").step_ms == pytest.approx(6, rel=0.02)
    assert report.what_if("no-data-wait").step_ms == pytest.approx(6, rel=0.02)


def test_fusing_changes_nothing_that_is_already_fused():
    assert simulate(DEVICE_BOUND).load(step_ms=10).what_if(fused=4).step_ms == pytest.approx(10)


@pytest.mark.parametrize("scenario", ["faster", "attention", "attention=0", "attention=nan", "graphs=2", "wait_sync=2"])
def test_a_bad_scenario_is_refused(scenario):
    with pytest.raises(TraceError, match="the scenario"):
        simulate(DEVICE_BOUND).load(what_if=scenario)


@pytest.mark.parametrize(
    ("base", "new", "scenario"),
    [("vit_b512_flash", "vit_b512_cudnn", "attention"), ("vit_b8_math", "vit_b8_flash", "fused")],
)
def test_predictions_come_true_on_real_runs(loaded, base, new, scenario):
    before, after = (loaded(name).attention.device_ms.sum() for name in (base, new))
    predicted_ms = loaded(base).what_if(**{scenario: before / after}).step_ms
    assert predicted_ms == pytest.approx(loaded(new).to_dict()["step_ms"]["true"], rel=0.07)


def test_a_gap_during_a_sync_is_not_the_syncs_doing():
    paper = Paper()
    for start in range(0, 45_000, 15_000):
        paper.step(start, 15_000).sdpa(start, start + 10, 11_000).item(start + 20, start + 14_990)
    assert paper.load().what_if("no-sync").step_ms == pytest.approx(15, rel=0.01)
    # The true step has no room for the gap, so it neither goes with the sync nor dilutes another gain.
    report = paper.load(step_ms=11.1)
    assert 11 <= report.what_if("no-sync").step_low_ms <= 11.1
    assert report.what_if(attention=2).step_ms == pytest.approx(5.6, rel=0.02)


def test_a_pause_of_both_host_and_gpu_that_the_true_step_lacks_goes_on_both_sides():
    paper = Paper()
    for start, pause in ((0, 0), (10_100, 21_000), (41_200, 0)):
        paper.step(start, 10_100 + pause).sdpa(start, start + 10, 100).sdpa(start + 10, start + 111 + pause, 9900)
        paper.item(start + 200 + pause, start + 10_090 + pause)
    assert paper.load(step_ms=10.1).what_if(attention=5).step_ms == pytest.approx(2.1, abs=0.1)


def test_time_that_the_trace_cannot_explain_does_not_shrink():
    report = simulate([("attention", 10, 1000), ("matmul", 10, 1000)]).load(step_ms=10)
    assert report.what_if(attention=float("inf")).step_ms == pytest.approx(9, abs=0.05)
