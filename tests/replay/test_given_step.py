"""Only what the profiler can cause is put down to it."""

import pytest
from paper import GEMM, Paper, codes, simulate

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def waiting(*waits_us, label=None, python_calls_us=None):
    """In each step the host is away for a while, and then waits for a kernel of 10 ms."""
    paper, start = Paper(), 0
    for wait_us in waits_us:
        if label:
            paper.range(label, start, wait_us)
        for at in range(start, start + wait_us, python_calls_us) if python_calls_us else ():
            paper.span("python_function", "data.py(3): decode", at, python_calls_us - 1)
        at = start + wait_us
        paper.op("aten::mm", at, 5).launch(GEMM, at + 1, at + 10, 10_000).item(at + 10, at + 10_020)
        paper.step(start, wait_us + 10_030)
        start += wait_us + 10_030
    return paper


@pytest.mark.parametrize(
    ("paper", "bound", "advice", "named"),
    [
        (waiting(*[30_000] * 3, label=LOADER), "input", "data-wait", "30.0 ms that each step waits for its loader"),
        (waiting(0, 90_000, 0, label=LOADER), "input", "data-wait", "30.0 ms that each step waits for its loader"),
        (waiting(*[30_000] * 3), "host", "host-stall", "30.0 ms that each step spends in long host work"),
    ],
)
@pytest.mark.parametrize("step_ms", [2, 10.1, 25])
def test_a_timer_that_left_out_a_wait_does_not_erase_it(paper, bound, advice, named, step_ms):
    figures = paper.figures(step_ms=step_ms)
    doubt = figures["findings"][0]
    assert (doubt["code"], doubt["kind"]) == ("step-time-mismatch", "doubt")
    assert named in doubt["text"]
    assert (figures["bound"], figures["step_ms"]["true"]) == (bound, None)
    assert advice in codes(figures)
    assert not {"profiler-overhead", "no-true-step"} & set(codes(figures))


def test_another_run_may_wait_somewhat_less_but_that_is_not_the_profilers_doing():
    figures = waiting(*[30_000] * 3, label=LOADER).figures(step_ms=34)
    assert (figures["bound"], figures["step_ms"]["true"]) == ("input", 34)
    assert figures["step_ms"]["profiler_overhead"] == pytest.approx(0, abs=0.5)
    assert not {"profiler-overhead", "step-time-mismatch"} & set(codes(figures))


def test_a_loader_that_the_gpus_work_hides_leaves_the_given_step_alone():
    figures = simulate([("data", 8000, 0), ("matmul", 10, 10_000)]).figures(step_ms=10)
    assert (figures["bound"], figures["step_ms"]["true"]) == ("device", 10)


def test_recording_stacks_can_slow_a_loader_that_makes_many_calls():
    figures = waiting(*[6000] * 3, label=LOADER, python_calls_us=10).figures(step_ms=11)
    assert figures["step_ms"]["profiler_overhead"] == pytest.approx(5, abs=0.1)
    assert "step-time-mismatch" not in codes(figures)


def test_a_pause_in_one_step_is_neither_the_usual_step_nor_the_profilers():
    figures = waiting(0, 15_000, 0).figures(step_ms=10.1)
    assert (figures["bound"], figures["step_ms"]["true"]) == ("device", 10.1)
    assert "profiler-overhead" not in codes(figures)


@pytest.mark.parametrize(("step_ms", "is_kept"), [(10, False), (38, True)])
def test_the_same_holds_on_the_cpu(step_ms, is_kept):
    paper = Paper()
    for start in range(0, 120_000, 40_000):
        paper.step(start, 40_000).range(LOADER, start, 30_000).op("aten::mm", start + 30_000, 10_000)
    figures = paper.figures(step_ms=step_ms)
    assert figures["step_ms"]["true"] == (step_ms if is_kept else None)
    assert ("step-time-mismatch" in codes(figures)) != is_kept
