"""A kind of call: an op with one set of inputs, and what one such call costs."""

from dataclasses import dataclass

from traceattn.cost.families import PRODUCTS, Family, row_for
from traceattn.cost.gpus import Peak
from traceattn.cost.kernels import Kernels, Trait, ran_on_tf32
from traceattn.cost.operands import Cost, MatmulSize, Operands, UnknownCostError
from traceattn.trace.inputs import ELEMENT_BYTES, Inputs

HALF_DTYPES = ("bf16", "fp16")
_MAX_AMOUNT = 2.0**63  # torch counts in int64, so more FLOPs or bytes than this mean a damaged trace
# More FLOPs for each byte than any GPU in the table can do in 16 bits, so arithmetic limits it whatever the bandwidth.
_SURELY_COMPUTE_FLOPS_PER_BYTE = 600


@dataclass(frozen=True)
class OpKind:
    """Figures are for one call, and None where they are unknown."""

    name: str
    inputs: Inputs
    family: Family
    dtype: str | None  # what it computes in; for a cast, what it writes
    flops: float | None = None
    read_bytes: float | None = None
    written_bytes: float | None = None
    matmul: MatmulSize | None = None
    tf32: bool | None = None  # whether an fp32 matmul or convolution ran on TF32 tensor cores
    is_estimate: bool = False  # the bytes depend on something that the trace does not hold
    leaves_device: bool = False  # a copy to or from the host or another GPU

    @property
    def bytes(self) -> float | None:
        if self.read_bytes is None or self.written_bytes is None:
            return None
        return self.read_bytes + self.written_bytes

    def compute_ns(self, peak: Peak) -> float | None:
        """The time of a matmul's or convolution's FLOPs at the peak."""
        flops_per_ns = peak.flops_per_ns(self.dtype, tf32=self.tf32 is True)
        return (
            self.flops / flops_per_ns if self.family in PRODUCTS and self.flops is not None and flops_per_ns else None
        )

    def memory_ns(self, peak: Peak) -> float | None:
        if self.bytes is None or self.leaves_device or not peak.bytes_per_ns:
            return None
        return self.bytes / peak.bytes_per_ns

    def least_ns(self, peak: Peak) -> float | None:
        compute_ns, memory_ns = self.compute_ns(peak), self.memory_ns(peak)
        if self.family not in PRODUCTS:
            return memory_ns
        if compute_ns is None or self.flops is None or self.bytes is None:
            return None
        if memory_ns is None:
            return compute_ns if self.flops > _SURELY_COMPUTE_FLOPS_PER_BYTE * self.bytes else None
        return max(compute_ns, memory_ns)


def describe_call(name: str, inputs: Inputs, kernels: Kernels) -> OpKind:
    row = row_for(name)
    if row is None:
        return OpKind(name, inputs, "none", first_dtype(inputs))
    try:
        cost: Cost | None = row.model(Operands(name, inputs, kernels))
    except UnknownCostError:
        cost = None
    if cost is not None and not _is_possible(cost):
        cost = None
    dtype = cost.dtype if cost else kernels.list_dtype or first_dtype(inputs)
    is_cast = name == "aten::copy_" and inputs.dtype(0) != inputs.dtype(1)
    return OpKind(
        name,
        inputs,
        "cast" if is_cast else row.family,
        dtype,
        flops=None if cost is None or cost.flops is None else float(cost.flops),
        read_bytes=float(cost.read_bytes) if cost else None,
        written_bytes=float(cost.written_bytes) if cost else None,
        matmul=cost.matmul if cost else None,
        tf32=ran_on_tf32(kernels.traits) if row.family in PRODUCTS and dtype in ("fp32", None) else None,
        is_estimate=cost is not None and cost.is_estimate,
        leaves_device=Trait.LEAVES_DEVICE in kernels.traits and row.family == "copy",
    )


def _is_possible(cost: Cost) -> bool:
    amounts = (cost.flops, cost.read_bytes, cost.written_bytes)
    return all(amount is None or 0 <= amount < _MAX_AMOUNT for amount in amounts)


def first_dtype(inputs: Inputs) -> str | None:
    return next((dtype for dtype in map(inputs.dtype, range(len(inputs.types))) if dtype in ELEMENT_BYTES), None)
