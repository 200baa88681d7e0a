"""Which work counts as a slow op. In each step the GPU is the limit."""

import pytest
from paper import GEMM, POINTWISE
from paper_steps import Step, saved_us


def test_a_convolutions_fallback_holds_all_that_the_call_launches():
    step = Step().matmul(8192, 2000)
    with step.inside("aten::convolution"), step.inside("aten::slow_conv_dilated3d"):
        step.op("aten::fill_", kernels=[(POINTWISE, 1000)])  # the bias
        step.launch("void at::native::vol2col_kernel<c10::BFloat16>()", 3000).launch(GEMM, 1000)
    step.convolution([("sm90_xmma_fprop_implicit_gemm", 500)])
    assert saved_us(step.load(), "slow-op") == pytest.approx(0.8 * 5000, abs=10)


@pytest.mark.parametrize(("parts", "expected_us"), [(16, 0.9 * 16 * 200), (3, 0)])
def test_selects_count_with_the_additions_of_their_gradients_if_one_tensor_has_many(parts, expected_us):
    step = Step().matmul(8192, 2000)
    for index in range(16):
        with step.engine("SelectBackward0", index):
            with step.node("SelectBackward0", index):
                step.op("aten::select_backward", [512, 64], f"[512, {parts}, 64]", 1, 0, kernels=[(POINTWISE, 100)])
            step.op("aten::add_", kernels=[(POINTWISE, 100)])
    assert saved_us(step.load(), "slow-op") == pytest.approx(expected_us, abs=10)
