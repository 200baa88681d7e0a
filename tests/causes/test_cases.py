"""Holds every registered cause to its cases in cause_cases.py."""

import functools

import pytest
from cause_cases import CASES
from paper_scripts import patch_of, split_diff
from paper_steps import Step, saved_us

from traceattn.causes.cause import Absent
from traceattn.causes.patches import UnpatchableError
from traceattn.causes.registry import CAUSES, FIXES


def report_of(build):
    built = build()
    return built.load() if isinstance(built, Step) else built


@functools.cache
def firing(name):
    return report_of(CASES[name].fires)


def findings_of(name, report):
    cause = CAUSES[name]
    if cause.is_fix:
        return [one for one in report.findings if one.fix == name]
    return [one for one in report.findings if one.scenario == cause.scenario.text]


def test_every_cause_has_cases_and_every_fix_a_script_or_a_refusal():
    assert set(CASES) == set(CAUSES)
    assert {name for name, case in CASES.items() if case.script or case.refusal is not None} == set(FIXES)


def test_relations_name_causes():
    related = {name for one in CAUSES.values() for name in (*one.after, *one.excludes, *one.explains, *one.opened_by)}
    assert related <= set(CAUSES)


@pytest.mark.parametrize("name", CASES)
def test_it_fires(name):
    (finding,), cause = findings_of(name, firing(name)), CAUSES[name]
    assert finding.kind == ("note" if cause.saves_only_memory else "advice")
    assert CASES[name].says in f"{finding.title}\n{finding.text}"
    assert finding.code == cause.code
    assert len(finding.title) <= 85


@pytest.mark.parametrize("name", CASES)
def test_it_is_quiet_on_a_near_miss(name):
    assert findings_of(name, report_of(CASES[name].quiet)) == []


@pytest.mark.parametrize("name", CASES)
def test_switched_off_it_fails_its_case(name, monkeypatch):
    monkeypatch.setattr(CAUSES[name], "detect", lambda _: Absent("it is switched off"))
    assert findings_of(name, report_of(CASES[name].fires)) == []


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.saves_us])
def test_it_saves_what_was_worked_out(name):
    assert saved_us(firing(name), name) == pytest.approx(CASES[name].saves_us, rel=0.02)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.script])
def test_its_patch(name, tmp_path):
    before, after, calls = split_diff(CASES[name].script)
    patched, risk = patch_of(name, firing(name), tmp_path, before, calls)
    assert patched == after
    assert (risk is None) == CASES[name].is_safe


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.refusal is not None])
def test_without_a_patch_it_says_what_to_edit(name, tmp_path):
    with pytest.raises(UnpatchableError, match=CASES[name].refusal or None):
        patch_of(name, firing(name), tmp_path, "import torch\n", [])
