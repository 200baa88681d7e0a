"""Copies between the host and the GPU, in steps whose computation is one matmul of 10 ms."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import ALL_REDUCE, GEMM, Paper, codes

PINNED_UPLOAD, PAGEABLE_UPLOAD = "Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD (Pageable -> Device)"
PAGEABLE_DOWNLOAD = "Memcpy DtoH (Device -> Pageable)"


def steps_with(*copies, size=200_000_000, stacks=False):
    """Each copy, a name and a length in µs, runs before the matmul on its stream. The step ends with a sync."""
    paper, period = Paper(), sum(length for _, length in copies) + 10_100
    for start in range(0, 3 * period, period):
        paper.step(start, period)
        free = start + 50
        for number, (name, length) in enumerate(copies):
            at = start + 10 * number + 2
            if stacks:
                paper.span("python_function", f"/home/ann/train.py({number + 7}): move", at - 1, 8)
            paper.op("aten::to", at, 6).launch(name, at + 2, free, length)
            paper.events[-1]["args"] |= {} if size is None else {"bytes": size}
            free += length
        paper.op("aten::mm", start + 32, 8).launch(GEMM, start + 34, free, 10_000)
        paper.call("cudaDeviceSynchronize", start + 45, free + 10_001 - start - 45)
    return paper


def transfer_finding(figures):
    return next(one for one in figures["findings"] if one["code"] == "exposed-transfer")


@pytest.mark.parametrize(("copy_us", "bound"), [(1000, "device"), (4000, "mixed"), (40_000, "transfer")])
@pytest.mark.parametrize("has_true_step", [True, False])
def test_a_copy_that_no_kernel_hides_is_waiting_though_the_device_is_busy(copy_us, bound, has_true_step):
    step_ms = copy_us / 1000 + 10.1 if has_true_step else None
    figures = steps_with((PINNED_UPLOAD, copy_us)).figures(step_ms=step_ms)
    assert (figures["bound"], figures["exposed_transfer_ms"]) == (bound, copy_us / 1000)
    assert figures["step_ms"]["device_busy"] == copy_us / 1000 + 10
    assert transfer_finding(figures)["gain"] == pytest.approx(copy_us / 10_100, rel=0.03)


@pytest.mark.parametrize(
    ("name", "copy_us", "title", "said", "not_said"),
    [
        (PAGEABLE_DOWNLOAD, 40_000, "Stop copying 200 MB to the CPU", ["to pageable memory, at 5.00 GB/s"], "upload"),
        (PAGEABLE_UPLOAD, 40_000, "Stop copying 200 MB to the GPU", ["pageable memory, at 5.00 GB/s"], "download"),
        (PINNED_UPLOAD, 8000, "Prefetch the 200 MB", ["from pinned memory", "second stream"], "pin_memory"),
        (PINNED_UPLOAD, 40_000, "Stop copying 200 MB to the GPU", ["could hide only 10.0 ms"], "second stream"),
        ("Memcpy HtoD (Host -> Device)", 8000, "Prefetch the 200 MB", ["from host memory"], "pageable"),
        ("Memcpy D2M", 8000, "Stop copying 200 MB to the CPU", ["to host memory"], "pageable"),
    ],
)
def test_the_finding_gives_the_bytes_the_rate_the_memory_and_the_line(name, copy_us, title, said, not_said):
    finding = transfer_finding(steps_with((name, copy_us), stacks=True).figures())
    assert (finding["kind"], finding["fix"]) == ("advice", None)
    assert finding["title"].startswith(title)
    assert finding["title"].endswith("at train.py:7")
    assert [words for words in (*said, "200 MB", "in train.py:7") if words not in finding["text"]] == []
    assert not_said not in finding["text"]


def test_the_first_screen_says_that_the_gpu_waits():
    report = steps_with((PINNED_UPLOAD, 40_000)).load()
    screen = " ".join(str(report).split())
    assert "For 80% of the traced step the GPU only copies to or from the CPU" in screen
    assert ("transfer-bound" in screen, "% busy" in screen) == (True, False)


def test_copies_from_two_lines_are_not_blamed_on_one():
    paper = steps_with((PINNED_UPLOAD, 5000), (PINNED_UPLOAD, 4000), stacks=True)
    finding = transfer_finding(paper.figures())
    assert "train.py" not in finding["title"]
    assert "9.00 ms per step" in finding["text"]
    assert "5.00 ms for 200 MB in 1 upload from pinned memory, at 40.0 GB/s, in train.py:7; 4.00 ms" in finding["text"]


@pytest.mark.parametrize("size", [None, "many", -5, 2**70, [1]])
def test_an_unknown_size_gives_no_rate(size):
    paper = steps_with((PINNED_UPLOAD, 8000), size=size)
    text = transfer_finding(paper.figures())["text"]
    assert ("1 upload from pinned memory" in text, "GB/s" in text) == (True, False)


def test_a_copy_within_the_gpu_is_work_and_does_not_go_with_the_transfers():
    on_gpu = ("Memcpy DtoD (Device -> Device)", 40_000)
    figures = steps_with(on_gpu).figures()
    assert (figures["bound"], figures["exposed_transfer_ms"]) == ("device", 0)
    assert "exposed-transfer" not in codes(figures)
    both = steps_with(on_gpu, (PINNED_UPLOAD, 10_000)).figures()
    assert transfer_finding(both)["gain"] == pytest.approx(10 / 50.1, rel=0.03)


def test_a_copy_beside_a_collective_is_waiting_once():
    paper = Paper().step(0, 1100).launch(GEMM, 2, 10, 100).launch(PINNED_UPLOAD, 6, 110, 600, stream=8)
    figures = paper.launch(ALL_REDUCE, 10, 110, 990, stream=9).figures(step_ms=1.1)
    assert (figures["exposed_transfer_ms"], figures["budget_ms"]["communication"]) == (0.6, 0.39)


@given(st.lists(st.tuples(st.integers(20, 200), st.integers(1, 100)), min_size=1, max_size=4))
def test_only_what_no_kernel_hides_is_exposed_and_copies_that_overlap_count_once(copies):
    paper = Paper().step(0, 300).launch(GEMM, 0, 100, 50)
    for stream, (start, length) in enumerate(copies, 1):
        paper.launch(PINNED_UPLOAD, 3 * stream, start, length, stream=10 + stream)
    exposed = {at for start, length in copies for at in range(start, start + length)} - set(range(100, 150))
    assert paper.figures()["exposed_transfer_ms"] == pytest.approx(len(exposed) / 1000)
