"""A cold trace gets advice on the GPU's work, and no step time."""

import pytest
from paper import ALL_REDUCE, FP32, POINTWISE, Paper

SGEMM = "ampere_sgemm_128x64_nn"


def cold():
    """After half a second of starting up: 2 ms of attention, 8 ms of an fp32 matmul, and work that does not count."""
    paper = Paper().step(0, 700_000).call("cudaStreamCreateWithFlags", 0, 500_000)
    paper.launch("Memcpy HtoD (Pinned -> Device)", 500_010, 500_020, 30_000)
    paper.sdpa(540_000, 540_010, 2000)
    paper.op("aten::mm", 550_000, 10, [4096, 8192], [8192, 4096], dtype=FP32).launch(SGEMM, 550_002, 550_010, 8000)
    return paper.launch(ALL_REDUCE, 560_000, 560_010, 50_000).item(560_010, 610_020)


@pytest.mark.parametrize("step_ms", [None, 12])
@pytest.mark.parametrize(("scenario", "gain"), [("attention=inf", 10 / 8 - 1), ("matmul=2", 10 / 6 - 1)])
def test_a_gain_is_that_of_the_gpus_own_work(scenario, gain, step_ms):
    prediction = cold().load(step_ms=step_ms).what_if(scenario)
    assert (prediction.gain, prediction.gain_of) == (pytest.approx(gain), "gpu-work")
    assert 0 < prediction.gain_low < 0.05 < gain < prediction.gain_high  # at worst every step has the other 80 ms
    assert prediction.step_ms is prediction.step_low_ms is prediction.step_high_ms is None


def test_fixes_of_the_work_are_advised_and_none_of_the_waiting():
    report = cold().load()
    assert [finding.fix for finding in report.findings if finding.kind == "advice"][:2] == ["bf16", "tf32"]
    assert not [finding for finding in report.findings if finding.table == "waits"]
    assert report.verdict.startswith("Run in bf16") and "would make the GPU's work" in report.verdict
    assert "speed-up of GPU work" in str(report)


@pytest.mark.parametrize("scenario", ["no-sync", "graphs", "bf16,no-sync", "wait_host=2", "communication=2"])
def test_waiting_is_not_predicted(scenario):
    prediction = cold().load().what_if(scenario)
    assert prediction.gain is None
    assert "waiting of a cold step" in prediction.note


def test_the_compilers_tuning_is_not_taken_for_the_steps_work():
    paper = cold().range("_compile.compile_inner (dynamo_timed)", 620_000, 70_000)
    report = paper.launch(POINTWISE, 620_010, 620_020, 60_000).load()
    assert "compiler's tuning" in report.what_if("bf16").note
    assert not [finding for finding in report.findings if finding.kind == "advice"]


def test_a_titles_share_is_of_the_same_work_as_its_gain():
    (tf32,) = (finding for finding in cold().load().fixes if finding.fix == "tf32")
    assert "80% of the GPU's work" in tf32.title  # 8 ms of 10, without the upload and the all-reduce
