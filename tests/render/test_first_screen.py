import re

import pytest
from paper import simulate

from traceattn.causes.finding import outcome, predicted_speedup
from traceattn.render.document import Document, Section, sections
from traceattn.render.terminal import to_text
from traceattn.replay.prediction import Prediction

RECORDED = ["gpt2_fp32", "gpt_loader", "gpt_mask", "launch_blocking", "preprocess", "vit_b512_flash", "vit_b8_math"]


def prediction(gain, low, high):
    steps_ms = {"step_ms": 86.0, "step_low_ms": 51.0, "step_high_ms": 96.0}
    return Prediction(scenario="bf16", **steps_ms, gain=gain, gain_low=low, gain_high=high)


def fix_rows(text):
    return [line for line in text[text.index("\nFixes") :].splitlines() if re.match(r"  (\d\.|Together)", line)]


@pytest.mark.parametrize(("high", "said"), [(0.18, "0.77x to 1.18x"), (-0.1, "0.85x")])
def test_a_loss_that_may_be_a_gain_is_a_range(high, said):
    assert predicted_speedup(prediction(-0.15, -0.23, high)) == said


@pytest.mark.parametrize(
    ("gains", "step_is_true", "said"),
    [
        ((0.29, 0.25, 0.33), True, "1.29x as fast"),
        ((1.0, 0.4, 1.2), True, "about 2.0x as fast (1.40x to 2.2x)"),
        ((0.29, 0.25, 0.33), False, "1.25x to 1.33x as fast"),
    ],
)
def test_a_speed_up_is_one_figure_only_where_it_is_well_known(gains, step_is_true, said):
    assert outcome(prediction(*gains), step_is_true=step_is_true) == f"would make the step {said}"


@pytest.mark.parametrize("name", RECORDED)
def test_the_first_screen_is_short_and_its_headline_agrees_with_the_first_row(loaded, name):
    report = loaded(name)
    text, first = report.render("text"), next(one for one in report.findings if one.kind == "advice")
    assert len(text.splitlines()) <= 30
    headline = report.verdict.split(f"{first.title}. That would")[1].split(" as fast")[0]
    rows = fix_rows(text)
    assert re.findall(r"[\d.]+x", headline)[-1] in rows[0]
    assert not first.fix or rows[0].startswith(f"  1. {first.fix}: ")
    assert not any(re.search(r"\d%\s*$|% to ", row) for row in rows)


def test_the_verdict_opens_with_what_gains_most(loaded):
    report = loaded("gpt2_fp32")
    assert report.verdict.startswith(next(one.title for one in report.findings if one.kind == "advice"))
    assert loaded("sdpa_s8192_causal_flash").verdict.startswith("Attention is")


def test_the_first_screen_has_throughput_and_memory(loaded):
    report = loaded("gpt2_fp32")
    figures, context = report.to_dict(), " ".join(report.render("text").split())
    tokens_per_s = float(re.search(r"([\d,]+) tokens/s", context)[1].replace(",", ""))
    assert tokens_per_s == pytest.approx(figures["throughput"]["tokens_per_s"], rel=0.005)
    assert re.search(r"· [\d.]+ GB of [\d.]+ GB ·", context)


def test_the_largest_part_of_the_traced_step_is_never_in_the_rest(monkeypatch):
    monkeypatch.setattr("traceattn.render.report.FIRST_PARTS", 1)
    text = simulate([("attention", 400, 200), ("matmul", 400, 100)] * 20).load(step_ms=8).render("text")
    budget = text[text.index("Budget") : text.index("the rest")]
    assert "waiting for host" in budget and "matmul" not in budget


def test_a_section_whose_short_form_is_empty_leaves_no_heading_on_the_first_screen():
    document = Document("title", "Verdict.", "context", [], sections(Section("Ranks", ["All ranks."], 0, brief=[])))
    assert to_text(document).splitlines() == ["Verdict.", "context"]
    assert "Ranks" in to_text(document, details=True).splitlines()
