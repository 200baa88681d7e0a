import pytest
from paper import GEMM, H100, Paper, codes


def on_gpu(paper, gpu):
    paper.events[-1]["pid"] = gpu
    return paper


def split_model(second_starts_us=1010, process=4242, gpus=(0, 1)):
    """In each step of 2 ms, each GPU runs 200 µs of attention and a matmul of 780 µs."""
    paper = Paper(process=process, deviceProperties=[H100 | {"id": gpu} for gpu in range(4)])
    for at in (0, 2000, 4000):
        paper.step(at, 2000)
        for gpu, launch, start in zip(gpus, (at, at + 20), (at + 10, at + second_starts_us), strict=True):
            on_gpu(paper.sdpa(launch, start, 200), gpu)
            paper.op("aten::mm", launch + 10, 8, [4096, 4096], [4096, 4096])
            on_gpu(paper.launch(GEMM, launch + 12, start + 201, 780), gpu)
        paper.call("cudaDeviceSynchronize", at + 50, 1945)
    return paper


def note(figures):
    return next(one["text"] for one in figures["findings"] if one["code"] == "several-gpus")


def test_a_model_split_by_layers_is_one_rank_with_all_its_attention():
    figures = split_model().figures()
    assert (len(figures["ranks"]), figures["straggler"], figures["bound"]) == (0, None, "device")
    assert figures["attention"]["forward_ms"] == pytest.approx(0.4)
    assert "2 GPUs, which take turns: each is busy for 49%" in note(figures)


def test_gpus_that_overlap_are_not_held_to_the_peak_of_one():
    figures = split_model(second_starts_us=30).figures()
    assert "overlap" in note(figures)
    flops_of_one_gpu = 2 * 4096**3 + 4 * 2 * 4 * 128 * 128 * 64
    assert figures["mfu"]["tflops"] == pytest.approx(flops_of_one_gpu / 2e-3 / 1e12)


def test_one_gpu_gets_no_note():
    assert "several-gpus" not in codes(split_model(gpus=(0, 0)).figures())


def test_several_processes_in_one_file_are_ranks_each_with_its_own_gpus():
    paper = split_model()
    other = split_model(process=4343, gpus=(2, 3))
    for event in other.events:
        if "correlation" in event["args"]:
            event["args"]["correlation"] += 5000
    paper.events += other.events
    figures = paper.figures()
    assert len(figures["ranks"]) == 2
    assert figures["attention"]["forward_ms"] == pytest.approx(0.4)


def test_merged_ranks_with_one_process_id_are_told_apart_by_their_repeated_correlation_ids():
    paper = split_model(gpus=(0, 0))
    paper.events += split_model(gpus=(1, 1)).events
    assert len(paper.figures()["ranks"]) == 2
