import pytest
from paper import ALL_REDUCE, GEMM, POINTWISE, Paper, codes, microseconds, simulate


def budget(paper):
    return microseconds(paper.figures()["budget_ms"])


def test_idle_time_is_the_hosts_only_where_nothing_was_queued():
    paper = Paper().step(0, 200).launch(GEMM, 5, 10, 50).launch(GEMM, 20, 63, 37).launch(POINTWISE, 150, 160, 40)
    assert budget(paper) == {"matmul": 87, "elementwise": 40, "wait_host": 70, "kernel_gaps": 3}


def test_communication_counts_only_where_no_computation_hides_it():
    paper = Paper().step(0, 50).launch(GEMM, 5, 10, 100).launch(ALL_REDUCE, 10, 60, 90, stream=20)
    figures = paper.figures()
    assert microseconds(figures["budget_ms"]) == {"matmul": 100, "communication": 40, "wait_host": 10}
    assert microseconds(figures["communication"]).items() >= {"exposed_ms": 40, "overlapped_ms": 50}.items()
    assert (figures["device_ms"], figures["step_ms"]["device_busy"]) == pytest.approx((0.19, 0.14))


def test_the_refill_after_a_sync_is_the_syncs():
    paper = Paper().step(0, 250).launch(GEMM, 5, 10, 100).item(20, 111).launch(GEMM, 140, 150, 100)
    figures = paper.figures()
    assert microseconds(figures["budget_ms"]) == {"matmul": 200, "copies": 1, "wait_host": 10, "wait_sync": 39}
    assert [(sync["name"], sync["count"]) for sync in figures["syncs"]] == [(".item()", 1)]


def test_a_sync_is_traced_to_its_source_line():
    paper = Paper().step(0, 250).launch(GEMM, 5, 10, 100).item(20, 111).launch(GEMM, 140, 150, 100)
    paper.span("python_function", "train.py(31): log_loss", 19, 100)
    assert paper.figures()["syncs"][0]["source"] == "train.py(31): log_loss"


@pytest.mark.parametrize(
    ("category", "name", "cause"),
    [
        ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", "wait_data"),
        ("cpu_op", "TorchDynamo Cache Lookup", "wait_compile"),
        ("cuda_runtime", "cudaMalloc", "wait_allocator"),
        ("user_annotation", "gloo:all_reduce", "wait_communication"),
    ],
)
def test_a_wait_is_blamed_on_what_the_host_was_doing(category, name, cause):
    paper = Paper().step(0, 1100).span(category, name, 100, 800).launch(GEMM, 990, 1000, 100)
    assert budget(paper) == {"matmul": 100, "wait_host": 200, cause: 800}


def test_a_launch_held_up_by_a_full_queue_is_no_overhead():
    paper = Paper().step(0, 2000)
    for number in range(8):
        paper.launch(GEMM, 5 * number, 10 + 250 * number, 250)
    paper.call("cudaLaunchKernel", 50, 1900).work(GEMM, 2010, 250).span("overhead", "Command Buffer Full", 51, 1890)
    figures = paper.figures()
    assert microseconds(figures["budget_ms"]) == {"matmul": 2250, "wait_host": 10}
    assert figures["launches"]["queue_full_ms"] == pytest.approx(1.898)


def test_one_slow_launch_behind_a_long_queue_is_no_full_queue():
    paper = Paper().step(0, 2000)
    for number in range(300):
        paper.launch(GEMM, 5 * number, 10 + 100 * number, 100)
    paper.call("cudaLaunchKernel", 1500, 50).work(GEMM, 30_010, 100)
    assert paper.figures()["launches"]["queue_full_ms"] == 0


@pytest.mark.parametrize("blocked", [False, True])
def test_waiting_for_work_that_the_trace_lacks_is_unknown_and_not_the_hosts(blocked):
    paper = Paper().step(0, 50_100)
    if blocked:
        paper.call("cudaDeviceSynchronize", 0, 49_990)
    figures = paper.launch(GEMM, 49_995 if blocked else 5, 50_000, 100).figures(step_ms=50)
    assert figures["budget_ms"]["unknown"] == pytest.approx(50, abs=0.011)
    assert "unexplained-idle" in codes(figures)
    assert figures["bound"] == "unknown"


def test_clock_skew_gives_no_negative_time():
    paper = Paper().step(0, 1000)
    for at in range(100, 1000, 100):
        paper.sdpa(at, at - 40, 20)
    report = paper.load()
    assert report.kernels.launch_delay_us.min() == 0
    assert min(report.to_dict()["budget_ms"].values()) == 0
    assert "clock-skew" in codes(report.to_dict())


@pytest.mark.parametrize(("step_ms", "bound"), [(1.2, "device"), (1.5, "mixed"), (1.7, "host"), (None, "unknown")])
def test_the_bound_rests_on_the_true_step(step_ms, bound):
    # 1 ms of kernels in a traced step of 2.05 ms.
    assert simulate([("attention", 200, 100)] * 10).load(step_ms=step_ms).bound == bound


@pytest.mark.parametrize(("host_us", "bound"), [(20, "device"), (1000, "host")])
def test_without_a_true_step_a_verdict_needs_to_hold_at_any_overhead(host_us, bound):
    assert simulate([("attention", host_us, 100)] * 10).load().bound == bound


def test_a_slow_loader_makes_the_step_input_bound():
    figures = simulate([("data", 9000, 0), ("attention", 20, 1000), ("item", 10, 0)]).figures(step_ms=10)
    assert figures["bound"] == "input"
    assert codes(figures)[0] == "data-wait"


def test_the_profilers_waiting_is_taken_out_of_the_budget():
    figures = simulate([("attention", 200, 100)] * 10).figures(step_ms=1.4)
    assert figures["budget_ms"]["wait_host"] == pytest.approx(1.08, abs=0.02)
    assert figures["true_budget_ms"]["wait_host"] == pytest.approx(0.4, abs=0.02)
    assert "profiler-overhead" in codes(figures)


def test_a_true_step_below_the_busy_time_is_doubted_but_not_refused():
    figures = simulate([("attention", 20, 100)] * 10).figures(step_ms=0.5)
    assert min(figures["true_budget_ms"].values()) == 0
    assert codes(figures)[0] == "step-time-mismatch"


@pytest.mark.parametrize(("kept", "code"), [(2, "kernels-missing"), (0, "no-device-events")])
def test_lost_kernels_never_read_as_host_bound(kept, code):
    paper = simulate([("attention", 20, 100)] * 10)
    kernels = [event for event in paper.events if event["cat"] == "kernel"]
    paper.events = [event for event in paper.events if event not in kernels[kept:]]
    figures = paper.figures(step_ms=1.01)
    assert (figures["bound"], codes(figures)[0]) == ("unknown", code)
    assert all(prediction["step_ms"] is None for prediction in figures["what_if"])
