"""A device's name finds exactly its own card."""

import pytest

from traceattn.cost.gpus import PEAKS, peak_of


@pytest.mark.parametrize(
    ("device", "tflops", "gb_per_s"),
    [
        ("NVIDIA B200", 2250, 8000),
        ("NVIDIA B300 SXM6 AC", 2250, 8000),
        ("NVIDIA GB300", 2500, 8000),
        ("NVIDIA GH200 480GB", 989, 4000),
        ("NVIDIA GH200 144G HBM3e", 989, 4900),
        ("NVIDIA H200 NVL", 835, 4800),
        ("NVIDIA H200", 989, 4800),
        ("NVIDIA H20-3e", 148, 4800),
        ("NVIDIA H800 PCIe", 756, 2000),
        ("NVIDIA H800", 989, 3350),
        ("NVIDIA GB10", None, 273),
        ("NVIDIA L40", 181, 864),
        ("NVIDIA L40S", 362, 864),
        ("NVIDIA L20", 119.5, 864),
        ("NVIDIA A10G", 70, 600),
        ("NVIDIA A10", 125, 600),
        ("NVIDIA A30", 165, 933),
        ("NVIDIA A40", 149.7, 696),
        ("NVIDIA A100-SXM4-80GB", 312, 2039),
        ("NVIDIA RTX A6000", 154.8, 768),
        ("NVIDIA RTX 6000 Ada Generation", 364.2, 960),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 503.8, 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9, 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 468, 1597),
        ("AMD Instinct MI210", 181, 1600),
        ("AMD Instinct MI250", 181, 1640),
        ("AMD Instinct MI250X", 191.5, 1640),
        ("AMD Instinct MI300A", 980.6, 5300),
        ("AMD Instinct MI350X", 2300, 8000),
    ],
)
def test_each_card_has_its_own_figures(device, tflops, gb_per_s):
    peak = peak_of(device)
    assert (peak.tflops("bf16"), peak.memory_gb_per_s) == (tflops, gb_per_s)


@pytest.mark.parametrize(
    "device",
    [
        "GRID A100D-20C",
        "GRID A100-4C",
        "GRID T4-8Q",
        "NVIDIA A10-4Q",
        "NVIDIA L40S-12C",
        "NVIDIA H100-20C",
        "NVIDIA H100XM-1-10C",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA RTX A4000",
        "Quadro RTX 6000",
    ],
)
def test_a_slice_or_another_card_has_no_peak(device):
    assert peak_of(device) is None


def test_no_row_mixes_dense_and_sparse_figures():
    for peak in PEAKS:
        if peak.fp8_tflops:
            assert peak.fp8_tflops / peak.half_tflops == pytest.approx(2, rel=0.02), peak.pattern
        if peak.tf32_tflops:
            assert peak.half_tflops / peak.tf32_tflops == pytest.approx(2, rel=0.02), peak.pattern


def test_fp32_has_two_peaks():
    peak = peak_of("NVIDIA H100 80GB HBM3")
    assert (peak.flops_per_ns("fp32"), peak.flops_per_ns("fp32", tf32=True)) == (67_000, 494_500)


def test_a_given_peak_keeps_what_else_is_known_of_the_card():
    peak = peak_of("NVIDIA GB10", peak_tflops=100)
    assert (peak.tflops("bf16"), peak.flops_per_ns("fp32"), peak.bytes_per_ns) == (100, 31_000, 273)
