import pytest
from paper import GEMM, Paper, codes

KERNELS = [f"{GEMM}_{number}" for number in range(5)]
WARM_STEP_US = 5050


def add_step(paper, start, *, launch_us=2, before=None, before_us=0):
    """Five kernels of 1 ms, each launched when the one before has ended. Returns the step's end."""
    if before:
        paper.span(*before, start, before_us)
    at = start + before_us
    for kernel in KERNELS:
        paper.call("cudaLaunchKernel", at, launch_us).work(kernel, at + launch_us + 8, 1000)
        at += launch_us + 1008
    paper.step(start, at - start)
    return at


def trace_of(*steps):
    paper, at = Paper(), 0
    for options in steps:
        at = add_step(paper, at, **options)
    return paper


def doubts(figures):
    return [one["code"] for one in figures["findings"] if one["kind"] == "doubt"]


WARM = {}
FIRST_CALLS = {"launch_us": 20_000}
STARTING = {"before": ("cuda_runtime", "cudaStreamCreateWithFlags"), "before_us": 90_000}
COMPILING = {"before": ("user_annotation", "_compile.compile_inner (dynamo_timed)"), "before_us": 90_000}
SLOW = {"before_us": 90_000}
LOADING = {"before": ("user_annotation", "enumerate(DataLoader)#_Iter.__next__"), "before_us": 90_000}
BUFFER_REQUEST = {"before": ("overhead", "Activity Buffer Request"), "before_us": 90_000}


@pytest.mark.parametrize("cold", [FIRST_CALLS, STARTING, COMPILING, SLOW])
def test_the_warm_steps_are_analysed_without_a_cold_first_one(cold):
    figures = trace_of(cold, WARM, WARM).figures()
    assert (figures["steps"], figures["bound"], doubts(figures)) == (2, "device", ["cold-start"])
    assert figures["step_ms"]["traced"] == pytest.approx(WARM_STEP_US / 1000)


@pytest.mark.parametrize("steps", [[FIRST_CALLS], [STARTING], [COMPILING], [FIRST_CALLS, WARM]])
def test_without_settled_steps_there_is_no_bound_and_no_advice_on_waits(steps):
    figures = trace_of(*steps).figures(step_ms=6)
    assert (figures["steps"], figures["bound"], doubts(figures)) == (1, "unknown", ["cold-start"])
    assert [one["code"] for one in figures["findings"] if one["table"] == "waits"] == []


@pytest.mark.parametrize(
    ("steps", "code"),
    [
        ([COMPILING, WARM, COMPILING], "compile-wait"),
        ([COMPILING] * 3, "compile-wait"),
        ([SLOW, WARM, SLOW], "host-stall"),
        ([WARM, SLOW, WARM], "host-stall"),
        ([LOADING, WARM, WARM], "data-wait"),
        ([BUFFER_REQUEST, WARM, WARM], "profiler-pause"),
    ],
)
def test_what_steady_training_does_too_is_no_cold_start(steps, code):
    figures = trace_of(*steps).figures()
    assert (figures["steps"], code in codes(figures), "cold-start" in codes(figures)) == (3, True, False)


def test_without_markers_a_first_step_that_creates_the_optimizers_state_is_still_a_step():
    paper, at = Paper(), 0
    for extra_launches in (6, 0, 0):
        for kernel in [*KERNELS, *KERNELS[:1] * extra_launches]:
            paper.launch(kernel, at, at + 5, 10)
            at += 20
        paper.range("Optimizer.step#AdamW.step", at - 21, 20)
    assert paper.figures()["steps"] == 3


def capturing(paper, start):
    paper.step(start, 1000).launch(GEMM, start, start + 5, 1).call("cudaStreamBeginCapture", start + 10, 2)
    for at in range(start + 20, start + 900, 20):
        paper.call("cudaLaunchKernel", at, 2)
    return paper.call("cudaStreamEndCapture", start + 950, 2)


def test_a_graphs_capture_gives_no_bound_and_no_gain():
    figures = capturing(Paper(), 0).figures(what_if="graphs")
    assert (figures["bound"], doubts(figures)) == ("unknown", ["graph-capture"])
    assert figures["what_if"][0]["gain"] is None
    assert "launch-overhead" not in codes(figures)


def test_the_steps_beside_a_capture_are_analysed():
    paper = capturing(Paper(), 0)
    add_step(paper, 1000)
    figures = paper.figures()
    assert (figures["steps"], figures["bound"], doubts(figures)) == (1, "device", ["graph-capture"])


@pytest.mark.parametrize("starts_a_library", [True, False])
def test_without_ops_pauses_before_new_kernels_are_a_cold_start_only_beside_a_librarys_start(starts_a_library):
    paper = Paper().call("cudaStreamCreateWithFlags" if starts_a_library else "cudaEventRecord", 0, 50)
    for number, kernel in enumerate(KERNELS):
        paper.launch(kernel, 100 + 50_000 * number, 110 + 50_000 * number, 1000)
    assert ("cold-start" in doubts(paper.figures())) == starts_a_library


def convolutions(*launches_us):
    paper, at = Paper(), 0
    for launch_us in launches_us:
        paper.op("aten::cudnn_convolution", at, launch_us + 4).call("cudaLaunchKernel", at + 2, launch_us)
        paper.work("sm90_xmma_fprop", at + launch_us + 5, 1000)
        at += launch_us + 1005
    return paper.figures()


def test_one_very_slow_first_call_is_a_cold_start_unless_later_calls_are_as_slow():
    assert "cold-start" in doubts(convolutions(600_000, 2, 2))
    assert "cold-start" not in doubts(convolutions(600_000, 2, 600_000))
    assert "cold-start" not in doubts(convolutions(2, 600_000, 2))
