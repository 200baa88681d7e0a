import pytest
from paper import BACKWARD_THREAD, GEMM, POINTWISE, Paper, codes


def hybrid():
    return Paper().step(0, 1000).sdpa(0, 10, 100).launch(GEMM, 20, 110, 300)


def note(figures):
    return next((one["text"] for one in figures["findings"] if one["code"] == "linear-attention"), None)


@pytest.mark.parametrize(
    "kernel",
    [
        "chunk_gated_delta_rule_fwd_kernel_h_blockdim64",
        "chunk_bwd_kernel_dqkwg",
        "chunk_kda_bwd_kernel_intra",
        "chunk_gla_fwd_kernel_o",
        "merge_16x16_to_64x64_inverse_kernel",
        "fused_recurrent_rwkv7_fwd_kernel",
        "_chunk_scan_fwd_kernel",
        "_state_passing_bwd_kernel",
        "_bmm_chunk_fwd_kernel",
        "void selective_scan_bwd_kernel<Selective_Scan_bwd_kernel_traits<128, 16>>(SSMParamsBwd)",
        "linear_attn_fwd_kernel",
    ],
)
def test_linear_attention_is_named_apart_from_attention_and_raises_no_doubt(kernel):
    figures = hybrid().launch(kernel, 30, 410, 400).figures()
    assert "0.40 ms, 50% of the GPU's work" in note(figures)
    assert figures["attention"]["forward_ms"] == pytest.approx(0.1)
    assert not {"unclassified-kernel", "attention-unresolved"} & set(codes(figures))


@pytest.mark.parametrize(
    "kernel",
    [
        "void at::native::tensor_kernel_scan_innermost_dim<float>(float*)",
        "void cub::DeviceScanKernel<int>(int*)",
        "triton_poi_fused_chunk_gated_delta_rule_mul_0",
        "parallel_nsa_fwd_kernel",
    ],
)
def test_other_scans_and_the_compilers_kernels_near_it_are_no_linear_attention(kernel):
    assert note(hybrid().launch(kernel, 30, 410, 400).figures()) is None


def test_all_work_under_its_autograd_function_counts():
    paper = hybrid().op("ChunkGatedDeltaRuleFunction", 28, 10).launch("l2norm_fwd_kernel", 30, 410, 100)
    paper.node("ChunkGatedDeltaRuleFunctionBackward", 50, 10, sequence=1)
    assert "0.40 ms" in note(paper.launch(POINTWISE, 52, 510, 300, thread=BACKWARD_THREAD).figures())


def test_the_fallback_of_transformers_is_found_by_its_frame_with_its_backward_pass():
    paper = hybrid().span("python_function", "modeling_qwen3_next.py(440): torch_chunk_gated_delta_rule", 26, 20)
    paper.op("aten::bmm", 28, 10, sequence=1).launch(GEMM, 30, 410, 100).node("BmmBackward0", 50, 10, sequence=1)
    assert "0.40 ms" in note(paper.launch(GEMM, 52, 510, 300, thread=BACKWARD_THREAD).figures())


def test_what_the_user_calls_attention_is_not_named_twice():
    figures = hybrid().launch("chunk_fwd_kernel_o", 30, 410, 400).figures(attention_kernels="^chunk_")
    assert (note(figures), figures["attention"]["forward_ms"]) == (None, pytest.approx(0.5))
