import pytest
from paper import GEMM, Paper


def figures(*, lost_in):
    """Each call has two kernels, and the step has so much other work that one lost kernel is a small part of it."""
    paper = Paper().step(0, 200_000).sdpa(0, 10, 100).call("cudaLaunchKernel", 1, 2)
    if lost_in != "attention":
        paper.work("void pytorch_flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)", 111, 10)
    paper.op("aten::mm", 20, 10, [4096, 4096], [4096, 4096]).launch(GEMM, 21, 130, 200).call("cudaLaunchKernel", 25, 2)
    if lost_in != "matmul":
        paper.work("splitKreduce_kernel", 331, 10)
    for number in range(300):
        paper.launch(GEMM, 40 + 5 * number, 350 + 500 * number, 499)
    return paper.figures()


@pytest.mark.parametrize("lost_in", [None, "attention", "matmul"])
def test_only_the_call_that_lost_a_kernel_has_no_rate(lost_in):
    found = figures(lost_in=lost_in)
    matmul = next(op for op in found["ops"] if op["op"] == "aten::mm")
    assert (found["attention"]["calls"][0]["tflops"] is None) == (lost_in == "attention")
    assert (matmul["share_of_peak"] is None) == (lost_in == "matmul")
