import pytest
from paper import GEMM, Paper

KERNELS = {
    "void fbgemm_gpu::permute_2D_data_kernel<false, int, long, float>(int)": "other",
    "void split_embedding_codegen_forward_kernel<float>(fbgemm_gpu::FixedDivisor)": "other",
    "void gemma_rms_norm_kernel<float>(float*)": "norm",
    "void small_reduce_kernel<float>(float*)": "elementwise",
    "void scatter_kernel(DeviceProperties)": "other",
    "void apply_rope_kernel(float*)": "elementwise",
    "void FusedGradClip(float*)": "other",
    "moe_wgrad_gemm_kernel": "matmul",
    "void deep_gemm::sm90_fp8_gemm_1d2d_impl<128>(float*)": "matmul",
    "void cutlass::Kernel<cutlass::gemm::kernel::GemmUniversal<float>>(Params)": "matmul",
    "sm90_xmma_wgrad_implicit_gemm_f16f16": "convolution",
    "triton_poi_fused_all_reduce_add_3": "elementwise",
    "void deep_ep::internode_ll::dispatch<true, 8, 7168>(void*)": "communication",
    "void deep_ep::intranode::combine<__nv_bfloat16, 8>(void*)": "communication",
    "void dpsk::ep::internode::dispatch_ll<7168>(void*)": "communication",
    "void ep::intranode::notify_dispatch<8>(int const*)": "communication",
    "void uccl::internode::cached_notify<false>(int)": "communication",
    "_ZN7deep_ep9intranode7combineI12hip_bfloat16Li8EEEvPT_": "communication",
    "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)": "other",
    "void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)": "communication",
    "void a2a_combine_recv_kernel<8>(unsigned long)": "communication",
    "void mori::moe::EpCombineIntraNodeKernel<hip_bfloat16>(Args)": "communication",
    "EpDispatchInterNodeV1Kernel_bf16": "communication",
    "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)": "communication",
    "void nvshmemi_barrier_on_stream_kernel(int)": "communication",
    "void allToAllV(void*)": "communication",
    "void customReduceScatterKernel<half>(half*)": "communication",
    "all_gather_gemm_kernel": "matmul",
    "small_gather_kernel": "other",
    "void optimizer_step::combine_kernel(float*)": "other",
    "void sweep::dispatch(float*)": "other",
    "moe_dispatch_kernel": "other",
    "void multimem_all_gather_kernel<16>(char*)": "communication",
    "c10d::symmetric_memory::barrier_kernel(unsigned int**)": "communication",
    "kuserbuffers_pushrecv(int, int)": "communication",
    "Memcpy PtoP (Device -> Device)": "communication",
    "Memcpy DtoD (Device -> Device)": "copies",
}


@pytest.fixture(scope="module")
def categories():
    paper = Paper().step(0, 1000)
    for number, name in enumerate(KERNELS):
        paper.launch(name, 10 * number, 10 * number + 5, 4)
    return dict(zip(KERNELS, paper.load().kernels.category, strict=True))


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_judged_by_whole_words_of_its_name(categories, name):
    assert categories[name] == KERNELS[name]


def test_attention_that_is_unknown_is_not_zero_in_the_table_of_steps():
    unknown = Paper().step(0, 100).op("aten::mm", 0, 10).call("cudaLaunchKernel", 2, 2).load()
    assert unknown.to_dict()["attention"]["forward_ms"] is None
    assert unknown.steps.attention_ms.isna().all()
    assert Paper().step(0, 100).launch(GEMM, 2, 10, 30).load().steps.attention_ms.tolist() == [0]
