"""Every finding's code is asserted in some test. Those that have no better home are here."""

import re

import pytest
from paper import CUDNN_FORWARD, GEMM, H100, Paper, codes
from paper_jobs import data_parallel, load_job, run_job
from paper_steps import Step

import traceattn
from traceattn.benchmark.rating import summarise_bench
from traceattn.trace.formats.benchmark import BenchRun, Measurement, PhaseTiming, Problem


def codes_of(result):
    return [finding.code for finding in result.findings]


def test_every_code_occurs_in_a_test(root):
    """The codes of the causes are held by tests/causes/test_cases.py."""
    source, tests = (
        "".join(path.read_text("utf-8") for path in root.glob(f"{one}/**/*.py")) for one in ("traceattn", "tests")
    )
    found = set(re.findall(r'(?:code=|_finding\(\s*|_note\(\s*|_advice\(\s*)"([a-z0-9-]+)"', source))
    assert len(found) > 50
    assert sorted(code for code in found if f'"{code}"' not in tests) == []


def test_what_is_left_where_no_fix_is():
    assert "near-hardware" in codes_of(Step().matmul(8192, 1300).load())
    assert "near-hardware" not in codes_of(Step().matmul(8192, 2600).load())
    assert "large-category" in codes_of(Step().matmul(8192, 1300).pointwise(400).load())
    assert "large-category" not in codes_of(Step().matmul(8192, 1300).pointwise(100).load())


def test_kernels_without_any_launch():
    assert "no-launches" in codes(Paper().step(0, 100).work(GEMM, 10, 50).figures())


@pytest.mark.parametrize(("flag", "code"), [("tainted", "tainted-baseline"), ("unsettled", "unsettled-baseline")])
def test_a_true_step_that_the_recorder_doubts(flag, code):
    for is_set in (True, False):
        step = Step().matmul(8192, 2000).next_step().recorded(step_ms=(2.0, 2.0), **{flag: is_set})
        assert (code in codes(step.paper.figures())) == is_set


def test_a_call_whose_mask_is_not_recorded_has_a_range_of_flops():
    step = Step().op("aten::_flash_attention_forward", *[[2, 128, 4, 64]] * 3, kernels=[(CUDNN_FORWARD, 10)])
    assert "inexact-flops" in codes_of(step.load())


def test_a_rank_that_lost_its_kernels():
    papers = run_job(data_parallel(2), 2)
    papers[1].events = [event for event in papers[1].events if event["name"] != GEMM]
    assert "incomplete-rank" in codes_of(load_job(papers))


def test_runs_whose_sizes_or_attention_are_unknown():
    def run(kernel, duration_us):
        return Step().launch(kernel, duration_us).load()

    assert "sizes-unknown" in codes(traceattn.compare(run(GEMM, 2000), run(CUDNN_FORWARD, 1000)).to_dict())
    hidden = Step().launch(GEMM, 500).launch("cunn_SoftMaxForward", 500).launch(GEMM, 500).load()
    assert "attention-unknown" in codes(traceattn.compare(hidden, hidden).to_dict(), "reasons")


def test_an_archive_of_two_traces_is_reported_as_its_new_one(root):
    assert "two-traces" in codes_of(traceattn.load(root / "tests/formats/shared_v1_two.zip"))


def test_a_backend_with_a_wrong_output():
    problem = Problem(batch=2, heads=4, kv_heads=4, q_len=128, kv_len=128, head_dim=64, dtype="bf16")
    wrong = Measurement(problem, "mine", forward=PhaseTiming((1,), (0.01,), (1,), "kernel", 1), correct=False)
    assert codes_of(summarise_bench(BenchRun(H100["name"], (9, 0), (wrong,)), None, None)) == ["wrong-output"]
