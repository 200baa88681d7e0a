"""Each fix on a step small enough to work out on paper. An H100 has 989 TFLOP/s in bf16, and 494.5 in TF32."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import BF16, CUDNN_FORWARD, FLASH_FORWARD, FP32, GEMM, POINTWISE, Paper

from traceattn.causes.registry import FIXES

SGEMM = "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)"
FOREACH = "void at::native::multi_tensor_apply_kernel<BinaryOpScalarFunctor>()"
MI300 = {"id": 0, "name": "AMD Instinct MI300X", "computeMajor": 9, "computeMinor": 4}
V100 = {"id": 0, "name": "Tesla V100-SXM2-16GB", "computeMajor": 7, "computeMinor": 0}


class Step:
    """Ops that each launch some kernels, back to back on one stream. The host takes `host_us` for each launch."""

    def __init__(self, host_us=10, **top_level):
        self.paper, self.host_us, self.host, self.free = Paper(**top_level), host_us, 0, 0

    def op(self, name, *inputs, kernels, dtype=BF16, strides=None, **link):
        self.paper.op(name, self.host, self.host_us * len(kernels) - 1, *inputs, dtype=dtype, **link)
        if strides:
            self.paper.events[-1]["args"]["Input Strides"] = strides
        for kernel, duration_us in kernels:
            start = max(self.host + 8, self.free + 1)
            self.paper.launch(kernel, self.host + 2, start, duration_us, thread=link.get("thread", 1))
            self.host, self.free = self.host + self.host_us, start + duration_us
        return self

    def matmul(self, size, duration_us, *, dtype=BF16, columns=None):
        kernel = SGEMM if dtype == FP32 else GEMM
        return self.op("aten::mm", [size, size], [size, columns or size], kernels=[(kernel, duration_us)], dtype=dtype)

    def pointwise(self, duration_us=100, name="aten::gelu", kernel=POINTWISE):
        return self.op(name, [8192, 8192], kernels=[(kernel, duration_us)])

    def sdpa(self, duration_us, kernel, mask=None, strides=None):
        query = [4, 16, 4096, 64]
        inputs = (query, query, query, mask, 0.0, False)
        strides = strides and [[4194304, 262144, 64, 1]] * 3 + [strides, [], []]
        return self.op("aten::scaled_dot_product_attention", *inputs, kernels=[(kernel, duration_us)], strides=strides)

    def adam(self, name="AdamW", ops=(("lerp_", 300), ("mul_", 400), ("sqrt", 900), ("addcdiv_", 400))):
        began = self.host
        for op, duration_us in ops:
            self.op(f"aten::_foreach_{op}", kernels=[(FOREACH, duration_us)])
        self.paper.range(f"Optimizer.step#{name}.step", began - 0.5, self.host - began)
        return self

    def load(self):
        self.paper.step(-1, self.host + 1)
        return self.paper.load(step_ms=max(self.free, self.host) / 1000)


def advised(report):
    return [finding.fix for finding in report.findings if finding.kind == "advice" and finding.fix]


def advice(report, fix):
    return next(finding for finding in report.findings if finding.fix == fix)


def saved_us(report, *fixes):
    return (report.to_dict()["step_ms"]["true"] - report.what_if(*fixes).step_ms) * 1000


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


def test_a_fused_adam_makes_seven_passes():
    report = Step().matmul(8192, 1600).adam().load()
    # addcdiv makes four passes in 400 µs, so seven take 700, and 5% more.
    assert saved_us(report, "fused-optimizer") == pytest.approx(2000 - 735, abs=10)
    assert advice(report, "fused-optimizer").lines == ("torch.optim.AdamW(..., fused=True)",)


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


def chain(step, **options):
    step.matmul(8192, 1600)
    for _ in range(10):
        step.pointwise(**options)
    return step.load()


def test_compiling_fuses_a_chain():
    report = chain(Step())
    # 1.4 passes over 134 MB at 85% of 3.35 TB/s are 66 µs, and 19% of the ops' own 1,000 µs stay.
    assert saved_us(report, "compile") == pytest.approx(1000 - 256, abs=15)
    prediction = report.what_if("compile")
    assert prediction.step_low_ms < prediction.step_ms < prediction.step_high_ms


def test_a_compiled_model_is_not_told_to_compile():
    report = chain(Step(), name="triton_poi_fused_gelu_0", kernel="triton_poi_fused_gelu_0")
    assert advised(report) == []
    assert "compiled already" in report.what_if("compile").note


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


def convolve(step):
    kernels = [
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<half>()", 300),
        ("sm90_xmma_fprop_implicit_gemm", 700),
    ]
    image, weight = [256, 128, 56, 56], [128, 128, 3, 3]
    return step.op("aten::convolution", image, weight, None, "[1, 1]", "[1, 1]", "[1, 1]", False, kernels=kernels)


def test_channels_last_removes_the_transposes():
    report = convolve(Step()).load()
    assert advised(report) == ["channels-last"]
    assert saved_us(report, "channels-last") == pytest.approx(300, abs=5)


def test_group_norm_has_no_channels_last_kernel():
    step = convolve(Step()).op("aten::native_group_norm", [256, 128, 56, 56], kernels=[("GroupNormKernel", 400)])
    report = step.load()
    assert "channels-last" not in advised(report)
    assert report.what_if("channels-last").gain < 0


def test_recomputation_goes():
    step = Step().op("aten::mm", kernels=[(GEMM, 1000)], sequence=1)
    began, backward = step.host, {"thread": 2}
    step.host += 2
    for sequence in range(10, 14):
        step.op("aten::mm", kernels=[(GEMM, 250)], sequence=sequence, **backward)
    step.op("aten::mm", kernels=[(GEMM, 2000)], **backward)
    step.paper.node("MmBackward0", began, step.host - began + 1, 1)
    step.host += 2
    report = step.load()
    assert advised(report) == ["no-recompute"]
    assert saved_us(report, "no-recompute") == pytest.approx(1000, abs=10)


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
