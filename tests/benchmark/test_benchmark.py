from dataclasses import replace

import pytest
from paper import FLASH_FORWARD, H100, Paper, simulate

from traceattn.benchmark.rating import problems_like, summarise_bench
from traceattn.cli.benchmark import _functions
from traceattn.trace.formats.benchmark import BenchRun, Measurement, PhaseTiming, Problem

PROBLEM = Problem(batch=2, heads=4, kv_heads=4, q_len=128, kv_len=128, head_dim=64, dtype="bf16")


def run(device=H100["name"], **backends):
    """Each backend's kernel, device time and host time."""
    measurements = [
        Measurement(
            PROBLEM, name.replace("_", "-"), forward=PhaseTiming((ms,), (host_ms,), (ms,), kernel, 1), correct=True
        )
        for name, (kernel, ms, host_ms) in backends.items()
    ]
    return BenchRun(device, (9, 0), tuple(measurements))


def test_the_default_is_left_out_of_the_verdict_only_where_it_repeats_another_row():
    default, flex = ("cudnn", 0.005, 0.025), ("triton", 0.006, 0.09)
    verdict = summarise_bench(run(sdpa_default=default, flex=flex), None, None).verdict
    assert "sdpa-default is fastest: 5.00 µs" in verdict
    assert "the host takes 25.0 µs and 90.0 µs" in verdict
    assert (
        "default" not in summarise_bench(run(sdpa_default=default, sdpa_cudnn=default, flex=flex), None, None).verdict
    )


def test_a_step_is_predicted_from_the_ratio_to_the_traced_backend_on_the_same_gpu():
    report = simulate([("attention", 10, 2000), ("matmul", 10, 8000)]).load(step_ms=10)
    like, rows = (report._study, report._summary), {"sdpa_flash": ("a", 3, 0.01), "sdpa_cudnn": ("b", 1.5, 0.01)}
    assert problems_like(report._summary) == [PROBLEM]
    result = summarise_bench(run(**rows), None, like)
    assert [one.prediction.step_ms for one in result.predictions] == pytest.approx([9, 10], rel=0.002)
    assert result.verdict.startswith("sdpa-cudnn would make this step 11% faster")
    elsewhere = summarise_bench(run("NVIDIA L4", **rows), None, like)
    assert (elsewhere.predictions, elsewhere.findings[0].code) == ((), "other-device")


def test_the_traces_dropout_is_imitated_and_a_custom_function_is_said_to_lack_it():
    paper = Paper().step(0, 10).op("aten::scaled_dot_product_attention", 0, 8, *[[2, 4, 128, 64]] * 3, None, 0.1, False)
    (problem,) = problems_like(paper.launch(FLASH_FORWARD, 4, 10, 10).load()._summary)
    assert problem == replace(PROBLEM, dropout=0.1)
    mine = replace(run(mine=("a", 1, 0.01)).measurements[0], problem=problem)
    result = summarise_bench(BenchRun(H100["name"], (9, 0), (mine,), custom=("mine",)), None, None)
    assert result.rows[0].shape == "2, 4, 128, 64 bf16 dropout 0.1"
    assert [finding.code for finding in result.findings] == ["custom-without-dropout"]


def test_custom_functions_of_one_name_are_all_kept():
    assert list(_functions(("math:pow", "operator:pow", "math:exp"))) == ["math:pow", "operator:pow", "exp"]
