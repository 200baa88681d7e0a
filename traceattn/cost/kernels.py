"""What the names and grids of a call's kernels reveal that its arguments do not."""

import re
from enum import IntFlag, auto
from typing import Literal, NamedTuple


class Trait(IntFlag):
    TENSOR_CORES = auto()
    PLAIN_CORES = auto()
    LEAVES_DEVICE = auto()  # a copy to or from the host or another GPU, which the link limits
    OVER_LISTS = auto()  # a kernel of torch's `multi_tensor_apply`
    PICKS_ELEMENTS = auto()  # each block picks a fixed number of a tensor's elements
    PICKS_ROWS = auto()  # each block picks one row
    BF16 = auto()
    FP16 = auto()
    FP32 = auto()
    FP64 = auto()
    BITS_8 = auto()
    BITS_16 = auto()
    BITS_32 = auto()
    BITS_64 = auto()


SIZED_BY_GRID = Trait.OVER_LISTS | Trait.PICKS_ELEMENTS | Trait.PICKS_ROWS

# cuBLAS and cuDNN name the instruction's tile (s1688) or the input type. Tensile marks AMD's XF32 with MX.
_TENSOR_CORES = re.compile(r"tf32|tensorop|s168[48]|s16816|^nvjet|^Cijk_.*_S_MX_|xf32")
_PLAIN_CORES = re.compile(r"simt|ffma|sgemm|scudnn|gemmSN|gemv|^Cijk_.*_S_?B_|f32f32_f32f32")
NamedDtype = Literal["narrow", "fp32", "fp64"]  # narrow is 16 bits or fewer

# The first that matches is taken, since a narrow kernel also names the fp32 in which it accumulates. nvjet and Tensile
# give each type one letter, and CUTLASS names no input type where that is fp32.
_DTYPE_IN_NAME: tuple[tuple[NamedDtype, re.Pattern[str]], ...] = (
    (
        "narrow",
        re.compile(
            r"(?i:bf16|bfloat16|(?<!f)fp?16|half|e4m3|e5m2|e2m1|fp[48]|int8)|hgemm|hcudnn|_[hi](884|1688|16816|16832|8816)"
            r"|s884|s16816|_i8i8|^nvjet_(sm\d+_)?[htqr]|^Cijk_[A-Za-z]+_[A-Za-z]+_([HB]|F8|I8)"
        ),
    ),
    ("fp64", re.compile(r"dgemm|(?<!f)f64|_d884|\bdouble\b|^Cijk_[A-Za-z]+_[A-Za-z]+_D")),
    (
        "fp32",
        re.compile(
            r"[tx]f32|tfloat32|sgemm|scudnn|f32f32_f32f32|s1688(gemm|fprop|[dw]grad)|simt_s(fprop|[dw]grad)"
            r"|(gemv|gemmSN|gemmk1|grad_(alg\d_)?engine|winograd|conv)[^(]*\bfloat\b|^nvjet_(sm\d+_)?s"
            r"|^Cijk_[A-Za-z]+_[A-Za-z]+_S"
        ),
    ),
)
_LEAVES_DEVICE = re.compile(r"^Memcpy ([HP]to[DP]|DtoH)|^Copy(HostToDevice|DeviceToHost)")
_LIST_ELEMENT = re.compile(
    r"(?:Functor|CatArrayBatchedCopy\w*)<[^<>]*?(c10::BFloat16|c10::Half|float|double|OpaqueType<[1248])"
)
_ELEMENT_TRAITS = {
    "c10::BFloat16": (Trait.BF16, "bf16"),
    "c10::Half": (Trait.FP16, "fp16"),
    "float": (Trait.FP32, "fp32"),
    "double": (Trait.FP64, "fp64"),
    "OpaqueType<1": (Trait.BITS_8, "8-bit"),
    "OpaqueType<2": (Trait.BITS_16, "16-bit"),
    "OpaqueType<4": (Trait.BITS_32, "32-bit"),
    "OpaqueType<8": (Trait.BITS_64, "64-bit"),
}


def traits_of(kernel_name: str) -> Trait:
    if "multi_tensor_apply_kernel" in kernel_name or "CatArrayBatchedCopy" in kernel_name:
        element = _LIST_ELEMENT.search(kernel_name)
        trait = _ELEMENT_TRAITS[element[1]][0] if element else Trait(0)
        return trait if "CatArrayBatchedCopy" in kernel_name else trait | Trait.OVER_LISTS
    if "index_elementwise_kernel<128, 4," in kernel_name:
        return Trait.PICKS_ELEMENTS
    if "vectorized_gather_kernel" in kernel_name:
        return Trait.PICKS_ROWS
    if _LEAVES_DEVICE.search(kernel_name):
        return Trait.LEAVES_DEVICE
    if _TENSOR_CORES.search(kernel_name):
        return Trait.TENSOR_CORES
    return Trait.PLAIN_CORES if _PLAIN_CORES.search(kernel_name) else Trait(0)


def dtype_in_name(kernel_name: str) -> NamedDtype | None:
    """Of the inputs of a matmul or convolution. Inside a CUDA graph, nothing else gives it."""
    return next((dtype for dtype, pattern in _DTYPE_IN_NAME if pattern.search(kernel_name)), None)


class Kernels(NamedTuple):
    """Those of one call."""

    traits: Trait
    blocks: int = 0  # of the kernels that are SIZED_BY_GRID; 0 where the trace has no grids
    list_elements_per_block: float | None = None

    @property
    def list_dtype(self) -> str | None:
        """A list of tensors is recorded without its dtype. This is the one that its kernels agree on."""
        dtypes = [dtype for trait, dtype in _ELEMENT_TRAITS.values() if trait in self.traits]
        return dtypes[0] if len(dtypes) == 1 else None

    @property
    def list_elements(self) -> float | None:
        return self.blocks * self.list_elements_per_block if self.blocks and self.list_elements_per_block else None


def ran_on_tf32(traits: Trait) -> bool | None:
    """For an fp32 matmul or convolution. None if its kernels' names do not say."""
    if Trait.TENSOR_CORES in traits:
        return True
    return False if Trait.PLAIN_CORES in traits else None
