import pytest
from paper import GEMM, POINTWISE, Paper, codes, microseconds


def test_a_step_ends_with_its_last_kernel_and_the_next_starts_there():
    paper = Paper().step(0, 20).launch(GEMM, 5, 10, 90).step(20, 20).launch(GEMM, 25, 101, 199)
    assert paper.load().steps.traced_ms.tolist() == pytest.approx([0.1, 0.2])


def test_work_queued_before_the_recording_is_left_out_and_delays_the_first_step():
    paper = Paper().span("kernel", GEMM, -50, 550, 7, correlation=3).step(0, 20).sdpa(2, 500, 100)
    figures = paper.figures()
    assert microseconds(figures["budget_ms"]) == {"attention": 100}
    assert "uncounted-work" in codes(figures)


def test_annotations_on_the_device_row_are_no_work():
    paper = Paper().step(0, 100).launch(GEMM, 5, 10, 40).span("gpu_user_annotation", "ProfilerStep#1", 10, 80)
    assert paper.span("cuda_sync", "Stream Sync", 10, 80).figures()["device_ms"] == pytest.approx(0.04)


def test_without_markers_steps_follow_the_optimizer():
    paper = Paper()
    for start in (0, 100, 200):
        paper.op("aten::mm", start, 10).launch(GEMM, start + 2, start + 10, 30)
        paper.range("Optimizer.step#AdamW.step", start + 50, 50).launch(POINTWISE, start + 60, start + 70, 20)
    figures = paper.figures()
    assert (figures["steps"], figures["steps_from"]) == (3, "optimizer")
    assert microseconds(figures["budget_ms"]) == {"matmul": 30, "optimizer": 20, "wait_host": 50}


def test_with_nothing_to_go_by_the_trace_is_one_step_and_says_so():
    figures = Paper().launch(GEMM, 0, 10, 30).launch(GEMM, 5, 41, 30).figures()
    assert (figures["steps"], figures["steps_from"]) == (1, "whole-trace")
    assert "inferred-steps" in codes(figures)


def test_a_driver_launch_links_as_a_runtime_launch_does():
    paper = Paper().step(0, 100).op("aten::mm", 0, 10).span("cuda_driver", "cuLaunchKernel", 2, 2, correlation=9)
    assert paper.span("kernel", "mystery", 10, 30, 7, correlation=9).load().kernels.category.tolist() == ["matmul"]


def test_the_category_names_of_2021_are_read():
    paper = Paper().step(0, 100).sdpa(0, 10, 30)
    old = {"cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    expected = paper.figures()["budget_ms"]
    for event in paper.events:
        event["cat"] = old[event["cat"]]
    assert paper.figures()["budget_ms"] == expected


def test_an_unknown_accelerator_gets_op_time_and_a_warning():
    figures = Paper().step(0, 100).op("aten::mm", 0, 40).span("npu_ccp_events", "job", 10, 30).figures()
    assert (figures["time_basis"], figures["bound"], figures["device_ms"]) == ("op", "unknown", None)
    assert "npu_ccp_events" in figures["findings"][0]["text"]
