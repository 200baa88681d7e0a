import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import cudnn, dense, matmul, pointwise, steady

import traceattn
from traceattn import TraceError
from traceattn.api.comparison import Variants


def variant(*calls):
    """With 8 ms of matmuls, and a true step as long as its work."""
    return steady(*calls, matmul(8000)).load(step_ms=8 + sum(call[3] for call in calls) / 1000)


@pytest.fixture(scope="module")
def backends():
    attention = {"flash": dense(2000), "slow": dense(4000), "cudnn": cudnn(1000), "default": cudnn(1020)}
    return {name: variant(call) for name, call in attention.items()}


def test_runs_are_ranked_with_a_reason_each_and_ties_marked(backends):
    ranking = traceattn.compare(backends)
    rows = [(run["source"], run["place"], run["tied"], run["reason"]) for run in ranking.to_dict()["runs"]]
    assert rows == [
        ("cudnn", 1, True, "small-share"),
        ("default", 1, True, "small-share"),
        ("flash", 3, False, None),
        ("slow", 4, False, "attention-slower"),
    ]
    assert ranking.runs.step_change_ms.tolist() == pytest.approx([-1, -0.98, 0, 2])
    assert ranking.verdict.startswith("cudnn and default are fastest, tied within noise at about 9.00 ms: 11% faster")
    assert "1= default" in ranking.render()


def test_the_plot_keeps_the_order_given(backends):
    ranking = traceattn.compare(backends)
    (bars,) = ranking.plot().data
    assert (bars.y, bars.x) == (tuple(backends), pytest.approx((10, 12, 9, 9.02)))
    assert all("1= cudnn" in ranking.render(format) for format in ("markdown", "html"))


def test_other_work_is_listed_but_does_not_win(backends):
    ranking = traceattn.compare(backends | {"tiny": steady(dense(100, batch=1)).load(step_ms=0.1)})
    assert ranking.to_dict()["runs"][0]["place"] is None
    assert ranking.verdict.startswith("cudnn and default")
    assert "Not ranked" in ranking.verdict


def test_true_and_traced_steps_are_never_mixed(backends):
    figures = traceattn.compare(backends | {"traced": steady(dense(2000), matmul(8000)).load()}).to_dict()
    assert (figures["basis"], figures["findings"][0]["code"]) == ("traced", "no-true-step")


def test_saved_reports_show_where_a_series_changed(tmp_path, command):
    extra = {"a1": [], "b2": [], "c3": [pointwise(2000)], "d4": [pointwise(2000)]}
    paths = [variant(dense(2000), *calls).save(tmp_path / f"{commit}.json") for commit, calls in extra.items()]
    done = command("compare", *paths, "--format", "json", "--fail-if-slower", 5, status=1)
    (change,) = json.loads(done.stdout)["changes"]
    assert (change["base"], change["new"], change["step_change_ms"]) == ("b2.json", "c3.json", pytest.approx(2))
    assert "aten::gelu" in change["reason_text"]
    assert "c3.json: the step is 20.0% slower" in done.stderr


def test_the_gate_holds_every_run_against_the_first(backends):
    assert traceattn.compare(backends).fail_if_slower(25).startswith("no run is slower than flash")
    with pytest.raises(TraceError, match="tiny: the gate cannot be judged"):
        traceattn.compare(backends | {"tiny": steady(dense(100, batch=1)).load(step_ms=0.1)}).fail_if_slower(25)


def test_the_command_takes_a_time_for_each_run(tmp_path, command):
    for folder in "123":
        steady(dense(2000)).save(tmp_path / folder / "trace.json")
    files = [f"{folder}/trace.json" for folder in "123"]
    runs = json.loads(command("compare", "--step-ms", 9, 7, 8, *files, "--format", "json").stdout)["runs"]
    assert [(run["source"], run["step_ms"]) for run in runs] == [(files[1], 7), (files[2], 8), (files[0], 9)]
    assert "one time for each of the 3 runs" in command("compare", *files, "--step-ms", 9, 7, status=2).stderr
    of_folders = command("compare", "--step-ms", 9, 7, "1", "2", "--format", "json")
    assert json.loads(of_folders.stdout)["step_change_ms"] == -2


def test_two_runs_are_still_a_comparison(backends):
    assert isinstance(traceattn.compare(base=backends["flash"], new=backends["cudnn"]), traceattn.Comparison)
    with pytest.raises(TraceError, match="at least two"):
        traceattn.compare(backends["flash"])


def test_variants_display_as_their_ranking_and_stay_a_dict(backends):
    formatters = pytest.importorskip("IPython.core.formatters")
    variants = Variants(backends)
    shown, _ = formatters.DisplayFormatter().format(variants)
    assert shown["text/plain"] == repr(traceattn.compare(backends))
    assert "1= cudnn" in shown["text/html"]
    assert variants == backends
    assert repr(Variants()) == "{}"


def test_a_long_series_fits_the_first_screen(backends):
    reports = list(backends.values())
    assert len(traceattn.compare(*reports * 10).render().splitlines()) <= 30


@given(order=st.permutations(range(4)))
def test_places_do_not_depend_on_the_order_given(backends, order):
    names = [list(backends)[index] for index in order]
    runs = traceattn.compare({name: backends[name] for name in names}).to_dict()["runs"]
    assert {run["source"]: run["place"] for run in runs} == {"cudnn": 1, "default": 1, "flash": 3, "slow": 4}
