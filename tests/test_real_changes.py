"""Predictions against what the changes really did.

real_changes/ has recordings that benchmarks/causes.py and benchmarks/sizes.py made on an H100. Its measured.json has
the step and the peak of memory after each change, or null where the GPU ran out of memory.
"""

import functools
import json
import re
import statistics
from pathlib import Path

import pytest

import traceattn

FOLDER = Path(__file__).with_name("real_changes")
MEASURED = json.loads((FOLDER / "measured.json").read_text())
CHANGES = [(name, scenario) for name, changes in MEASURED.items() for scenario in changes]


@functools.cache
def report(name):
    return traceattn.load(FOLDER / f"{name}.json.xz")


@pytest.mark.parametrize(("name", "scenario"), CHANGES)
def test_the_range_holds_the_measured_step_and_the_memory_is_right(name, scenario):
    predicted, real = report(name).what_if(scenario), MEASURED[name][scenario]
    assert predicted.fits is (real is not None)
    if real:
        assert predicted.step_low_ms <= real["step_ms"] <= predicted.step_high_ms
        assert predicted.step_high_ms < 1.4 * predicted.step_low_ms
    if real and "peak_mb" in real:
        assert predicted.peak_memory_mb == pytest.approx(real["peak_mb"], rel=0.03)


def test_the_mean_error_of_the_step():
    errors = [
        abs(report(name).what_if(scenario).step_ms / real["step_ms"] - 1)
        for name, scenario in CHANGES
        if (real := MEASURED[name][scenario])
    ]
    assert statistics.fmean(errors) < 0.04


@pytest.mark.parametrize("name", ["window_2049_of_8192", "gc_without_a_sync"])
def test_the_planted_cause_is_the_first_advice(name):
    assert [report(name).fixes[0].fix] == list(MEASURED[name])


@pytest.mark.parametrize("name", ["encoder", "resnet"])
def test_the_largest_batch_is_near_the_one_that_ran(name):
    ran, failed = sorted(int(scenario[6:]) for scenario in MEASURED[name] if re.fullmatch(r"batch=\d+", scenario))
    assert 0.97 * ran <= report(name)._outlook.largest_batch.size < failed


def test_pinning_may_also_end_the_stall_that_frees_a_workers_batch():
    """The pinned step took 29.7 ms. Of the 18 ms that went, 7 were a stall after the upload."""
    assert report("pageable_batches").what_if("pin-memory").step_low_ms == pytest.approx(29.7, rel=0.05)
