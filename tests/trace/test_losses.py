"""Lost kernels are weighed by their time, and unreadable text by its size and by the hole that it leaves."""

import pytest
from paper import FLASH_FORWARD, GEMM, POINTWISE, codes, simulate

import traceattn

SMALL_OPS = [("pointwise", 10, 2)] * 150


def without(paper, name, which):
    kernels = [event for event in paper.events if event["name"] == name][which]
    paper.events = [event for event in paper.events if event not in kernels]
    return paper


def finding(figures, code):
    return next(one for one in figures["findings"] if one["code"] == code)


@pytest.mark.parametrize(("lost", "share"), [(slice(1, 2), "30%"), (slice(None), "91%")])
def test_a_few_long_kernels_are_a_large_loss(lost, share):
    paper = simulate([("attention", 10, 1000), ("matmul", 10, 15_000), *SMALL_OPS, ("pointwise", 10, 200)])
    figures = without(paper, GEMM, lost).figures()
    missing = finding(figures, "kernels-missing")
    assert (missing["kind"], figures["bound"], figures["mfu"]["tflops"]) == ("doubt", "unknown", None)
    assert f"about {share} of the GPU's time" in missing["text"]


def test_a_kernel_that_was_still_queued_at_the_end_counts_as_long_as_its_like():
    figures = without(simulate([*SMALL_OPS, ("matmul", 10, 9700)]), GEMM, slice(2, 3)).figures()
    assert "about 32% of the GPU's time" in finding(figures, "kernels-missing")["text"]


def test_many_short_kernels_are_a_small_loss():
    figures = without(simulate([("attention", 10, 20_000), *SMALL_OPS]), POINTWISE, slice(0, 200, 10)).figures()
    assert (finding(figures, "kernels-missing")["kind"], figures["bound"]) == ("note", "device")


def test_a_short_kernel_is_not_taken_to_fill_a_long_wait():
    paper = simulate([("matmul", 10, 5000), ("pointwise", 10, 2), ("data", 50_000, 0)])
    assert finding(without(paper, POINTWISE, slice(1, 2)).figures(), "kernels-missing")["kind"] == "note"


def test_a_loss_that_is_small_beside_the_step_may_be_much_of_attention():
    paper = simulate([("attention", 10, 100), ("matmul", 10, 50_000)])
    missing = finding(without(paper, FLASH_FORWARD, slice(1, 2)).figures(), "kernels-missing")
    assert missing["kind"] == "doubt"
    assert "33% of attention's" in missing["text"]


def overwritten(tmp_path, text, start, stop, filler):
    (tmp_path / "damaged.json").write_text(text[:start] + filler * (stop - start) + text[stop:])
    return traceattn.load(tmp_path / "damaged.json").to_dict()


@pytest.mark.parametrize("filler", ["\0", "#"])
def test_one_long_unreadable_stretch_is_a_large_loss(tmp_path, filler):
    text = simulate([("attention", 10, 20_000), *SMALL_OPS]).text()
    start = text.index('"ts"', len(text) // 10)
    figures = overwritten(tmp_path, text, start, start + len(text) // 10, filler)
    unreadable = finding(figures, "unreadable-events")
    assert (unreadable["kind"], figures["bound"]) == ("doubt", "unknown")
    assert "10% of its bytes" in unreadable["text"]


def test_zeros_inside_a_string_are_not_mended_into_a_name(tmp_path):
    text = simulate([("attention", 10, 20_000), *SMALL_OPS]).text()
    start, stop = (text.index("aten::gelu", len(text) * tenths // 10) + 4 for tenths in (1, 2))
    assert finding(overwritten(tmp_path, text, start, stop, "\0"), "unreadable-events")["kind"] == "doubt"


@pytest.mark.parametrize(("kernel", "kind"), [(GEMM, "doubt"), (POINTWISE, "note")])
def test_a_short_unreadable_stretch_weighs_as_much_as_the_kernel_that_was_in_it(tmp_path, kernel, kind):
    text = simulate([("attention", 10, 5000), ("matmul", 10, 20_000), *SMALL_OPS]).text()
    at = text.index(kernel, len(text) // 3)
    figures = overwritten(tmp_path, text, text.rindex('"cuda_runtime"', 0, at), text.index('"args"', at), "\0")
    assert "kernels-missing" not in codes(figures)  # its launch went with it
    assert finding(figures, "unreadable-events")["kind"] == kind
