"""Predictions for a whole job, held against running the job again with the change made."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper import Paper, codes
from paper_jobs import Meet, Work, data_parallel, late, load_job, pipeline, ring, run_job, step_ms

from traceattn.replay import plan
from traceattn.replay.edits import Pieces
from traceattn.replay.joint.edits import Carrier, pieces_at
from traceattn.replay.joint.no_straggler import median_of_others


@pytest.mark.parametrize("fields", [True, False])
def test_faster_attention_also_shrinks_a_pipelines_bubble(fields):
    report = load_job(run_job(pipeline(4), 4, fields=fields))
    true_ms = step_ms(run_job(pipeline(4, attention_us=1000), 4))
    assert report.what_if(attention=2).step_ms == pytest.approx(true_ms, rel=0.002)


def test_one_rank_of_a_pipeline_gets_a_range_that_holds_the_truth():
    prediction = load_job(run_job(pipeline(4), 4)[1:2]).what_if(attention=2)
    true_ms = step_ms(run_job(pipeline(4, attention_us=1000), 4))
    assert prediction.step_low_ms < true_ms < 0.95 * prediction.step_ms


@pytest.mark.parametrize(
    ("ranks", "uneven", "even"),
    [
        (4, data_parallel(4, late(2)), data_parallel(4)),
        (2, data_parallel(2, late(0, "data")), data_parallel(2)),
        (3, data_parallel(3, late(1, "attention")), data_parallel(3)),
        (3, data_parallel(3, lambda rank, step: late(step)(rank, step)), data_parallel(3)),
        (4, pipeline(4, slow_stage_us=2000), pipeline(4)),
        (5, ring(3000), ring(0)),
    ],
)
def test_no_straggler_predicts_the_even_job(ranks, uneven, even):
    prediction = load_job(run_job(uneven, ranks)).what_if("no-straggler")
    assert prediction.step_ms == pytest.approx(step_ms(run_job(even, ranks)), rel=0.01)


def test_a_faster_link_speeds_the_transfer_and_not_the_waiting():
    report = load_job(run_job(data_parallel(2, lambda rank, step: late(step % 2)(rank, step)), 2, steps=4))
    assert report.to_dict()["step_ms"]["traced"] - report.what_if(communication=2).step_ms == pytest.approx(
        0.5, abs=0.01
    )


def test_the_verdict_names_what_sets_the_pace():
    def program(rank, step):
        loading = [Work("data", 20_000 if rank == 5 else 100)]
        return [Work("attention", 2000), *loading, Work("matmul", 1000), Meet("allreduce", tuple(range(64)), 100)]

    papers = run_job(program, 64)
    report = load_job(papers, step_ms=step_ms(papers))
    assert "because rank 5's loader sets the pace" in report.to_dict()["verdict"]
    assert report.what_if(attention=2).gain == pytest.approx(0, abs=0.001)
    assert len(str(report).splitlines()) <= 30


def test_ranks_that_planned_different_numbers_of_steps_are_replayed_on_those_they_share(monkeypatch):
    monkeypatch.setattr(plan, "MAX_LAUNCHES", 80)
    report = load_job(run_job(pipeline(3), 3, steps=5))
    true_ms = step_ms(run_job(pipeline(3, attention_us=1000), 3))
    assert report.what_if(attention=2).step_ms == pytest.approx(true_ms, rel=0.002)


def test_a_small_send_does_not_wait_for_its_receiver():
    """Both ranks send before they receive, which would deadlock if sends waited."""
    papers = run_job(lambda rank, step: [Work("attention", 2000), *[Meet("send", (0, 1), 10, 8)] * 2], 2)
    for rank, paper in enumerate(papers):
        calls = [event["args"] for event in paper.events if event["name"].startswith("nccl")]
        for send, receive in zip(calls[::2], calls[1::2], strict=True):
            send["Dst Rank"] = 1 - rank
            receive |= {"Collective name": "recv", "Src Rank": 1 - rank}
    assert load_job(papers).what_if("no-straggler").gain == pytest.approx(0, abs=0.001)


def gloo_rank(rank, sleep_us):
    """On the CPU: a sleep, 10 ms of attention, and an all-reduce with a transfer of 2 ms. The longest sleep is 8 ms."""
    paper = Paper(process=100 + rank, distributedInfo={"rank": rank, "world_size": 3})
    for start in (0, 20_100, 40_200):
        ready = start + sleep_us + 10_000
        paper.step(start, 20_100).op(
            "aten::scaled_dot_product_attention", start + sleep_us, 10_000, *[[2, 4, 8, 8]] * 3
        )
        paper.span("user_annotation", "gloo:all_reduce", ready, start + 20_000 - ready, thread=9)
        paper.op("aten::add_", start + 20_000, 100)
    return paper


def test_gloo_ranks_on_the_cpu_are_replayed_together():
    report = load_job([gloo_rank(0, 0), gloo_rank(1, 8000), gloo_rank(2, 0)])
    assert report.to_dict()["straggler"] == 1
    assert report.what_if("no-straggler").step_ms == pytest.approx(12.1)
    assert report.what_if(attention=2).step_ms == pytest.approx(15.1)
    assert report.what_if(communication=2).step_ms == pytest.approx(19.1)


def test_a_fix_reaches_the_like_work_of_other_ranks():
    # Rows: op, kernel and shapes; op and kernel; op.
    focus = np.array([[1, 1, 2, 3], [10, 10, 10, 30], [100, 100, 100, 300]])
    other = np.array([[1, 9, 8, 7], [10, 10, 80, 70], [100, 100, 300, 700]])
    carrier = Carrier(focus, np.array([1000, 3000, 1000, 1000]))
    edit = Pieces(np.array([0.1, 0.5, 0.8, 0.2]), np.ones(4), np.ones(4), np.array([False, False, False, True]))
    carried = pieces_at(carrier.widen(edit), carrier.sources_of(other))
    assert carried.device_share.tolist() == pytest.approx([0.4, 0.8, 0.2, 1])
    assert carried.drops_sync.tolist() == [False, False, True, False]
    assert pieces_at(carrier.widen(edit), carrier.sources_of(focus)).device_share.tolist() == [0.1, 0.5, 0.8, 0.2]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=7))
def test_the_median_of_the_others(values):
    expected = [np.median(np.delete(values, index)) for index in range(len(values))]
    assert median_of_others(np.array(values, float)).tolist() == expected


WORK = st.builds(Work, st.sampled_from(["attention", "matmul", "data", "sleep"]), st.integers(5, 5000))
STRETCHES = st.lists(st.lists(WORK, min_size=1, max_size=3), min_size=1, max_size=3)
SCENARIOS = ["attention=2", "matmul=inf", "communication=3", "no-sync", "no-data-wait", "graphs"]


def with_collectives(stretches, ranks):
    meet = Meet("allreduce", tuple(range(ranks)), 300)
    return [Work("attention", 100), *(entry for stretch in stretches for entry in (*stretch, meet))]


@settings(max_examples=12)
@given(STRETCHES, st.integers(2, 4), st.sampled_from([None, 0.9]))
def test_a_job_of_identical_ranks_predicts_what_one_rank_does(stretches, ranks, true_share):
    papers = run_job(lambda rank, step: with_collectives(stretches, ranks), ranks)
    options = {"step_ms": true_share and true_share * step_ms(papers)}
    job, alone = load_job(papers, **options), load_job(papers[:1], **options)
    for scenario in SCENARIOS:
        assert job.what_if(scenario).step_ms == pytest.approx(alone.what_if(scenario).step_ms, rel=1e-6)
    assert job.what_if("no-straggler").gain == pytest.approx(0, abs=1e-9)


@settings(max_examples=10)
@given(st.data(), st.integers(2, 4), st.booleans(), st.booleans())
def test_the_order_of_ranks_and_their_clocks_change_nothing(data, ranks, fields, is_pipeline):
    extra = data.draw(st.lists(WORK, min_size=ranks, max_size=ranks))
    base = pipeline(ranks) if is_pipeline else data_parallel(ranks)
    offsets_us = data.draw(st.lists(st.integers(-(10**9), 10**9), min_size=ranks, max_size=ranks))

    def program(rank, step):
        return [extra[rank], *base(rank, step)]

    def figures(papers):
        return load_job(papers, what_if=["no-straggler", "communication=2"]).to_dict() | {"source": ""}

    shifted = run_job(program, ranks, fields=fields, offsets_us=offsets_us)
    expected = figures(run_job(program, ranks, fields=fields))
    assert expected["what_if"][0]["step_ms"] is not None
    assert figures(data.draw(st.permutations(shifted))) == expected


@settings(max_examples=8)
@given(st.lists(WORK, min_size=3, max_size=3), st.permutations(range(3)))
def test_it_does_not_matter_which_rank_does_which_work(extra, order):
    def predicted_ms(works):
        report = load_job(run_job(data_parallel(3, lambda rank, step: [works[rank]]), 3))
        return [report.what_if(scenario).step_ms for scenario in (*SCENARIOS, "no-straggler")]

    assert predicted_ms([extra[rank] for rank in order]) == pytest.approx(predicted_ms(extra), rel=0.01)


def sharing_a_gpu(attention_us):
    """Two collectives take 10 ms together, but each rank is quick in one of them, so the shortest add up to 2 ms."""

    def program(rank, step):
        return [Work("attention", attention_us[rank]), Work("matmul", 3000), *[Meet("allreduce", (0, 1), 5000)] * 2]

    papers = run_job(program, 2, ids=True)
    for paper, shift_us in zip(papers, (4000, -4000), strict=True):
        calls = [event for event in paper.events if event["name"].startswith("nccl")]
        for first, second in zip(calls[::2], calls[1::2], strict=True):
            first["dur"] += shift_us
            second |= {"ts": second["ts"] + shift_us, "dur": second["dur"] - shift_us}
    return papers


def test_only_the_time_that_the_replay_lacks_widens_a_range():
    papers = sharing_a_gpu((1000, 21_000))
    report = load_job(papers, step_ms=step_ms(papers))
    assert "job-replay-off" in codes(report.to_dict())
    prediction = report.what_if("no-straggler")
    assert 5 < prediction.step_low_ms < step_ms(sharing_a_gpu((1000, 1000))) < prediction.step_high_ms < 17


def test_uneven_attention_is_met_by_balancing_the_lengths_before_sending_less():
    advice = [finding for finding in load_job(sharing_a_gpu((1000, 9000))).findings if finding.kind == "advice"]
    assert advice[0].title.startswith("Balance the sequence lengths")
