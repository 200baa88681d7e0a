"""What a comparison blames, and how it says so."""

import json

import pytest
from paper import FP32, codes, simulate
from runs import cudnn, dense, job, matmul, pointwise, run, steady

import traceattn

BASE = steady(dense(1500), matmul(8500))


def compared(base, new, step_ms=(None, None)):
    return traceattn.compare(base.load(step_ms=step_ms[0]), new.load(step_ms=step_ms[1]))


@pytest.mark.parametrize(("attention", "second"), [(dense(1500), "same-kernel"), (cudnn(1510), "same-speed")])
def test_what_changed_leads_when_attention_did_not(attention, second):
    comparison = compared(BASE, steady(attention, matmul(8500), pointwise(3000)), (10, 13))
    assert [reason.code for reason in comparison.reasons] == ["lost-elsewhere", second]
    assert comparison.verdict.startswith("The step got 1.30x slower (10.0 ms to 13.0 ms), though attention did not")
    assert "elementwise grew by 3.00 ms, most in aten::gelu" in comparison.verdict


@pytest.mark.parametrize(("idle_us", "first"), [(40_000, "lost-elsewhere"), (5000, "gained-elsewhere")])
def test_a_slightly_slower_attention_does_not_lead_a_far_larger_change_of_the_step(idle_us, first):
    base, new = steady(dense(300), idle_us=20_000), steady(dense(400), idle_us=idle_us)
    comparison = compared(base, new, (20.3, 0.4 + idle_us / 1000))
    assert [reason.code for reason in comparison.reasons] == [first, "attention-slower"]


def test_a_shorter_step_is_called_shorter():
    verdict = compared(BASE, steady(dense(1500), matmul(5500)), (10, 7)).verdict
    assert "Outside attention, the step got 3.00 ms shorter: matmul shrank by 3.00 ms" in verdict
    assert "gained" not in verdict


def test_more_work_leads_though_the_traced_step_hides_it():
    base, new = steady(dense(1500), idle_us=20_000), steady(dense(1500), pointwise(3000), idle_us=17_000)
    assert compared(base, new).reasons[0].text.startswith("Outside attention, the GPU's work got 3.00 ms longer")


def test_a_larger_change_elsewhere_leads_a_faster_attention():
    base, new = steady(dense(1500), matmul(8500, dtype=FP32)), steady(cudnn(1000), matmul(1000))
    figures = compared(base, new, (10, 2)).to_dict()
    assert codes(figures, "reasons") == ["gained-elsewhere", "small-share"]
    assert {"what": "matmul dtype", "base": "fp32", "new": "bf16"} in figures["differences"]


def test_a_small_share_says_what_is_left_to_gain():
    base, new = (
        simulate([(kernel, 10, us), ("matmul", 10, 8500)]) for kernel, us in (("attention", 1500), ("cudnn", 1000))
    )
    verdict = compared(base, new, (10, 9.5)).verdict
    assert "only 15% of the step, so even a free attention would make it 1.18x as fast" in verdict


@pytest.mark.parametrize(
    "compiled",
    [
        matmul(1200, [512, 32], [32, 16], [512, 16]),
        matmul(1200, [16], [512, 32], [32, 16], name="aten::addmm"),
    ],
    ids=["mm", "addmm"],
)
def test_a_compiled_matmul_is_paired_with_its_eager_twin(compiled):
    eager = matmul(1000, [4, 128, 32], [16, 32], [16], name="aten::linear")
    (row,) = compared(steady(dense(100), eager), steady(dense(100), compiled)).to_dict()["ops"]
    assert (row["shape"], row["change_ms"]) == ("512x32, 32x16", pytest.approx(0.2))
    assert set(row["op"].split(" / ")) == {"aten::linear", compiled[0]}


def dynamic(first_size, add_us):
    """450 shapes of aten::add, and one aten::gelu of 2 ms whose shape is the run's own."""
    calls = [pointwise(add_us, "aten::add", first_size + size) for size in range(450)]
    return run([dense(1000), pointwise(2000, size=first_size), *calls])


def test_an_op_spread_over_many_shapes_is_blamed_as_a_whole():
    comparison = compared(dynamic(1000, 20), dynamic(1200, 22), (12, 12.9))
    assert "elementwise grew by 0.90 ms, most in aten::add." in comparison.verdict
    assert comparison.ops.change_ms.sum() == pytest.approx(0.9)


def test_a_report_saved_without_a_remainder_blames_no_op_on_a_guess(tmp_path):
    saved = dynamic(1000, 20).figures(step_ms=12)
    released_keys = ("op", "shape", "category", "count", "device_ms")
    saved["ops"] = [{key: op[key] for key in released_keys} for op in saved["ops"] if op["shape"] != "other shapes"]
    (tmp_path / "old.json").write_text(json.dumps(saved))
    new = run([dense(1000), pointwise(2500, size=1000), *(pointwise(20, "aten::add", size) for size in range(450))])
    comparison = traceattn.compare(tmp_path / "old.json", new.load(step_ms=12.5))
    assert comparison.verdict.endswith("elementwise grew by 0.50 ms.")
    assert comparison.ops.change_ms.sum() == pytest.approx(0.5)
    assert comparison.ops.base_count.isna().all()


def test_two_jobs_are_compared_on_all_their_ranks(tmp_path):
    base, new = job(tmp_path / "base", 8000, 8000, 8000), job(tmp_path / "new", 8000, 5000, 8000)
    figures = traceattn.compare(base, new).to_dict()
    assert figures["change_ms"]["attention"] == pytest.approx(-1)
    assert [rank["new_attention_ms"] for rank in figures["ranks"]] == pytest.approx([8, 5, 8])
    assert figures["reasons"][0]["code"] == "lost-elsewhere"


def test_a_job_that_waits_for_its_collectives_is_communication_bound(tmp_path):
    comparison = traceattn.compare(job(tmp_path / "base", 2000, 2000), job(tmp_path / "new", 1000, 1000))
    assert comparison.reasons[0].code == "communication-bound"
    assert "for 80% of the base step" in comparison.verdict


def test_a_straggler_that_is_gone_is_named(tmp_path):
    base, new = job(tmp_path / "base", 1000, 8000, 1000), job(tmp_path / "new", 1000, 1000, 1000, step_us=3000)
    figures = traceattn.compare(base, new).to_dict()
    assert "the ranks no longer wait for rank 1" in " ".join(reason["text"] for reason in figures["reasons"])


def test_collectives_are_summed_by_name_and_split_into_transfer_and_waiting(tmp_path):
    def saved(name, step_us, *transfers_ms):
        figures = traceattn.load(job(tmp_path / name, 6000, 6000, step_us=step_us)).to_dict()
        row = figures["collectives"][0] | {"waiting_ms": 0.5}
        figures["collectives"] = [row | {"transfer_ms": transfer_ms} for transfer_ms in transfers_ms]
        figures["communication"] |= {"transfer_ms": sum(transfers_ms), "waiting_ms": 0.5 * len(transfers_ms)}
        (tmp_path / f"{name}.json").write_text(json.dumps(figures))
        return tmp_path / f"{name}.json"

    comparison = traceattn.compare(saved("base", 8000, 1.5), saved("new", 11_000, 1, 3))
    (change,) = comparison.to_dict()["collectives"]
    assert list(change.values()) == ["all_reduce", 1.5, 4, 0.5, 1]
    assert "communication grew by 3.00 ms, most in the transfers themselves" in comparison.verdict


def test_the_change_of_peak_memory(tmp_path):
    def saved(name, **memory):
        figures = BASE.figures()
        (tmp_path / name).write_text(json.dumps(figures | {"memory": figures["memory"] | memory}))
        return tmp_path / name

    comparison = traceattn.compare(saved("a.json", peak_mb=900), saved("b.json", peak_mb=600))
    assert comparison.to_dict()["peak_memory_change_mb"] == -300
    assert "peak memory 900 MB → 600 MB (-300 MB)" in comparison.render()
    for other in (saved("c.json"), saved("d.json", peak_mb=600, peak_is_partial=True)):
        assert traceattn.compare(tmp_path / "a.json", other).to_dict()["peak_memory_change_mb"] is None


def test_savings_costs_the_total_and_long_names_each_look_their_own():
    name = "aten::" + "long_" * 20
    comparison = compared(BASE, steady(cudnn(500), matmul(8500), pointwise(500, name)), (10, 9.5))
    page = comparison._repr_html_()
    assert page.count('class="bar saving"') == 2  # attention and the step
    assert "<td>step</td>" in page.split("<tfoot>")[1]
    assert f"<code>{name}</code>" in page


@pytest.mark.parametrize(
    "pair", [("vit_b512_flash", "vit_b512_cudnn"), ("vit_b8_math", "vit_b8_flash"), ("gpt_loader", "gpt_mask")]
)
def test_the_first_screen_is_short_and_ends_with_the_fixes(loaded, pair):
    sections = traceattn.compare(*map(loaded, pair)).render().split("\n\n")
    assert len("\n\n".join(sections).splitlines()) <= 30
    assert sections[-1].startswith("Fixes")
