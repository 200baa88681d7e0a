"""A report saved as JSON reads back whole, and a damaged one is refused by name."""

import json
import random
from contextlib import suppress

import pytest

import traceattn
from traceattn import TraceError
from traceattn.trace import limits

ODD_VALUES = [0, -1, 1e308, -1e308, 1e-320, 1e-20, 1e11, 2**39, 10**30, 0.5, None, [], {}, "", "x", True]
REMOVED = object()


def places(value, path=()):
    """The path to every value, with only the first two entries of a list."""
    entries = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, one in entries:
        yield (*path, key)
        yield from places(one, (*path, key))


def with_change(saved, path, value):
    key, *rest = path
    copy = saved.copy()
    if rest:
        copy[key] = with_change(saved[key], rest, value)
    elif value is REMOVED:
        del copy[key]
    else:
        copy[key] = value
    return copy


def use(path, whole):
    """All that can be done with a saved report. Only a TraceError may come of it."""
    with suppress(TraceError):
        report = traceattn.load(path)
        report.render(details=True), report.render("json")
        with suppress(TraceError, AssertionError):
            report.require_backend("sdpa-cudnn")
        for comparison in (traceattn.compare(report, whole), traceattn.compare(whole, report)):
            comparison.render(details=True)
            with suppress(TraceError, AssertionError):
                comparison.fail_if_slower(5)
        return True
    return False


@pytest.mark.parametrize("name", ["report_v1_job.json.xz", None])
def test_a_mutated_report_gives_a_result_or_a_trace_error(root, loaded, tmp_path, name):
    saved = (traceattn.load(root / "tests" / "formats" / name) if name else loaded("gpt_mask")).to_dict()
    path, dice = tmp_path / "report.json", random.Random(0)
    path.write_text(json.dumps(saved))
    whole, usable = traceattn.load(path), 0
    for place in dice.sample(list(places(saved)), 100):
        path.write_text(json.dumps(with_change(saved, place, dice.choice([*ODD_VALUES, REMOVED]))))
        usable += use(path, whole)
    assert usable > 15


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("budget_ms", "other"), REMOVED, "a budget lacks other"),
        (("budget_ms",), REMOVED, "missing required field"),
        (("step_ms", "traced"), 1e308, r"step_ms.traced` is out of range"),
        (("step_ms", "traced"), -1, "not positive"),
        (("steps",), 0, "0 steps"),
        (("attention", "calls", 0, "count"), 0, "no calls"),
    ],
)
def test_damage_is_named(loaded, tmp_path, place, value, cause):
    (tmp_path / "r.json").write_text(json.dumps(with_change(loaded("sdpa_default").to_dict(), place, value)))
    with pytest.raises(TraceError, match=rf"r\.json: it is a saved report, but damaged .*{cause}"):
        traceattn.load(tmp_path / "r.json")


def test_a_cut_off_report_is_said_to_be_damaged(loaded, tmp_path):
    (tmp_path / "r.json").write_text(loaded("sdpa_default").render("json")[:-100])
    with pytest.raises(TraceError, match="saved report, but damaged"):
        traceattn.load(tmp_path / "r.json")


def test_a_report_may_be_larger_than_the_text_around_a_traces_events(loaded, tmp_path):
    saved = loaded("sdpa_default").to_dict()
    (tmp_path / "r.json").write_text(json.dumps(saved)[:-1] + " " * (limits.MAX_EVENT_BYTES + (2 << 20)) + "}")
    assert traceattn.load(tmp_path / "r.json").to_dict() == saved


def test_a_reloaded_report_shows_its_what_ifs(sample, tmp_path):
    report = traceattn.load(sample("sdpa_default"), what_if=["matmul=2", "attention=2"])
    path = report.save(tmp_path / "r.json")
    assert "matmul=2" in report.render()
    assert traceattn.load(path).render() == report.render()
    again = traceattn.load(path, what_if="attention=inf").to_dict()
    assert (again["what_if"][0]["scenario"], again["what_ifs_asked"]) == ("attention=inf", 1)
    with pytest.raises(TraceError, match="cannot be worked out anew"):
        traceattn.load(path, what_if="matmul=3")


def test_a_saved_report_is_not_replaced_by_what_was_made_from_it(loaded, tmp_path):
    path = loaded("sdpa_default").save(tmp_path / "r.json")
    before = path.read_bytes()
    for result in (traceattn.load(tmp_path), traceattn.compare(path, tmp_path), traceattn.compare(path, path, path)):
        with pytest.raises(TraceError, match="would be lost"):
            result.save(path, format="text")
    assert path.read_bytes() == before
