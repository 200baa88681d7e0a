import pytest
from paper import CUDNN_FORWARD, Paper, codes, simulate

import traceattn

FLASH = [("attention", 10, 2000), ("matmul", 10, 8000)]
CUDNN = [("cudnn", 10, 1000), ("matmul", 10, 8000)]
LOADER = ("data", 30_000, 0)


def compared(base, new, step_ms=(None, None)):
    return traceattn.compare(*(simulate(run).load(step_ms=ms) for run, ms in zip((base, new), step_ms, strict=True)))


@pytest.mark.parametrize(
    ("base", "new", "step_ms", "reason"),
    [
        (FLASH, FLASH, (10, 10), "same-kernel"),
        (CUDNN, FLASH, (9, 10), "attention-slower"),
        (FLASH, CUDNN, (10, 9), "small-share"),
        (FLASH, [*CUDNN, ("pointwise", 10, 900)], (10, 9.9), "lost-elsewhere"),
        (FLASH[:1], CUDNN[:1], (2, 1), "faster"),
        ([("attention", 400, 40)] * 10, [("cudnn", 400, 20)] * 10, (2, 2), "host-bound"),
        ([LOADER, *FLASH], [LOADER, *CUDNN], (30, 30), "input-bound"),
    ],
)
def test_the_main_reason(base, new, step_ms, reason):
    assert compared(base, new, step_ms).reasons[0].code == reason


def test_runs_of_different_shapes_are_not_compared():
    base, new = (Paper().step(0, 100).sdpa(0, 10, 90, (batch, 4, 128, 64)).load() for batch in (2, 4))
    assert [reason.code for reason in traceattn.compare(base, new).reasons] == ["different-workload"]


def test_the_three_speed_ups_and_the_waterfall():
    comparison = compared(FLASH, [*CUDNN, ("pointwise", 10, 500)], (10, 9.5))
    figures = comparison.to_dict()
    speedups = [figures[key] for key in ("attention_speedup", "expected_step_speedup", "step_speedup")]
    assert speedups == pytest.approx([2, 10 / 9, 10 / 9.5])
    changes = comparison.changes.set_index("part").change_ms.round(6)
    assert changes[changes != 0].to_dict() == {"attention": -1, "elementwise": 0.5}


def test_new_syncs_are_named_as_the_culprit():
    logging = [("pointwise", 40, 2), ("item", 40, 0)] * 50
    main = compared(FLASH, [*CUDNN, *logging], (10, 12)).reasons[0]
    assert main.code == "lost-elsewhere"
    assert "50 more syncs per step, at .item()" in main.text


def test_a_rerun_with_another_profiler_overhead_is_no_regression():
    figures = compared([("attention", 700, 40)] * 10, [("attention", 1030, 40)] * 10).to_dict()
    assert codes(figures, "reasons") == ["same-kernel", "within-noise"]


def test_a_renamed_kernel_is_no_change():
    renamed = simulate(FLASH)
    for event in renamed.events:
        event["name"] = event["name"].replace("nvjet_tst", "sm90_xmma_gemm")
    assert traceattn.compare(simulate(FLASH).load(), renamed.load()).ops.change_ms.abs().max() == 0


def test_few_steps_get_no_interval_but_the_number_that_is_needed():
    noise = traceattn.compare(simulate(FLASH, steps=1).load(), simulate(CUDNN, steps=4).load()).to_dict()["noise"]
    assert (noise["change_low_ms"], noise["steps_needed"]) == (None, 5)


def test_the_interval_is_welchs():
    def run(*step_ms):
        return simulate(FLASH, traceattn={"version": 1, "step_ms": step_ms}).load()

    noise = traceattn.compare(run(9, 10, 11, 10, 10), run(11, 12, 13, 12, 12)).to_dict()["noise"]
    # Each variance is 0.5, so the standard error is 0.447, with 8 degrees of freedom and t = 2.306.
    assert (noise["change_low_ms"], noise["change_high_ms"]) == pytest.approx((0.969, 3.031), abs=0.002)


@pytest.mark.parametrize(
    ("base", "new", "reason", "words"),
    [
        ("vit_b512_flash", "vit_b512_cudnn", "small-share", "only 15% of the step"),
        ("vit_b8_math", "vit_b8_flash", "faster", "Fewer launches"),
        ("sdpa_s128", "flex_s128", "attention-slower", "on the host"),
        ("fa2_batched", "fa2_varlen", "faster", "100% of the step"),
        ("vit_b8_flash", "vit_b512_flash", "different-workload", "512"),
    ],
)
def test_real_runs(loaded, base, new, reason, words):
    main = traceattn.compare(loaded(base), loaded(new)).reasons[0]
    assert main.code == reason
    assert words in main.text


def test_it_says_why_its_tflops_are_not_those_of_the_report():
    causal, masked = Paper().step(0, 2000).sdpa(0, 10, 1000, (8, 4, 4096, 64), causal=True), Paper().step(0, 3000)
    inputs = [*[[8, 4, 4096, 64]] * 3, [8, 1, 4096, 4096], 0.0, False]
    report = masked.op("aten::scaled_dot_product_attention", 0, 8, *inputs).launch(CUDNN_FORWARD, 4, 10, 2000).load()
    comparison = traceattn.compare(causal.load(), report)
    assert report.to_dict()["attention"]["calls"][0]["tflops"] == pytest.approx(68.7, abs=0.1)
    assert comparison.to_dict()["attention"][0]["new_tflops"] == pytest.approx(34.4, abs=0.1)
    assert "The new run's own report gives 68.7 forward, as it also counts masked" in " ".join(str(comparison).split())
    assert "useful-flops" not in codes(traceattn.compare(report, report).to_dict())
