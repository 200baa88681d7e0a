"""Pipelines whose sends name no peers, held against running them again with the change made."""

from dataclasses import replace

import pytest
from paper import codes
from paper_jobs import load_job
from paper_pipelines import SEND_RECEIVE, Pipeline, run_pipeline, steady_step_ms

UNEVEN = (1.3, 1, 1.1, 1.5)
PIPELINES = {
    "1F1B with fewer micro-batches than stages": Pipeline(schedule="1f1b", micro_batches=2, imbalance=UNEVEN),
    "1F1B with two copies": Pipeline(schedule="1f1b", micro_batches=3, copies=2, host_waits=True),
    "interleaved": Pipeline(schedule="interleaved", imbalance=UNEVEN, jitter=0.02, clock_spread_us=1e6),
    "buffered sends": Pipeline(schedule="1f1b", buffers_sends=True, imbalance=UNEVEN, waits_for_sends=False),
    "no collective that tells the clocks": Pipeline(
        schedule="1f1b", micro_batches=2, has_all_reduce=False, clock_spread_us=1e6
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_predicted_closely(name):
    job = replace(PIPELINES[name], layers=1)
    report = load_job(run_pipeline(job), step_ms=steady_step_ms(job))
    assert "collectives-unmatched" not in codes(report.to_dict())
    for part in ("attention", "matmul"):
        true_ms = steady_step_ms(replace(job, **{f"{part}_us": getattr(job, f"{part}_us") / 2}))
        prediction = report.what_if(f"{part}=2")
        assert prediction.step_ms == pytest.approx(true_ms, rel=0.01)
        assert prediction.step_high_ms - prediction.step_low_ms < 0.15 * true_ms


def test_a_kernel_of_several_messages_is_split_into_transfer_and_waiting():
    papers = run_pipeline(Pipeline(schedule="1f1b", micro_batches=2, transfer_us=200, has_all_reduce=False))
    calls = sum(event["name"] == SEND_RECEIVE for paper in papers for event in paper.events) / len(papers) / 3
    assert load_job(papers).to_dict()["communication"]["transfer_ms"] == pytest.approx(0.2 * calls, rel=0.01)


def test_stages_of_different_runs_are_not_paired():
    job = Pipeline(schedule="1f1b", micro_batches=2, has_all_reduce=False)
    papers = run_pipeline(job)[:2] + run_pipeline(replace(job, matmul_us=2300))[2:]
    assert "collectives-unmatched" in codes(load_job(papers).to_dict())
