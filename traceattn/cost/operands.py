"""What a cost model is given, and what it gives back."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct

from traceattn.cost.kernels import Kernels
from traceattn.trace.inputs import ELEMENT_BYTES, Inputs

# A dtype that is passed as an argument is recorded as its number in c10::ScalarType.
_DTYPE_BY_NUMBER = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "fp16", 6: "fp32", 7: "fp64",
    9: "complex64", 10: "complex128", 11: "bool", 15: "bf16", 23: "fp8", 24: "fp8", 25: "fp8", 26: "fp8",
}  # fmt: skip
INDEX_BYTES = ELEMENT_BYTES["int64"]


class UnknownCostError(Exception):
    """The trace lacks an argument that a model needs, or has one that makes no sense."""


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    distinct: int  # elements in memory: fewer than `elements` if the tensor is expanded

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def bytes(self) -> int:
        return self.distinct * self.element_bytes

    @property
    def dense_bytes(self) -> int:
        """Of a new tensor like this one."""
        return self.elements * self.element_bytes


class MatmulSize(NamedTuple):
    """`batch` products of [m, k] by [k, n]."""

    batch: int
    m: int
    n: int
    k: int


class Cost(NamedTuple):
    dtype: str
    flops: float | None
    read_bytes: float
    written_bytes: float
    matmul: MatmulSize | None = None
    is_estimate: bool = False  # the bytes depend on something that the trace does not hold


class Operands(Struct, frozen=True):
    """One call's arguments, and what its kernels reveal of those that the profiler drops."""

    name: str
    inputs: Inputs
    kernels: Kernels

    @property
    def in_place(self) -> bool:
        return self.name.endswith("_")

    def optional(self, position: int | None) -> Tensor | None:
        dtype = self.inputs.dtype(position)
        if dtype is None or dtype not in ELEMENT_BYTES:
            return None
        shape = self.inputs.shape(position)
        if not shape and self.inputs.has_dims(position):
            raise UnknownCostError
        return Tensor(shape, dtype, _distinct_elements(shape, self.inputs.stride(position)))

    def tensor(self, position: int, *, min_rank: int = 0) -> Tensor:
        tensor = self.optional(position)
        if tensor is None or len(tensor.shape) < min_rank:
            raise UnknownCostError
        return tensor

    def tensors(self, positions: Iterable[int] | None = None) -> list[Tensor]:
        """Those of the arguments that are tensors."""
        found = map(self.optional, range(len(self.inputs.types)) if positions is None else positions)
        return [tensor for tensor in found if tensor is not None]

    def integer(self, position: int) -> int:
        number = self.inputs.number(position)
        if number is None:
            raise UnknownCostError
        return int(number)

    def axis(self, position: int, tensor: Tensor) -> int:
        """An argument that names one of the tensor's dimensions, counted from the front."""
        axis, rank = self.integer(position), len(tensor.shape)
        if not -rank <= axis < rank:
            raise UnknownCostError
        return axis % rank

    def per_axis(self, position: int, axes: int) -> tuple[int, ...]:
        """An argument such as a stride, which may be given once for all axes."""
        numbers = self.inputs.numbers(position)
        if len(numbers) not in (1, axes):
            raise UnknownCostError
        return numbers if len(numbers) == axes else numbers * axes

    def dtype_argument(self, position: int | None) -> str | None:
        number = self.inputs.number(position)
        return None if number is None else _DTYPE_BY_NUMBER.get(int(number))


Model = Callable[[Operands], Cost]


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def _distinct_elements(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    if len(stride) != len(shape) or 0 in shape:
        return math.prod(shape)
    unexpanded = math.prod(size for size, step in zip(shape, stride, strict=True) if step)
    # The windows of `unfold` overlap, so they cannot hold more than the memory that they span.
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return min(unexpanded, span)
