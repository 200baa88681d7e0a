import pytest
from paper import CUDNN_FORWARD, FLASH_FORWARD, FP32, GEMM, Paper, codes

from traceattn.attention.flops import count_flops
from traceattn.attention.shape import Shape
from traceattn.cost.gpus import peak_of
from traceattn.trace.formats.recording import Recorded, VarlenCall

SQUARE = {"batch": 2, "heads": 8, "q_len": 1000, "kv_len": 1000, "head_dim": 64, "v_head_dim": 64, "causal": False}
PER_SCORE = 4 * 2 * 8 * 64
SDPA = "aten::scaled_dot_product_attention"
EFFICIENT = "fmha_cutlassF_bf16_aligned_64x64_rf_sm80"


@pytest.mark.parametrize(
    ("changes", "phase", "kernel_scores", "model_scores"),
    [
        ({}, "forward", 1e6, 1e6),
        ({}, "backward", 2.5e6, 2e6),
        ({"causal": True}, "forward", 0.5e6, 1e6),
        ({"kv_heads": 2}, "forward", 1e6, 1e6),
        ({"kv_len": 3000}, "forward", 3e6, 3e6),
        ({"kv_len": 3000, "causal": True}, "forward", 0.5e6, 3e6),
        ({"kv_len": 3000, "causal": True, "causal_bottom_right": True}, "forward", 2.5e6, 3e6),
        ({"v_head_dim": 32}, "forward", 0.75e6, 0.75e6),
        ({"causal": True, "window": (100, 0)}, "forward", 100 * 1000 - 100 * 100 / 2, 1e6),
    ],
)
def test_flops_in_both_conventions(changes, phase, kernel_scores, model_scores):
    flops = count_flops(Shape(**SQUARE | changes), phase)
    assert (flops.kernel.exact, flops.model.exact) == (kernel_scores * PER_SCORE, model_scores * PER_SCORE)


def test_varlen_is_a_range_until_the_lengths_are_known():
    shape = Shape(**SQUARE | {"batch": 3, "q_len": 800, "kv_len": 800, "q_tokens": 1200, "kv_tokens": 1200})
    unknown = count_flops(shape, "forward").kernel
    assert (unknown.low, unknown.high) == (3 * 400**2 * PER_SCORE / 2, (800**2 + 400**2) * PER_SCORE / 2)
    recording = Recorded(1, varlen=(VarlenCall((800, 300, 100), (800, 300, 100)),))
    assert count_flops(shape, "forward", recording=recording).kernel.exact == 740_000 * PER_SCORE / 2


@pytest.mark.parametrize(
    ("device", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H20", 148),
        ("NVIDIA GB200", 2500),
        ("NVIDIA A10G", 70),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_peak_is_for_exactly_that_card(device, tflops):
    peak = peak_of(device)
    assert (peak and peak.tflops("bf16")) == tflops


def one_call(q, k=None, mask=None, *, kernel=FLASH_FORWARD, duration_us=1000, **options):
    paper = Paper().step(0, 10).op(SDPA, 0, 8, q, k or q, k or q, mask, 0.0, False, **options)
    return paper.launch(kernel, 0, 0, duration_us)


@pytest.mark.parametrize("number", [int, float, str])
def test_rate_and_share_of_a_given_peak(number):
    (call,) = one_call([*map(number, [2, 8, 1000, 64])]).figures(peak_tflops=100)["attention"]["calls"]
    assert (call["tflops"], call["share_of_peak"]) == pytest.approx((4.096, 0.04096))


def test_decoding_is_judged_against_bandwidth():
    (call,) = one_call([4, 32, 1, 128], [4, 8, 4096, 128], duration_us=100).figures()["attention"]["calls"]
    assert call["gb_per_s"] == pytest.approx(4 * 8 * 4096 * 256 * 2 / 100e3)
    assert (call["share_of_bandwidth"], call["share_of_peak"]) == (pytest.approx(call["gb_per_s"] / 3350), None)


def test_mfu_covers_matmuls_and_attention_over_the_whole_step():
    paper = one_call([2, 8, 1000, 64]).op("aten::mm", 8, 2, [1000, 2000], [2000, 500]).launch(GEMM, 8, 1000, 1000)
    assert paper.figures(step_ms=4)["mfu"]["tflops"] == pytest.approx((4.096e9 + 2e9) / 4e-3 / 1e12)


@pytest.mark.parametrize(
    ("paper", "code"),
    [
        (one_call([2, 8, 1000, 64], mask=[1000, 1000], kernel=EFFICIENT), "explicit-mask"),
        (one_call([2, 8, 1000, 64], kernel=EFFICIENT, dtype=FP32), "fp32-attention"),
        (one_call([2, 2048, 16, 64]), "swapped-layout"),
        (one_call([2, 8, 1000, 64], duration_us=1), "above-peak"),
        (one_call([2, 8, 1000, 48]), "padded-head-dim"),
        (one_call([2, 8, 1000, 64]).launch("Memcpy DtoD (Device -> Device)", 4, 1000, 300), "copies-in-attention"),
        (one_call([2, 8, 1000, 64]).sdpa(9, 1000, 10, kernel=CUDNN_FORWARD).step(10, 10), "mixed-backends"),
        (Paper().step(0, 10).op(SDPA, 0, 8).launch(FLASH_FORWARD, 2, 10, 10), "no-shapes"),
    ],
)
def test_findings(paper, code):
    assert code in codes(paper.figures())
    assert code not in codes(one_call([2, 8, 1000, 64]).figures())


def test_why_flash_did_not_run_is_inferred():
    (call,) = one_call([2, 8, 1000, 64], mask=[1000, 1000], kernel=EFFICIENT).figures()["attention"]["calls"]
    cudnn, flash = call["alternatives"]
    assert (cudnn["status"], flash["status"], flash["recorded"]) == ("eligible", "ruled-out", False)
    assert "is_causal=True" in flash["remedy"]
    assert [obstacle["code"] for obstacle in flash["obstacles"]] == ["mask"]


def test_the_recorder_makes_reasons_and_rates_exact(loaded):
    options = [one for call in loaded("gpt_mask").to_dict()["attention"]["calls"] for one in call["alternatives"]]
    flash = next(one for one in options if one["backend"] == "sdpa-flash")
    assert (flash["status"], flash["recorded"]) == ("ruled-out", True)
    forward = loaded("fa2_varlen").attention.set_index("phase").loc["forward"]
    assert forward.tflops == pytest.approx(4 * 16 * 72 * (8 * 880**2 + 4 * 8040**2) / forward.device_ms / 1e9)
    assert loaded("flex_s128").attention.tflops.notna().all()
