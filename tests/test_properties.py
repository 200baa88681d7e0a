import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from paper import ALL_REDUCE, FLASH_FORWARD, GEMM, POINTWISE, Paper, simulate

import traceattn
from traceattn.replay import simulation
from traceattn.replay.costs import Pace
from traceattn.replay.scenarios import Scenario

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


papers = programs.map(simulate) | tangles()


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
    assert simulation.simulate(pickle.loads(pickle.dumps(study.plan)), Scenario(), Pace()) == pytest.approx(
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
