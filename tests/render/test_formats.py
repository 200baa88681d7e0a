import html
import json
import re

import pytest
from markdown_it import MarkdownIt
from paper import FLASH_FORWARD, GEMM, Paper

import traceattn
from traceattn.api.report import PLOTS
from traceattn.render.document import Code, Document, Section
from traceattn.render.figures.timeline import MAX_BARS
from traceattn.render.html import to_fragment
from traceattn.render.markdown import to_markdown
from traceattn.render.terminal import to_text

MARKUP = "</script><img src=x onerror=alert(1)>|`[bold]@team #12 \x1b[2J%{x}$a$"


@pytest.fixture(scope="module")
def hostile():
    paper = Paper(deviceProperties=[{"id": 0, "name": MARKUP}]).step(0, 100).sdpa(0, 10, 40, kernel=MARKUP)
    report = paper.op(MARKUP, 20, 10).launch(MARKUP, 22, 50, 50).load()
    return {"report": report, "comparison": traceattn.compare(Paper().step(0, 100).sdpa(0, 10, 40).load(), report)}


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_every_format_shows_the_same_figures(loaded, format):
    report = loaded("vit_b512_flash")
    for result, figures in (
        (report, ["94.9 ms", "98.4 ms", "13.9 ms", "2.91 ms", "83.3"]),
        (traceattn.compare(report, loaded("vit_b512_cudnn")), ["1.40x", "1.04x", "-3.98 ms", "83.3 → 116"]),
    ):
        text = result.render(format, details=True).split("<script>")[0]
        assert [figure for figure in figures if figure not in text] == []


def test_a_notebook_gets_html_without_scripts_and_a_text_fallback(loaded):
    report = loaded("gpt_loader")
    assert report.verdict in report._repr_html_()
    assert "<script" not in report._repr_html_()
    assert repr(report).startswith(report.verdict[:40])


@pytest.mark.parametrize("kind", ["report", "comparison"])
def test_names_stay_text(hostile, kind):
    result = hostile[kind]
    text = result.render(details=True)
    assert "[bold]@team" in text
    assert "\x1b" not in text
    for page in (result._repr_html_(), result.render("html"), MarkdownIt().render(result.render("markdown"))):
        assert "<img src=x" not in page
        assert "&lt;img src=x" in page
    markdown = result.render("markdown")
    assert not re.search(r"@team|#12\b", markdown)
    for table in re.findall(r"(?m)(?:^\|.*\n)+", markdown):
        assert len({line.count("|") for line in table.splitlines()}) == 1


def test_a_patch_is_whole_in_every_format():
    patch = f"--- a/t.py\n+++ b/t.py\n@@ -1,3 +1,3 @@\n \n ```\n-\tx = 1 \n+\tx = '<b>{'y ' * 2000}'\n"
    document = Document("", "Verdict.", "", [], [Section("Patch", [Code(patch)], 0)])
    assert patch in to_text(document, width=40)
    (fence,) = [token for token in MarkdownIt().parse(to_markdown(document)) if token.type == "fence"]
    assert (fence.info, fence.content) == ("diff", patch)
    shown = re.search("(?s)<pre>(.*)</pre>", to_fragment(document))[1]
    assert html.unescape(re.sub("<[^>]+>", "", shown)) == patch
    assert Code("a\x1b[2J\r\nb").lines() == ["a\ufffd[2J", "b"]


def test_names_stay_text_in_figures(hostile):
    labels = json.dumps([trace.customdata for trace in hostile["report"].plot("timeline").data])
    assert "&lt;/script&gt;" in labels
    assert "<" not in labels.replace("<br>", "")


def test_markdown_is_short_for_a_real_trace_and_bounded_for_any(loaded):
    report = loaded("vit_b512_flash").render("markdown").partition("<summary>Reproducer")[0]
    assert len(report.encode()) < 12_000
    paper = Paper().step(0, 9000)
    for number in range(60):
        paper.sdpa(20 * number, 20 * number + 10, 5, (number + 1, 4, 128, 64), kernel=f"{number}{'<' * 5000}")
        paper.op(f"{number}{'&' * 5000}", 20 * number + 10, 6).launch(
            f"{number}|" * 900, 20 * number + 12, 20 * number + 15, 5
        )
    assert len(paper.load().render("markdown")) < 65_536


# These two need several ranks and memory events, and have their tests beside those.
@pytest.mark.parametrize("kind", [kind for kind in PLOTS if kind not in ("waiting", "memory")])
def test_each_figure_has_data(loaded, kind):
    assert all(len(trace.x) for trace in loaded("eager_gpt").plot(kind).data)
    assert loaded("eager_gpt").plot(kind).data


def test_the_timeline_stays_small_and_keeps_its_totals():
    paper = Paper().step(0, 100_000)
    for number in range(20_000):
        paper.launch(GEMM if number % 4 else FLASH_FORWARD, 5 * number, 5 * number + 10, 4)
    traces = paper.load().plot("timeline").data
    assert sum(len(trace.x) for trace in traces) < 4 * MAX_BARS
    assert [sum(trace.x) for trace in traces if trace.name == "attention" and trace.y[0] == "device"] == pytest.approx(
        [20]
    )
