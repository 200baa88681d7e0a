import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from paper import ALL_REDUCE, FLASH_FORWARD, GEMM, ORIGIN_US, POINTWISE, Paper, codes, simulate

import traceattn
from traceattn.replay import simulation
from traceattn.replay.costs import Pace
from traceattn.replay.edits import UNCHANGED

kinds = st.sampled_from(["attention", "cudnn", "matmul", "pointwise", "item", "data"])
entries = st.tuples(kinds, st.integers(10, 3000), st.integers(1, 3000))
programs = st.lists(entries, max_size=12).map(lambda rest: [("attention", 20, 100), *rest])
true_steps_ms = st.none() | st.floats(0.05, 50)
speedups = st.floats(0.2, 50)


@st.composite
def tangles(draw):
    """Work on several streams that overlaps at will, and may start before its launch."""
    paper = Paper().step(0, 1000).step(1000, 1000)
    work = st.tuples(
        st.sampled_from([GEMM, POINTWISE, FLASH_FORWARD, ALL_REDUCE, "Memcpy HtoD (Pageable -> Device)"]),
        *(st.integers(0, 1990), st.integers(-20, 900), st.integers(0, 700), st.integers(7, 9)),
    )
    for name, at, delay, duration, stream in draw(st.lists(work, min_size=1, max_size=20)):
        paper.launch(name, at, at + delay, duration, stream=stream)
    for at in draw(st.lists(st.integers(0, 1900), max_size=2)):
        paper.call("cudaStreamSynchronize", at, 90)
    return paper


@st.composite
def held_up(draw):
    """Steps whose closing sync goes on long after their kernel has ended, so that the GPU shows nothing."""
    paper, kernel_us, gap_us = Paper(), draw(st.integers(100, 9000)), draw(st.integers(0, 9000))
    step_us = kernel_us + gap_us + 100
    for start in range(0, 3 * step_us, step_us):
        paper.step(start, step_us).sdpa(start, start + 10, kernel_us).item(start + 20, start + kernel_us + gap_us + 20)
    return paper


papers = programs.map(simulate) | tangles() | held_up()
removals_of_waiting = st.lists(
    st.sampled_from(["graphs", "no-sync", "no-data-wait", "no-stall", "wait_host=inf", "kernel_gaps=inf"]), min_size=1
).map(",".join)


def kernels_ms(paper):
    """For how long any kernel but a collective runs, over all steps."""
    covered_us = set()
    for event in paper.events:
        if event["cat"] == "kernel" and event["name"] != ALL_REDUCE:
            covered_us.update(range(event["ts"], event["ts"] + event["dur"]))
    return len(covered_us) / 1000


@given(papers, true_steps_ms)
def test_the_parts_add_up(paper, step_ms):
    report = paper.load(step_ms=step_ms)
    figures = report.to_dict()
    budget_ms, times_ms = figures["budget_ms"], figures["step_ms"]
    assert min(budget_ms.values()) >= 0
    assert sum(budget_ms.values()) == pytest.approx(times_ms["traced"], abs=1e-9)
    assert report.steps[[f"{part}_ms" for part in budget_ms]].sum(axis=1).tolist() == pytest.approx(
        report.steps.traced_ms.tolist(), abs=1e-9
    )
    if times_ms["true"]:
        assert min(figures["true_budget_ms"].values()) >= 0
        assert sum(figures["true_budget_ms"].values()) == pytest.approx(max(step_ms, times_ms["device_busy"]), abs=0.03)


@given(programs)
def test_an_unchanged_replay_gives_the_step_back(program):
    # The closing sync makes every traced step the steady one.
    study = simulate([*program, ("item", 10, 0)]).load()._study
    assert simulation.simulate(pickle.loads(pickle.dumps(study.plan)), UNCHANGED, Pace()) == pytest.approx(
        study.traced.ms, rel=0.01, abs=0.002
    )


@given(papers, true_steps_ms, st.sampled_from(["attention", "matmul", "wait_host", "wait_data"]), speedups, speedups)
def test_a_faster_part_never_predicts_a_slower_step(paper, step_ms, part, first, second):
    report = paper.load(step_ms=step_ms)
    slower, faster = (report.what_if(**{part: speedup}).step_ms for speedup in sorted((first, second)))
    assume(slower is not None)  # A step time far from the trace's gets no prediction.
    assert faster <= slower * (1 + 1e-9)


@given(papers, true_steps_ms, st.sampled_from(["graphs", "no-sync", "no-data-wait", "fused=2"]))
def test_removing_a_cost_never_predicts_a_slower_step(paper, step_ms, scenario):
    gain = paper.load(step_ms=step_ms).what_if(scenario).gain
    assume(gain is not None)
    assert gain >= -1e-9


@given(papers, st.none() | st.floats(1, 2), removals_of_waiting)
def test_no_removal_of_waiting_goes_below_the_gpus_work(paper, times_busy, scenario):
    traced = paper.figures()
    busy_ms = traced["step_ms"]["device_busy"]
    assume(busy_ms and "uncounted-work" not in codes(traced))
    prediction = paper.load(step_ms=times_busy and times_busy * busy_ms).what_if(scenario)
    assume(prediction.step_ms is not None)
    assert prediction.step_low_ms >= kernels_ms(paper) / traced["steps"] * (1 - 1e-9)


@given(papers, true_steps_ms, removals_of_waiting)
def test_every_gain_lies_in_its_own_range(paper, step_ms, scenario):
    figures = paper.figures(step_ms=step_ms, what_if=[scenario, "compile", "matmul=0.5"])
    predictions = {one["scenario"]: one for one in figures["what_if"] if one["gain"] is not None}
    for one in predictions.values():
        assert one["gain_low"] <= one["gain"] <= one["gain_high"]
        assert one["step_ms"] is None or one["step_low_ms"] <= one["step_ms"] <= one["step_high_ms"]
    for finding in figures["findings"]:
        if finding["gain"] is not None and (one := predictions.get(finding["scenario"])):
            assert one["gain_low"] <= finding["gain"] <= one["gain_high"]


@given(papers, true_steps_ms, st.integers(-5000, 5000) | st.integers(-(10**13), 0))
def test_a_clock_that_starts_elsewhere_changes_nothing(paper, step_ms, origin_us):
    expected = paper.figures(step_ms=step_ms, what_if="no-sync")
    for event in paper.events:
        event["ts"] += origin_us - ORIGIN_US
    # A record whose start and end are both zero is one that CUPTI never completed.
    assume(all(event["ts"] or event["dur"] for event in paper.events))
    assert paper.figures(step_ms=step_ms, what_if="no-sync") | {"source": ""} == expected | {"source": ""}


@given(papers, papers, true_steps_ms, true_steps_ms)
def test_swapping_two_runs_negates_every_change(first, second, first_ms, second_ms):
    reports = first.load(step_ms=first_ms), second.load(step_ms=second_ms)
    there, back = traceattn.compare(*reports).to_dict(), traceattn.compare(*reversed(reports)).to_dict()
    assert sum(there["change_ms"].values()) == pytest.approx(there["step_change_ms"], abs=1e-9)
    assert there["step_change_ms"] == -back["step_change_ms"]
    assert there["change_ms"] == {part: -change_ms for part, change_ms in back["change_ms"].items()}
    assert {(op["op"], op["shape"], op["change_ms"]) for op in there["ops"]} == {
        (op["op"], op["shape"], -op["change_ms"]) for op in back["ops"]
    }


@given(papers, st.randoms(use_true_random=True))
def test_the_order_of_events_does_not_matter(paper, random):
    expected = paper.figures()["budget_ms"]
    random.shuffle(paper.events)
    assert paper.figures()["budget_ms"] == expected
