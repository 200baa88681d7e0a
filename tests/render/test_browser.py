import shutil

import pytest
from paper import Paper

import traceattn

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result, and afterwards checks that the page logged nothing, fetched nothing and raised no dialog."""
    incidents = []

    def open_page(result, **options):
        url = result.save(tmp_path / "page.html").as_uri()
        page = browser.new_page(offline=True, **options)
        page.on("console", lambda message: message.type == "error" and incidents.append(message.text))
        page.on("pageerror", lambda error: incidents.append(error))
        page.on("request", lambda request: request.url != url and incidents.append(request.url))
        page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        page.wait_for_selector(".plot svg")
        return page

    yield open_page
    assert incidents == []


@pytest.mark.parametrize(("scheme", "width", "background"), [("light", 1100, "255, 255"), ("dark", 380, "20, 23")])
def test_a_report_draws_and_fits_the_window(show, loaded, scheme, width, background):
    report = loaded("vit_b512_flash")
    page = show(report, color_scheme=scheme, viewport={"width": width, "height": 800})
    assert page.inner_text(".verdict") == report.verdict
    assert page.locator(".js-plotly-plot").count() == 5
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert background in page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_tables_sort_search_and_show_full_names(show, loaded):
    page = show(loaded("vit_b512_flash"))
    budget = page.locator("table").first
    budget.get_by_text("no profiler").click()
    assert budget.locator("td").first.inner_text() == "matmul"
    page.fill("#search", "Flash_bwd_kernel_traits")
    rows = page.locator("#details tbody tr:visible")
    assert all("flash_bwd" in text for text in rows.all_inner_texts())
    rows.first.locator("summary").click()
    assert "Flash_bwd_kernel_traits<64" in rows.first.inner_text()


def test_a_comparison_draws_its_waterfall(show, loaded):
    page = show(traceattn.compare(loaded("vit_b512_flash"), loaded("vit_b512_cudnn")))
    assert "-3.98 ms" in page.text_content(".plot .waterfalllayer")


def test_markup_in_names_stays_text(show):
    name = "</script><img src=x onerror=alert(1)><a href='x'>link</a>"
    page = show(Paper().step(0, 100).sdpa(0, 10, 90, kernel=name).load())
    page.evaluate("Plotly.Fx.hover(document.querySelectorAll('.plot')[1], [{curveNumber: 1, pointNumber: 0}])")
    assert "</script>" in page.text_content(".hovertext")
    assert page.locator("main img, main a[href='x'], .hovertext a").count() == 0
    assert name in page.text_content("main code")
