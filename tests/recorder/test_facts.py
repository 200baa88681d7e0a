"""What the recorder learns that no trace holds."""

import gc
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import traceattn
from traceattn.api.report import advisor_of
from traceattn.trace.formats.recording import MaskPattern

torch = pytest.importorskip("torch")

from traceattn.recorder.attribution.full_collections import WARM_STEPS, FullCollections  # noqa: E402
from traceattn.recorder.attribution.script_calls import noting_calls  # noqa: E402
from traceattn.recorder.masks import mask_pattern  # noqa: E402


def positions(length):
    return torch.arange(length)[:, None], torch.arange(length)[None]


@given(st.integers(0, 37), st.integers(0, 39), st.booleans())
def test_a_window_is_recognised_also_as_a_bias(left, right, as_bias):
    q, k = positions(40)
    mask = (q - k <= left) & (k - q <= right)
    mask = torch.zeros(40, 40).masked_fill(~mask, -torch.inf) if as_bias else mask
    assert mask_pattern(mask, 40, 40) == MaskPattern("window", 1, left, right)


def test_blocks_are_counted_and_a_hole_makes_a_pattern_unknown():
    q, k = positions(512)
    mask = (k <= q) & (q - k < 128)
    assert mask_pattern(mask, 512, 512) == MaskPattern("window", 7 / 16, 127, 0)
    mask[300, 290] = False
    assert mask_pattern(mask, 512, 512) == MaskPattern("other", 7 / 16)
    assert mask_pattern(q // 256 == k // 256, 512, 512) == MaskPattern("documents", 0.5)
    assert mask_pattern(torch.randn(512, 512), 512, 512) is None


def test_only_pythons_own_full_collections_in_warm_steps_count():
    collections = FullCollections()
    with collections.watching():
        for step in range(WARM_STEPS + 2):
            collections.is_asked = step == WARM_STEPS + 1
            for generation in (0, 2):
                for phase in ("start", "stop"):
                    gc.callbacks[-1](phase, {"generation": generation})
            collections.count_step()
    (call,) = collections.calls()
    assert (call.values["calls"], call.values["steps"]) == (1, 2)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.06)
        return torch.ones(8)


def with_a_break(x):
    return x + 1 if x.sum() > 0 else x


@pytest.fixture(scope="module")
def report():
    """Of one training that has all these faults."""
    torch.compiler.reset()
    torch._dynamo.utils.graph_break_reasons.clear()
    model, compiled = torch.nn.Linear(8, 8), torch.compile(with_a_break, backend="eager")
    with noting_calls():
        batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=1))

        def step():
            with torch.autograd.set_detect_anomaly(True):
                model(compiled(next(batches))).double().sum().backward()
            gc.collect(0)

        return traceattn.record(step, skip=2, timed=2, warmup=1, active=2)


def noted(report, kind):
    calls = advisor_of(report).study.timeline.trace.header.recording.calls
    return next(call for call in calls if call.kind == kind)


def line_in(function, offset):
    return f"test_facts.py:{function.__code__.co_firstlineno + offset}"


def test_a_workers_slow_line_is_sampled(report):
    assert noted(report, "dataset-line").source == line_in(Slow.__getitem__, 1)


def test_a_graph_break_is_reported_by_its_line(report):
    assert line_in(with_a_break, 1) in next(one.text for one in report.findings if one.code == "graph-breaks")


def test_switches_collections_and_dtypes_show_on_a_cpu(report):
    assert "at test_facts.py:" in next(one.title for one in report.findings if one.fix == "no-anomaly")
    assert len(advisor_of(report).detect("no-gc")[0].traced) == 2
    assert noted(report, "gc").source.startswith("test_facts.py:")
    assert advisor_of(report).detect("no-fp64")[0].time_ms > 0
