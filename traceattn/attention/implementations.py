"""Every known attention implementation: its kernels, its host ops and their argument positions.

To add one, add a row here, a case in tests/attention/test_implementations.py and a line in docs/attention.md.
"""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from traceattn.attention.signatures import Layout, Op


class Implementation(Struct, frozen=True):
    """Kernel patterns are searched for in the name without its parameter list. The first row that matches wins."""

    backend: str
    forward: str = ""  # one such kernel per call
    backward: str = ""
    before_forward: str = ""  # helper kernels, by where they run
    after_forward: str = ""
    before_backward: str = ""
    after_backward: str = ""
    ops: tuple[Op, ...] = ()
    named_by_op: bool = False  # torch ships these kernels too, under the same names
    fused: bool = True


HAND_WRITTEN = Implementation("hand-written", fused=False)


def _back(name: str, layout: Layout | None = None, **positions: Any) -> Op:
    return Op(name, layout, "backward", **positions)


def _flash(*ops: Op) -> tuple[Op, ...]:
    return tuple(replace(op, bottom_right=True) for op in ops)


_SDPA = "aten::_scaled_dot_product_"
_FA2_KERNELS = {
    "forward": r"flash_fwd_(splitkv_)?kernel",
    "backward": r"flash_bwd_dq_dk_dv_loop_\w*kernel",
    "after_forward": r"flash_fwd_splitkv_combine_kernel",
    "before_backward": r"flash_bwd_(dot_do_o|clear_dkvaccum)_kernel",
    "after_backward": r"flash_bwd_convert_d(q|kv)_kernel",
}
_FA3 = r"\w*(flash_attn_?3|fa3|flash3)\w*::"

# fmt: off
IMPLEMENTATIONS: tuple[Implementation, ...] = (
    # Ops that hand over to another backend. Their own label is used only if no kernel or inner op says more.
    Implementation("sdpa-other", ops=(
        Op("aten::scaled_dot_product_attention", "BHSD", mask=3, dropout=4, causal=5, scale=6),
        Op(_SDPA + "attention", "BHSD", mask=3, dropout=4, causal=6),
        Op(_SDPA + "fused_attention_overrideable", "BHSD", mask=3, dropout=4, causal=5, scale=7),
        _back(_SDPA + "fused_attention_overrideable_backward", "BHSD", mask=4, dropout=12, causal=13),
        _back(r"ScaledDotProduct\w+Backward\d"),
        Op("torch_attn::_varlen_attn", "BSHD", cu_seqlens=3, max_lengths=(5, 6), causal=7, window=9),
        Op("torch_attn::_varlen_attn_out", "BSHD", qkv=(1, 2, 3), cu_seqlens=4, max_lengths=(6, 7), causal=8, window=10),
        _back("torch_attn::_varlen_attn_backward", "BSHD", cu_seqlens=6, max_lengths=(8, 9), causal=10, window=13),
    )),
    Implementation("sdpa-math", fused=False, ops=(
        Op(_SDPA + "attention_math(_for_mps)?", "BHSD", mask=3, dropout=4, causal=5, scale=7),
    )),
    Implementation(
        "flash-mla",
        forward=r"flash_fwd_splitkv_mla\w*_kernel|sparse_attn_fwd_kernel|Sm100FmhaFwd", backward=r"Sm100FmhaBwd",
        before_forward=r"get_mla_metadata_kernel", after_forward=r"flash_fwd_(splitkv_)?mla_combine_kernel",
        ops=(Op(r"_flashmla\w*_C::\w*fwd\w*"),),
    ),
    Implementation(
        "sdpa-flash", **{role: rf"pytorch_flash(::|\d+){name}" for role, name in _FA2_KERNELS.items()},  # type: ignore[arg-type]
        ops=(*_flash(
            Op(_SDPA + "flash_attention", "BHSD", dropout=6, causal=7, arguments=10),
            Op(_SDPA + "flash_attention", "BHSD", dropout=3, causal=4, scale=6),
            Op("aten::_flash_attention_forward", "BSHD", cu_seqlens=3, max_lengths=(5, 6), dropout=7, causal=8, window=14, arguments=18),
            Op("aten::_flash_attention_forward", "BSHD", cu_seqlens=3, max_lengths=(5, 6), dropout=7, causal=8, window=11),
            Op("aten::_flash_attention_forward_no_dropout_inplace", "BSHD", qkv=(1, 2, 3), cu_seqlens=4, max_lengths=(6, 7), causal=9, window=12),
            _back(_SDPA + "flash_attention_backward", "BHSD", dropout=10, causal=11),
            _back("aten::_flash_attention_backward", "BSHD", cu_seqlens=6, max_lengths=(8, 9), dropout=10, causal=11, window=15),
        ),
            Op(_SDPA + "flash_attention_for_cpu", "BHSD", dropout=3, causal=4, mask=5, scale=6),
            _back(_SDPA + "flash_attention_for_cpu_backward", "BHSD", dropout=6, causal=7, mask=8),
        ),
    ),
    Implementation(  # flash v1, in torch 2.1
        "sdpa-flash", forward=r"pytorch_fmha::.*fmha_fwd_loop_kernel", backward=r"pytorch_fmha::.*fmha_bwd_\w*dk_dv_loop",
        before_backward=r"pytorch_fmha::.*fmha_bwd_dot_do_o",
    ),
    Implementation(
        "sdpa-cudnn", forward=r"cudnn\w*_sdpa_(?!\w*bprop)", backward=r"cudnn\w*_sdpa_\w*bprop",
        before_forward=r"cu_seqlens_to_actual_seqlens|extract_seed_and_offset",
        before_backward=r"cudnn::fusion::compute_dot_do_o",
        after_backward=r"cudnn::fusion::(convert_dq_to_16bits|fmha_reduce_head)",
        ops=(
            Op(_SDPA + "cudnn_attention", "BHSD", dropout=3, causal=4, arguments=7),
            Op(_SDPA + "cudnn_attention", "BHSD", mask=3, dropout=5, causal=6, scale=8),
            Op("aten::_cudnn_attention_forward"),
            _back(_SDPA + "cudnn_attention_backward", "BHSD", mask=8, dropout=13, causal=14, arguments=16),
            _back(_SDPA + "cudnn_attention_backward", "BHSD", dropout=10, causal=11),
            _back("aten::_cudnn_attention_backward"),
        ),
    ),
    Implementation(
        "sdpa-efficient",
        forward=r"fmha_cutlassF|attention_kernel_batched", backward=r"fmha_cutlassB|attention_kernel_backward_batched",
        ops=(
            Op(_SDPA + "efficient_attention", "BHSD", causal=4, arguments=5),
            Op(_SDPA + "efficient_attention", "BHSD", mask=3, dropout=5, causal=6, scale=7),
            Op("aten::_efficient_attention_forward", "BSHD", cu_seqlens=3, causal=7, arguments=8),
            Op("aten::_efficient_attention_forward", "BSHD", mask=3, cu_seqlens=4, dropout=7, causal=8, arguments=13),
            Op("aten::_efficient_attention_forward", "BSHD", mask=3, cu_seqlens=4, max_lengths=(6, 7), dropout=8, causal=9),
            _back(_SDPA + "efficient_attention_backward", "BHSD", causal=6, arguments=8),
            _back(_SDPA + "efficient_attention_backward", "BHSD", mask=4, dropout=9, causal=11),
            _back("aten::_efficient_attention_backward", "BSHD", mask=4, cu_seqlens=6, dropout=11, causal=14),
        ),
    ),
    Implementation(
        "flex",
        forward=r"^triton_(tem_\w*flex_attention(?!_backward)|flex_(decoding|attention)_\d)",
        backward=r"^triton_(tem_\w*)?flex_attention_backward",
        ops=(
            _back(r"triton_tem_\w*flex_attention_backward\w*", "flex"),
            Op(r"triton_tem_\w*flex_attention\w*|triton_flex_decoding\w*", "flex"),
        ),
    ),
    Implementation("flex-uncompiled", fused=False, ops=(
        Op("FlexAttentionAutogradOp", "BHSD"), _back("FlexAttentionAutogradOpBackward"),
    )),
    Implementation(
        "flash-attn-2", **_FA2_KERNELS,  # type: ignore[arg-type]
        ops=_flash(
            Op("FlashAttnFunc", "BSHD", dropout=3, scale=4, causal=5),
            Op("FlashAttnQKVPackedFunc", "BSHD", qkv=(0, 0, 0), dropout=1, causal=3),
            Op("FlashAttnKVPackedFunc", "BSHD", qkv=(0, 1, 1), dropout=2, causal=4),
            Op("FlashAttnVarlenFunc", "BSHD", cu_seqlens=3, max_lengths=(5, 6), dropout=7, scale=8, causal=9),
            Op("FlashAttnVarlenQKVPackedFunc", "BSHD", qkv=(0, 0, 0), cu_seqlens=1, max_lengths=(2, 2), dropout=3, causal=5),
            Op("FlashAttnVarlenKVPackedFunc", "BSHD", qkv=(0, 1, 1), cu_seqlens=2, max_lengths=(4, 5), dropout=6, causal=8),
            Op("flash_attn::_flash_attn_forward", "BSHD", dropout=3, scale=4, causal=5, window=6),
            Op("flash_attn::_flash_attn_varlen_forward", "BSHD", cu_seqlens=3, max_lengths=(5, 6), dropout=7, scale=8, causal=9, window=10),
            Op(r"_vllm_fa2_C::\w*fwd\w*", "paged"),
            _back(r"FlashAttn\w*FuncBackward"),
            _back("flash_attn::_flash_attn_backward", "BSHD", dropout=9, causal=11, window=12),
            _back("flash_attn::_flash_attn_varlen_backward", "BSHD", cu_seqlens=9, max_lengths=(11, 12), dropout=13, causal=15, window=16),
        ),
    ),
    Implementation(  # torch 2.0 has these kernels without a namespace
        "flash-attn-1", named_by_op=True,
        forward=r"fmha_(fwd|fprop)\w*_loop_kernel", backward=r"fmha_(bwd|dgrad)_\w*dk_dv_loop", before_backward=r"fmha_bwd_dot_do_o",
        ops=(
            Op("FlashAttnFunc", "BSHD", cu_seqlens=3, max_lengths=(5, 6), dropout=7, causal=9),
            Op("FlashAttnQKVPackedFunc", "BSHD", qkv=(0, 0, 0), cu_seqlens=1, max_lengths=(2, 2), dropout=3, causal=5),
            Op("FlashAttnKVPackedFunc", "BSHD", qkv=(0, 1, 1), cu_seqlens=2, max_lengths=(4, 5), dropout=6, causal=8),
        ),
    ),
    Implementation(
        "flash-attn-4",
        forward=r"FlashAttention(MLA)?Forward(1Cta\w*)?Sm|BlackwellFusedMultiHeadAttention(?!\w*Backward)",
        backward=r"FlashAttention(SparseMLA)?BackwardSm|BlackwellFusedMultiHeadAttention\w*Backward",
        after_forward=r"FlashAttentionForwardCombine",
        before_backward=r"FlashAttentionBackwardPreprocess",
        after_backward=r"FlashAttentionBackwardPostprocess|dQdQvGemmKernel|dKGemmKernel|DSinkReduceKernel",
        ops=_flash(  # first the positions up to beta 8
            Op("FlashAttnFunc", "BSHD", causal=4, only_with_flag=True, hides_mask=True),
            Op("FlashAttnVarlenFunc", "BSHD", cu_seqlens=3, max_lengths=(7, 8), causal=11, only_with_flag=True, hides_mask=True),
            Op("FlashAttnFunc", "BSHD", qv=3, causal=6, hides_mask=True),
            Op("FlashAttnVarlenFunc", "BSHD", qv=3, cu_seqlens=4, max_lengths=(8, 9), causal=14, hides_mask=True),
        ),
    ),
    Implementation(
        "flash-attn-3",
        forward=r"FlashAttnFwdSm|flash::compute_attn_ws", backward=r"FlashAttnBwd(Sm|<)|compute_dqkv",
        before_forward=r"prepare_varlen_num_blocks", after_forward=r"FlashAttnFwdCombine",
        before_backward=r"FlashAttnBwdPreprocess", after_backward=r"FlashAttnBwdPostprocess|\bconvert_dQ",
        ops=_flash(
            Op("FlashAttnFunc", "BSHD", causal=4),
            Op("FlashAttnQKVPackedFunc", "BSHD", qkv=(0, 0, 0), causal=2),
            Op("FlashAttnVarlenFunc", "BSHD", cu_seqlens=3, max_lengths=(7, 8), causal=10),
            Op(r"_vllm_(fa3_C|flash_attn3\w*)::fwd", "paged"),
            Op("xformers_flash3::flash_fwd", "BSHD"),
            Op(_FA3 + "(fwd|_flash_attn_forward)", "BSHD", cu_seqlens=7, max_lengths=(12, 13), causal=24, window=25),
            _back(_FA3 + "bwd", "BSHD", cu_seqlens=9, max_lengths=(13, 14), causal=16, window=17),
            _back(_FA3 + "_flash_attn_backward", "BSHD", cu_seqlens=6, max_lengths=(10, 11), causal=16, window=17, arguments=22),
            _back(_FA3 + "_flash_attn_backward", "BSHD", cu_seqlens=6, max_lengths=(10, 11), causal=13, window=14, arguments=19),
            _back(_FA3 + "(_flash_attn_backward|flash_bwd)"),
        ),
    ),
    Implementation(
        "xformers", forward=r"^_fwd_kernel_splitK", after_forward=r"^_splitK_reduce",
        ops=(
            Op("_fMHA"), Op(r"(xformers|mslk)::efficient_attention_forward_\w+|xformers_flash::flash_fwd", "BSHD"),
            _back(r"_fMHABackward|(xformers|mslk)::efficient_attention_backward_\w+|xformers_flash::flash_bwd"),
        ),
    ),
    # Its layout is a string, which the trace does not record, so its sizes cannot be told apart.
    Implementation("transformer-engine", ops=(
        Op(r"FusedAttnFunc(_\w*packed)?|AttnFuncWithCP[A-Z0-9a-z]*(?<!Backward)"),
        _back(r"(FusedAttnFunc|AttnFuncWithCP)\w*Backward"),
    )),
    Implementation(
        "aotriton", named_by_op=True, forward=r"^attn_fwd(\.kd)?$", backward=r"^bwd_kernel_(dk_dv|fuse)",
        before_backward=r"^bwd_preprocess", after_backward=r"^bwd_(kernel_dq|postprocess)",
    ),
    Implementation(
        "rocm-ck", named_by_op=True,
        forward=r"FmhaFwd(SplitKV)?Kernel|FmhaBatchPrefill\w*Kernel|FmhaFwdPagedKVKernel", backward=r"FmhaBwdDQDKDVKernel",
        after_forward=r"FmhaFwdSplitKVCombineKernel",
        before_backward=r"FmhaBwdOGradDotOKernel", after_backward=r"FmhaBwdConvertQGradKernel",
    ),
    Implementation(
        "aiter",
        forward=r"fmha_fwd_hd\d+|paged_attention_ll4mi_QKV|aiter::(pa_|mla_a)\w+",
        backward=r"fmha_bwd_hd\d+(?!\w*(odo|dq_convert|dq_shuffle))",
        after_forward=r"paged_attention_ll4mi_reduce",
        before_backward=r"fmha_bwd_hd\d+_odo", after_backward=r"fmha_bwd_hd\d+_dq_(convert|shuffle)",
        ops=(
            Op(r"aiter::(wrapper_)?(mha|fmha_v3)_fwd", "BSHD"),
            Op(r"aiter::(mha_varlen_fwd|fmha_v3_varlen_fwd|mha_batch_prefill)", "paged"),
            _back(r"aiter::(wrapper_)?(mha|fmha_v3)_(varlen_)?bwd"),
        ),
    ),
    Implementation(
        "flashinfer",
        forward=r"(Prefill|Decode|POD)With(Paged|Ragged)?KVCache\w*Kernel|BatchMLAPaged?Attention\w*Kernel|^sparse_mla_",
        after_forward=r"MergeStates?\w*Kernel",
    ),
    Implementation(
        "tensorrt-llm",
        forward=r"fmha_v2_\w+_kernel|fmhaSm\d+\w?Kernel_|masked_multihead_attention_kernel|\bkernel_mha\b",
        after_forward=r"fmhaReductionKernel",
    ),
    Implementation(
        "vllm",
        forward=r"paged_attention_v[12]_kernel|^kernel_unified_attention|^kernel_paged_attention_2d",
        after_forward=r"paged_attention_v2_reduce_kernel|^reduce_segments|merge_attn_states_kernel",
        ops=(Op(r"vllm::unified_(mla_)?attention(_with_output)?", "paged"),),
    ),
    Implementation(
        "sage-attention",
        forward=r"qk_int8?_sv_f(8|16)_attn_kernel|(?<![A-Za-z])sage\d?_?(fwd|attn|attention)",
        backward=r"(?<![A-Za-z])sage\d?_?(attn_|attention_)?(bwd|backward)",
        before_forward=r"\bQuantInt8Kernel|\bMeanScaleKernel|\bSubMeanKernel|\bTransposePadPermuteKernel"
        r"|^quant_\w+_int8_kernel|^_?sage_quant",
        ops=(Op(r"sageattention\w*::qk_int8_sv_\w+"),),
    ),
    # Triton's tutorial kernel and its many copies, SageAttention's among them.
    Implementation(
        "triton-attention", forward=r"^_attn_fwd|^_fwd_grouped_kernel_stage1", backward=r"^_attn_bwd(?!_pre)",
        before_backward=r"^_attn_bwd_preprocess", after_forward=r"^_fwd_kernel_stage2",
    ),
)
# fmt: on

# Never attention, even when launched under an attention op.
LOOK_ALIKES = (
    r"(?i)reshape_and_cache|concat_and_cache|kv_?cache_(write|append)|copy_to_kv_cache|AppendPagedKVCache|kv_indices"
    r"|rotary|[_:]rope|MLARope|rms_?norm|layer_?norm|act_and_mul|SamplingFrom|OnlineSoftmax|cross_entropy"
    r"|quantize_with_block_size"
)
