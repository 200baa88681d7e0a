"""One call to run again, as lines of code, and the only ways in which the trace's values may enter such lines.

A trace is untrusted. Its numbers are written by `literal`, and a name is only ever a key into a table of ours.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from traceattn.trace.inputs import Inputs

DTYPES = {
    "fp16": "torch.float16",
    "bf16": "torch.bfloat16",
    "fp32": "torch.float32",
    "fp64": "torch.float64",
    "bool": "torch.bool",
    "uint8": "torch.uint8",
    "int8": "torch.int8",
    "int16": "torch.int16",
    "int32": "torch.int32",
    "int64": "torch.int64",
}
FLOATS = ("fp16", "bf16", "fp32", "fp64")
MAX_ELEMENTS = 1 << 40  # more than any device holds

Literal = bool | int | float | None | Sequence["Literal"]


class CannotRebuildError(Exception):
    """Its text is ours, and completes the sentence "It cannot be rebuilt, since ..."."""


@dataclass(frozen=True)
class Traced:
    """What one pass of a call did in the trace."""

    us_per_call: float | None
    kernel: str | None


@dataclass(frozen=True)
class Case:
    title: str
    calls_per_step: float
    setup: list[str]  # lines that make the tensors
    call: list[str]  # the body of a function that returns the result
    forward: Traced
    backward: Traced | None = None
    inputs: list[str] = field(default_factory=list)  # the variables whose gradients the backward pass computes
    gradient_strides: tuple[int, ...] | None = None
    unknowns: list[str] = field(default_factory=list)  # what the trace does not hold, and what stands in for it
    package: str | None = None  # needed beside torch
    tf32: bool | None = None
    fell_back: bool = False  # to SDPA's math backend, so the script leaves the choice to torch and shows it


@dataclass(frozen=True)
class Tensor:
    dims: tuple[int, ...]
    strides: tuple[int, ...] | None  # None where the trace has none
    dtype: str

    @staticmethod
    def checked(dims: Sequence[int | None], strides: Sequence[int] | None, dtype: str | None) -> "Tensor":
        sizes = tuple(size for size in dims if size is not None)
        if len(sizes) < len(dims):
            raise CannotRebuildError("the trace does not hold all of its sizes")
        if dtype is None or dtype not in DTYPES:
            raise CannotRebuildError("a dtype is not recorded, or is none that the script can fill")
        tensor = Tensor(sizes, tuple(strides) if strides is not None and len(strides) == len(sizes) else None, dtype)
        if max(math.prod(sizes), tensor.span) > MAX_ELEMENTS:
            raise CannotRebuildError("its sizes are impossibly large")
        return tensor

    @staticmethod
    def at(inputs: Inputs, position: int) -> "Tensor":
        if inputs.has_dims(position) and not inputs.shape(position):
            raise CannotRebuildError("its recorded sizes are damaged")
        return Tensor.checked(inputs.shape(position), inputs.stride(position), inputs.dtype(position))

    @property
    def span(self) -> int:
        """The elements of memory from its first to its last."""
        if self.strides is None:
            return math.prod(self.dims)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.dims, self.strides, strict=True))

    def code(self, *more: str) -> str:
        """A call of the script's own `tensor`."""
        return f"tensor({', '.join([literal(self.dims), literal(self.strides), DTYPES[self.dtype], *more])})"


def literal(value: Literal) -> str:
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))
    if isinstance(value, float) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    raise CannotRebuildError("one of its arguments is no number")


def checksum(kernel: str) -> int:
    """Lets the script recognise the trace's kernel without holding its name. The script computes the same."""
    return zlib.crc32(kernel.encode(errors="replace"))
