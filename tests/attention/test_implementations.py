import pytest
from paper import FLASH_BACKWARD, FLASH_FORWARD, GEMM, POINTWISE, Paper, codes

from traceattn.attention.implementations import IMPLEMENTATIONS
from traceattn.attention.kernel_names import shape_from_name

FA2 = "void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<96, 128, 64, 4, false, false, cutlass::bfloat16_t>, {}>(P)"
FA3 = (
    "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<flash::CollectiveMainloopFwdSm90<"
    "2, cute::tuple<cute::C<1>, cute::C<1>, cute::C<1> >, cute::tuple<cute::C<128>, cute::C<176>, cute::C<128> >, 128, "
    "cutlass::half_t, float, cutlass::arch::Sm90, true, false, false> > > >(Params)"
)
FA1 = "void fmha_fwd_loop_kernel<FMHA_kernel_traits<256, 64, 16, 1, 4, 8u, __half>, false, true, false>(P)"
FA4 = "kernel_cutlass_kernel_flash_attncuteflash_fwd_sm100FlashAttentionForwardSm100_object_at"

# Backend: its forward kernels, and its backward kernels, in the order of one call.
KERNELS = {
    "sdpa-flash": ([FLASH_FORWARD], ["pytorch_flash::flash_bwd_dot_do_o_kernel<true>", FLASH_BACKWARD]),
    "sdpa-cudnn": (
        ["cudnn_generated_fort_native_sdpa_sm90_knob_7_64x128x128_4x1x1_cga1x1x1_kernel0_0"],
        ["cudnn::fusion::compute_dot_do_o<true>", "cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16"],
    ),
    "sdpa-efficient": (["fmha_cutlassF_f16_aligned_64x64_rf_sm80(P)"], ["fmha_cutlassB_f16_aligned_64x64_k64_sm80(P)"]),
    "flex": (["triton_tem_fused_flex_attention_0"], ["triton_tem_fused_flex_attention_backward_2"]),
    "flash-attn-1": ([FA1], ["fmha_bwd_dot_do_o_kernel<T>", "fmha_bwd_dq_dk_dv_loop_kernel<T>"]),
    "flash-attn-2": (
        ["flash::flash_fwd_splitkv_kernel<T>", "flash::flash_fwd_splitkv_combine_kernel<T>"],
        ["flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<T>", "flash::flash_bwd_convert_dq_kernel<T>"],
    ),
    "flash-attn-3": (
        ["flash::prepare_varlen_num_blocks_kernel", FA3],
        [f"cutlass::device_kernel<flash::FlashAttnBwd{part}<T> >" for part in ("Preprocess", "Sm90", "Postprocess")],
    ),
    "flash-attn-4": ([FA4], [FA4.replace("ForwardSm100", "BackwardPreprocess"), FA4.replace("Forward", "Backward")]),
    "flash-mla": (["flash::flash_fwd_splitkv_mla_kernel<T>", "flash::flash_fwd_splitkv_mla_combine_kernel<T>"], []),
    "xformers": (["_fwd_kernel_splitK", "_splitK_reduce"], []),
    "aotriton": (["attn_fwd.kd"], ["bwd_preprocess", "bwd_kernel_dk_dv", "bwd_kernel_dq"]),
    "rocm-ck": (
        ["ck_tile::kentry<256, 2, ck_tile::FmhaFwdKernel<P> >"],
        [
            "_ZN7ck_tile6kentryILi64ELi2ENS_21FmhaBwdOGradDotOKernelI",
            "ck_tile::kentry<ck_tile::FmhaBwdDQDKDVKernel<P>>",
        ],
    ),
    "aiter": (
        ["aiter::fmha_fwd_hd128_bf16_causal"],
        ["aiter::fmha_bwd_hd128_odo_bf16", "aiter::fmha_bwd_hd128_bf16_causal_a32_rtne"],
    ),
    "flashinfer": (["flashinfer::BatchDecodeWithPagedKVCacheKernel<T>", "flashinfer::MergeStatesKernel<T>"], []),
    "tensorrt-llm": (["fmhaSm100aKernel_QkvE4m3OBfloat16H64PagedKvCausal"], []),
    "vllm": (["vllm::paged_attention_v2_kernel<T>", "vllm::paged_attention_v2_reduce_kernel<T>"], []),
    "sage-attention": (["void QuantInt8Kernel<128u>(P)", "void qk_int_sv_f8_attn_kernel<128u>(P)"], []),
    "triton-attention": (["_attn_fwd"], ["_attn_bwd_preprocess", "_attn_bwd"]),
}

BHSD, BSHD, THD, OFFSETS = [2, 8, 256, 64], [2, 256, 8, 64], [512, 8, 64], [3]
DENSE = {"batch": 2, "heads": 8, "q_len": 256, "kv_len": 256, "head_dim": 64, "causal": True}
VARLEN = {"batch": 2, "heads": 8, "q_len": 300, "q_tokens": 512, "causal": True}
# Backend, op, its arguments, its kernel, and the shape to be read.
OPS = [
    ("sdpa-math", "aten::_scaled_dot_product_attention_math", [BHSD] * 3 + [None, 0.0, True], GEMM, DENSE),
    ("sdpa-flash", "aten::_scaled_dot_product_flash_attention", [BHSD] * 3 + [0.0, True], FA1, DENSE),
    ("sdpa-flash", "aten::_scaled_dot_product_flash_attention", [BHSD] * 3 + [0.0, True], "attn_fwd", DENSE),
    ("flash-attn-3", "aten::_scaled_dot_product_flash_attention", [BHSD] * 3 + [0.0, True], FA3, DENSE),
    ("sdpa-other", "aten::_scaled_dot_product_fused_attention_overrideable", [BHSD] * 3 + [None, 0, True], "k", DENSE),
    ("sdpa-flash", "torch_attn::_varlen_attn", [THD] * 3 + [OFFSETS] * 2 + [300, 300, True], FLASH_FORWARD, VARLEN),
    ("flash-attn-1", "FlashAttnQKVPackedFunc", [[512, 3, 8, 64], OFFSETS, 300, 0.0, 0.1, True], FA1, VARLEN),
    ("flash-attn-2", "FlashAttnFunc", [BSHD] * 3 + [0.0, 0.1, True], FA2.format("false"), DENSE),
    ("flash-attn-2", "FlashAttnKVPackedFunc", [BSHD, [2, 256, 2, 8, 64], 0.0, 0.1, True], FA2.format("false"), DENSE),
    ("flash-attn-3", "FlashAttnFunc", [BSHD] * 3 + [0.1, True], FA3, DENSE),
    ("flash-attn-4", "FlashAttnFunc", [BSHD] * 3 + [None, None, 0.1, True], FA4, DENSE),
    ("xformers", "xformers::efficient_attention_forward_small_k", [BSHD] * 3, "k", {"heads": 8, "q_len": 256}),
    ("transformer-engine", "FusedAttnFunc", [True, 256, 256], "k", {"q_len": None}),
    ("flex-uncompiled", "FlexAttentionAutogradOp", [BHSD] * 3, GEMM, {"heads": 8, "q_len": 256}),
    ("vllm", "vllm::unified_attention_with_output", [THD] * 3, "k", {"heads": 8, "q_tokens": 512, "kv_len": None}),
]


def graph(*kernels):
    """One CUDA graph of kernels that take 10 µs each, so that names are the only evidence."""
    paper = Paper().step(0, 20).call("cudaGraphLaunch", 0, 5)
    for number, name in enumerate(kernels):
        paper.work(name, 10 + 10 * number, 10)
    return paper


def test_every_implementation_has_a_case_and_a_line_in_the_docs(root):
    backends = {row.backend for row in IMPLEMENTATIONS}
    assert backends == KERNELS.keys() | {case[0] for case in OPS}
    manual = (root / "docs" / "attention.md").read_text()
    assert [backend for backend in backends if f"| `{backend}` |" not in manual] == []


@pytest.mark.parametrize("backend", KERNELS)
def test_kernel_names_alone_give_backend_phase_and_time(backend):
    forward, backward = KERNELS[backend]
    attention = graph(GEMM, *forward, GEMM, *backward, POINTWISE).figures()["attention"]
    assert (attention["forward_ms"], attention["backward_ms"]) == pytest.approx(
        (len(forward) / 100, len(backward) / 100)
    )
    assert {(call["backend"], call["count"], call["evidence"]) for call in attention["calls"]} == {
        (backend, 1, "kernel-names")
    }


@pytest.mark.parametrize(("backend", "op", "arguments", "kernel", "shape"), OPS)
def test_an_ops_arguments_give_the_shape(backend, op, arguments, kernel, shape):
    (call,) = Paper().step(0, 20).op(op, 0, 10, *arguments).launch(kernel, 2, 10, 10).figures()["attention"]["calls"]
    assert call["backend"] == backend
    assert {key: call["shape"][key] for key in shape} == shape


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (FA1, (64, "fp16", True)),
        (FA2.format("false, true, false"), (96, "bf16", True)),
        (FA2.format("true, false, false"), (96, "bf16", False)),
        (FA3, (128, "fp16", True)),
        ("aiter::fmha_fwd_hd128_bf16_causal", (128, "bf16", True)),
        (KERNELS["sdpa-cudnn"][1][1], (None, None, None)),
    ],
)
def test_head_dim_dtype_and_causal_are_read_from_names(kernel, expected):
    shape = shape_from_name(kernel)
    assert (shape.kernel_head_dim, shape.dtype, shape.causal) == expected


@pytest.mark.parametrize(
    "kernel",
    [
        "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(P)",
        "void flashinfer::norm::FusedAddRMSNormKernel<8u>(P)",
        "void flashinfer::AppendPagedKVCacheKernel<128u>(P)",
        "triton_poi_fused__scaled_dot_product_flash_attention_view_3",
        "void gemm_kernel<128>(flash::Flash_fwd_params)",
    ],
)
def test_look_alikes_stay_out(kernel):
    figures = graph(kernel, FLASH_FORWARD).figures()
    assert figures["attention"]["forward_ms"] == pytest.approx(0.01)
    assert "attention-unresolved" not in codes(figures)


def test_a_cache_write_under_an_attention_op_stays_out():
    paper = Paper().step(0, 20).op("vllm::unified_attention_with_output", 0, 10)
    paper.launch("vllm::reshape_and_cache_flash_kernel<T>", 2, 10, 5).launch("kernel_unified_attention_2d", 6, 15, 20)
    assert paper.figures()["attention"]["forward_ms"] == pytest.approx(0.02)


@pytest.mark.parametrize("kernels", [[GEMM, "triton_per_fused__softmax_2", GEMM], ["my_attention_v7"]])
def test_attention_that_cannot_be_separated_is_unknown_and_not_zero(kernels):
    figures = graph(*kernels).figures()
    assert figures["attention"]["forward_ms"] is None
    assert "attention-unresolved" in codes(figures)


def test_the_user_can_name_a_kernel_that_was_listed_as_unclassified():
    paper = graph(GEMM, "mixer_fwd", "mixer_bwd", "mixer_bwd")
    assert [kernel["kernel"] for kernel in paper.figures()["unclassified"]] == ["mixer_bwd", "mixer_fwd"]
    attention = paper.figures(attention_kernels="^mixer_")["attention"]
    assert (attention["forward_ms"], attention["backward_ms"]) == pytest.approx((0.01, 0.02))


def test_the_user_can_name_a_range_and_its_backward_follows():
    paper = Paper().step(0, 100).range("mixer", 0, 20).op("aten::mm", 5, 10, sequence=7).launch(GEMM, 6, 10, 10)
    paper.node("MmBackward0", 50, 20, sequence=7).launch(GEMM, 55, 60, 25, thread=2)
    assert "no-attention" in codes(paper.figures())
    attention = paper.figures(attention_ranges="mixer")["attention"]
    assert (attention["forward_ms"], attention["backward_ms"]) == pytest.approx((0.01, 0.025))


@pytest.mark.parametrize("option", ["attention_kernels", "attention_ranges"])
def test_a_rule_that_matches_nothing_is_pointed_out(option):
    paper = graph("mixer").range("mixer", 0, 8)
    assert "unmatched-rule" in codes(paper.figures(**{option: "mixre"}))
    assert "unmatched-rule" not in codes(paper.figures(**{option: "mixer"}))
