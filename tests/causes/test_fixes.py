"""Each fix on a step small enough to work out on paper. An H100 has 989 TFLOP/s in bf16, and 494.5 in TF32."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import CUDNN_FORWARD, FLASH_FORWARD, FP32, GEMM, POINTWISE
from paper_steps import CONVOLUTION, FOREACH, MI300, SGEMM, TRANSPOSE, V100, Step, advice, advised, repeated, saved_us

from traceattn.causes.registry import FIXES


def test_fp32_matmuls_get_bf16_or_else_tf32():
    report = Step().matmul(8192, 22_000, dtype=FP32).load()
    assert advised(report) == ["bf16", "tf32"]
    assert (advice(report, "tf32").instead_of, advice(report, "tf32").title[:3]) == ("bf16", "Or ")
    # 1.1 TFLOP at 60% of the TF32 peak, and at 72% of the bf16 peak with 94 µs for the weight's casts.
    assert report.what_if("tf32").step_ms == pytest.approx(3.71, rel=0.01)
    assert report.what_if("bf16").step_ms == pytest.approx(1.64, rel=0.01)
    assert report.verdict.startswith("Run in bf16")
    assert "bf16" in report.verdict


def test_what_the_gpu_lacks_is_not_advised():
    assert advised(Step(deviceProperties=[MI300]).matmul(8192, 22_000, dtype=FP32).load()) == ["bf16"]
    volta = Step(deviceProperties=[V100]).matmul(8192, 80_000, dtype=FP32).load()
    assert advised(volta) == ["bf16"]
    assert "float16" in advice(volta, "bf16").lines[0]


def test_without_shapes_the_kernels_names_tell_the_dtype():
    def step(kernel):
        return Step().op("aten::mm", kernels=[(kernel, 9000)]).op("aten::mm", kernels=[(SGEMM, 20)]).pointwise(3000)

    assert {"bf16", "tf32"} <= set(advised(step(SGEMM).load()))
    assert not {"bf16", "tf32"} & set(advised(step(GEMM).load()))


def test_an_odd_dimension_is_named_and_padded():
    report = Step().matmul(4096, 13_000, columns=50257).load()
    assert advice(report, "pad-dims").title == "Pad the dimension 50257 to 50304"
    assert report.what_if("pad-dims").step_ms == pytest.approx(2.37, rel=0.01)
    assert advised(Step().matmul(4096, 13_000, columns=50304).load()) == []


def test_padding_that_matters_only_in_bf16_comes_after_it():
    report = Step().matmul(4096, 34_000, dtype=FP32, columns=50257).load()
    assert advised(report) == ["bf16", "tf32", "pad-dims"]
    assert advice(report, "pad-dims").scenario == "bf16,pad-dims"
    assert report.what_if("pad-dims").gain == 0
    assert report.what_if("bf16", "pad-dims").step_ms < report.what_if("bf16").step_ms / 4


def test_a_fused_optimizer_ends_the_scalers_sync():
    def saved_with(check):
        def add(step):
            step.matmul(8192, 3000).op(check, kernels=[(FOREACH, 10)]).item().pause(1500)
            step.adam(ops=[("addcdiv_", 40), ("sqrt", 40)])

        report = repeated(add).load()
        return saved_us(report, "fused-optimizer") / saved_us(report, "no-sync")

    # Without the sync, the optimizer's 1.5 ms of Python hide behind the next matmul. Any other sync stays.
    assert saved_with("aten::_amp_foreach_non_finite_check_and_unscale_") == pytest.approx(1, abs=0.02)
    assert saved_with("aten::sum") < 0.8


@pytest.mark.parametrize(
    ("name", "has_scaler", "is_advised"), [("SGD", True, False), ("SGD", False, True), ("AdamW", True, True)]
)
def test_sgd_with_momentum_is_not_fused_under_a_scaler(name, has_scaler, is_advised):
    step = Step().matmul(8192, 1600)
    if has_scaler:
        step.op("aten::_amp_foreach_non_finite_check_and_unscale_", kernels=[(FOREACH, 10)])
    assert ("fused-optimizer" in advised(step.adam(name).load())) == is_advised


def test_nor_where_the_advice_itself_brings_the_scaler():
    report = Step(deviceProperties=[V100]).matmul(4096, 34_000, dtype=FP32).adam("SGD").load()
    assert report.what_if("fused-optimizer").gain > 0
    assert report.what_if("bf16", "fused-optimizer").step_ms == report.what_if("bf16").step_ms


@pytest.mark.parametrize("step", [Step().matmul(8192, 1600), Step().matmul(8192, 1600).adam("Lion")])
def test_no_optimizer_with_a_fused_form(step):
    report = step.load()
    assert advised(report) == []
    assert report.what_if("fused-optimizer").note.startswith("fused-optimizer changes nothing")


def test_the_compiler_pads_a_misaligned_matmul_by_copying():
    def saved_with(columns):
        return saved_us(Step().matmul(4096, 13_000, columns=columns).pointwise().load(), "compile")

    # Padded, it takes 2.37 ms, and two passes over its 857 MB take 0.60 ms.
    assert saved_with(50257) - saved_with(50304) == pytest.approx(13_000 - 2370 - 600, rel=0.01)


@pytest.mark.parametrize(("channels_in_weight", "saved"), [(128, 300), (32, 0)])
def test_the_compiler_picks_channels_last_except_for_grouped_convolutions(channels_in_weight, saved):
    inputs = ([256, 128, 56, 56], [128, channels_in_weight, 3, 3], None, "[1, 1]", "[1, 1]", "[1, 1]", False)
    step = Step().op("aten::convolution", *inputs, kernels=[(TRANSPOSE, 300), (CONVOLUTION, 700)])
    assert saved_us(step.op("aten::relu", [8], kernels=[(POINTWISE, 2)]).load(), "compile") == pytest.approx(
        saved, abs=5
    )


def test_a_grouped_matmul_that_autocast_leaves_in_fp32_needs_bf16_weights():
    step = Step().matmul(8192, 1600)
    with step.inside("aten::_grouped_mm"):
        step.copy("DtoH (Device -> Pinned)", 1, 32)
        for _ in range(8):
            step.matmul(2048, 400, dtype=FP32)
    report = step.load()
    assert advice(report, "bf16").title == "Keep the weights in bf16, as _grouped_mm loops and syncs in fp32"
    assert "syncs 1 times" in advice(report, "bf16").text
    # Each of the eight takes 27 µs in bf16, and without the sync the GPU no longer idles.
    assert report.what_if("bf16").step_ms == pytest.approx(1.6 + 8 * 0.028, rel=0.01)


def test_a_kernel_that_the_host_hides_is_worth_nothing():
    step = Step(host_us=1500)
    for _ in range(8):
        step.matmul(2048, 400, dtype=FP32)
    report = step.load()
    assert report.what_if("tf32").gain < 0.01
    assert "tf32" not in advised(report)


def test_a_mask_that_may_be_causal():
    report = Step().sdpa(1000, CUDNN_FORWARD, [1, 1, 4096, 4096], [0, 0, 4096, 1]).load()
    assert advice(report, "is-causal").title.startswith("If the mask is causal")
    assert report.what_if("is-causal").step_ms == pytest.approx(0.38, abs=0.02)


def test_a_padding_mask_is_not_causal():
    report = Step().sdpa(1000, CUDNN_FORWARD, [4, 1, 4096, 4096], [4096, 0, 0, 1]).load()
    assert advised(report) == []
    assert "explicit-mask" in [finding.code for finding in report.findings]


def test_a_mask_for_each_sequence_is_predicted_only_on_request():
    report = Step().sdpa(1000, CUDNN_FORWARD, [4, 1, 4096, 4096], [4096**2, 4096**2, 4096, 1]).load()
    assert advised(report) == []
    assert report.what_if("is-causal").gain > 1


def test_only_the_faster_backend_is_advised():
    assert advised(Step().sdpa(1450, FLASH_FORWARD).load()) == ["cudnn"]
    on_cudnn = Step().sdpa(1000, CUDNN_FORWARD).load()
    assert advised(on_cudnn) == []
    assert on_cudnn.what_if("flash").step_ms == pytest.approx(1.45, rel=0.02)


def test_group_norm_has_no_channels_last_kernel():
    step = (
        Step()
        .convolution([(TRANSPOSE, 300), (CONVOLUTION, 700)])
        .op("aten::native_group_norm", [256, 128, 56, 56], kernels=[("GroupNormKernel", 400)])
    )
    report = step.load()
    assert "channels-last" not in advised(report)
    assert report.what_if("channels-last").gain < 0


def test_the_best_combination_has_one_step():
    report = Step().matmul(4096, 13_000, columns=50257).adam().load()
    together = next(finding for finding in report.findings if finding.code == "best-combination")
    assert together.scenario == "pad-dims,fused-optimizer"
    each_us = saved_us(report, "pad-dims") + saved_us(report, "fused-optimizer")
    assert saved_us(report, together.scenario) == pytest.approx(each_us, abs=5)


def test_a_step_near_the_hardware_is_told_so():
    report = Step().matmul(8192, 1300).load()
    # 1,112 µs at the peak, of a step of 1,308 µs.
    assert "This step is within 15% of the hardware" in report.verdict


@given(st.lists(st.sampled_from(sorted(FIXES)), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_the_order_of_fixes_does_not_matter(loaded, names, random):
    report = loaded("eager_gpt")
    first = report.what_if(*names)
    random.shuffle(names)
    assert report.what_if(*names).step_ms == first.step_ms
    assert 0 < first.step_low_ms <= first.step_ms <= first.step_high_ms


@pytest.mark.parametrize("name", ["eager_gpt", "gpt_mask", "gpt_loader", "vit_b512_flash", "vit_b8_math"])
def test_the_first_screen_is_short(loaded, name):
    assert len(loaded(name).render().splitlines()) <= 30


@pytest.mark.parametrize(
    ("name", "fix"), [("eager_gpt", "sdpa"), ("gpt_mask", "is-causal"), ("vit_b512_flash", "compile")]
)
def test_real_traces_get_their_fix(loaded, name, fix):
    assert fix in advised(loaded(name))[:2]
