"""What the page and the figures hold, checked without a browser."""

import ast
import base64
import copy
import gzip
import itertools
import json
import re

import plotly.io as pio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import ALL_REDUCE, GEMM, Paper, simulate

import traceattn
from traceattn.render.document import code_spans, kernel_cell
from traceattn.render.figures import timeline
from traceattn.render.sections import catalogue


def timeline_events(page):
    figures = map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', page))
    return next(figure["events"] for figure in figures if "events" in figure)


def test_every_way_to_show_a_figure_turns_sharing_off(crowded, monkeypatch, tmp_path):
    displayed = []
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: displayed.append(bundle))
    monkeypatch.setattr(pio.renderers, "default", "plotly_mimetype")
    monkeypatch.setattr(pio.renderers["plotly_mimetype"], "config", {"scrollZoom": True})
    figure = copy.deepcopy(crowded.plot().update_layout(height=200))
    figure._ipython_display_()
    figure.show()
    figure.show("plotly_mimetype", config={"displaylogo": False})
    configs = [
        bundle["application/vnd.plotly.v1+json"]["config"] for bundle in (*displayed, figure._repr_mimebundle_())
    ]
    assert [(config["showSendToCloud"], config["scrollZoom"]) for config in configs] == [(False, True)] * 4
    assert configs[2]["displaylogo"] is False

    figure.write_html(tmp_path / "figure.html", include_plotlyjs=False)
    for page in (figure._repr_html_(), figure.to_html(include_plotlyjs=False), (tmp_path / "figure.html").read_text()):
        assert '"showSendToCloud": false' in page


def test_no_figure_is_made_with_the_share_button(root):
    sources = {path.name: path.read_text() for path in (root / "traceattn").rglob("*.py")}
    assert [name for name, source in sources.items() if re.search(r"\bFigure\(|make_subplots", source)] == []


def test_a_notebooks_timeline_names_its_events_even_where_it_pools_them(crowded):
    traces = crowded.plot("timeline").data
    assert list(dict.fromkeys(trace.y[0] for trace in traces)) == [
        "host", "device", "attention", "copies", "communication", "waits",
    ]  # fmt: skip
    pooled = next(trace for trace in traces if trace.name == "other kernels")
    assert re.fullmatch(r".* in \d+ events. The longest:<br>kernel_0_x<br>op: my::op_0<br>.*", pooled.customdata[0])
    assert sum(pooled.x) == pytest.approx(2970 * 0.0064 + 0.78, abs=0.01)


def test_a_wait_after_a_sync_names_the_sync():
    report = simulate([("matmul", 10, 500), ("item", 5, 1), ("pointwise", 50, 20), ("matmul", 10, 500)]).load()
    waits = next(trace for trace in report.plot("timeline", step=1).data if trace.name == "waiting after syncs")
    assert f"after: {report.to_dict()['syncs'][0]['name']}" in waits.customdata[0]


def test_a_device_still_busy_with_the_step_before_does_not_look_idle():
    paper = Paper().step(0, 100).launch("first", 10, 20, 480).launch("second", 20, 500.1, 499.9)
    traces = paper.step(100, 100).launch("third", 110, 1000, 500).load().plot("timeline", step=1).data
    earlier = next(trace for trace in traces if trace.name == "work of earlier steps")
    assert (earlier.y, earlier.base, earlier.x) == (("device",), (0,), (0.9,))


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 300)), min_size=1, max_size=60))
def test_pooling_bounds_the_bars_keeps_the_time_and_hides_nothing(gaps_and_lengths_us):
    paper, at = Paper(), 0
    for number, (gap_us, length_us) in enumerate(gaps_and_lengths_us):
        paper.launch(("gemm", "gelu")[number % 2], at, at + gap_us, length_us)
        at += gap_us + length_us
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "MAX_BARS", 12)
        traces = [trace for trace in paper.step(0, at).load().plot("timeline").data if trace.y[0] == "device"]
    assert sum(len(trace.x) for trace in traces) <= 12
    assert sum(sum(trace.x) for trace in traces) == pytest.approx(sum(us for _, us in gaps_and_lengths_us) / 1000)
    bars = sorted(bar for trace in traces for bar in zip(trace.base, trace.x, strict=True))
    assert all(start + length <= later + 1e-9 for (start, length), (later, _) in itertools.pairwise(bars))


def test_a_page_that_would_be_too_large_pools_events_and_says_which_rows_it_lacks(crowded, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_ZOOM_BYTES", 2000)
    monkeypatch.setattr(catalogue, "MAX_TABLE_CHARS", 10_000)
    page = crowded.render("html")
    assert len(timeline_events(page)) <= 2000
    events = json.loads(gzip.decompress(base64.b64decode(timeline_events(page))))
    assert sum(next(lane for lane in events["lanes"] if lane["title"] == "device")["count"]) == 3002
    assert re.search(r"room for the longest \d+ of 47 rows", page)
    assert page.count("room for the longest") == 3


def test_only_the_page_pays_for_the_long_tables(crowded):
    assert "kernel_rare_x" in crowded.render("html")
    for text in (crowded.render(details=True), crowded.render("markdown"), crowded.render("json")):
        assert "kernel_rare_x" not in text


def test_a_report_read_back_from_json_still_makes_a_page(crowded, tmp_path):
    assert "Largest kernels" in traceattn.load(crowded.save(tmp_path / "report.json")).render("html")


def test_the_page_says_what_is_absent_and_how_to_get_it(crowded, loaded):
    page = crowded._repr_html_()
    assert "The trace has no modules or lines. <code>traceattn record</code> stores them" in page
    assert "peak memory is unknown. Use <code>traceattn record --memory</code>" in page
    assert "The trace has no modules" not in loaded("eager_gpt")._repr_html_()


def test_each_row_and_reason_about_attention_names_its_call():
    paper = Paper().step(0, 200).sdpa(0, 10, 40, (2, 4, 128, 64)).sdpa(20, 50, 40, (2, 4, 128, 512))
    blocks = {section.title: section.blocks[0] for section in paper.load()._document().sections}
    for title in ("Host and device per attention call", "Efficiency"):
        assert {row[1].text for row in blocks[title].cells()} == {"2, 4, 128, 64 bf16", "2, 4, 128, 512 bf16"}
    too_large = [text for text in blocks["Why this kernel"].texts if "head dim 512" in text]
    assert [text.partition(" (")[0] for text in too_large] == ["For sdpa-flash on 2, 4, 128, 512 bf16, not sdpa-cudnn"]


@pytest.mark.parametrize("late_step", [0, 4])
def test_a_jobs_timeline_is_of_the_step_in_which_its_straggler_shows(tmp_path, late_step):
    for rank in range(2):
        paper, at = Paper(distributedInfo={"rank": rank, "world_size": 2}), 0
        for step in range(5):
            longest_us = 5000 if step == late_step else 1000
            own_us = longest_us if rank == 1 else 1000
            paper.step(at, longest_us + 120).op("aten::mm", at, 8).launch(GEMM, at + 2, at + 10, own_us)
            paper.launch(ALL_REDUCE, at + 9, at + 10 + own_us, longest_us - own_us + 100)
            at += longest_us + 120
        paper.save(tmp_path / f"rank{rank}.json")
    report = traceattn.load(tmp_path)
    assert timeline.step_to_show(report._summary) == late_step
    assert "means over the ranks" in report._repr_html_()
    assert timeline.step_to_show(traceattn.load(tmp_path / "rank1.json")._summary) == 2


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void cutlass::Kernel2<cutlass_80_gemm_tn_align4>(cutlass_80_gemm_tn_align4::Params)",
            "cutlass_80_gemm_tn_align4",
        ),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::Fwd<1, 2> > >(P)", "flash::Fwd"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
    ],
)
def test_a_short_name_has_no_stray_bracket(name, short):
    assert kernel_cell(name).text == short


def test_backticks_in_a_name_stay_as_they_are():
    assert code_spans("`anonymous namespace'::f<`x`> is slow. Run `traceattn bench`.") == [
        ("`anonymous namespace'::f<`x`> is slow. Run ", False),
        ("traceattn bench", True),
        (".", False),
    ]


def test_all_code_that_our_sentences_quote_is_recognised(root):
    packages = ("causes", "job", "render", "report", "comparison", "attention", "replay")
    quoted = set()
    for path in (path for package in packages for path in (root / "traceattn" / package).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        quoted |= {code for text in texts if path.name != "markdown.py" for code in re.findall(r"`[^`]+`", text)}
    assert "`traceattn record`" in quoted
    assert [code for code in quoted if len(code_spans(code)) == 1] == []
