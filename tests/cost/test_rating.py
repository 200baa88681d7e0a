"""Ratings that can be checked on paper. An H100 does 989 TFLOP/s in bf16, moves 3,350 GB/s and caches 50 MiB."""

import json
from pathlib import Path

import pytest
from paper import ALL_REDUCE, BF16, FP32, GEMM, H100, POINTWISE, Paper

import traceattn
from traceattn.report.ops import MAX_OPS

SAMPLES = Path(__file__).parents[2] / "sample_traces"
SQUARE = [4096, 4096]
SQUARE_FLOPS = 2 * 4096**3
LARGE = [1000, 83750]  # in bf16, read and written: 335 MB, or 100 µs
SIMT_GEMM = "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize256x128x8_stage3_warpsize4x2x1_ffma_aligna4"
TF32_GEMM = "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x256x32_warpgroupsize2x1x1"
FOREACH = "void at::native::multi_tensor_apply_kernel<TensorListMetadata<1>, BinaryOpScalarFunctor<float, 1, 1, 0>>()"


class Step(Paper):
    """One step, whose ops follow each other."""

    def __init__(self, **options):
        super().__init__(**options)
        self.host_us, self.device_us = 0, 20

    def run(self, name, *inputs, us, kernel=POINTWISE, dtype=BF16, inside=(), kernels=1, grid=None, **recorded):
        """`inside` has the ops that enclose it, and `recorded` replaces its `types` or `strides`."""
        self.host_us += 100
        for depth, outer in enumerate(inside):
            self.op(outer, self.host_us + depth, 60 - 2 * depth, *inputs, dtype=dtype)
        self.op(name, self.host_us + 10, 30, *inputs, dtype=dtype)
        keys = {"types": "Input type", "strides": "Input Strides"}
        self.events[-1]["args"] |= {keys[key]: value for key, value in recorded.items()}
        for number in range(kernels):
            self.device_us = max(self.device_us, self.host_us + 40)
            self.launch(kernel, self.host_us + 12 + 3 * number, self.device_us, us / kernels)
            self.events[-1]["args"] |= {"grid": grid} if grid else {}
            self.device_us += us / kernels
        return self

    def report(self, **options):
        return self.step(0, self.host_us + 100).figures(**options)

    def row(self, **options):
        (row,) = self.report(**options)["ops"]
        return row


def rating(row):
    return row["limit"], row["share_of_peak"], row["headroom_ms"], row["caveat"]


def test_a_large_matmul_is_held_to_the_peak_of_its_dtype():
    row = Step().run("aten::mm", SQUARE, SQUARE, us=200, kernel=GEMM, kernels=2).row()
    least_us = SQUARE_FLOPS / 989e6
    assert (row["flops"], row["bytes"], row["count"], row["dtype"]) == (SQUARE_FLOPS, 3 * 2 * 4096**2, 1, "bf16")
    assert rating(row) == pytest.approx(("compute", least_us / 200, (200 - least_us) / 1e3, None))


def test_a_skinny_matmul_is_held_to_the_bandwidth():
    row = Step().run("aten::mm", [1, 1000], [1000, 167500], us=200, kernel=GEMM).row()
    assert (row["limit"], row["share_of_peak"]) == ("memory", pytest.approx(0.5, rel=0.01))


@pytest.mark.parametrize(
    ("kernel", "us", "tflops"),
    [(SIMT_GEMM, 4000, 67), (TF32_GEMM, 4000, 494.5), ("own", 4000, 67), ("own", 500, 494.5)],
)
def test_fp32_is_held_to_the_cores_that_it_ran_on(kernel, us, tflops):
    row = Step().run("aten::mm", SQUARE, SQUARE, us=us, kernel=kernel, dtype=FP32).row()
    assert row["share_of_peak"] == pytest.approx(SQUARE_FLOPS / (tflops * 1e6) / us)


def test_an_expanded_tensor_is_read_once():
    row = Step().run("aten::mul", LARGE, LARGE, us=125, strides=[[83750, 1], [0, 1]]).row()
    assert row["bytes"] == 335e6 + 2 * 83750


def test_the_innermost_op_is_rated_under_the_name_that_the_model_called():
    step = Step().run("aten::copy_", LARGE, LARGE, us=300, types=[BF16, FP32], inside=["aten::to", "aten::_to_copy"])
    row = step.row()
    assert (row["op"], row["bytes"], row["share_of_peak"]) == ("aten::to", 502.5e6, pytest.approx(0.5))


def test_a_convolution_counts_once_whatever_its_backend():
    arguments = [[8, 64, 32, 32], [64, 64, 3, 3], None, "[1, 1]", "[1, 1]", "[1, 1]", False, "[0, 0]", 1]
    inside = ["aten::conv2d", "aten::convolution", "aten::_convolution"]
    row = Step().run("aten::miopen_convolution", *arguments, us=30, inside=inside, kernels=3).row()
    assert (row["op"], row["count"], row["flops"]) == ("aten::conv2d", 1, 2 * 8 * 32 * 32 * 64 * 64 * 9)


@pytest.mark.parametrize(("right", "outputs"), [([8, 256, 128], 512 * 128), ([256, 128], 8 * 512 * 128)])
def test_a_grouped_matmul_does_each_row_once(right, outputs):
    row = Step().run("aten::_grouped_mm", [512, 256], right, [8], us=9, types=[BF16, BF16, "int"]).row()
    weights = 256 * 128 * (8 if len(right) == 3 else 1)
    assert (row["flops"], row["bytes"]) == (2 * 512 * 256 * 128, 2 * (512 * 256 + weights + outputs))


def test_a_triton_kernel_touches_no_more_of_a_table_than_its_loops_cover():
    row = Step().run("triton_poi_fused_embedding_3", [10**6, 1000], LARGE, 83_750_000, us=125).row()
    assert (row["op"], row["bytes"], row["flops"]) == ("triton_poi_fused_embedding", 335e6, None)
    assert rating(row) == pytest.approx(("memory", 0.8, 0.025, "estimate"))


@pytest.mark.parametrize(
    ("kernel", "elements"),
    [("index_elementwise_kernel<128, 4, K>", 100 * 512), ("vectorized_gather_kernel<16>", 100 * 768)],
)
def test_the_grid_shows_how_much_indexing_picks(kernel, elements):
    assert Step().run("aten::index", [9000, 768], us=5, kernel=kernel, grid=[100, 1, 1]).row()["bytes"] == 4 * elements


def test_an_inductor_matmul_has_flops():
    assert Step().run("triton_tem_fused_addmm_2", [4096], SQUARE, SQUARE, SQUARE, us=200).row()["flops"] == SQUARE_FLOPS


@pytest.mark.parametrize(
    ("shape", "us", "expected"),
    [
        ([1000], 2, ("latency", None, None, None)),
        ([100, 83750], 6, ("memory", None, None, "cached")),
        ([100, 83750], 40, ("memory", None, 0.03, "cached")),
        ([200, 83750], 18, ("memory", None, None, "cached")),  # larger than the cache, but partly in it
        (LARGE, 20, (None, None, None, "above-peak")),
    ],
)
def test_no_false_rating(shape, us, expected):
    assert rating(Step().run("aten::gelu", shape, us=us).row()) == pytest.approx(expected)


def test_a_copy_from_the_host_is_not_held_to_the_memory():
    row = Step().run("aten::copy_", LARGE, LARGE, us=8000, kernel="Memcpy HtoD (Pinned -> Device)").row()
    assert rating(row) == (None, None, None, None)


@pytest.mark.parametrize(
    ("calls_alone", "expected"), [(0, ("memory", None, None, "beside-collective")), (1, ("memory", 0.8, 0.05, None))]
)
def test_only_calls_that_ran_alone_are_rated(calls_alone, expected):
    step = Step().run("aten::gelu", LARGE, us=400).launch(ALL_REDUCE, 170, 180, 300, stream=9)
    for _ in range(calls_alone):
        step.run("aten::gelu", LARGE, us=125)
    assert rating(next(row for row in step.report()["ops"] if row["op"] == "aten::gelu")) == pytest.approx(expected)


@pytest.mark.parametrize("known_from", ["recording", "gradients", None])
def test_an_optimizer_has_the_sizes_that_the_profiler_drops(known_from):
    """400 tensors of one and a half chunks each, so 800 blocks."""
    parameters = [{"optimizer": "AdamW", "dtype": "fp32", "tensors": 400, "elements": 400 * 98304}]
    step = Step(**{"traceattn": {"version": 1, "parameters": parameters}} if known_from == "recording" else {})
    if known_from == "gradients":
        step.op("torch::autograd::AccumulateGrad", 1, 5, [96, 1024], dtype=FP32)
    types = ["TensorList", "Scalar"]
    step.run("aten::_foreach_mul_", [], 0.9, us=120, kernel=FOREACH, kernels=4, grid=[200, 1, 1], types=types)
    assert step.row()["bytes"] == (400 * 98304 * 8 if known_from else None)


def test_rows_are_told_apart_by_dtype():
    rows = Step().run("aten::gelu", LARGE, us=125).run("aten::gelu", LARGE, us=250, dtype=FP32).report()["ops"]
    assert [(row["dtype"], row["share_of_peak"]) for row in rows] == [("fp32", 0.8), ("bf16", 0.8)]


def test_small_rows_are_summed_so_that_all_add_up():
    step = Step()
    for length in range(1, MAX_OPS + 101):
        step.run("aten::gelu", [length], us=2 + (length > 100))
    report = step.report()
    rest = report["ops"][0]
    assert (len(report["ops"]), rest["shape"], rest["count"], rest["bytes"]) == (
        MAX_OPS + 1,
        "other shapes",
        100,
        20200,
    )
    assert sum(row["device_ms"] for row in report["ops"]) == pytest.approx(report["device_ms"])


def test_coverage_is_the_share_of_time_with_a_least_time():
    step = Step().run("aten::gelu", LARGE, us=300).run("own::op", LARGE, us=100)
    report = step.run("aten::_foreach_mul_", us=500).report()
    assert report["roofline_coverage"] == 0.75
    assert next(row["bytes"] for row in report["ops"] if row["op"] == "own::op") is None


def test_an_unknown_gpu_has_costs_but_no_rating():
    def step():
        return Step(deviceProperties=[H100 | {"name": "New GPU"}]).run("aten::mm", SQUARE, SQUARE, us=2000, kernel=GEMM)

    report = step().report()
    assert (report["ops"][0]["flops"], report["ops"][0]["limit"], report["roofline_coverage"]) == (
        SQUARE_FLOPS,
        None,
        None,
    )
    assert step().row(peak_tflops=100)["share_of_peak"] == pytest.approx(SQUARE_FLOPS / 100e6 / 2000)


@pytest.mark.parametrize("rank", [2, 12])
@pytest.mark.parametrize("name", ["aten::mm", "aten::bmm", "aten::convolution", "aten::add", "triton_poi_fused_0"])
def test_absurd_dimensions_are_unknown(name, rank):
    huge, ones = [2**39] * rank, str([1] * (rank - 2))
    step = Step().run(name, huge, huge, None, ones, ones, ones, True, ones, 1, us=10, kernel=GEMM).step(0, 300)
    report = step.load()
    assert [row["flops"] for row in json.loads(report.render("json"))["ops"]] == [None]
    assert report.ops.share_of_peak.isna().all()
    assert name.removeprefix("aten::") in report.render("html")


def test_mfu_above_the_peak_is_explained():
    """A window of 1,024 leaves 32,768 x 1,024 scores, less a corner."""
    shape, step = [1, 32768, 32, 128], Step()
    step.run(
        "flash_attn::_flash_attn_forward", *[shape] * 3, 0.0, 0.1, True, 1024, 0, us=1000, kernel="flash_fwd_kernel"
    )
    mfu = step.report(step_ms=1)["mfu"]
    per_score = 4 * 32 * 128 / 989e9
    assert mfu["share_of_peak"] == pytest.approx(32768**2 * per_score)
    assert mfu["visible_share_of_peak"] == pytest.approx((32768 * 1024 - 1024**2 / 2) * per_score)
    assert "masked" in mfu["note"]


def test_on_a_cpu_only_products_have_costs():
    paper = Paper().step(0, 100).op("aten::linear", 0, 50, [8, 16], [4, 16]).op("aten::mm", 1, 48, [8, 16], [16, 4])
    rows = paper.op("aten::gelu", 60, 10, [8, 4]).figures()["ops"]
    costs = [(row["op"], row["flops"], row["limit"]) for row in rows]
    assert costs == [("aten::linear", 2 * 8 * 16 * 4, None), ("aten::gelu", None, None)]


@pytest.fixture(scope="module")
def vit():
    return traceattn.load(SAMPLES / "vit_b512_flash.json.xz")


def test_a_real_step_is_covered_and_stays_below_the_peak(vit):
    figures = vit.to_dict()
    shares = [row["share_of_peak"] for row in figures["ops"] if row["share_of_peak"]]
    assert figures["roofline_coverage"] > 0.98
    assert 0.8 < max(shares) <= 1


def test_the_frame_and_the_rows_agree(vit):
    figures = vit.to_dict()
    linear = vit.ops.query("op == 'aten::linear'")
    rows_flops = sum(row["flops"] for row in figures["ops"] if row["op"] == "aten::linear")
    # 12 layers with 12 x 384² weights each, on 512 x 197 tokens.
    assert linear.flops.sum() / figures["steps"] == pytest.approx(rows_flops)
    assert rows_flops == pytest.approx(2 * 12 * 12 * 384**2 * 512 * 197, rel=0.01)


def test_the_details_and_the_plot_show_it(vit):
    assert "headroom" in vit.render(details=True)
    traces = vit.plot("roofline").data
    roof = max(max(trace.y) for trace in traces if trace.xaxis == "x" and trace.mode != "markers")
    assert roof == 989
    assert all(max(trace.y) < roof for trace in traces if trace.xaxis == "x" and trace.mode == "markers")
