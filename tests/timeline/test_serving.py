import pytest
from paper import GEMM, POINTWISE, Paper, codes

from traceattn.timeline.host_names import serving_phase

VLLM = ("execute_context_2(900)_generation_0(0)", "execute_context_0(0)_generation_8(8)")
SGLANG = ("step[EXTEND bs=2 toks=900]", "step[DECODE bs=8]")


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("execute_context_1(888_788544)_generation_0(0)", "prefill"),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk32785sqsq32sqsk32785)", "decode"),
        ("execute_context_9(8155)_generation_37(37)", "mixed"),
        ("execute_new_3_cached_0", "prefill"),
        ("execute_new_0_cached_5", "cached"),
        ("step[decode bs=4]", "decode"),
        ("step[MIXED bs=4 c_sq=9]", "mixed"),
        ("step[TARGET_VERIFY bs=4]", "verify"),
    ],
)
def test_an_engines_annotation_says_what_kind_of_step_it_is(name, phase):
    assert serving_phase(name) == phase


def serve(names, period=1000):
    """A step runs attention and a matmul, and samples after its annotation has ended."""
    paper = Paper()
    for start, (name, attention_us) in zip(range(0, period * len(names), period), names, strict=True):
        paper.range(name, start, 100).sdpa(start, start + 10, attention_us)
        paper.launch(GEMM, start + 20, start + 10 + attention_us, 90).launch(POINTWISE, start + 200, start + 990, 10)
    return paper


@pytest.mark.parametrize(("prefill", "decode"), [VLLM, SGLANG])
def test_prefill_and_decode_are_steps_and_are_kept_apart(prefill, decode):
    report = serve([(prefill, 300)] * 2 + [(decode, 25)] * 8).load()
    figures = report.to_dict()
    assert (figures["steps"], figures["steps_from"]) == (10, "serving")
    assert report.steps.groupby("serving_phase").attention_ms.mean().to_dict() == pytest.approx(
        {"prefill": 0.3, "decode": 0.025}
    )
    apart = next(one.text for one in report.findings if one.code == "serving-phases")
    assert "2 prefill steps of 1.00 ms, 40% busy, with attention 75%" in apart
    assert "8 decode steps of 1.00 ms, 12% busy, with attention 20%" in apart
    assert not {"uncounted-work", "inferred-steps"} & set(codes(figures))


def test_one_engines_annotation_inside_the_others_is_one_step():
    paper = serve([(VLLM[1], 25)] * 2).range(SGLANG[1], 1, 90).range(SGLANG[1], 1001, 90)
    figures = paper.figures()
    assert (figures["steps"], "serving-phases" in codes(figures)) == (2, False)


def test_a_server_that_waits_for_requests_is_in_no_step():
    figures = serve([(VLLM[1], 25)] * 3, period=2_000_000).figures()
    assert (figures["steps"], figures["step_ms"]["traced"]) == (3, pytest.approx(1))
