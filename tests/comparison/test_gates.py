import pytest
from paper import BF16, FLASH_FORWARD, GEMM, Paper, simulate
from runs import cudnn, dense, job, matmul, pointwise, run, steady

import traceattn
from traceattn import TraceError

BASE = (dense(2000), matmul(8000))


def compared(new, step_ms=(None, None), base=None):
    return traceattn.compare((base or steady(*BASE)).load(step_ms=step_ms[0]), new.load(step_ms=step_ms[1]))


def cut_off(tmp_path):
    text = steady(*BASE).text()
    (tmp_path / "cut.json").write_text(text[: len(text) * 4 // 5])
    return tmp_path / "cut.json"


def without_kernels(tmp_path, kept):
    paper = steady(*BASE)
    lost = [event for event in paper.events if event["cat"] == "kernel"][kept:]
    paper.events = [event for event in paper.events if event not in lost]
    return paper.save(tmp_path / "lost.json")


def with_unreadable_rank(tmp_path):
    (job(tmp_path / "job", 2000, 2000, 2000) / "rank2.json").write_text("not a trace")
    return tmp_path / "job"


DAMAGES = [
    (cut_off, "cut off"),
    (lambda folder: without_kernels(folder, 4), "no kernel in the trace"),
    (lambda folder: without_kernels(folder, 0), "no device events"),
    (with_unreadable_rank, "Left out"),
]


def launching(kernels, device_us, host_us):
    """A step of so many kernels, each of which takes the host `host_us` to launch under the profiler."""
    return simulate([("attention", host_us, device_us), *[("matmul", host_us, device_us)] * (kernels - 1)])


def test_more_device_time_fails_where_the_traced_step_hides_it():
    with pytest.raises(AssertionError, match=r"^the device time is 25\.0% slower, above the limit of 5%"):
        compared(launching(100, 50, 55), base=launching(100, 40, 55)).fail_if_slower(5)


def test_more_device_time_is_not_judged_while_the_host_sets_the_pace():
    with pytest.raises(TraceError, match=r"cannot be judged.*device time changed by \+50\.0%"):
        compared(launching(100, 15, 95), base=launching(100, 10, 95)).fail_if_slower(5)


def test_more_device_time_and_more_launches_fail_whichever_sets_the_pace():
    with pytest.raises(AssertionError, match=r"^the device time is 30\.0% slower"):
        compared(launching(130, 10, 95), base=launching(100, 10, 95)).fail_if_slower(5)


def test_more_device_time_is_not_judged_if_a_stall_shrank_by_as_much():
    base, new = steady(*BASE, idle_us=20_000), steady(dense(6700), matmul(8000), idle_us=15_300)
    with pytest.raises(TraceError, match="cannot be judged"):
        compared(new, base=base).fail_if_slower(5)


def test_waiting_that_cannot_be_the_profilers_fails():
    with pytest.raises(AssertionError, match=r"^the step is slower by more than the limit of 5%.* took 10\.0 ms"):
        compared(steady(*BASE, idle_us=30_000)).fail_if_slower(5)


def test_a_faster_run_passes_though_its_traced_waiting_grew():
    said = compared(launching(100, 40, 95), base=launching(100, 80, 45)).fail_if_slower(5)
    assert "the device time changed by -50.0% and the traced step by +2" in said


@pytest.mark.parametrize(("base_us", "new_us"), [(60, 95), (95, 60)])
def test_another_toll_of_the_profiler_is_not_judged(base_us, new_us):
    with pytest.raises(TraceError, match=r"cannot be judged.*may be the profiler's.*--step-ms"):
        compared(launching(100, 10, new_us), base=launching(100, 10, base_us)).fail_if_slower(5)


def test_less_waiting_passes_where_the_host_keeps_up():
    assert "within the limit" in compared(launching(100, 50, 55), base=launching(100, 50, 70)).fail_if_slower(5)


def loading(data_us):
    return simulate([("data", data_us, 0), ("attention", 50, 2000), ("matmul", 50, 2000), ("item", 10, 0)])


def test_a_timer_that_left_out_the_loader_is_not_judged():
    with pytest.raises(TraceError, match=r"cannot be judged.*has no room for"):
        compared(loading(45_000), (4.2, 4.2), base=loading(45_000)).fail_if_slower(5)


def test_a_slower_loader_never_passes():
    with pytest.raises(TraceError, match="cannot be judged"):
        compared(loading(19_000), base=loading(15_000)).fail_if_slower(5)
    with pytest.raises(AssertionError, match="the step is slower"):
        compared(loading(45_000), base=loading(15_000)).fail_if_slower(5)


def test_a_run_passes_against_itself_whatever_bounds_it():
    for paper in (launching(100, 10, 95), launching(100, 80, 45), steady(*BASE, idle_us=20_000)):
        assert "traced step by +0.0%" in compared(paper, base=paper).fail_if_slower(0)


def test_device_time_within_its_noise_passes_any_limit():
    assert "or the noise of ±0.10 ms" in compared(steady(dense(2050), matmul(8000))).fail_if_slower(0)


def test_a_slower_cpu_trace_within_the_profilers_noise_is_not_judged():
    def on_cpu(time_us):
        return Paper().step(0, time_us).op("aten::gelu", 0, time_us)

    with pytest.raises(TraceError, match=r"traced step is 20\.0% slower, which may be the profiler's"):
        compared(on_cpu(1200), base=on_cpu(1000)).fail_if_slower(5)
    with pytest.raises(AssertionError, match=r"^the traced step is 200\.0% slower"):
        compared(on_cpu(3000), base=on_cpu(1000)).fail_if_slower(5)


def without_shapes(*calls):
    return steady(*((name, [], *rest) for name, _, *rest in calls))


def test_another_batch_is_not_judged_without_shapes():
    small = (dense(500), matmul(2000), pointwise(300))
    large = without_shapes(dense(2000), matmul(8000), pointwise(1100))
    for base in (steady(*small), without_shapes(*small)):
        with pytest.raises(TraceError, match=r"not do the same work: the same kernels outside attention take 3\.8"):
            compared(large, base=base).fail_if_slower(5)


def test_a_slower_attention_fails_without_shapes():
    base, new = (without_shapes(dense(time_us), matmul(8000), pointwise(1100)) for time_us in (2000, 4000))
    with pytest.raises(AssertionError, match="device time"):
        compared(new, base=base).fail_if_slower(5)


def test_runs_without_shapes_or_a_kernel_in_common_are_not_judged():
    other = without_shapes(dense(2000), ("aten::mm", [], "ampere_sgemm_128x64_tn", 16_000, BF16))
    with pytest.raises(TraceError, match=r"cannot be judged.*record_shapes=True"):
        compared(other, (10, 18), base=without_shapes(*BASE)).fail_if_slower(5)


def test_a_model_is_the_same_work_inside_a_cuda_graph():
    graphed = Paper()
    for start in (0, 10_000, 20_000):
        graphed.step(start, 10_000).op("CompiledFunction", start, 8, [8, 512, 256], [256, 256])
        graphed.call("cudaGraphLaunch", start + 1, 2).work(FLASH_FORWARD, start + 4, 2000).work(
            GEMM, start + 2004, 8000
        )
    comparison = compared(graphed)
    assert comparison.reasons[0].code == "same-kernel"
    assert "device time changed by +0.0%" in comparison.fail_if_slower(5)


def test_a_true_step_settles_it():
    more_work = steady(dense(4000), matmul(8000))
    assert compared(more_work, (20, 20)).fail_if_slower(5) == "the step changed by +0.0%, within the limit of 5%."
    with pytest.raises(AssertionError, match=r"^the step is 20\.0% slower"):
        compared(more_work, (10, 12)).fail_if_slower(5)


@pytest.mark.parametrize(("damage", "cause"), DAMAGES)
def test_no_gate_is_judged_on_a_damaged_run(tmp_path, damage, cause):
    damaged, whole = traceattn.load(damage(tmp_path)), steady(*BASE).load()
    for pair in ((whole, damaged), (damaged, whole)):
        with pytest.raises(TraceError, match=f"cannot be judged.*{cause}"):
            traceattn.compare(*pair).fail_if_slower(5)
    with pytest.raises(TraceError, match=f"cannot be judged.*{cause}"):
        damaged.require_backend("sdpa-flash")


def test_another_workload_is_not_judged():
    with pytest.raises(TraceError, match="do not do the same work"):
        compared(steady(dense(500, batch=2), matmul(2000))).fail_if_slower(5)


def capturing(steps):
    """The first step also captures a CUDA graph."""
    paper = run(*[BASE] * steps).call("cudaStreamBeginCapture", 100, 2)
    return paper.call("cudaLaunchKernel", 110, 2).call("cudaStreamEndCapture", 9000, 2)


def test_an_unsteady_trace_is_judged_only_by_steady_steps():
    with pytest.raises(TraceError, match=r"cannot be judged.*being captured"):
        compared(capturing(steps=1)).fail_if_slower(5)
    assert "device time changed by +0.0%" in compared(capturing(steps=4)).fail_if_slower(5)


def test_a_cpu_trace_is_not_judged_against_a_gpu_trace():
    on_cpu = Paper().step(0, 100).op("aten::gelu", 0, 90)
    with pytest.raises(TraceError, match="Only one of the traces has GPU work"):
        compared(on_cpu).fail_if_slower(5)


@pytest.mark.parametrize("limit", [-1, float("nan"), "5"])
def test_a_limit_must_be_a_percentage(limit):
    with pytest.raises(TraceError, match="must be a percentage"):
        compared(steady(*BASE)).fail_if_slower(limit)


def test_the_backend_gate():
    report = steady(dense(100), cudnn(100)).load()
    assert report.require_backend("sdpa-flash", "sdpa-cudnn") == "only sdpa-cudnn and sdpa-flash ran."
    with pytest.raises(AssertionError, match="sdpa-cudnn ran, and sdpa-flash was required"):
        report.require_backend("sdpa-flash")
    with pytest.raises(AssertionError, match="no attention ran"):
        steady(matmul(100)).load().require_backend("sdpa-flash")


def test_the_commands_exit_2_and_still_show_their_result(command, tmp_path):
    whole, cut = steady(*BASE).save(tmp_path / "whole.json"), cut_off(tmp_path)
    for arguments in (
        ("compare", whole, cut, "--fail-if-slower", 5),
        ("report", cut, "--require-backend", "sdpa-flash"),
    ):
        done = command(*arguments, status=2)
        assert "cannot be judged" in done.stderr
        assert "Attention" in done.stdout
