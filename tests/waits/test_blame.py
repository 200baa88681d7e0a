"""Each kind of wait, planted in a step whose GPU work is one matmul of 10 ms."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import ALL_REDUCE, CUDNN_FORWARD, GEMM, POINTWISE, Paper, codes, microseconds, simulate

import traceattn

UPLOAD = "Memcpy HtoD (Pageable -> Device)"
DOWNLOAD = "Memcpy DtoH (Device -> Pinned)"


def steps_with(host_work, length, steps=3):
    """Host work of `length` µs from the start of each step, then the matmul, and a `.item()` that waits for it."""
    paper, period = Paper(), length + 10_020
    for start in range(0, steps * period, period):
        paper.step(start, period)
        host_work(paper, start, length)
        at = start + length
        paper.op("aten::mm", at, 8).launch(GEMM, at + 2, at + 10, 10_000).item(at + 20, at + 10_012)
    return paper


def nothing(paper, start, length):
    pass


def frames(*names):
    def add(paper, start, length):
        for depth, name in enumerate(names, 1):
            paper.span("python_function", name, start + depth, length - 2 * depth)

    return add


def covered_by(category, name):
    return lambda paper, start, length: paper.span(category, name, start + 1, length - 2)


def cpu_ops(paper, start, length):
    for at in range(start + 10, start + length - 500, 500):
        paper.op("aten::addcdiv_", at, 490)


def cpu_optimizer(paper, start, length):
    cpu_ops(paper.range("Optimizer.step#AdamW.step", start + 1, length - 2), start, length)


def advice(figures):
    """That on waits, best first."""
    return [one for one in figures["findings"] if (one["kind"], one["table"]) == ("advice", "waits")]


def finding(figures, code):
    return next(one for one in figures["findings"] if one["code"] == code)


@pytest.mark.parametrize("length", [8_000, 80_000])
@pytest.mark.parametrize("has_true_step", [True, False])
def test_long_host_work_belongs_to_itself_and_not_to_the_sync_before_it(length, has_true_step):
    figures = steps_with(nothing, length).figures(step_ms=length / 1000 + 10 if has_true_step else None)
    for budget_ms in filter(None, (figures["budget_ms"], figures["true_budget_ms"])):
        assert budget_ms["wait_host"] == pytest.approx(length / 1000, abs=0.05)
        assert budget_ms["wait_sync"] < 0.05
    assert [one["code"] for one in advice(figures)] == ["host-stall"]
    if has_true_step:
        assert finding(figures, "host-stall")["gain"] == pytest.approx(length / 10_000, rel=0.02)


def test_a_stall_is_not_the_fault_of_the_upload_that_ends_it():
    paper = Paper().step(0, 51_100).call("cudaMemcpyAsync", 50_000, 60).work(UPLOAD, 50_010, 40)
    budget_us = microseconds(paper.launch(GEMM, 50_090, 50_100, 1000).figures()["budget_ms"])
    assert budget_us == {"matmul": 1000, "copies": 40, "wait_host": 50_000, "wait_data": 20, "wait_sync": 40}


@pytest.mark.parametrize(
    ("host_work", "said", "not_said"),
    [
        (nothing, ["Python, I/O or a sleep", "before aten::mm", "Record with stacks"], []),
        (covered_by("user_annotation", "encode_target_batch"), ["in encode_target_batch"], []),
        (
            frames("/home/ann/train.py(53): augment", "<built-in function sleep>"),
            ["in augment (train.py:53)", "mostly in sleep()"],
            ["stacks", "ann"],
        ),
        (frames("<built-in function sleep>"), ["in sleep()"], ["stacks"]),
        (cpu_optimizer, ["optimizer that runs on the CPU", "AdamW"], ["Python", "stacks"]),
        (covered_by("user_annotation", "Optimizer.step#CPUAdam.step"), ["optimizer that runs on the CPU"], ["Python"]),
        (cpu_ops, ["ops that run on the CPU"], ["Python"]),
        (covered_by("cpu_op", "aten::sort"), ["run on the CPU, in aten::sort"], ["Python", "stacks"]),
        (covered_by("cpu_op", "mylib::plan"), ["inside an op, in mylib::plan"], ["I/O", "stacks"]),
        (covered_by("cuda_runtime", "cudaEventQuery"), ["a CUDA call", "in cudaEventQuery"], ["Python", "stacks"]),
    ],
)
def test_a_stall_is_named_from_what_the_trace_has(host_work, said, not_said):
    first = advice(steps_with(host_work, 20_000).figures())[0]
    assert first["code"] == "host-stall"
    assert [words for words in said if words not in first["text"]] == []
    assert [words for words in not_said if words in first["text"]] == []


@pytest.mark.parametrize(
    ("category", "name"),
    [("cuda_runtime", "cudaEventQuery"), ("cpu_op", "aten::sort"), ("user_annotation", "tokenize")],
)
@pytest.mark.parametrize("offset", [0, 4000, 10_000])
def test_a_culprit_is_blamed_for_no_more_than_it_took(category, name, offset):
    paper = steps_with(lambda paper, start, _: paper.span(category, name, start + offset, 20_000), 30_000)
    stall = finding(paper.figures(), "host-stall")
    assert stall["title"] == f"Shorten the host's stalls, above all in {name}"
    assert re.findall(r"([\d.]+) ms", stall["text"]) == ["30.0", "20.0", "10.0"]
    assert re.search(rf"20\.0 ms for [^;]* in {name}; 10\.0 ms for Python", stall["text"])


def test_a_sum_over_several_calls_says_how_many():
    def two_calls(paper, start, length):
        paper.call("cudaEventQuery", start + 1, 9990).call("cudaEventQuery", start + 10_001, 9990)

    assert "in 2 calls of cudaEventQuery" in finding(steps_with(two_calls, 20_000).figures(), "host-stall")["text"]


def test_a_range_that_also_launches_kernels_is_not_to_be_moved_out_of_the_step():
    paper = steps_with(lambda paper, start, length: paper.range("forward", start, length + 15), 20_000)
    assert finding(paper.figures(), "host-stall")["title"] == "Shorten the host's work inside forward"


def test_the_stall_that_ends_the_trace_is_the_one_that_ends_each_step():
    paper = Paper()
    for start in (0, 30_000):
        paper.step(start, 30_000).op("aten::mm", start, 8).launch(GEMM, start + 2, start + 10, 10_000)
        paper.item(start + 20, start + 10_012)
    assert "ms per step for Python, I/O or a sleep, before aten::mm." in finding(paper.figures(), "host-stall")["text"]


def test_pauses_in_many_unrelated_ops_are_blamed_on_none_of_them():
    def paused_ops(paper, start, length):
        for number, name in enumerate(["add", "mul", "sub", "div", "exp", "log", "neg", "abs", "sin", "cos"]):
            at = start + number * 4000
            paper.op(f"aten::{name}", at + 1, 3990).launch(POINTWISE, at + 3980, at + 3990, 5)

    first = advice(steps_with(paused_ops, 40_000).figures())[0]
    assert first["code"] == "host-stall"
    assert "many unrelated ops" in first["text"]
    assert "aten::" not in first["text"] + first["title"]


def test_a_function_that_launches_nothing_is_named_before_the_step_around_it():
    def within_step(paper, start, length):
        paper.span("python_function", "train.py(9): step", start, length + 10_018)
        frames("transformers/pipelines/video.py(129): preprocess")(paper, start, length)

    stall = advice(steps_with(within_step, 500_000).figures())[0]
    assert "preprocess (video.py:129)" in stall["title"]
    assert "called from step (train.py:9)" in stall["text"]


def test_a_wait_says_what_the_host_was_doing_and_where():
    waits = steps_with(frames("nn.Module: Tokenizer_0", "train.py(53): augment"), 20_000).load().waits
    longest = waits.loc[waits.duration_us.idxmax()]
    assert (longest.host_activity, longest.module, longest.source) == (
        "augment (train.py:53)",
        "Tokenizer",
        "train.py:53",
    )
    assert waits[waits.cause == "kernel_gaps"].host_activity.isna().all()


def test_a_recording_gives_a_stall_and_a_sync_their_module_and_line_without_stacks():
    paper = steps_with(nothing, 20_000)
    ops = [event for event in paper.events if event["cat"] == "cpu_op"]
    for number, op in enumerate(ops, 1):
        op["args"]["External id"] = number
    # The matmuls have the odd numbers, and each follows a pause.
    paper.top_level["traceattn"] = {
        "version": 1,
        "origins": {
            "modules": [["head", "Linear", -1]],
            "sites": [[-1, "train.py:7", None], [0, "train.py:9", "transformers/masks.py:80"]],
            **{"op_ids": [2, 4, 6], "op_sites": [1, 1, 1], "pause_ids": [1, 3, 5], "pause_sites": [0, 0, 0]},
        },
    }
    figures = paper.figures()
    stall = finding(figures, "host-stall")
    assert ("train.py:7" in stall["title"], "stacks" in stall["text"]) == (True, False)
    assert [(sync["module"], sync["source"], sync["library_source"]) for sync in figures["syncs"]] == [
        ("head", "train.py:9", "transformers/masks.py:80")
    ]


def test_a_sync_that_held_nothing_back_is_to_blame_only_for_its_own_time():
    paper = Paper().step(0, 1100).launch(GEMM, 5, 10, 10).call("cudaDeviceSynchronize", 100, 4)
    paper.launch(GEMM, 490, 500, 10).launch(GEMM, 990, 1000, 100)
    assert microseconds(paper.figures()["budget_ms"]) == {"matmul": 120, "wait_host": 976, "wait_sync": 4}


def test_a_sync_answers_for_later_waits_up_to_the_lead_that_it_cost():
    paper = Paper().step(0, 1000).launch(GEMM, 5, 10, 300).call("cudaDeviceSynchronize", 10, 300)
    for start in (500, 700, 900):
        paper.launch(POINTWISE, start - 10, start, 100 if start == 900 else 10)
    budget_us = microseconds(paper.figures()["budget_ms"])
    assert (budget_us["wait_sync"], budget_us["wait_host"]) == (300, 280)


def test_every_sync_that_has_to_go_is_listed():
    program = [
        ("pointwise", 20, 10),
        ("item", 10, 0),
        *[("pointwise", 100, 5)] * 10,
        ("matmul", 20, 1000),
        ("item", 10, 0),
    ]
    figures = simulate(program).figures(step_ms=2.1)
    assert sorted(sync["after"] for sync in figures["syncs"]) == ["aten::gelu", "aten::mm"]
    sync = finding(figures, "host-sync")
    assert (sync["kind"], sync["fix"]) == ("advice", "no-sync")
    assert all(words in sync["text"] for words in ("all have to go", "after aten::gelu", "after aten::mm"))


@pytest.mark.parametrize(
    ("before", "op", "kind"),
    [
        ("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::item", "grad-scaler"),
        ("aten::sum", "aten::item", "item"),
        ("aten::sum", "aten::to", "download"),
        ("aten::sum", "aten::nonzero", "data-dependent"),
        ("aten::sum", "aten::_grouped_mm", "grouped-matmul"),
        ("aten::sum", "mylib::route", "other"),
    ],
)
def test_each_sync_has_a_kind(before, op, kind):
    paper = Paper().step(0, 200).op(before, 0, 10).launch(POINTWISE, 2, 10, 100).op(op, 20, 100)
    paper.launch("Memcpy DtoH (Device -> Pinned)", 22, 111, 1).call("cudaStreamSynchronize", 30, 85)
    assert [(sync["kind"], sync["count"]) for sync in paper.figures()["syncs"]] == [(kind, 1)]


def syncs_of(paper):
    return sorted((sync["kind"], sync["name"], sync["count"]) for sync in paper.figures()["syncs"])


@pytest.mark.parametrize(
    ("op", "copy", "kind", "name"),
    [
        ("aten::is_nonzero", DOWNLOAD, "item", "a tensor used as a condition"),
        ("aten::to", DOWNLOAD, "download", ".cpu(), a device-to-host copy"),
        ("aten::copy_", DOWNLOAD, "download", "a blocking device-to-host copy"),
        ("aten::to", UPLOAD, "upload", "a blocking host-to-device copy"),
        ("aten::index", DOWNLOAD, "data-dependent", "aten::index"),
        ("aten::index", UPLOAD, "upload", "an upload in aten::index"),
        ("aten::to", "Memcpy", "other", "aten::to"),
        (None, "Memcpy DtoH (Device -> Pageable)", "download", "a blocking device-to-host copy"),
        (None, UPLOAD, "upload", "a blocking host-to-device copy"),
    ],
)
def test_a_copy_and_the_wait_for_it_are_one_sync_named_by_its_op_and_direction(op, copy, kind, name):
    paper = Paper().step(0, 200).launch(POINTWISE, 2, 10, 100)
    if op:
        paper.op(op, 20, 100)
    paper.call("cudaMemcpyAsync", 22, 91).work(copy, 111, 1).call("cudaStreamSynchronize", 114, 2)
    assert syncs_of(paper) == [(kind, name, 1)]


@pytest.mark.parametrize("copy", [DOWNLOAD, UPLOAD])
@pytest.mark.parametrize(
    ("call", "op", "kind", "name"),
    [
        ("cudaFree", None, "free", "cudaFree"),
        ("cudaFree", "aten::to", "free", "cudaFree"),
        ("hipFree", "aten::nonzero", "free", "hipFree"),
        ("cudaStreamSynchronize", None, "synchronize", "cudaStreamSynchronize"),
        ("cudaEventSynchronize", None, "synchronize", "cudaEventSynchronize"),
        ("cudaDeviceSynchronize", None, "synchronize", "torch.cuda.synchronize()"),
        ("cudaStreamSynchronize", "aten::copy_", "other", "aten::copy_"),
    ],
)
def test_a_sync_is_not_named_after_an_earlier_copy_that_is_not_its_own(copy, call, op, kind, name):
    paper = Paper().step(0, 200).launch(POINTWISE, 2, 10, 100).op("aten::to", 10, 8).launch(copy, 12, 111, 1)
    if op:
        paper.op(op, 20, 100)
    assert syncs_of(paper.call(call, 30, 85)) == [(kind, name, 1)]


def test_without_ops_a_sync_has_only_the_name_of_its_call():
    paper = Paper().step(0, 200).launch(POINTWISE, 2, 10, 100).call("cudaDeviceSynchronize", 30, 85)
    assert syncs_of(paper) == [("other", "cudaDeviceSynchronize", 1)]


def test_a_value_read_after_a_fused_optimizer_is_not_the_scalers():
    paper = Paper().step(0, 200)
    for number, op in enumerate(["_amp_foreach_non_finite_check_and_unscale_", "_fused_adamw_", "_amp_update_scale_"]):
        paper.op(f"aten::{op}", 10 * number, 8).launch(POINTWISE, 10 * number + 2, 30 * number + 10, 30)
    assert syncs_of(paper.item(40, 102)) == [("item", ".item()", 1)]


def test_emptying_the_cache_is_the_allocators_wait_and_no_copy():
    def frees(paper, start, length):
        for at in range(start, start + length, 500):
            paper.call("cudaFree", at + 1, 490)

    figures = steps_with(frees, 10_000).figures(step_ms=20)
    assert [one["code"] for one in advice(figures)] == ["allocator-stall"]
    assert sorted((sync["name"], sync["count"]) for sync in figures["syncs"]) == [(".item()", 1), ("cudaFree", 20)]


def test_cudnn_building_a_plan_for_each_length_is_compilation():
    def planning(paper, start, length):
        paper.op("aten::_scaled_dot_product_cudnn_attention", start, length)
        paper.launch(CUDNN_FORWARD, start + length - 10, start + length - 5, 5)

    figures = steps_with(planning, 50_000).figures()
    assert figures["budget_ms"]["wait_compile"] == pytest.approx(49.995)
    first = advice(figures)[0]
    assert (first["code"], "cuDNN" in first["title"], "flash" in first["text"]) == ("compile-wait", True, True)
    assert not {"host-stall", "cold-start", "launch-overhead"} & set(codes(figures))


def test_a_buffer_request_is_the_profilers():
    def request(paper, start, length):
        paper.call("cudaEventRecord", start, length).span("overhead", "Activity Buffer Request", start, length)

    figures = steps_with(request, 30_000).figures()
    assert "profiler-pause" in codes(figures)
    assert not {"host-stall", "host-sync", "launch-overhead"} & set(codes(figures))


def launching(kernel_us, call_us, count=30, clock_lead_us=0):
    """Each kernel starts 5 µs into its launch, and the host then takes 30 µs to reach the next."""
    paper, period = Paper(), max(call_us + 30, kernel_us + 1)
    for at in range(0, count * period, period):
        paper.call("cudaLaunchKernel", at, call_us).work(GEMM, at + 5 + clock_lead_us, kernel_us)
    return paper.step(0, count * period)


def test_launches_that_wait_for_their_kernels_are_launch_blocking():
    figures = launching(kernel_us=100, call_us=110).figures(step_ms=3.6)
    first = advice(figures)[0]
    assert first["code"] == "launch-blocking"
    assert first["gain"] == pytest.approx(0.2, abs=0.02)  # 120 µs for each kernel become its own 100
    assert "launch-overhead" not in codes(figures)


@pytest.mark.parametrize("clock_lead_us", [10, 300])
def test_launch_blocking_is_found_though_the_device_clock_runs_ahead(clock_lead_us):
    assert advice(launching(100, 110, clock_lead_us=clock_lead_us).figures())[0]["code"] == "launch-blocking"


def test_long_launches_behind_a_long_queue_are_no_launch_blocking():
    assert "launch-blocking" not in codes(launching(100, 110, clock_lead_us=50_000).figures())


@pytest.mark.parametrize(("kernel_us", "call_us"), [(3, 20), (100, 8)])
def test_tiny_kernels_that_end_within_a_slow_launch_are_no_launch_blocking(kernel_us, call_us):
    assert "launch-blocking" not in codes(launching(kernel_us, call_us).figures())


def test_the_largest_wait_is_advice_also_without_a_true_step():
    program = [("data", 5000, 0), ("matmul", 20, 10_000)]
    first = advice(simulate([*program, ("item", 10, 0)]).figures())[0]
    assert (first["code"], first["fix"]) == ("data-wait", "no-data-wait")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(name, "wait_data") for name in ("get_batch", "## data loading ##", "train_dataloader_next", "LoadBatch")],
        *[(name, "wait_host") for name in ("encode_target_batch", "upload_data", "get_batch_size", "metadata_load")],
    ],
)
def test_only_a_range_that_is_named_like_a_loader_is_one(name, cause):
    budget_ms = steps_with(covered_by("user_annotation", name), 5000).figures()["budget_ms"]
    assert budget_ms[cause] == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize(("call", "fix"), [("cudaLaunchKernel", "reduce-overhead"), ("cudaGraphLaunch", None)])
def test_graphs_are_advised_only_where_none_run(call, fix):
    paper = Paper().step(0, 5000)
    for at in range(0, 5000, 100):
        paper.call(call, at, 2).work(GEMM, at + 10, 10)
    assert finding(paper.figures(), "launch-overhead")["fix"] == fix


@pytest.mark.parametrize(("exposed_us", "bound"), [(100, "device"), (300, "mixed"), (600, "communication")])
def test_exposed_communication_is_waiting_though_the_device_is_busy(exposed_us, bound):
    paper = Paper().step(0, 20).launch(GEMM, 0, 2, 1000 - exposed_us)
    figures = paper.launch(ALL_REDUCE, 5, 1002 - exposed_us, exposed_us).figures(step_ms=1.002)
    assert (figures["bound"], figures["busy_share"]) == (bound, pytest.approx(1, abs=0.01))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["matmul", "pointwise", "attention", "item"]), st.integers(10, 1500), st.integers(1, 3000)
        ),
        min_size=1,
        max_size=8,
    )
)
def test_steps_that_are_alike_and_without_long_host_work_raise_no_alarm(program):
    figures = simulate([("matmul", 10, 50), *program]).figures()
    assert not {"cold-start", "graph-capture", "launch-blocking", "host-stall"} & set(codes(figures))
    assert min(figures["budget_ms"].values()) >= 0
    assert sum(figures["budget_ms"].values()) == pytest.approx(figures["step_ms"]["traced"])


@pytest.mark.parametrize("name", ["vit_b8_flash", "gpt_loader", "sdpa_s128"])
def test_warm_recordings_raise_no_alarm(loaded, name):
    assert not {"cold-start", "launch-blocking", "host-stall"} & {one.code for one in loaded(name).findings}


def test_a_real_preprocessing_function_is_named(sample):
    report = traceattn.load(sample("preprocess"), step_ms=92.09)
    first = advice(report.to_dict())[0]
    assert (first["code"], "augment_clips" in first["title"]) == ("host-stall", True)
    assert report.to_dict()["budget_ms"]["wait_sync"] < 1


def test_the_command_finds_real_launch_blocking(command, sample):
    assert "CUDA_LAUNCH_BLOCKING" in command("report", sample("launch_blocking")).stdout
