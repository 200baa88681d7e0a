"""GPUs: their dense peaks (without 2:4 sparsity, with fp32 accumulation, per visible device), and their memory."""

import re
from dataclasses import dataclass, replace

from traceattn.errors import TraceError
from traceattn.trace.header import Device

# Vendor data sheets, as tabulated by these. torchtitan gives only the 16-bit figure, and Lightning no bandwidth and no
# fp8, so those rows have the rest from secondary tables.
_ML = "vendor data sheet, via stas00/ml-engineering"
_TITAN = "vendor data sheet, via pytorch/torchtitan"
_LIGHTNING = "vendor data sheet, via Lightning-AI/pytorch-lightning"
_ROCM = "AMD's ROCm documentation"
_SECONDARY = "vendor data sheet, via secondary tables"
# Where the maker gives one tensor figure, the others follow from it: each halving of the width doubles the rate.
_SCALED = "vendor data sheet, via secondary tables, and scaled to the other dtypes"

# A MIG instance, or a vGPU profile such as `GRID A100D-20C` or `L40-48Q`, has an unknown part of its GPU.
_SLICE = re.compile(r"MIG|\bGRID\b|-\d+[ABCQ]\b")


@dataclass(frozen=True)
class Peak:
    """None is a figure that no source confirmed."""

    pattern: str  # whole words of the device's name; the first row that matches wins
    half_tflops: float | None
    fp8_tflops: float | None
    tf32_tflops: float | None
    fp32_tflops: float | None  # without TF32. On AMD, that of the matrix cores
    memory_gb_per_s: float | None
    source: str
    cache_mb: float | None = None  # the last cache before memory, in MiB

    def tflops(self, dtype: str | None) -> float | None:
        """fp32 is held to the TF32 peak where there is one: the trace does not say whether TF32 was allowed."""
        by_dtype = {"fp16": self.half_tflops, "bf16": self.half_tflops, "fp8": self.fp8_tflops}
        return (by_dtype | {"fp32": self.tf32_tflops or self.fp32_tflops}).get(dtype or "")

    def flops_per_ns(self, dtype: str | None, *, tf32: bool = False) -> float | None:
        """For a matmul or convolution. `tf32` says whether fp32 runs on TF32 tensor cores."""
        tflops = (self.tf32_tflops if tf32 else self.fp32_tflops) if dtype == "fp32" else self.tflops(dtype)
        return None if tflops is None else tflops * 1e3

    @property
    def is_amd(self) -> bool:
        return self.pattern.startswith("MI")

    @property
    def bytes_per_ns(self) -> float | None:
        return self.memory_gb_per_s

    @property
    def cache_bytes(self) -> float | None:
        return None if self.cache_mb is None else self.cache_mb * 2**20


# TFLOP/s in 16 bits, fp8, TF32 and fp32; GB/s; the source; the cache, which is that of the chip or its architecture.
PEAKS = (
    Peak("V100.PCIE", 112, None, None, 14, 900, _LIGHTNING, 6),
    Peak("V100.(SXM2|DGXS)", 125, None, None, 15.7, 900, _LIGHTNING, 6),
    Peak("T4", 65, None, None, 8.1, 300, _LIGHTNING, 4),
    Peak("A10", 125, None, 62.5, 31.2, 600, _LIGHTNING, 6),
    Peak("A10G", 70, None, 35, 35, 600, _SECONDARY, 6),
    Peak("A30", 165, None, 82, 10.3, 933, _SECONDARY, 24),
    Peak("A40", 149.7, None, 74.8, 37.4, 696, _SECONDARY, 6),
    Peak("RTX.A6000", 154.8, None, 77.4, 38.7, 768, _SECONDARY, 6),
    Peak("A100.SXM4.80GB", 312, None, 156, 19.5, 2039, _ML, 40),
    Peak("A100.80GB.PCIe", 312, None, 156, 19.5, 1935, _ML, 40),
    Peak("A100.(SXM4|PCIE).40GB", 312, None, 156, 19.5, 1555, _SECONDARY, 40),
    Peak("A100|PG509", 312, None, 156, 19.5, None, _ML, 40),
    Peak("A800.SXM4.80GB", 312, None, 156, 19.5, 2039, _SECONDARY, 40),
    Peak("A800.80GB.PCIe", 312, None, 156, 19.5, 1935, _SECONDARY, 40),
    Peak("A800", 312, None, 156, 19.5, None, _SECONDARY, 40),
    Peak("L4", 121, 242, 60, 30.3, 300, _LIGHTNING, 48),
    Peak("L20", 119.5, 239, 59.8, 59.8, 864, _SECONDARY, 96),
    Peak("L40", 181, 362, 90.5, 90.5, 864, _SECONDARY, 96),
    Peak("L40S", 362, 733, 183, 91.6, 864, _ML, 96),
    Peak("RTX.6000.Ada", 364.2, 728.5, 182.1, 91.1, 960, _SCALED, 96),
    Peak("H100.PCIe", 756, 1513, 378, 51, 2000, _ML, 50),
    Peak("H100.NVL", 835, 1671, 417.5, 60, 3900, _TITAN, 50),
    Peak("H100", 989, 1979, 494.5, 67, 3350, _ML, 50),
    Peak("H800.PCIe", 756, 1513, 378, None, 2000, _SECONDARY, 50),
    Peak("H800", 989, 1979, 494.5, None, 3350, _SECONDARY, 50),
    Peak("H20.3e", 148, 296, 74, 44, 4800, _SECONDARY, 60),
    Peak("H20", 148, 296, 74, 44, 4000, _TITAN, 60),
    Peak("H200.NVL", 835, 1671, 417.5, 60, 4800, _SECONDARY, 50),
    Peak("H200", 989, 1979, 494.5, 67, 4800, _ML, 50),
    Peak("GH200.*HBM3e", 989, 1979, 494.5, 67, 4900, _SECONDARY, 50),
    Peak("GH200", 989, 1979, 494.5, 67, 4000, _ML, 50),
    Peak("B200", 2250, 4500, 1125, 80, 8000, _ML, 126),
    Peak("B300", 2250, 4500, 1125, 80, 8000, _ML, 126),
    Peak("GB200", 2500, 5000, 1250, 80, 8000, _ML, 126),
    Peak("GB300", 2500, 5000, 1250, 80, 8000, _ML, 126),
    Peak("GB10", None, None, None, 31, 273, _SECONDARY, 24),  # its only published tensor figure is for sparse fp4
    Peak("RTX.PRO.6000.Blackwell.Max.Q", 438.9, 877.8, 219.5, 110, 1792, _SCALED, 128),
    Peak("RTX.PRO.6000.Blackwell.Server", 468, 936, 234, None, 1597, _SCALED, 128),
    Peak("RTX.PRO.6000.Blackwell.Workstation", 503.8, 1007.6, 251.9, 126, 1792, _SECONDARY, 128),
    Peak("RTX.3090$", 71, None, 35.6, 35.6, 936, _SECONDARY, 6),
    Peak("RTX.4090$", 165.2, 330.3, 82.6, 82.6, 1008, _SECONDARY, 72),
    Peak("RTX.5090$", 209.5, None, None, 105, 1792, _SECONDARY, 96),
    Peak("MI210", 181, None, None, 45.3, 1600, _SECONDARY, 8),
    Peak("MI250X", 191.5, None, None, 47.9, 1640, _TITAN, 8),  # one of its two dies, which is what a process sees
    Peak("MI250", 181, None, None, 45.3, 1640, _ROCM, 8),  # likewise
    Peak("MI300A", 980.6, 1961.2, 490.3, 122.6, 5300, _SECONDARY, 256),
    Peak("MI300X", 1307, 2610, 653.7, 163.4, 5300, _ML, 256),
    Peak("MI325X", 1307, 2610, 653.7, 163.4, 6000, _ML, 256),
    Peak("MI350X", 2300, 4600, None, 144.2, 8000, _SECONDARY, 256),
    Peak("MI355X", 2500, 5000, None, 157.3, 8000, _ML, 256),
)


def peak_of(device_name: str, peak_tflops: float | None = None) -> Peak | None:
    """The user's figure stands for the tensor cores in every dtype, and for fp32 on a GPU that is not known."""
    known = next((peak for peak in PEAKS if re.search(rf"\b({peak.pattern})\b", device_name)), None)
    known = None if _SLICE.search(device_name) else known
    if peak_tflops is None:
        return known
    given = Peak("", peak_tflops, peak_tflops, peak_tflops, peak_tflops, None, "given by the user")
    if known is None:
        return given
    fp32_tflops = known.fp32_tflops or peak_tflops
    return replace(given, fp32_tflops=fp32_tflops, memory_gb_per_s=known.memory_gb_per_s, cache_mb=known.cache_mb)


# The share of the nominal GiB that CUDA reports. H100, H200 and A100 report 98.9 to 99.2%. Error correction takes a
# sixteenth of GDDR memory.
_USABLE, _USABLE_WITH_ECC = 0.985, 0.92


def _device(name: str, capability: tuple[int, int] | None, gib: float, usable: float = _USABLE) -> Device:
    return Device(name, capability, int(gib * usable * 2**30))


# What `gpu=NAME` can name. Of the variants of one GPU, the usual one is first.
DEVICES = (
    _device("V100 SXM2 32GB", (7, 0), 32),
    _device("V100 SXM2 16GB", (7, 0), 16),
    _device("V100 PCIE 32GB", (7, 0), 32),
    _device("V100 PCIE 16GB", (7, 0), 16),
    _device("T4", (7, 5), 16, _USABLE_WITH_ECC),
    _device("A10", (8, 6), 24, _USABLE_WITH_ECC),
    _device("A10G", (8, 6), 24, _USABLE_WITH_ECC),
    _device("A30", (8, 0), 24),
    _device("A40", (8, 6), 48, _USABLE_WITH_ECC),
    _device("RTX A6000", (8, 6), 48),
    _device("A100 SXM4 80GB", (8, 0), 80),
    _device("A100 80GB PCIe", (8, 0), 80),
    _device("A100 SXM4 40GB", (8, 0), 40),
    _device("A100 PCIE 40GB", (8, 0), 40),
    _device("A800 SXM4 80GB", (8, 0), 80),
    _device("A800 80GB PCIe", (8, 0), 80),
    _device("L4", (8, 9), 24, _USABLE_WITH_ECC),
    _device("L20", (8, 9), 48, _USABLE_WITH_ECC),
    _device("L40", (8, 9), 48, _USABLE_WITH_ECC),
    _device("L40S", (8, 9), 48, _USABLE_WITH_ECC),
    _device("RTX 6000 Ada", (8, 9), 48),
    _device("H100 SXM 80GB", (9, 0), 80),
    _device("H100 PCIe", (9, 0), 80),
    _device("H100 NVL", (9, 0), 94),
    _device("H800", (9, 0), 80),
    _device("H800 PCIe", (9, 0), 80),
    _device("H20", (9, 0), 96),
    _device("H20 3e", (9, 0), 141),
    _device("H200", (9, 0), 141),
    _device("H200 NVL", (9, 0), 141),
    _device("GH200", (9, 0), 96),
    _device("GH200 144G HBM3e", (9, 0), 144),
    _device("B200", (10, 0), 180),
    _device("B300", (10, 3), 270),
    _device("GB200", (10, 0), 186),
    _device("GB300", (10, 3), 279),
    _device("GB10", (12, 1), 128, _USABLE_WITH_ECC),  # which it shares with its host
    _device("RTX PRO 6000 Blackwell Workstation", (12, 0), 96),
    _device("RTX PRO 6000 Blackwell Server", (12, 0), 96),
    _device("RTX PRO 6000 Blackwell Max-Q", (12, 0), 96),
    _device("RTX 3090", (8, 6), 24),
    _device("RTX 4090", (8, 9), 24),
    _device("RTX 5090", (12, 0), 32),
    _device("MI210", None, 64),
    _device("MI250X", None, 64),
    _device("MI250", None, 64),
    _device("MI300A", None, 128, _USABLE_WITH_ECC),  # likewise shared
    _device("MI300X", None, 192),
    _device("MI325X", None, 256),
    _device("MI350X", None, 288),
    _device("MI355X", None, 288),
)
_FILLERS = {"nvidia", "tesla", "geforce", "amd", "instinct", "hbm3", "generation", "edition", "rtx"}
_MODEL = re.compile(r"^[a-z]+\d|^\d{4}$")


def _words(name: str) -> list[str]:
    words = re.findall(r"sxm|rtx|[a-z0-9]+", re.sub(r"sxm\d", "sxm", name.lower()))
    return [word for word in words if word not in _FILLERS]


def device_named(name: str) -> Device:
    """By any of the words of its name that include the model: `A100`, `a100-40gb`, `NVIDIA H100 80GB HBM3`."""
    words = set(_words(name))
    for device in DEVICES:
        own = _words(device.name)
        if words <= set(own) and next(filter(_MODEL.search, own)) in words:
            return device
    choices = ", ".join(device.name.replace(" ", "-") for device in DEVICES)
    raise TraceError(f"the GPU {name!r} is not known. Use one of these, or its first word: {choices}.")
