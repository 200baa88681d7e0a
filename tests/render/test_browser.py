"""The page's tables and charts on a desktop, on a phone and on paper."""

import base64
import itertools
import re
import shutil
import subprocess

import pytest
from paper import Paper

import traceattn

# The shares of a picture's pixels that are opaque, white and dark.
PIXEL_SHARES = """async (url) => {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
  canvas.drawImage(image, 0, 0);
  const { data } = canvas.getImageData(0, 0, image.width, image.height);
  const shares = { opaque: 0, white: 0, dark: 0 };
  for (let at = 0; at < data.length; at += 4) {
    const light = data[at] + data[at + 1] + data[at + 2];
    shares.opaque += data[at + 3] == 255;
    shares.white += light == 765;
    shares.dark += light < 150;
  }
  return Object.fromEntries(Object.entries(shares).map(([kind, pixels]) => [kind, (4 * pixels) / data.length]));
}"""


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(one => one.getBoundingClientRect().toJSON())")


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True, include_hidden=True))


class TestSearch:
    def found(self, page, text, title):
        page.fill("#search", text)
        return [row.split() for row in section(page, title).locator("tbody tr:visible").all_inner_texts()]

    def test_it_finds_the_smallest_kernel_and_op(self, page):
        assert [row[0] for row in self.found(page, "KERNEL_rare", "All kernels")] == ["kernel_rare_x"]
        assert [row[0] for row in self.found(page, "op_rare", "Smaller ops outside attention")] == ["my::op_rare"]

    def test_it_finds_the_kernel_named_at_the_top_by_either_name(self, page):
        short = section(page, "Attention").locator("summary").inner_text()
        for name in (short, "Flash_fwd_kernel_traits<64, 128"):
            assert [row[0] for row in self.found(page, name, "All kernels")] == [short]
        row = section(page, "All kernels").locator("tbody tr:visible")
        row.locator("summary").click()
        assert "Flash_fwd_kernel_traits<64" in row.inner_text()

    def test_ops_are_summed_by_name(self, page):
        # 75 calls of 6.4 µs, in three shapes.
        assert self.found(page, "my::op_17", "All ops by name") == [["my::op_17", "other", "75", "0.48", "ms"]]

    def test_it_says_when_nothing_matches(self, page):
        page.fill("#search", "no_such_kernel")
        assert page.inner_text("#found") == "Nothing matches “no_such_kernel”."
        assert page.locator("#results > :visible").count() == 0

    def test_it_reads_titles_and_headings(self, page):
        for text, title in (("peak memory", "Memory"), ("host blocked", "Launches and waits"), ("budget", "Budget")):
            page.fill("#search", text)
            assert page.locator("h3:visible").first.inner_text() == title
        assert page.locator("figcaption:visible").all_inner_texts() == ["Budget per step"]
        assert [row[0] for row in self.found(page, "sync", "Launches and waits")][-1] == ".item()"

    def test_a_heading_does_not_drown_the_rows_that_match(self, page):
        assert len(self.found(page, "attention", "All kernels")) == 1

    def test_print_says_that_the_page_is_filtered(self, page):
        page.fill("#search", "kernel_rare")
        assert not page.is_visible("#filtered")
        page.emulate_media(media="print")
        assert "filtered: it shows only what matches the search “kernel_rare”" in page.inner_text("main")
        page.emulate_media(media="screen")
        page.fill("#search", "")
        assert page.get_attribute("#filtered", "hidden") is not None

    def test_a_long_table_unfolds(self, page):
        assert len(self.found(page, "", "All kernels")) == 12
        assert page.inner_text("#found") == ""
        section(page, "All kernels").get_by_text("Show all 47 rows").click()
        assert len(self.found(page, "", "All kernels")) == 47


class TestDarkDesktop:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, opened, loaded):
        with opened(loaded("vit_b512_flash"), scheme="dark") as page:
            yield page

    def test_it_draws_every_figure(self, page, loaded):
        assert page.inner_text(".verdict") == loaded("vit_b512_flash").verdict
        assert page.locator(".js-plotly-plot").count() == page.locator("figure").count() >= 6
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"

    def test_tables_sort(self, page):
        budget = section(page, "Budget")
        budget.get_by_text("no profiler").click()
        assert budget.locator("td").first.inner_text() == "matmul"

    def test_no_chart_offers_to_upload_itself(self, page):
        titles = page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)")
        assert "Save as PNG" in titles
        assert not any("share" in title.lower() for title in titles)
        assert page.eval_on_selector_all(".plot", "all => all.every(plot => !plot._context.showSendToCloud)")

    def test_our_backticks_show_as_code(self, page):
        assert "`" not in page.inner_text("main")
        assert any(code.startswith("traceattn ") for code in page.locator("code").all_inner_texts())

    def test_a_saved_picture_is_dark_on_white(self, page):
        page.locator(".plot").first.hover()
        with page.expect_download() as saving:
            page.locator("[data-title='Save as PNG']").first.click()
        content = base64.b64encode(saving.value.path().read_bytes()).decode()
        shares = page.evaluate(PIXEL_SHARES, f"data:image/png;base64,{content}")
        assert shares["opaque"] == 1
        assert shares["white"] > 0.3
        assert shares["dark"] > 0.001  # no bar is dark, so this is the text

    @pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
    def test_in_print_no_chart_splits_and_no_column_is_lost(self, page, tmp_path):
        page.pdf(path=tmp_path / "page.pdf", format="A4")
        sheets = subprocess.check_output(["pdftotext", "-layout", tmp_path / "page.pdf", "-"], text=True).split("\f")
        for figure in page.locator("figure").all():
            title, axis = figure.locator("figcaption").inner_text(), figure.locator(".xtitle").text_content()
            assert any(axis in sheet.partition(title)[2] for sheet in sheets), title
        assert "aten::gelu_backward" in "".join(sheets).partition("All kernels")[2]  # from its last column


def test_on_paper_long_names_push_no_column_out(opened):
    name = "long" * 100
    paper = Paper().step(0, 200).sdpa(0, 10, 40, kernel=name).op(name, 100, 10, [10**6] * 12).launch(name, 104, 110, 50)
    with opened(paper.load(), width=700) as page:
        page.emulate_media(media="print")
        assert max(box["right"] for box in boxes(page, "td")) <= 700


class TestPhone:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, opened, loaded):
        with opened(loaded("eager_gpt"), width=390, is_phone=True) as page:
            yield page

    def test_no_toolbar_covers_a_title(self, page):
        titles, toolbars = boxes(page, "figcaption"), boxes(page, ".modebar")
        assert all(title["height"] for title in titles)
        assert all(title["bottom"] <= toolbar["top"] for title, toolbar in zip(titles, toolbars, strict=True))

    def test_every_chart_has_most_of_the_width(self, page):
        areas = boxes(page, ".nsewdrag")
        assert len(areas) >= 7
        assert min(area["width"] for area in areas) > 240
        assert min(area["height"] for area in areas) > 100

    def test_every_column_is_on_the_screen(self, page):
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert max(box["right"] for box in boxes(page, "td")) <= 390

    @pytest.mark.parametrize("across", [0.02, 0.5, 0.98])
    def test_a_tapped_bars_details_are_on_the_screen(self, page, across):
        page.eval_on_selector(".timeline .plot", "plot => plot.scrollIntoView()")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        area, lane = boxes(page, ".timeline .nsewdrag")[0], boxes(page, ".timeline .ytick text")[1]
        page.touchscreen.tap(area["x"] + across * area["width"], lane["y"] + lane["height"] / 2)
        page.wait_for_selector("#tapped")
        (box,) = boxes(page, "#tapped")
        assert (box["left"], box["right"], box["bottom"]) == (0, 390, 800)
        assert len(page.inner_text("#tapped").splitlines()) >= 2
        assert page.locator(".timeline .hovertext:visible").count() == 0
        page.wait_for_timeout(300)  # for the page's own answer to the tap, which follows plotly's
        page.evaluate("scrollBy(0, -50)")
        page.wait_for_selector("#tapped", state="hidden")

    def test_code_has_the_whole_width(self, page):
        blocks = boxes(page, ".code pre")
        assert len(blocks) >= 3
        assert min(block["width"] for block in blocks) > 340

    def test_each_block_of_code_and_the_try_command_can_be_copied(self, page):
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        assert page.locator(".copy").count() == page.locator("pre").count()
        block = page.locator(".code", has_text="traceattn try")
        block.get_by_text("Copy").click()
        block.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == block.locator("code").inner_text()

    def test_the_search_scrolls_to_its_first_match_and_the_contents_lead_out_of_it(self, page):
        def is_just_below_the_search(title):
            heading = page.get_by_role("heading", name=title, exact=True).bounding_box()
            return 0 <= heading["y"] - boxes(page, "#finder")[0]["bottom"] < 60

        page.fill("#search", "peak memory")
        assert is_just_below_the_search("Memory")
        page.click("#contents summary")
        page.get_by_role("link", name="Efficiency").click()
        assert page.input_value("#search") == ""
        assert is_just_below_the_search("Efficiency")
        assert not page.is_visible("#contents nav")

    def test_a_sorted_or_searched_tree_shows_paths(self, page):
        tree = section(page, "Modules").locator("table").last

        def names():
            return tree.locator("tbody tr:visible td:first-child").all_inner_texts()

        assert any(name.startswith("· · ") for name in names())
        page.fill("#search", "linear")
        assert names()
        assert not any("·" in name for name in names())
        page.fill("#search", "")
        tree.get_by_text("backward").first.click()
        assert not any("·" in name for name in names())
        assert any(name.startswith("Block_*.") for name in names())

    def test_a_label_is_never_cut_inside_an_entity(self, page):
        cut = page.evaluate("[...Array(12).keys()].map(length => shortened('&#36;a&lt;'.repeat(9), length + 5))")
        assert all(re.fullmatch("(&#36;|a|&lt;)+…(&#36;|a|&lt;)+", label) for label in cut)

    def test_a_swipe_on_a_chart_scrolls(self, page):
        page.eval_on_selector(".timeline .nsewdrag", "area => area.scrollIntoView({block: 'center'})")
        before = page.evaluate("scrollY")
        touch = page.context.new_cdp_session(page)
        for kind, y in [("touchStart", 420), *(("touchMove", y) for y in range(390, 200, -30))]:
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        assert page.evaluate("scrollY") > before + 100


class TestComparison:
    LONG_NAME = "my::" + "very_" * 20 + "long"

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, opened):
        def run(attention_us, other_us):
            paper = Paper().step(0, 10 + attention_us + other_us).sdpa(0, 10, attention_us)
            return paper.op(cls.LONG_NAME, 20, 10).launch("mine", 24, 10 + attention_us, other_us).load()

        with opened(traceattn.compare(run(9000, 2000), run(4000, 5000))) as page:
            yield page

    def test_it_draws_its_waterfall(self, page):
        assert "-5.00 ms" in page.text_content(".plot .waterfalllayer")

    def test_on_a_phone_the_waterfalls_figures_can_be_read(self, opened, loaded):
        comparison = traceattn.compare(loaded("vit_b8_math"), loaded("vit_b8_flash"))
        with opened(comparison, width=390, is_phone=True) as phone:
            figures = boxes(phone, ".waterfalllayer text")
        assert len(figures) >= 5
        assert all(box["height"] >= 12 and 0 <= box["left"] < box["right"] <= 390 for box in figures)
        assert all(upper["bottom"] <= lower["top"] for upper, lower in itertools.pairwise(figures))

    def test_gains_and_losses_look_different(self, page):
        def look(part):
            bar = page.locator("tbody tr", has_text=part).locator(".bar div")
            return bar.evaluate("bar => getComputedStyle(bar).background")

        assert look("attention") != look("other kernels")

    def test_the_total_stays_last_when_sorted(self, page):
        table = page.locator("table", has=page.locator("tfoot"))
        total = table.locator("tr").last.inner_text()
        assert "-2.00 ms" in total
        for first in ("other kernels", "attention"):
            table.get_by_text("change").click()
            assert table.locator("td").first.inner_text() == first
            assert table.locator("tr").last.inner_text() == total

    def test_a_cut_name_opens_to_its_full_form(self, page):
        name = page.locator("details", has_text="my::very").first
        assert name.inner_text().endswith("…")
        name.locator("summary").click()
        assert self.LONG_NAME in name.inner_text()
