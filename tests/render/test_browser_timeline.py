"""The page's timeline, used with a mouse."""

import pytest
from paper import Paper

PLOT = ".timeline .plot"

# The bars that the browser drew in one lane, in pixels.
BARS_IN_LANE = """(plot, lane) => {
  const label = [...plot.querySelectorAll(".ytick text")].find((text) => text.textContent === lane);
  const { top, bottom } = label.getBoundingClientRect();
  return [...plot.querySelectorAll(".barlayer .point path")]
    .map((path) => ({ ...path.getBoundingClientRect().toJSON(), fill: path.style.fill }))
    .filter((bar) => bar.width && Math.abs(bar.y + bar.height / 2 - (top + bottom) / 2) < 25);
}"""


def bars_in(page, lane):
    page.locator(PLOT).scroll_into_view_if_needed()
    return page.eval_on_selector(PLOT, BARS_IN_LANE, lane)


def shown_ms(page):
    return page.eval_on_selector(PLOT, "plot => plot.layout.xaxis.range")


def wait_until(page, condition):
    """playwright's own way to wait needs `eval`, which the page forbids."""
    for _ in range(200):
        if page.eval_on_selector(PLOT, f"plot => {condition}"):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"never true: {condition}")


def x_of(page, time_ms):
    area, (start_ms, end_ms) = page.locator(f"{PLOT} .nsewdrag").bounding_box(), shown_ms(page)
    return area["x"] + area["width"] * (time_ms - start_ms) / (end_ms - start_ms)


def hover_over(page, bar):
    page.mouse.move(0, 0)
    page.wait_for_selector(".hovertext", state="detached")
    page.mouse.move(bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2)
    page.wait_for_selector(".hovertext")
    return page.locator(".hovertext .line").all_text_contents()


def zoom(page, start_ms, end_ms):
    y = bars_in(page, "device")[0]["y"]
    before = shown_ms(page)
    page.mouse.move(x_of(page, start_ms), y)
    page.mouse.down()
    page.mouse.move(x_of(page, end_ms), y, steps=2)
    page.wait_for_timeout(350)  # any quicker, and plotly takes two drags for a double click
    page.mouse.up()
    wait_until(page, f"plot.layout.xaxis.range[1] != {before[1]}")


def widest(bars):
    return max(bars, key=lambda bar: bar["width"])


def test_an_idle_device_looks_as_idle_as_it_is(page):
    bars = bars_in(page, "device")
    start_x, end_x = x_of(page, 0), x_of(page, 60)
    painted = sum(bar["width"] * bar["height"] for bar in bars if bar["right"] <= end_x)
    assert painted / ((end_x - start_x) * widest(bars)["height"]) == pytest.approx(0.32, abs=0.04)


def test_every_attention_call_shows_however_short(page):
    marks = bars_in(page, "attention")
    assert len(marks) == 30
    assert all(mark["width"] >= 1 and mark["height"] > 20 for mark in marks)


def test_communication_and_copies_leave_the_compute_beside_them_in_view(page):
    matmul = widest(bars_in(page, "device"))
    for lane in ("communication", "copies"):
        beside = widest(bars_in(page, lane))
        assert matmul["left"] < beside["left"] < beside["right"] < matmul["right"]
        assert beside["top"] > matmul["bottom"]


def test_a_gap_names_its_cause_and_culprit(page):
    assert hover_over(page, widest(bars_in(page, "waits")))[1:] == [
        "waiting for host",
        "host in: aten::randperm",
        "next op: aten::mul",
    ]


def test_thousands_of_kernels_keep_their_names_at_any_zoom(page):
    heading, name, *_ = hover_over(page, bars_in(page, "device")[-40])
    assert heading.endswith("events. The longest:")
    assert name.startswith("kernel_")
    zoom(page, 9, 12)
    zoom(page, 10.005, 10.105)
    bars = sorted(bars_in(page, "device"), key=lambda bar: bar["x"])
    assert len(bars) == 5
    assert hover_over(page, bars[1]) == ["6.4 µs, other kernels", "kernel_21_x", "op: my::op_21", "phase: forward"]
    page.locator(f"{PLOT} [data-title^=Reset]").click()
    assert shown_ms(page) == pytest.approx([0, 100])
    assert len(bars_in(page, "attention")) == 30


def test_a_double_click_zooms_out_and_a_hidden_part_stays_hidden(page):
    page.locator(f"{PLOT} .legend .traces", has_text="communication").click()
    wait_until(page, "plot.data.some(trace => trace.visible == 'legendonly')")
    zoom(page, 60, 80)
    assert bars_in(page, "communication") == []
    page.mouse.dblclick(x_of(page, 70), bars_in(page, "device")[0]["y"])
    wait_until(page, "plot.layout.xaxis.range[0] == 0")
    assert len(bars_in(page, "attention")) == 30
    page.locator(f"{PLOT} .legend .traces", has_text="communication").click()
    wait_until(page, "plot.data.every(trace => trace.visible === true)")


def test_a_kernel_names_its_op_phase_module_and_line(opened, loaded):
    with opened(loaded("eager_gpt")) as page:
        lines = hover_over(page, widest(bars_in(page, "attention")))
    facts = dict(line.split(": ") for line in lines[2:])
    assert facts["op"].startswith("aten::")
    assert facts["phase"] in ("forward", "backward")
    assert facts["module"].startswith("Block_")
    assert facts["line"] == "workloads.py:24"


def test_markup_in_names_stays_text(opened):
    name = "</script><img src=x onerror=alert(1)><a href='x'>`b`</a>"
    with opened(Paper().step(0, 100).sdpa(0, 10, 90, kernel=name).load()) as page:
        assert hover_over(page, widest(bars_in(page, "device")))[1].startswith("</script>")
        assert page.locator("main img, #results a, #contents a:not([href^='#part-'])").count() == 0
        assert name in page.locator("td").all_text_contents()
